"""Rewrites that leave the emitter fewer cases."""

from __future__ import annotations

from dataclasses import replace

from flagops.lowering.ir import Op, Value

NARROW_FLOATS = ("f16", "bf16", "f8E4M3FN", "f8E5M2")
_FLOAT_CASTS = ("arith.extf", "arith.truncf", "tt.fp_to_fp")
_FLOAT_ARITHMETIC = (
    *(f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg", "cmp")),
    *(f"arith.{name}f" for name in ("maxnum", "minnum", "maximum", "minimum")),
    *("arith.sitofp", "arith.uitofp", "arith.fptosi", "arith.fptoui", "tt.clampf", "math."),
)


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
    if op.result.type.element in NARROW_FLOATS:
        narrow = op.result
        op.results = [Value(f"{narrow.name}_exact", replace(narrow.type, element="f32"), op)]
        after.append(_cast("arith.truncf", op.result, narrow, op))
    return [*before, op, *after]


def _rewritten(op: Op, same: dict[Value, Value]) -> list[Op]:
    op.operands = [same.get(operand, operand) for operand in op.operands]
    for block in op.blocks:
        block.ops = [new for old in block.ops for new in _rewritten(old, same)]
    if op.name == "tt.reshape" and op.result.type == op.operands[0].type:
        same[op.result] = op.operands[0]
        return []
    if op.name in _FLOAT_CASTS:
        if "rtz" in op.text:
            raise op.unsupported("rounding toward zero")
        source, result = op.operands[0].type.element, op.result.type.element
        if "f32" in (source, result):
            op.name = "arith.extf" if source in NARROW_FLOATS or result == "f64" else "arith.truncf"
            return [op]
        op.name = "arith.extf"
        return _through_float32(op)
    return _through_float32(op) if op.name.startswith(_FLOAT_ARITHMETIC) else [op]


def rewrite(kernel: Op) -> None:
    """Drop reshapes that change nothing, and do all narrow-float arithmetic in float32."""
    _rewritten(kernel, {})
