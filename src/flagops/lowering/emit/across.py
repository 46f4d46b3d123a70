"""Operations that combine or rearrange a tile's elements: reductions, scans, dots and reshapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from flagops.lowering import LoweringError
from flagops.lowering.emit import elementwise
from flagops.lowering.emit.forms import Affine, Buffer, Scalar, byte_size, c_type
from flagops.lowering.emit.loops import Row, Writer
from flagops.lowering.ir import Op, Value
from flagops.lowering.rewrite import NARROW_FLOATS

_THIN_ROWS = 8
# The total is never NaN, so one instruction does. A row of only NaN gives the identity.
_PASSING_NAN = {"arith.maxnumf": "larger", "arith.minnumf": "smaller"}
_IDENTITIES = {
    **dict.fromkeys(("arith.addi", "arith.addf", "arith.ori", "arith.xori", "arith.maxui"), "0"),
    **{"arith.muli": "1", "arith.mulf": "1", "arith.andi": "-1", "arith.minui": "-1"},
    **{"arith.maxnumf": "-INFINITE", "arith.minnumf": "INFINITE"},
    **{"arith.maximumf": "-INFINITE", "arith.minimumf": "INFINITE"},
    **{"arith.maxsi": "INT{bits}_MIN", "arith.minsi": "INT{bits}_MAX"},
}


def _simple_combiner(op: Op) -> Op | None:
    """The body of a reduction or scan, if it is one commutative op of the two arguments."""
    block = op.blocks[0]
    first = block.ops[0]
    simple = len(block.ops) == 2 and set(first.operands) == set(block.arguments)
    return first if simple and first.name in _IDENTITIES else None


def _result_buffers(writer: Writer, op: Op) -> list[Buffer]:
    buffers = [writer.buffer(result.name, result.type) for result in op.results]
    for result, buffer in zip(op.results, buffers, strict=True):
        writer.homes[result] = buffer if result.type.shape else Scalar(f"{result.name}[0]")
    return buffers


def _one_by_one(writer: Writer, op: Op) -> None:
    """A reduction or scan with any body, an element at a time."""
    block, axis, shape = op.blocks[0], op.integer("axis"), op.operands[0].type.shape
    buffers = _result_buffers(writer, op)
    totals = block.arguments[: len(op.operands)]
    with writer.each_index(shape[:axis] + shape[axis + 1 :]) as outer:
        for argument in block.arguments:
            writer.line(f"{c_type(argument.type.element)} {argument.name} = 0;")
            writer.homes[argument] = Scalar(argument.name)
        with writer.each_index((shape[axis],)) as (step,):
            along = f"({shape[axis] - 1} - {step})" if "reverse = true" in op.text else step
            row = Row(writer, (*outer[:axis], along, *outer[axis:]))
            items = [row.scalar(operand) for operand in op.operands]
            for argument, item in zip(block.arguments[len(totals) :], items, strict=True):
                writer.line(f"{argument.name} = {item};")
            for inner in block.ops[:-1]:  # in order, so that a long body needs no deep recursion
                if len(inner.results) != 1 or inner.blocks:
                    raise inner.unsupported("in a combiner")
                row.form(inner.result)
            combined = [row.scalar(value) for value in block.ops[-1].operands]
            index = row.index if op.name == "tt.scan" else outer or ("0",)
            for buffer, new, item in zip(buffers, combined, items, strict=True):
                writer.line(f"*({buffer.at(index)}) = {step} ? {new} : {item};")
            for total, buffer in zip(totals, buffers, strict=True):
                writer.line(f"{total.name} = *({buffer.at(index)});")


def reduce(writer: Writer, op: Op) -> None:
    combiner = _simple_combiner(op)
    if combiner is None:
        return _one_by_one(writer, op)
    (source,), (buffer,) = op.operands, _result_buffers(writer, op)
    element, axis = c_type(source.type.element), op.integer("axis")
    identity = f"splat_{element}({_IDENTITIES[combiner.name].format(bits=element[1:])})"

    def combine(a: str, b: str) -> str:
        if combiner.name in _PASSING_NAN and element == "f32":
            return f"{_PASSING_NAN[combiner.name]}({b}, {a})"
        return elementwise.RULES[combiner.name](combiner, [a, b], True)

    if axis < len(source.type.shape) - 1:
        writer.line(f"for (i32 j = 0; j < {op.result.type.size}; j += LANES)")
        writer.line(f"    AT({element}, {buffer.address} + j) = {identity};")
    for row in writer.each_row(source.type.shape):
        place = buffer.at(row.index[:axis] + row.index[axis + 1 :] or ("0",))
        item = row.temporary(element, row.vector(source)).code
        if axis == len(source.type.shape) - 1:
            _along_row(row, element, identity, item, combine)
            writer.line(f"*({place}) = total0[0];")
        else:
            total = row.temporary(element, combine(f"AT({element}, {place})", item)).code
            target = f"(i64)({place}), sizeof({element}), {row.tile_lanes}"
            row.body.append(f"store_{element}({target}, {total});")
            row.sweep()


def _along_row(
    row: Row, element: str, identity: str, item: str, combine: Callable[[str, str], str]
) -> None:
    """Leave the row's reduction in the first lane of `total0`."""
    writer = row.writer
    # Taking turns between four totals hides the latency of the combining instruction.
    totals = [f"total{i}" for i in range(4 if row.length > 128 else 1)]
    writer.line(*(f"v_{element} {total} = {identity};" for total in totals))
    newest = row.temporary(element, combine("total0", item)).code
    row.body += [f"{a} = {b};" for a, b in zip(totals, [*totals[1:], newest], strict=True)]
    row.sweep(unroll=len(totals))
    writer.line(*(f"total0 = {combine('total0', total)};" for total in totals[1:]))
    for distance in (d for d in (8, 4, 2, 1) if d < row.length):
        writer.line(f"#if LANES > {distance}")
        with writer.braces():
            writer.line(f"v_{element} partner = SHUFFLE(total0, total0, SWAP_{distance});")
            writer.line(f"total0 = {combine('total0', 'partner')};")
        writer.line("#endif")


