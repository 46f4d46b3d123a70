"""Which shapes to time: the ops' own, or those of a user's file."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Iterable

import torch

from flagops import registry
from flagops._errors import ArgumentError, UnsupportedError
from flagops._files import Field, PathLike, read_yaml
from flagops.kernels.cases import Inputs, Shape
from flagops.registry import Op

Shapes = dict[str, dict[str, Shape]]  # by op name, then by label


def builtin(ops: Iterable[Op], quick: bool = False) -> Shapes:
    return {op.name: dict(list(op.cases.benchmark.items())[: 1 if quick else None]) for op in ops}


def _shape(op: Op, entry: Field) -> tuple[str, Shape]:
    make = op.cases.make
    _, *parameters = inspect.signature(make).parameters.values()
    kinds = typing.get_type_hints(getattr(make, "func", make))
    fields = entry.record(["label", *(parameter.name for parameter in parameters)])
    shape = {}
    for parameter in parameters:
        if parameter.name in fields or parameter.default is parameter.empty:
            field, kind = fields.field(parameter.name), kinds.get(parameter.name)
            value = field.of(*((float, int) if kind is float else (kind,))) if kind else field.value
            may_be_zero = parameter.default is not parameter.empty
            if kind is int and value < (0 if may_be_zero else 1):
                field.fail(
                    f"expected {'0 or more' if may_be_zero else 'a positive size'}, got {value}"
                )
            shape[parameter.name] = value.strip().lower() if kind is str else value
    try:
        op.runner.steps(
            make(Inputs(op.dtypes[0], "meta"), **shape), op.runner.target(torch.device("cpu"))
        )
    except (ArgumentError, ZeroDivisionError) as error:
        entry.fail(f"not a valid shape for {op.name}: {error}")
    except (UnsupportedError, RuntimeError):
        pass  # too large, or not for this device: the run says so and goes on
    label = ", ".join(f"{name}={value}" for name, value in shape.items())
    return str(fields.field("label", label).of(str, int)), shape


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
