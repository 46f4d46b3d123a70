"""A patched call: our op if it can serve, and otherwise the original."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from flagops.errors import ArgumentError, KernelError, UnsupportedError
from flagops.registry import Op
from flagops.registry.records import PatchTarget
from flagops.runtime.functions import WROTE_NOTHING

Wrap = Callable[[Op, Callable[..., Any] | None, Callable[..., Any] | None], Callable[..., Any]]

logger = logging.getLogger("flagops")
fallbacks: Counter[str] = Counter()
moved: dict[str, str] = {}  # hook -> what this release lacks
_reported: set[tuple[str, type]] = set()
_DECLINED = (ArgumentError, UnsupportedError, MemoryError)  # from an op: it wrote nothing


class Skip(Exception):
    """A target cannot be patched here; the message says why."""


class Moved(Skip):
    """The installed release lacks a name that a hook needs, or has changed it."""


@dataclass(frozen=True)
class Request:
    """One target to patch."""

    op: Op
    variants: Sequence[PatchTarget]  # its alternative signatures
    devices: Sequence[str]
    wrap: Wrap
    compiled: bool  # enter compiled graphs, even where the target would not unasked


def note_moved(hook: str, reason: object) -> None:
    if moved.get(hook) != str(reason):
        moved[hook] = str(reason)
        logger.warning("flagops: %s is off: %s", hook, reason)


@contextmanager
def whole_or_not(undo: ExitStack) -> Iterator[ExitStack]:
    """For one hook's patches: `undo` takes them over, unless they fail midway."""
    with ExitStack() as own:
        try:
            yield own
        except (AttributeError, ImportError) as error:
            raise Moved(f"not in this release: {error}") from None
        undo.enter_context(own.pop_all())


@contextmanager
def alone(hook: str, undo: ExitStack | None = None) -> Iterator[ExitStack]:
    """If the release has moved what this hook needs, it is named, and the others go on."""
    try:
        with whole_or_not(undo or ExitStack()) as own:
            yield own
    except Moved as reason:
        note_moved(hook, reason)


def note_fallback(op: Op, error: Exception) -> None:
    fallbacks[op.name] += 1
    if (op.name, type(error)) not in _reported:
        _reported.add((op.name, type(error)))
        logger.warning("flagops: %s went to the original (logged once): %s", op.name, error)


def by_reference(op: Op, *arguments: Any) -> Any:
    """For where there is no original to stand in for the op."""
    return op.reference(*op.schema.complete(arguments))


def _wrote_nothing(op: Op, arguments: Sequence[Any], error: Exception) -> bool:
    """Whether the op declined, or its code fails while it is loaded or while it plans."""
    if isinstance(error, _DECLINED) or WROTE_NOTHING in getattr(error, "__notes__", ()):
        return True
    try:
        if op.runner.plans:
            op.runner.launches(arguments)
    except Exception as again:
        return type(again) is type(error)
    return False


def guarded(
    op: Op, adapter: Callable[..., Any] | None, original: Callable[..., Any] | None
) -> Callable[..., Any]:
    """The original gets a failed call only if nothing was written, or the op would apply twice.

    An adapter returns `NotImplemented` for a call that is not its op's, which is no fallback.
    """
    runner = op.runner

    def direct(*arguments: Any) -> Any:
        try:
            return runner.call(*arguments)
        except Exception as error:
            if original is None or not _wrote_nothing(op, arguments, error):
                raise
            note_fallback(op, error)
        return original(*arguments)

    if adapter is None:
        return direct

    def adapted(*arguments: Any, **keywords: Any) -> Any:
        runs = 0  # of this call, that may have written

        def run(*values: Any) -> Any:
            nonlocal runs
            runs += 1
            try:
                return runner.call(*values)
            except Exception as error:
                runs -= _wrote_nothing(op, values, error)
                raise

        try:
            result = adapter(run, *arguments, **keywords)
            if result is not NotImplemented:
                return result
            if original is None or runs:
                raise UnsupportedError(f"{op.name}: its adapter does not serve these arguments")
        except Exception as error:  # one that escapes kills the engine
            if runs and isinstance(error, _DECLINED):
                raise KernelError(f"{op.name}: failed after it had written: {error}") from error
            if runs or original is None:
                raise
            note_fallback(op, error)
        return original(*arguments, **keywords)

    return adapted
