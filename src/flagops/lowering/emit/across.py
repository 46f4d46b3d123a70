"""Operations that combine or rearrange a tile's elements: reductions, scans, dots and reshapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from flagops.lowering.emit import compress, elementwise
from flagops.lowering.emit.forms import Buffer, Scalar, c_type
from flagops.lowering.emit.loops import LONG_ROW, Row, Writer
from flagops.lowering.ir import Block, Op, Type, Value

_PASSING_NAN = {"arith.maxnumf": "maxnum_total", "arith.minnumf": "minnum_total"}
_IDENTITIES = {
    **dict.fromkeys(("arith.addi", "arith.addf", "arith.ori", "arith.xori", "arith.maxui"), "0"),
    **{"arith.muli": "1", "arith.mulf": "1", "arith.andi": "-1", "arith.minui": "-1"},
    **{"arith.maxnumf": "NO_TOTAL(-INFINITE)", "arith.minnumf": "NO_TOTAL(INFINITE)"},
    **{"arith.maximumf": "-INFINITE", "arith.minimumf": "INFINITE"},
    **{"arith.maxsi": "INT{bits}_MIN", "arith.minsi": "INT{bits}_MAX"},
}


def _simple_combiner(op: Op) -> Op | None:
    """The body of a reduction or scan, if it is one commutative op of the two arguments."""
    block = op.blocks[0]
    first = block.ops[0]
    simple = len(block.ops) == 2 and set(first.operands) == set(block.arguments)
    return first if simple and first.name in _IDENTITIES else None


def result_buffers(writer: Writer, op: Op) -> list[Buffer]:
    buffers = [writer.destinations.get(x) or writer.buffer(x.name, x.type) for x in op.results]
    for result, buffer in zip(op.results, buffers, strict=True):
        writer.homes[result] = buffer if result.type.shape else Scalar(f"{result.name}[0]")
    return buffers


def _evaluated(row: Row, block: Block) -> list[Value]:
    """A combiner's results. Its ops go in order, so that a long one needs no deep recursion."""
    for op in block.ops[:-1]:
        if len(op.results) != 1 or op.blocks:
            raise op.unsupported("in a combiner")
        row.form(op.result)
    return block.ops[-1].operands


