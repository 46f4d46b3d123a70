"""Products on the CPU's dot instructions, which read packed weights and rows where they lie."""

from __future__ import annotations

from dataclasses import replace

from flagops.lowering import runs
from flagops.lowering.emit.forms import LANE, Affine, Buffer, byte_size, c_type
from flagops.lowering.emit.loops import Row, Writer
from flagops.lowering.ir import Op, Type, Value
from flagops.lowering.layout import PER_WORD, STRIP, is_packed

_FEW_ROWS = 8  # for more, narrow weights are widened beforehand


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
    is_shared = spread.type.size == spread.type.shape[-1] == value.type.shape[-1]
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


def _depth(writer: Writer, name: str, *matrices: Value) -> None:
    """Sets `name` to the whole words beyond which all the matrices' rows hold zeros."""
    depth, per_word = matrices[0].type.shape[1], PER_WORD[matrices[0].type.element]
    writer.line(f"i64 {name} = 0;")
    for matrix in matrices:
        _, mask = _plain_load(writer, matrix)
        for row in writer.each_row((1, depth)):
            limit = row.limit(mask, ("0", LANE)) or depth
            writer.line(f"{name} = MAX({name}, ({limit} + {per_word - 1}) & -{per_word});")


def _locate(writer: Writer, matrix: Value, name: str, length: str, stride: str = "") -> Buffer:
    """Sets `name` to where a loaded matrix lies, and `name_fits` if it can be read there.

    Its rows must have `length` elements. They are adjacent, or else evenly apart by what `stride`
    is set to. Returns the room for a copy.
    """
    apart = stride or f"{length} * {byte_size(matrix.type.element)}"
    writer.line(f"i64 {name} = 0, {name}_fits = 1;")
    for row in writer.each_row(matrix.type.shape, unrolled=bool(stride)):
        if span := _span(row, *_plain_load(writer, matrix)):
            (start, count), index = span, row.index[0]
            writer.line(f"if ({index} == 0) {name} = {start};")
            if stride:
                writer.line(f"if ({index} == 1) {stride} = {start} - {name};")
            differs = f"{start} != {name} + {index} * {apart} || {count} != {length}"
            writer.line(f"if ({differs}) {name}_fits = 0;")
        else:
            writer.line(f"{name}_fits = 0;")
    return writer.buffer(writer.fresh("copy"), matrix.type)


def _strips(writer: Writer, strips: Value, name: str) -> None:
    """Sets their address and stride. Unless they end with the left factor, all the depth counts."""
    length, size = strips.type.shape[1], byte_size(strips.type.element)
    writer.line(f"i64 {name}_stride = 0;")
    copy = _locate(writer, strips, name, f"{name}_depth * {STRIP}", f"{name}_stride")
    with writer.braces(f"if (!{name}_fits)"):
        writer.line(f"{name} = (i64){copy.address}, {name}_stride = {length * size};")
        writer.line(f"{name}_depth = {length // STRIP};")
        writer.fill(copy, strips)


def _bytes(writer: Writer, matrix: Value) -> str:
    """The address of a dense matrix of int8: where it lies, if it is loaded from one."""
    name = writer.fresh("bytes")
    copy = _locate(writer, matrix, name, str(matrix.type.shape[1]))
    with writer.braces(f"if (!{name}_fits)"):
        writer.line(f"{name} = (i64){copy.address};")
        writer.fill(copy, matrix)
    return name


def _rows(writer: Writer, matrix: Value, name: str, depth: str) -> None:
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


def streamed_rows(writer: Writer, op: Op) -> Value | None:
    """The right factor's transpose, if its rows and the left factor's can be read in place."""
    left, right, _ = op.operands
    turning = writer.pending(right, "tt.trans")
    if not turning or len(right.type.shape) != 2 or left.type.element not in PER_WORD:
        return None
    if left.type.element != right.type.element:
        return None
    rows, inside = turning.operands[0], writer.schedule.loops
    loads = [_plain_load(writer, x)[0] for x in (left, rows)]
    is_streamed = all(load and inside[load] == inside[op] for load in loads)
    return rows if is_streamed and min(right.type.shape) >= 64 else None