def scan(writer: Writer, op: Op) -> None:
    combiner, source = _simple_combiner(op), op.operands[0]
    element = source.type.element
    running_sum = combiner and combiner.name.startswith("arith.add") and element in ("i32", "f32")
    if not running_sum or op.integer("axis") < len(source.type.shape) - 1 or "true" in op.text:
        return _one_by_one(writer, op)
    (buffer,) = _result_buffers(writer, op)
    for row in writer.each_row(source.type.shape):
        writer.line(f"{element} carry = 0;")
        sums = row.temporary(element, f"running_sum_{element}({row.vector(source)})").code
        row.body.append(f"AT({element}, {buffer.at(row.index)}) = {sums} + carry;")
        row.body.append(f"carry += {sums}[LANES - 1];")
        row.sweep()


def histogram(writer: Writer, op: Op) -> None:
    (bins,), (buffer,) = op.result.type.shape, _result_buffers(writer, op)
    writer.line(f"for (i32 j = 0; j < {bins}; j++) *({buffer.at(('j',))}) = 0;")
    with writer.each_index(op.operands[0].type.shape) as index:
        value, *mask = map(Row(writer, index).scalar, op.operands)
        counted = " && ".join([f"({value}) >= 0", f"({value}) < {bins}", *mask])
        writer.line(f"if ({counted}) ++*({buffer.at((f'({value})',))});")


def _float32(writer: Writer, op: Op, value: Value) -> str:
    element = value.type.element
    if element == "f32":
        return writer.dense(value).address
    if element not in NARROW_FLOATS:
        raise op.unsupported(f"on {element}")
    buffer = writer.buffer(writer.fresh("operand"), replace(value.type, element="f32"))
    return writer.fill(buffer, value, convert=f"from_{element}").address