def _by_vectors(writer: Writer, op: Op) -> None:
    """A reduction with any body along a long row. Neighbours pair up, so it need not commute."""
    block, (*rows, length) = op.blocks[0], op.operands[0].type.shape
    sources, buffers = list(map(writer.dense, op.operands)), result_buffers(writer, op)
    elements = [c_type(operand.type.element) for operand in op.operands]
    halves = [
        writer.buffer(writer.fresh("half"), Type(x, (length // 2,))).address for x in elements
    ]

    def pair_up(first: str, second: str, to: str) -> None:
        """Each operand's vectors lie at these offsets from its `_items` and its half."""
        row = Row(writer)
        parts = itertools.product(("EVEN", "ODD"), zip(elements, halves, strict=True))
        for argument, (lanes, (x, half)) in zip(block.arguments, parts, strict=True):
            both = f"AT({x}, {half}_items + {first}), AT({x}, {half}_items + {second})"
            row.bind(argument, row.temporary(x, f"SHUFFLE({both}, {lanes})"))
        results = zip(elements, halves, list(map(row.vector, _evaluated(row, block))), strict=True)
        writer.line(*row.body, *(f"AT({x}, {half} + {to}) = {new};" for x, half, new in results))

    with writer.each_index(tuple(rows)) as outer:
        for x, half, source in zip(elements, halves, sources, strict=True):
            writer.line(f"const {x} *{half}_items = {source.at((*outer, '0'))};")
        with writer.braces(f"for (i32 pairs = {length // 2}; pairs >= LANES; pairs /= 2)"):
            with writer.braces("for (i32 j = 0; j < pairs; j += LANES)"):
                pair_up("2 * j", "2 * j + LANES", "j")
            writer.line(*(f"{half}_items = {half};" for half in halves))
        with writer.braces("for (i32 pairs = LANES / 2; pairs; pairs /= 2)"):
            pair_up("0", "0", "0")
        for buffer, half in zip(buffers, halves, strict=True):
            writer.line(f"*({buffer.at(outer or ('0',))}) = {half}[0];")


def _one_by_one(writer: Writer, op: Op) -> None:
    """A reduction or scan with any body, an element at a time."""
    block, axis, shape = op.blocks[0], op.integer("axis"), op.operands[0].type.shape
    buffers = result_buffers(writer, op)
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
            combined = list(map(row.scalar, _evaluated(row, block)))
            index = row.index if op.name == "tt.scan" else outer or ("0",)
            for buffer, new, item in zip(buffers, combined, items, strict=True):
                writer.line(f"*({buffer.at(index)}) = {step} ? {new} : {item};")
            for total, buffer in zip(totals, buffers, strict=True):
                writer.line(f"{total.name} = *({buffer.at(index)});")


def reduce(writer: Writer, op: Op) -> None:
    combiner = _simple_combiner(op)
    if combiner is None:
        shape = op.operands[0].type.shape
        is_long = op.integer("axis") == len(shape) - 1 and shape[-1] >= 32
        return (_by_vectors if is_long else _one_by_one)(writer, op)
    (source,), (buffer,) = op.operands, result_buffers(writer, op)
    element, axis = c_type(source.type.element), op.integer("axis")
    identity = f"splat_{element}({_IDENTITIES[combiner.name].format(bits=element[1:])})"

    def combine(a: str, b: str) -> str:
        if combiner.name in _PASSING_NAN and element == "f32":
            return f"{_PASSING_NAN[combiner.name]}({a}, {b})"
        return elementwise.RULES[combiner.name](combiner, [a, b], True)

    if axis < len(source.type.shape) - 1:
        writer.line(f"for (i32 j = 0; j < {op.result.type.size}; j += LANES)")
        writer.line(f"    AT({element}, {buffer.address} + j) = {identity};")
    for row in writer.each_row(source.type.shape):
        place = buffer.at(row.index[:axis] + row.index[axis + 1 :] or ("0",))
        # Exponentials take long enough to hide the fetching of the next tile.
        row.reads_ahead = row.length >= LONG_ROW and bool(writer.pending(source, "math.exp"))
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
    if not compress.absorbs(writer, op):
        write_scan(writer, op)


def write_scan(writer: Writer, op: Op) -> None:
    combiner, source = _simple_combiner(op), op.operands[0]
    element = source.type.element
    running_sum = combiner and combiner.name.startswith("arith.add") and element in ("i32", "f32")
    if not running_sum or op.integer("axis") < len(source.type.shape) - 1 or "true" in op.text:
        return _one_by_one(writer, op)
    (buffer,) = result_buffers(writer, op)
    for row in writer.each_row(source.type.shape):
        writer.line(f"{element} carry = 0;")
        sums = row.temporary(element, f"running_sum_{element}({row.vector(source)})").code
        row.body.append(f"AT({element}, {buffer.at(row.index)}) = {sums} + carry;")
        row.body.append(f"carry += {sums}[LANES - 1];")
        row.sweep()


def _as_index(row: Row, value: Value) -> str:
    """The IR does not say which integers are unsigned, but no valid index is negative."""
    element, code = value.type.element, row.scalar(value)
    return f"({code} & 1)" if element == "i1" else f"((u{element[1:]}){code})"


def histogram(writer: Writer, op: Op) -> None:
    (bins,), (buffer,) = op.result.type.shape, result_buffers(writer, op)
    writer.line(f"for (i32 j = 0; j < {bins}; j++) *({buffer.at(('j',))}) = 0;")
    with writer.each_element(op.operands[0].type.shape) as row:
        value, mask = _as_index(row, op.operands[0]), map(row.scalar, op.operands[1:])
        counted = " && ".join([f"{value} < {bins}", *mask])
        writer.line(f"if ({counted}) ++*({buffer.at((value,))});")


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
    (buffer,) = result_buffers(writer, op)
    for row in writer.each_row(shape or (1,)):
        pair = ", ".join(row.temporary(element, row.vector(half)).code for half in op.operands)
        place = buffer.at((*row.index, "0")) if shape else buffer.address
        row.body.append(f"AT({element}, {place}) = SHUFFLE({pair}, ZIP_LOW);")
        row.body.append(f"AT({element}, {place} + LANES) = SHUFFLE({pair}, ZIP_HIGH);")
        row.sweep()


def gather(writer: Writer, op: Op) -> None:
    (source, indices), axis = op.operands, op.integer("axis")
    held, (buffer,) = writer.dense(source), result_buffers(writer, op)
    with writer.each_element(indices.type.shape) as row:
        # An index past the end gives some value of the tile, and never leaves it.
        chosen = f"({_as_index(row, indices)} & {source.type.shape[axis] - 1})"
        place = held.at((*row.index[:axis], chosen, *row.index[axis + 1 :]))
        writer.line(f"*({buffer.at(row.index)}) = *({place});")


def cat(writer: Writer, op: Op) -> None:
    (buffer,), start = result_buffers(writer, op), 0
    for part in op.operands:
        writer.fill(Buffer.dense(f"{buffer.address} + {start}", part.type.shape), part)
        start += part.type.size
