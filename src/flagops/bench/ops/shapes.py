"""Which shapes to time: the ops' own, a model's, or those of a user's file."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Iterable

import torch

from flagops import registry
from flagops.bench.ops.measure import too_large
from flagops.cases import Inputs, Model, Shape, Sized
from flagops.checks import quoted
from flagops.errors import UnsupportedError
from flagops.files import Field, PathLike, read_yaml
from flagops.registry import Op

Shapes = dict[str, dict[str, Shape]]  # by op name, then by label
_ACCEPTED: dict[object, tuple[type, ...]] = {int: (int,), bool: (bool,), str: (str,)}
_ACCEPTED[float] = (float, int)
_MOST_SHAPES = 1000
_LARGEST = 1 << 32
# Even on the meta device, case builders loop over these, or compute a table of that width.
_BUILT = {"seqs": 1 << 18, "layers": 1 << 10, "head_size": 1 << 12, "rotary_dim": 1 << 12}


def builtin(ops: Iterable[Op], quick: bool = False) -> Shapes:
    return {op.name: dict(list(op.cases.benchmark.items())[: 1 if quick else None]) for op in ops}


def _fault(op: Op, shape: Shape) -> str:
    """What the launcher has against the shape, or nothing. The shape is not allocated."""
    cpu, dtype = torch.device("cpu"), op.dtypes[0]
    try:
        if not too_large(op, shape, dtype, cpu) and op.runner.plans:
            op.runner.launches(op.cases.make(Inputs(dtype, "meta"), **shape), op.runner.target(cpu))
    except UnsupportedError:
        pass  # valid, but not for this device: the run says so and goes on
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"not a valid shape for {op.name}: {error}"
    return ""


def of_model(ops: Iterable[Op], model: Model, quick: bool = False) -> Shapes:
    """The ops' own shapes at the sizes of `model`. An op that it cannot use is absent."""
    shapes: Shapes = {}
    for op in ops:
        for own in op.cases.benchmark.values():
            for label, shape in (own.for_model(model) if isinstance(own, Sized) else {}).items():
                if shape not in shapes.get(op.name, {}).values() and not _fault(op, shape):
                    shapes.setdefault(op.name, {})[label] = shape
            if quick and op.name in shapes:
                break
    return shapes


def described(shape: Shape) -> str:
    return ", ".join(f"{name}={value}" for name, value in shape.items())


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
                wanted = "0 or more" if may_be_zero else "a positive size"
                field.fail(f"expected {wanted}, got {value}")
            if type(value) is int and value > (most := _BUILT.get(parameter.name, _LARGEST)):
                field.fail(f"expected at most {most:,}, got {value:,}")
            shape[parameter.name] = value.strip().lower() if kind is str else value
    whole = {parameter.name: parameter.default for parameter in parameters} | shape
    if whole.get("seqs") == 0 and whole.get("tokens", 0) > _BUILT["seqs"]:
        fields["tokens"].fail(
            f"expected at most {_BUILT['seqs']:,} without `seqs`, since each is a sequence; "
            f"got {shape['tokens']:,}"
        )
    return str(fields.field("label", described(shape)).of(str, int, float)), shape


def load(path: PathLike) -> Shapes:
    file = read_yaml(path).record(("version", "shapes"))
    file.field("version", 1).version(1)
    by_op = file.field("shapes").record(registry.OPS)
    listed = [(registry.OPS[name], entry) for name in by_op for entry in by_op[name].items()]
    if not listed:
        file["shapes"].fail("expected at least one shape")
    if len(listed) > _MOST_SHAPES:
        file["shapes"].fail(f"expected at most {_MOST_SHAPES:,} shapes, got {len(listed):,}")
    judged = [_shape(op, entry) for op, entry in listed]  # all of them, before any is built
    shapes: Shapes = {}
    for (op, entry), (label, shape) in zip(listed, judged, strict=True):
        if fault := _fault(op, shape):
            entry.fail(fault)
        if shapes.setdefault(op.name, {}).setdefault(label, shape) != shape:
            entry.fail(f"label: {quoted(label)} already names another shape")
    return shapes
