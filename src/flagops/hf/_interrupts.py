"""Ctrl-C can arrive between any two lines, even in a `finally` or a context manager's exit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from flagops.errors import FlagopsError

_T = TypeVar("_T")


class TornError(FlagopsError, RuntimeError):
    """A change to a `PagedCache` was cut short. Only `reset` is served."""


class Guard:
    """A change is marked before it starts, and only its end takes the mark away."""

    torn = False

    def check(self, call: str) -> None:
        if self.torn:
            raise TornError(
                f"{call}: a change to this PagedCache was interrupted halfway, so its rows cannot "
                "be trusted; empty it with reset(), or make a new one"
            )

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.torn = True
        yield
        self.torn = False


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
