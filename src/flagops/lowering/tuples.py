"""Tuples among a kernel's arguments.

Triton compiles anew for each item that is 1 or a multiple of 16, whatever `do_not_specialize` says.
A plan's launches do honour it, and a named tuple may mark just some of its fields as `varying`.

A tuple that holds tuples, with other items after them, must end with a constant. Otherwise Triton
3.6 forgets the constants of the inner ones, such as a stride of 1. It also fails on `x is None`
if `x` is a tuple that holds None.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Class = TypeVar("_Class")


def rebuilt(old: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """With the names that `old` has."""
    return old._make(items) if hasattr(old, "_fields") else tuple(items)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuilt(value, (mapped(function, item) for item in value))
    return function(value)


def varying(*fields: str) -> Callable[[_Class], _Class]:
    def mark(kind: Any) -> Any:
        kind.varying_places = frozenset(map(kind._fields.index, fields))
        return kind

    return mark


def varies(value: Any, index: int) -> bool:
    return index in getattr(value, "varying_places", ())
