"""Runs an op beside its reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from flagops.cases import LAYOUTS, Arguments, Inputs, compare, tensors_in
from flagops.cases.compare import Difference
from flagops.checks import counted, expected
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import Op


def duplicate(value: Any) -> Any:
    """A copy of arguments that keeps each tensor's strides and the memory around it."""
    if isinstance(value, list | tuple):
        return type(value)(map(duplicate, value))
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage().clone()
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def _storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def same_memory(a: Arguments, b: Arguments) -> bool:
    pairs = zip(tensors_in(a), tensors_in(b), strict=True)
    return all(torch.equal(_storage(x), _storage(y)) for x, y in pairs)


def _returned(op: Op, value: Any) -> list[torch.Tensor]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    count = op.schema.returns
    if count and (len(values) != count or len(tensors_in(values)) != count):
        got = ", ".join(type(item).__name__ for item in values)
        raise expected(f"{op.name}: the result", counted(count, "tensor"), got)
    return values[:count]


class Expectation:
    """What the reference makes of some arguments, which stay untouched."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self._op = op
        self._arguments = arguments
        self._wanted = duplicate(arguments)
        self._undecided: dict[bool, Mapping[str, torch.Tensor]] = {}
        self._returned = _returned(op, op.reference(*self._wanted))

    def compare(self, function: Callable[..., Any], foreign: bool = False) -> Difference:
        """Fails too if `function` changes an input, or any byte outside the written regions."""
        op, cases, actual = self._op, self._op.cases, duplicate(self._arguments)
        returned = _returned(op, function(*actual))
        if cases.undecided and foreign not in self._undecided:
            self._undecided[foreign] = cases.undecided(*self._arguments, ties=foreign)
        undecided = self._undecided.get(foreign, {})
        sides = actual, self._wanted
        regions = [compare.written_regions(op.schema, cases, side) for side in sides]
        values = (
            compare.canonical(cases, written, side) if foreign else [r.read() for r in written]
            for written, side in zip(regions, sides, strict=True)
        )
        difference = functools.partial(
            compare.difference,
            exact=cases.exact and not foreign,
            foreign=foreign,
            tolerance=op.tolerance,
        )
        result = Difference()
        for ours, theirs, got, wanted in zip(*regions, *values, strict=True):
            found = difference(got, wanted, undecided.get(ours.name), by_row=cases.averages)
            result |= found.within(ours.name)
            ours.write(theirs.read() if foreign else wanted)
        for number, pair in enumerate(zip(returned, self._returned, strict=True)):
            name = f"result {number} " if len(returned) > 1 else "result"
            result |= difference(*pair).within(name)
        if not same_memory(actual, self._wanted):
            result |= Difference(torch.inf, False, "an input, or memory beside an output, changed")
        return result


def check(op: Op, dtype: torch.dtype, device: torch.device) -> tuple[Difference, list[str]]:
    """The worst difference over the op's accuracy cases, and why any could not run here."""
    worst = Difference()
    unsupported: dict[str, None] = {} if op.cases.accuracy else {"it has no accuracy cases": None}
    for number, shape in enumerate(op.cases.accuracy):
        for layout in LAYOUTS[:2] if number == 0 else LAYOUTS[:1]:
            arguments = op.cases.make(Inputs(dtype, device, layout), **shape)
            try:
                sizes = ", ".join(f"{key}={value}" for key, value in shape.items())
                found = Expectation(op, arguments).compare(op.runner.call)
                worst |= found.within(f"with {sizes} ({layout}): ")
            except LoweringError:
                raise
            except UnsupportedError as error:
                unsupported[str(error)] = None
    return worst, list(unsupported)
