"""Hooks on one engine's objects. They last as long as it does, whatever is enabled later."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from flagops.errors import UnsupportedError


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the bound original, and then its arguments."""
    if not hasattr(owner, method):
        raise UnsupportedError(
            f"flagops: eviction: expected a vLLM that has {type(owner).__name__}.{method}, as 0.32 "
            "and 0.35 do, got one without"
        )
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
