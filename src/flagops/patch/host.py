"""The program that ops are patched into, as `patch` sees it. `flagops` joins the two."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OpStatus:
    """One op in this process. The counts last across `enable()` and `disable()`."""

    patched: list[str]  # the targets that it replaces now
    skipped: dict[str, str]  # target -> why it was left alone
    calls: int  # served by our kernel, directly or through a patch
    fallbacks: int  # patched calls that went to the original


Status = Callable[[], Mapping[str, OpStatus]]


@dataclass(frozen=True)
class Host:
    name: str  # as messages spell it
    package: str
    is_installed: Callable[[], bool]
    is_among: Callable[[str], bool]  # whether its release meets a specifier, such as "<0.36"
    load_extension: Callable[[], None]  # has it register its own ops, before any is overridden
    has_extension: Callable[[], bool]
    wants_invariance: Callable[[], str]  # the setting that asks for batch-invariant ops, or ""
    attach: Callable[[Status, ExitStack], None]  # its own hooks, once the ops are patched
    check_eviction: Callable[[Any], dict[str, Any]]  # the settings as plain data, or ArgumentError
    evict: Callable[[dict[str, Any], ExitStack], None]  # has the engines that it builds evict

    def absence(self, package: str) -> str:
        return f"{self.name if package == self.package else package} is not installed"


current: Host  # set when `flagops` is imported
