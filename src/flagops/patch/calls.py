"""A patched call: our op if it can serve, and otherwise the original."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flagops.errors import UnsupportedError
from flagops.patch.host import Host
from flagops.registry import Op
from flagops.registry.records import PatchTarget

Wrap = Callable[[Op, Callable[..., Any] | None, Callable[..., Any] | None], Callable[..., Any]]

logger = logging.getLogger("flagops")
fallbacks: Counter[str] = Counter()
_reported: set[tuple[str, type]] = set()


class Skip(Exception):
    """A target cannot be patched here; the message says why."""


class NotInstalled(Skip):
    """The package of a target is missing; the message is its name."""


@dataclass(frozen=True)
class Request:
    """One target to patch."""

    op: Op
    variants: Sequence[PatchTarget]  # its alternative signatures
    devices: Sequence[str]
    wrap: Wrap
    host: Host
    compiled: bool  # enter compiled graphs, even where the target would not unasked


def note_fallback(op: Op, error: Exception) -> None:
    fallbacks[op.name] += 1
    if (op.name, type(error)) not in _reported:
        _reported.add((op.name, type(error)))
        logger.warning("flagops: %s went to the original (logged once): %s", op.name, error)


def guarded(
    op: Op, adapter: Callable[..., Any] | None, original: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Ops raise only before they write, so the original always gets untouched arguments.

    An adapter returns `NotImplemented` for a call that is not its op's, which is no fallback.
    """
    runner = op.runner

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            if adapter is None:
                return runner.call(*arguments)
            result = adapter(runner.call, *arguments, **keywords)
            if result is not NotImplemented:
                return result
            if original is None:
                raise UnsupportedError(f"{op.name}: its adapter does not serve these arguments")
        except Exception as error:  # one that escaped would kill the engine
            if original is None:
                raise
            note_fallback(op, error)
        return original(*arguments, **keywords)

    return call
