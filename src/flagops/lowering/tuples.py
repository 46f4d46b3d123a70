"""Tuples among a kernel's arguments.

Triton compiles anew for each item that is 1 or a multiple of 16, and `do_not_specialize` does not
reach inside a tuple. So a named tuple lists in `VARYING` the fields that are to share one build.

A tuple that holds tuples, with other items after them, must end with a constant. Otherwise Triton
3.6 forgets the constants of the inner ones, such as a stride of 1. It also fails on `x is None`
if `x` is a tuple that holds None.
"""

from collections.abc import Callable, Iterable
from typing import Any


def rebuilt(old: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """With the names that `old` has."""
    return old._make(items) if hasattr(old, "_fields") else tuple(items)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuilt(value, (mapped(function, item) for item in value))
    return function(value)


def varies(value: Any, index: int) -> bool:
    return hasattr(value, "VARYING") and value._fields[index] in value.VARYING