def dot(writer: Writer, op: Op, start: str, result: Buffer) -> None:
    """The right factor is packed, has streamed rows, or is a matrix of int8."""
    left, right, _ = op.operands
    (rows, depth), columns = left.type.shape, op.result.type.shape[1]
    a, b, form, turned = writer.fresh("left"), writer.fresh("right"), left.type.element, "0, 0"
    words = Type("i32", (depth // PER_WORD[form], columns))
    is_e4m3 = False
    if is_packed(op):
        _depth(writer, f"{b}_depth", left)
        _strips(writer, right, b)
        is_e4m3 = right.type.element == "f8E4M3FN"
        if right.type.element != form and rows > _FEW_ROWS:
            is_e4m3 = False
            wide = writer.buffer(writer.fresh("wide"), replace(right.type, element=form)).address
            stride = right.type.shape[1] * byte_size(form)
            sizes = f"{columns // STRIP}, {b}_depth"
            writer.line(
                f"widen_strips(FORMAT_{form}, {sizes}, {b}, {b}_stride, (i64){wide}, {stride});"
            )
            writer.line(f"{b} = (i64){wide}, {b}_stride = {stride};")
    else:
        packed = writer.buffer(writer.fresh("packed"), words).address
        writer.line(f"i64 {b} = (i64){packed}, {b}_stride = {words.shape[0] * STRIP * 4};")
        if source := streamed_rows(writer, op):
            _depth(writer, f"{b}_depth", left, source)
            _rows(writer, source, f"{b}_rows", f"{b}_depth")
            turned = f"1, {b}_rows"
        else:
            writer.line(f"i64 {b}_depth = {depth};")
            writer.line(f"pack_bytes({depth}, {columns}, {writer.dense(right).address}, {packed});")
    _rows(writer, left, a, f"{b}_depth")
    room = writer.buffer(writer.fresh("room"), Type("i32", (rows, depth + 64)))
    sizes = f"{rows}, {columns}, {depth}, {a}_live, {b}_depth"
    places = f"{a}, {b}, {b}_stride, {turned}, {start}, {result.address}, {room.address}"
    writer.line(f"packed_dot(FORMAT_{form}, {is_e4m3:d}, {sizes}, {places});")


def _is_spent(writer: Writer, total: Value, op: Op) -> bool:
    """Whether nothing else reads this buffer: a loop carries it, or the step before made it."""
    loops = writer.schedule.loops[op]
    if not loops or writer.schedule.sinks[total] != {op}:
        return False
    if total.op and total.op.name == runs.NAME:
        return writer.schedule.loops[total.op] == loops
    return loops[-1].name == "scf.for" and total in loops[-1].blocks[0].arguments


def _run_call(sizes: str, fields: dict[str, str]) -> str:
    named = ", ".join(f".{name} = {value}" for name, value in fields.items())
    return f"run_dot(&(Run){{{sizes}, {named}}});"


def _run_function(writer: Writer, sizes: str, words: list[str], tiles: list[str]) -> str:
    """Its name. Apart from the kernel, GCC finds registers for a block's sums more surely."""
    heads = [f"i64 {x}" for x in words]
    heads += [f"void *{x}" if x in ("total", "result") else f"void *restrict {x}" for x in tiles]
    given = "".join(f"if (!{x}) __builtin_unreachable();\n    " for x in tiles)
    call = _run_call(sizes, {x: x for x in words + tiles})
    text = f"({', '.join(heads)}) {{\n    {given}{call}\n}}"
    return writer.functions.setdefault(text, f"run_dot{len(writer.functions)}")


def run_dot(writer: Writer, op: Op) -> None:
    parts, (rows, columns) = runs.parts_of(op), op.result.type.shape
    is_spent, depth = _is_spent(writer, parts["total"], op), parts["left"].type.shape[1]
    result = (
        writer.homes[parts["total"]] if is_spent else writer.buffer(op.result.name, op.result.type)
    )
    assert isinstance(result, Buffer)
    terms = [name for name in ("left", "high") if name in parts]
    with writer.braces():
        codes = writer.fresh("codes")
        writer.line(f"i64 {codes}_depth = {depth};")
        _strips(writer, parts.pop("codes"), codes)
        words = {"codes": codes, "stride": f"{codes}_stride"}
        words |= {name: _bytes(writer, parts.pop(name)) for name in terms}
        tiles = {name: writer.dense(part).address for name, part in parts.items()}
        room = Type("i32", (len(terms) * (rows * depth + 64) + columns,))
        tiles["room"] = writer.buffer(writer.fresh("room"), room).address
        tiles["result"] = result.address
        sizes = f"FORMAT_{op.keyword}, {len(terms)}, {rows}, {columns}, {depth}"
        if rows <= 2:  # a call would cost too much of such a step
            writer.line(_run_call(sizes, words | tiles))
        else:
            name = _run_function(writer, sizes, list(words), list(tiles))
            writer.line(f"{name}({', '.join((words | tiles).values())});")
    writer.homes[op.result] = result
