"""Products on the CPU's dot instructions, which read packed weights and rows where they lie."""

from __future__ import annotations

from dataclasses import replace

from flagops.lowering.emit.forms import LANE, Affine, Buffer, byte_size, c_type
from flagops.lowering.emit.loops import Row, Writer
from flagops.lowering.ir import Op, Type, Value
from flagops.lowering.packing import STEPS


def _nibbles(writer: Writer, flat: Value) -> tuple[Value, str]:
    """The bytes that `flat` holds a half of, and which; or itself and its own format."""
    masking = writer.pending(flat, "arith.andi")
    if not (masking and flat.type.element == "i8" and _constant(masking.operands[1]) == 15):
        return flat, flat.type.element
    source = masking.operands[0]
    if (shift := writer.pending(source, "arith.shrui")) and _constant(shift.operands[1]) == 4:
        return shift.operands[0], "high_nibbles"
    return source, "low_nibbles"


def _constant(value: Value) -> int | None:
    return value.op.constant() if value.op else None


def _plain_load(writer: Writer, value: Value) -> tuple[Op | None, Value | None]:
    """The load and mask of a tile whose rows are masked alike, and filled with zeros."""
    if not (load := writer.pending(value, "tt.load")) or len(load.operands) == 1:
        return load, None
    _, mask, other = (*load.operands, None)[:3]
    assert mask
    spread = mask.op.operands[0] if mask.op and mask.op.name == "tt.broadcast" else mask
    is_zero = not other or (
        other.op and other.op.text.strip() in ("dense<0>", "dense<0.000000e+00>")
    )
    is_shared = spread.type.size == value.type.shape[-1]
    return (load, mask) if is_zero and is_shared else (None, None)


def _span(row: Row, load: Op | None, mask: Value | None) -> tuple[str, str] | None:
    """Where a row lies, and how many of its elements count: -1 if they are not adjacent."""
    if (
        load
        and isinstance(address := row.form(load.operands[0]), Affine)
        and (limit := row.limit(mask))
    ):
        size = byte_size(load.result.type.element)
        return address.base, f"({address.step} == {size} ? MAX({limit}, 0) : -1)"
    return None


def _copy(row: Row, value: Value, to: Buffer) -> None:
    row.body.append(f"AT({c_type(value.type.element)}, {to.at(row.index)}) = {row.vector(value)};")
    row.sweep()


def _right(writer: Writer, flat: Value, left: Value, name: str) -> None:
    """Sets its address and the depth, which ends early only where both factors hold zeros."""
    (_, depth), steps = left.type.shape, STEPS[left.type.element]
    writer.line(f"i64 {name}, {name}_depth = {depth};")
    load, mask = _plain_load(writer, left)
    if load and mask:
        for row in writer.each_row((1, depth)):
            limit = row.limit(mask, ("0", LANE)) or depth
            writer.line(f"{name}_depth = (MAX({limit}, 0) + {steps - 1}) & -{steps};")
    copy = writer.buffer(writer.fresh("copy"), flat.type)
    for row in writer.each_row(flat.type.shape):
        if span := _span(row, *_plain_load(writer, flat)):
            wanted = f"{name}_depth * {flat.type.size // depth}"
            writer.line(f"if ({span[1]} == {wanted}) {name} = {span[0]};", "else")
        with writer.braces():
            writer.line(f"{name} = (i64){copy.address}, {name}_depth = {depth};")
            _copy(row, flat, copy)


def _left(writer: Writer, matrix: Value, name: str, depth: str) -> None:
    """Lists the rows' addresses. One that repeats the row before is noted, and costs no product."""
    copies, count = writer.buffer(writer.fresh("copies"), matrix.type), matrix.type.shape[0]
    writer.line(f"i64 {name}[{count}], {name}_last = 0, {name}_live = 0;")
    for row in writer.each_row(matrix.type.shape):
        index, span = row.index[0], _span(row, *_plain_load(writer, matrix))
        own, live = f"{name}[{index}]", f"{name}_live = {index} + 1"
        last = f"{name}_last = {span[1]} < 0 ? 0 : {span[0]}" if span else f"{name}_last = 0"
        if span:
            repeats = f"{name}_last && {span[0]} == {name}_last && {span[1]} >= 0"
            writer.line(f"if ({repeats}) {own} = {name}[{index} - 1];")
            writer.line(
                f"else if ({span[1]} == {depth}) {own} = {name}_last = {span[0]}, {live};", "else"
            )
        with writer.braces():
            writer.line(f"{own} = (i64)({copies.at((index, '0'))}), {live}, {last};")
            _copy(row, matrix, copies)


def dot(writer: Writer, op: Op, start: str, result: Buffer) -> None:
    """The right factor is flat and packed, or else a matrix of int8."""
    left, right, _ = op.operands
    (rows, depth), columns = left.type.shape, op.result.type.shape[1]
    a, b, form = writer.fresh("left"), writer.fresh("right"), left.type.element
    if len(right.type.shape) == 1:
        flat, form = _nibbles(writer, right)
        _right(writer, flat, left, b)
    else:
        packed = writer.buffer(writer.fresh("packed"), Type("i32", (depth // 4, columns))).address
        writer.line(f"pack_bytes({depth}, {columns}, {writer.dense(right).address}, {packed});")
        writer.line(f"i64 {b} = (i64){packed}, {b}_depth = {depth};")
    _left(writer, left, a, f"{b}_depth")
    room = writer.buffer(
        writer.fresh("room"), replace(left.type, element="i32", shape=(rows, depth + 64))
    )
    sizes = f"{rows}, {columns}, {depth}, {a}_live, {b}_depth"
    places = f"{a}, {b}, {start}, {result.address}, {room.address}"
    writer.line(f"packed_dot(FORMAT_{form}, {sizes}, {places});")
