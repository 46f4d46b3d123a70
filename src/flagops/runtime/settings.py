"""How calls are planned in this process."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from flagops.runtime import plan_cache


@dataclass(frozen=True)
class Settings:
    checked: bool = False  # check every CPU memory access
    gpu_tiles: bool = False  # plan CPU calls with the GPU's tiles and splits
    tiles: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # tuned, by op


_current = Settings(checked=os.environ.get("FLAGOPS_TRITON", "").strip().lower() == "checked")


def current() -> Settings:
    return _current


def configure(**changes: Any) -> Settings:
    """Returns the settings as they were."""
    global _current
    before, _current = _current, replace(_current, **changes)
    if _current != before:
        plan_cache.clear_all()
    return before


@contextmanager
def configured(**changes: Any) -> Iterator[None]:
    before = configure(**changes)
    try:
        yield
    finally:
        configure(**{name: getattr(before, name) for name in changes})
