"""Which shapes to time: the ops' own, or those of a user's file."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Iterable

import torch

from flagops import registry
from flagops.bench.measure import too_large
from flagops.cases import Inputs, Shape
from flagops.errors import UnsupportedError
from flagops.files import Field, PathLike, read_yaml
from flagops.registry import Op

Shapes = dict[str, dict[str, Shape]]  # by op name, then by label
_ACCEPTED: dict[object, tuple[type, ...]] = {int: (int,), bool: (bool,), str: (str,)}
_ACCEPTED[float] = (float, int)


def builtin(ops: Iterable[Op], quick: bool = False) -> Shapes:
    return {op.name: dict(list(op.cases.benchmark.items())[: 1 if quick else None]) for op in ops}


def _plan(op: Op, shape: Shape) -> None:
    """Has the launcher check the shape, without allocating it."""
    cpu, dtype = torch.device("cpu"), op.dtypes[0]
    if not too_large(op, shape, dtype, cpu) and op.runner.plans:
        op.runner.steps(op.cases.make(Inputs(dtype, "meta"), **shape), op.runner.target(cpu))


def _shape(op: Op, entry: Field) -> tuple[str, Shape]:
    make = op.cases.make
    _, *parameters = inspect.signature(make).parameters.values()
    kinds = typing.get_type_hints(getattr(make, "func", make))
    fields = entry.record(["label", *(parameter.name for parameter in parameters)])
    shape = {}
    for parameter in parameters:
        if parameter.name in fields or parameter.default is parameter.empty:
            field, kind = fields.field(parameter.name), kinds.get(parameter.name)
            value = field.of(*_ACCEPTED[kind]) if kind in _ACCEPTED else field.value
            may_be_zero = parameter.default is not parameter.empty
            if kind is int and value < (0 if may_be_zero else 1):
                field.fail(
                    f"expected {'0 or more' if may_be_zero else 'a positive size'}, got {value}"
                )
            shape[parameter.name] = value.strip().lower() if kind is str else value
    try:
        _plan(op, shape)
    except UnsupportedError:
        pass  # valid, but not for this device: the run says so and goes on
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        entry.fail(f"not a valid shape for {op.name}: {error}")
    label = ", ".join(f"{name}={value}" for name, value in shape.items())
    return str(fields.field("label", label).of(str, int, float)), shape


def load(path: PathLike) -> Shapes:
    file = read_yaml(path).record(("version", "shapes"))
    file.field("version", 1).version(1)
    shapes: Shapes = {}
    for name, listed in file.field("shapes").record(registry.OPS).items():
        for entry in listed.items():
            label, shape = _shape(registry.OPS[name], entry)
            if shapes.setdefault(name, {}).setdefault(label, shape) != shape:
                entry.fail(f"label: {label!r} already names another shape")
    if not shapes:
        file["shapes"].fail("expected at least one shape")
    return shapes
