"""What keeps a half-made change from being used.

An exception such as KeyboardInterrupt can arrive between any two lines, a handler's included. So
nothing is repaired after one: a change is marked before it starts, and only its end takes the
mark away. Whatever can be refused is planned before the mark.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from flagops.errors import ArgumentError, FlagopsError, UnsupportedError

_T = TypeVar("_T")


class UnusableError(FlagopsError, RuntimeError):
    """An exception cut a change short. Only `clear`, or a `PagedCache`'s `reset`, is served."""


class Guard:
    """`with guard:` marks a change. Changes nest, so only calls from outside may `check`."""

    def __init__(self) -> None:
        self.changing = 0

    def check(self, call: str) -> None:
        if self.changing:
            raise UnusableError(
                f"{call}: a change to this KV cache was interrupted halfway, so its keys cannot be"
                " trusted; empty it with clear(), or a PagedCache with reset()"
            )

    def __enter__(self) -> None:
        self.changing += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.changing -= 1

    def undone(self) -> None:
        """The change that is about to raise has left nothing behind."""
        self.changing -= 1

    @contextmanager
    def after(self, overwrite: Callable[[], None]) -> Iterator[None]:
        """A change that starts with one op on keys in use. If that refuses, it wrote nothing."""
        with self:
            try:
                overwrite()
            except (ArgumentError, UnsupportedError):
                self.undone()
                raise
            yield


def finishing(work: Callable[[], _T], clean_up: Callable[[], None]) -> _T:
    """Like `finally`, but `clean_up` runs again if it is what gets interrupted."""
    try:
        result = work()
        clean_up()
    except BaseException:
        with suppress(FlagopsError):  # the refusal of a cache that this very exception tore
            clean_up()
        raise
    return result
