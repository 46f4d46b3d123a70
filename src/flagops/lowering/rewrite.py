"""Rewrites that leave the emitter fewer cases."""

from __future__ import annotations

from dataclasses import replace

from flagops.lowering import addressing, combiners, layout, runs
from flagops.lowering.ir import NARROW_FLOATS, VIEWS, Op, Value, walk

ODD = " odd"  # marks a float32 that is rounded to odd, so that rounding it again does no harm
_FLOAT_CASTS = ("arith.extf", "arith.truncf", "tt.fp_to_fp")
_FLOAT_ARITHMETIC = (
    *(f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "neg", "cmp")),
    *(f"arith.{name}f" for name in ("maxnum", "minnum", "maximum", "minimum")),
    *("arith.sitofp", "arith.uitofp", "arith.fptosi", "arith.fptoui", "tt.clampf", "math."),
    *("tt.precise_divf", "tt.precise_sqrt"),
)
_PURE = (*VIEWS, "arith.", "tt.reshape", "tt.gather", "tt.dot")


def _cast(name: str, source: Value, result: Value, beside: Op) -> Op:
    result.op = Op(name, [source], location=beside.location, results=[result])
    return result.op


def _through_float32(op: Op) -> list[Op]:
    """`op` with its narrow floats widened before it and rounded after it."""
    before, after = [], []
    for index, operand in enumerate(op.operands):
        if operand.type.element in NARROW_FLOATS:
            wide = Value(f"{op.result.name}_wide{index}", replace(operand.type, element="f32"))
            before.append(_cast("arith.extf", operand, wide, op))
            op.operands[index] = wide
    for index, narrow in enumerate(op.results):
        if narrow.type.element in NARROW_FLOATS:
            exact = replace(narrow.type, element="f32")
            op.results[index] = Value(f"{narrow.name}_exact", exact, op)
            after.append(_cast("arith.truncf", op.results[index], narrow, op))
    return [*before, op, *after]


def _summing_in_float32(dot: Op) -> list[Op]:
    factors, dot.operands = dot.operands[:2], dot.operands[2:]
    steps = _through_float32(dot)
    dot.operands[:0] = factors
    return steps


def _rewritten(op: Op, same: dict[Value, Value]) -> list[Op]:
    op.operands = [same.get(operand, operand) for operand in op.operands]
    if op.name == "tt.reduce":
        combiners.settle_arg_extreme(op)
    for block in op.blocks:
        block.ops = [new for old in block.ops for new in _rewritten(old, same)]
    if op.name in ("tt.reduce", "tt.scan"):
        combiners.keep_totals_wide(op)
        return _through_float32(op)
    if op.name == "math.fma" and op.result.type.element in NARROW_FLOATS:
        op.text += ODD
    if op.name == "tt.reshape" and op.result.type == op.operands[0].type:
        same[op.result] = op.operands[0]
        return []
    if op.name in _FLOAT_CASTS:
        source, result = op.operands[0].type.element, op.result.type.element
        widens = source in NARROW_FLOATS or (source, result) == ("f32", "f64")
        op.name = "arith.extf" if widens else "arith.truncf"
        if "f32" in (source, result):
            return [op]
        steps = _through_float32(op)
        steps[-1].text = op.text  # its rounding
        if source in NARROW_FLOATS and result in NARROW_FLOATS:
            op.name = "arith.bitcast"
        elif source == "f64" and "rtz" not in op.text:
            op.text += ODD
        return steps
    if op.name == "scf.for":
        return addressing.with_carried_offsets(op)
    if op.name == "tt.dot":
        return [*addressing.reading_along_memory(op), *_summing_in_float32(op)]
    if op.name == "tt.unsplat":
        op.name = "tt.reshape"
    if op.name == "ub.poison":
        op.name, op.text = "arith.constant", "0.0" if "f" in op.result.type.element else "0"
    if op.name == "tt.elementwise_inline_asm" and op.quoted.startswith("griddepcontrol."):
        return []  # as older Tritons write gdc_wait
    return _through_float32(op) if op.name.startswith(_FLOAT_ARITHMETIC) else [op]


def _drop_unused(kernel: Op) -> None:
    """What the fused dots have taken over."""
    used: set[Value] = set()
    gone: set[Op] = set()
    for op in reversed(list(walk(kernel))):
        if op.name.startswith(_PURE) and used.isdisjoint(op.results):
            gone.add(op)
        else:
            used.update(op.operands)
    for op in (kernel, *walk(kernel)):
        for block in op.blocks:
            block.ops = [own for own in block.ops if own not in gone]


def rewrite(kernel: Op) -> None:
    """Drop what changes nothing, do narrow-float arithmetic in float32, and improve addresses."""
    _rewritten(kernel, {})
    layout.take_as_packed(kernel)
    runs.fuse(kernel)
    _drop_unused(kernel)
