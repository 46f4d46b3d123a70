"""Rewrites that keep addresses visibly contiguous in kernels that were written for a GPU."""

from __future__ import annotations

from dataclasses import replace

from flagops.lowering.ir import Op, Type, Value

_SUMS = ("tt.addptr", "arith.addi")
_CASTS = ("arith.extf", "arith.truncf", "arith.extsi", "arith.sitofp")
_BITCASTS = ("arith.bitcast", "tt.bitcast")
_DEEPEST = 32


class _NewOps(list[Op]):
    """New ops, at the place of an old one."""

    def __init__(self, beside: Op) -> None:
        self._location = beside.location

    def make(self, name: str, result: Value, *operands: Value, text: str = "") -> Value:
        result.op = Op(name, list(operands), text, self._location, results=[result])
        self.append(result.op)
        return result


def _uniform_additions(tile: Value, following: Value) -> list[Op]:
    """The splats and constants whose sum `following` exceeds `tile` by, if that is all it is."""
    amounts = []
    while following is not tile:
        if not following.op or following.op.name not in _SUMS:
            return []
        following, amount = following.op.operands
        if not amount.op or amount.op.name not in ("tt.splat", "arith.constant"):
            return []
        amounts.append(amount.op)
    return amounts


def with_carried_offsets(loop: Op) -> list[Op]:
    """A tile that a loop advances as a whole becomes its start plus a scalar that is carried."""
    block, before, after = loop.blocks[0], _NewOps(loop), _NewOps(loop)
    head, tail, closing = _NewOps(loop), _NewOps(loop), block.ops[-1]
    for n, tile in enumerate(block.arguments[1:]):
        if not (tile.type.shape and (amounts := _uniform_additions(tile, closing.operands[n]))):
            continue
        is_pointer, start, final = tile.type.element == "ptr", loop.operands[3 + n], loop.results[n]
        scalar = Type("i64" if is_pointer else tile.type.element)
        zero, offset, total = (Value(f"{tile.name}_{x}", scalar) for x in ("0", "offset", "total"))
        loop.operands[3 + n] = before.make("arith.constant", zero, text="0")
        block.arguments[1 + n], loop.results[n], total.op = offset, total, loop
        for steps, moved, result in ((head, offset, tile), (after, total, final)):
            spread = Value(f"{moved.name}s", replace(scalar, shape=tile.type.shape))
            steps.make(_SUMS[not is_pointer], result, start, steps.make("tt.splat", spread, moved))
        for k, amount in enumerate(amounts):
            name = f"{offset.name}{k}"
            own = Value(f"{name}_by", Type(amount.result.type.element))
            is_splat = amount.name == "tt.splat"
            by = amount.operands[0] if is_splat else tail.make(amount.name, own, text=amount.text)
            if by.type != scalar:
                by = tail.make("arith.extsi", Value(f"{name}_wide", scalar), by)
            offset = tail.make("arith.addi", Value(name, scalar), offset, by)
        closing.operands[n] = offset
    block.ops = [*head, *block.ops[:-1], *tail, closing]
    return [*before, loop, *after]


def _adjacent_axes(value: Value, depth: int = 0) -> set[int]:
    """A guess at the axes along which `value` counts in ones, or was read from adjacent memory."""
    op = value.op
    if op is None or not value.type.shape or depth > _DEEPEST:
        return set()
    if op.name == "tt.make_range":
        return {0}
    if op.name in _SUMS:
        return set().union(*(_adjacent_axes(x, depth + 2) for x in op.operands))
    if op.name == "tt.expand_dims":
        return {a + (a >= op.integer("axis")) for a in _adjacent_axes(op.operands[0], depth + 1)}
    if op.name in (*_CASTS, *_BITCASTS, "tt.broadcast", "tt.load", "arith.remsi", "arith.mulf"):
        return _adjacent_axes(op.operands[0], depth + 1)
    return set()


def reading_along_memory(dot: Op) -> list[Op]:
    """A factor whose columns are contiguous is read as its transpose, which the dot turns back."""
    steps = _NewOps(dot)
    for side, factor in enumerate(dot.operands[:2]):
        shape = factor.type.shape
        if len(shape) == 2 and min(shape) >= 16 and _adjacent_axes(factor) == {0}:
            name, order = f"{dot.result.name}_factor{side}", "array<i32: 1, 0>"
            turned = Value(f"{name}_turned", replace(factor.type, shape=shape[::-1]))
            steps.make("tt.trans", turned, factor, text=order)
            back = Value(name, factor.type)
            dot.operands[side] = steps.make("tt.trans", back, turned, text=order)
    return steps