def _row_addresses(writer: Writer, matrix: Value) -> tuple[str, str]:
    """Each row's address, and their format. A row that is whole in memory is not copied."""
    if widening := writer.pending(matrix, "arith.extf"):
        matrix = widening.operands[0]
    (count, length), element = matrix.type.shape, matrix.type.element
    if element not in ("f32", *NARROW_FLOATS):
        raise LoweringError(f"the CPU lowering does not support tt.dot on {element}")
    name, copies = writer.fresh("rows"), writer.buffer(writer.fresh("copies"), matrix.type)
    writer.line(f"i64 {name}[{count} + AHEAD];")
    for row in writer.each_row(matrix.type.shape):
        index = row.index[0]
        if load := writer.pending(matrix, "tt.load"):
            address, limit = row.form(load.operands[0]), row.limit((*load.operands, None)[1])
            if isinstance(address, Affine) and limit:
                with writer.braces(
                    f"if ({limit} == {length} && {address.step} == {byte_size(element)})"
                ):
                    writer.line(f"{name}[{index}] = {address.base};", "continue;")
        writer.line(f"{name}[{index}] = (i64)({copies.at((index, '0'))});")
        row.body.append(f"AT({c_type(element)}, {copies.at(row.index)}) = {row.vector(matrix)};")
        row.sweep()
    writer.line(f"for (i32 n = 0; n < AHEAD; n++) {name}[{count} + n] = {name}[{count - 1}];")
    return name, f"FORMAT_{element}"


def dot(writer: Writer, op: Op) -> None:
    a, b, start = op.operands
    if len(a.type.shape) != 2 or start.type.element != "f32":
        raise op.unsupported("except on matrices, with a float32 result")
    (rows, depth), columns = a.type.shape, b.type.shape[1]
    (result,) = _result_buffers(writer, op)
    with writer.braces():
        writer.fill(result, start)
        sizes, left = f"{rows}, {columns}, {depth}", _float32(writer, op, a)
        suffix = ""
        if b.op and b.op.name == "tt.trans":
            b, suffix = b.op.operands[0], "_transposed"
        if rows <= _THIN_ROWS and min(columns, depth) >= 16:
            addresses, form = _row_addresses(writer, b)
            writer.line(
                f"thin_dot{suffix}({sizes}, {form}, {left}, {addresses}, {result.address});"
            )
            return
        right = _float32(writer, op, b)
        if suffix:
            right += ", " + writer.buffer("spare", replace(b.type, element="f32")).address
        writer.line(f"dot{suffix}({sizes}, {left}, {right}, {result.address});")


def reshape(writer: Writer, op: Op) -> None:
    address = writer.dense(op.operands[0]).address
    shape = op.result.type.shape
    writer.homes[op.result] = Buffer.dense(address, shape) if shape else Scalar(f"{address}[0]")


def split(writer: Writer, op: Op) -> None:
    pairs = writer.dense(op.operands[0])
    for offset, half in enumerate(op.results):
        view = Buffer(f"{pairs.address} + {offset}", pairs.strides[:-1])
        writer.homes[half] = view if half.type.shape else Scalar(f"(*({view.address}))")


def join(writer: Writer, op: Op) -> None:
    shape, element = op.operands[0].type.shape, c_type(op.result.type.element)
    (buffer,) = _result_buffers(writer, op)
    for row in writer.each_row(shape or (1,)):
        pair = ", ".join(row.temporary(element, row.vector(half)).code for half in op.operands)
        place = buffer.at((*row.index, "0")) if shape else buffer.address
        row.body.append(f"AT({element}, {place}) = SHUFFLE({pair}, ZIP_LOW);")
        row.body.append(f"AT({element}, {place} + LANES) = SHUFFLE({pair}, ZIP_HIGH);")
        row.sweep()
