"""Rewrites the bodies of reductions and scans, so that their order and length do no harm."""

from __future__ import annotations

import re
from dataclasses import replace

from flagops.lowering.ir import NARROW_FLOATS, Op, Type, Value

_TRUTH = Type("i1")


def _made(ops: list[Op], name: str, type_: Type, *operands: Value, text: str = "") -> Value:
    """The result of a new op at the end of `ops`."""
    ops.append(op := Op(name, list(operands), text))
    op.results = [Value(f"combined_{len(ops)}", type_, op)]
    return op.result


def _is_tritons_arg_extreme(reduce: Op) -> bool:
    """A body from Triton's library has no source line of its own."""
    (body,) = reduce.blocks
    steps = " ".join(op.keyword[-2:] if "cmp" in op.name else op.name[6:] for op in body.ops[:-1])
    has_form = re.fullmatch("(eq lt andi [gl]t ori|[gl]t) (select|m...i) select", steps)
    is_inlined = all(op.location in ("", reduce.location) for op in body.ops)
    return bool(has_form) and is_inlined and body.ops[-2].operands[1:] == body.arguments[1::2]


def settle_arg_extreme(reduce: Op) -> None:
    """Triton's own argmax and argmin give whatever the order makes of a NaN, or of a "fast" tie.

    As in its interpreter, NaN now ranks with the worst infinity, and the first of equals wins.
    """
    (body,) = reduce.blocks
    if not _is_tritons_arg_extreme(reduce):
        return
    a, a_index, b, b_index = body.arguments
    test = [op for op in body.ops if "cmp" in op.name][-1]
    ops: list[Op] = []
    keys, is_float = [a, b], test.name == "arith.cmpf"
    pick, worst = ("arith.maxnumf", "-inf") if "gt" in test.keyword else ("arith.minnumf", "inf")
    if is_float:
        bound = _made(ops, "arith.constant", a.type, text=worst)
        keys = [_made(ops, pick, a.type, key, bound) for key in keys]
    equal = _made(ops, test.name, _TRUTH, *keys, text="oeq" if is_float else "eq")
    earlier = _made(ops, "arith.cmpi", _TRUTH, a_index, b_index, text="slt")
    better = _made(ops, test.name, _TRUTH, *keys, text=test.keyword)
    wins = _made(ops, "arith.ori", _TRUTH, better, _made(ops, "arith.andi", _TRUTH, equal, earlier))
    value = _made(ops, *((pick, a.type) if is_float else ("arith.select", a.type, wins)), a, b)
    index = _made(ops, "arith.select", a_index.type, wins, a_index, b_index)
    body.ops = [*ops, replace(body.ops[-1], operands=[value, index])]


def keep_totals_wide(op: Op) -> None:
    """Makes a body take and give float32 for narrow floats. In bfloat16, 256 + 1 is 256.

    Its arithmetic is in float32 already, between conversions. Those are bypassed.
    """
    (body,) = op.blocks
    ops: list[Op] = []
    unrounded: dict[Value, Value] = {}
    same: dict[Value, Value] = {}

    def wide(value: Value) -> Value:
        if value.type.element not in NARROW_FLOATS:
            return value
        return unrounded.get(value) or _made(ops, "arith.extf", Type("f32"), value)

    for place, argument in enumerate(body.arguments):
        if argument.type.element in NARROW_FLOATS:
            body.arguments[place] = unrounded[argument] = Value(argument.name, Type("f32"))
            argument.op = Op("arith.truncf", [unrounded[argument]], results=[argument])
            ops.append(argument.op)
    if not unrounded:
        return
    for own in body.ops:
        own.operands = [same.get(operand, operand) for operand in own.operands]
        ops.append(own)
        if own.name == "arith.extf" and own.operands[0] in unrounded:
            same[own.result] = unrounded[own.operands[0]]
        elif own.name == "arith.truncf" and own.result.type.element in NARROW_FLOATS:
            unrounded[own.result] = own.operands[0]
        elif own.name == "arith.select" and own.result.type.element in NARROW_FLOATS:
            unrounded[own.result] = _made(ops, own.name, Type("f32"), *map(wide, own.operands))
    last = ops.pop()
    last.operands = list(map(wide, last.operands))
    body.ops, used = [last], set(last.operands)
    for own in reversed(ops):
        if not own.results or used.intersection(own.results):
            body.ops.insert(0, own)
            used.update(own.operands)
