"""Matrix products. Those of floats narrower than 64 bits are taken in float32."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from flagops.lowering import LoweringError
from flagops.lowering.emit import packed
from flagops.lowering.emit.across import result_buffers
from flagops.lowering.emit.forms import Affine, Buffer, byte_size, c_type
from flagops.lowering.emit.loops import Writer
from flagops.lowering.ir import NARROW_FLOATS, Op, Type, Value, walk
from flagops.lowering.layout import is_packed

_THIN_ROWS = 8
_TURNED_ROWS = 64  # with more, a column of the left factor falls in too few cache sets


def _untransposed(value: Value) -> Value | None:
    """The matrix that `value` is the transpose of."""
    is_turned = value.op and value.op.name == "tt.trans" and len(value.type.shape) == 2
    return value.op.operands[0] if value.op and is_turned else None


def _float32(writer: Writer, op: Op, value: Value) -> str:
    element = value.type.element
    if (source := _untransposed(value)) and min(source.type.shape) >= 16:
        (rows, columns), held = source.type.shape, _float32(writer, op, source)
        turned = writer.buffer(writer.fresh("turned"), replace(value.type, element="f32")).address
        writer.line(f"transpose({rows}, {columns}, {held}, {turned});")
        return turned
    if element == "f32":
        return writer.dense(value).address
    if element not in NARROW_FLOATS:
        raise op.unsupported(f"on {element}")
    buffer = writer.buffer(writer.fresh("operand"), replace(value.type, element="f32"))
    return writer.fill(buffer, value, convert=f"from_{element}").address


def _stored(writer: Writer, op: Op) -> Value:
    """The rows that a thin dot reads: its right factor before any transposing and widening."""
    matrix = _untransposed(op.operands[1]) or op.operands[1]
    if widening := writer.pending(matrix, "arith.extf"):
        return widening.operands[0]
    if (widening := writer.pending(matrix, "arith.sitofp")) and matrix.type.element == "f32":
        return widening.operands[0] if widening.operands[0].type.element == "i8" else matrix
    return matrix


def _row_addresses(writer: Writer, matrices: list[Value]) -> list[str]:
    """Each row's address, in matrices of one type. Rows that are whole in memory are not copied."""
    (count, length), element = (type_ := matrices[0].type).shape, type_.element
    if element not in ("f32", "i8", *NARROW_FLOATS):
        raise LoweringError(f"the CPU lowering does not support tt.dot on {element}")
    names = [writer.fresh("rows") for _ in matrices]
    copies = [writer.buffer(writer.fresh("copies"), type_) for _ in matrices]
    writer.line(*(f"i64 {name}[{count} + AHEAD];" for name in names))
    for row in writer.each_row(type_.shape):
        index, tests, in_place = row.index[0], [], []
        for name, matrix in zip(names, matrices, strict=True):
            if load := writer.pending(matrix, "tt.load"):
                address, limit = row.form(load.operands[0]), row.limit((*load.operands, None)[1])
                if isinstance(address, Affine) and limit:
                    tests.append(f"{limit} == {length} && {address.step} == {byte_size(element)}")
                    in_place.append(f"{name}[{index}] = {address.base};")
        if len(tests) == len(matrices):
            with writer.braces(f"if ({' && '.join(tests)})"):
                writer.line(*in_place, "continue;")
        for name, matrix, copy in zip(names, matrices, copies, strict=True):
            writer.line(f"{name}[{index}] = (i64)({copy.at((index, '0'))});")
            row.body.append(f"AT({c_type(element)}, {copy.at(row.index)}) = {row.vector(matrix)};")
        row.sweep()
    for name in names:
        writer.line(f"for (i32 n = 0; n < AHEAD; n++) {name}[{count} + n] = {name}[{count - 1}];")
    return names


def _wide_dot(writer: Writer, op: Op, result: Buffer) -> None:
    """Of float64, or of integers in a batch or a small tile."""
    (*batch, rows, depth), element = op.operands[0].type.shape, op.result.type.element
    left, right = map(writer.dense, op.operands[:2])
    with writer.each_index((*batch, rows, depth)) as (*outer, i, k):
        writer.line(f"{element} factor = *({left.at((*outer, i, k))});", "#pragma GCC ivdep")
        with writer.braces(f"for (i32 j = 0; j < {op.result.type.shape[-1]}; j++)"):
            total, other = result.at((*outer, i, "j")), right.at((*outer, k, "j"))
            writer.line(f"*({total}) += factor * *({other});")


def _is_matrix(op: Op) -> bool:
    return len(op.result.type.shape) == 2 and min(op.operands[1].type.shape) >= 16


def _is_thin(op: Op) -> bool:
    return _is_matrix(op) and op.result.type.shape[0] <= _THIN_ROWS


def _may_pair(op: Op) -> bool:
    """Whether it suits the CPU's own bfloat16 product, which takes two steps of depth at once."""
    a, b, _ = op.operands
    return _is_matrix(op) and b.type.shape[0] >= 32 and a.type.element == b.type.element == "bf16"


def _turned_left(op: Op) -> Value | None:
    """The left factor's transpose, if it is read as that. Its elements are taken one by one."""
    rows = op.result.type.shape[-2]
    return _untransposed(op.operands[0]) if 16 <= rows <= _TURNED_ROWS else None


def _in_pairs(writer: Writer, matrix: Value, is_left: bool) -> str:
    """With two steps of the depth in each 32 bits. But for a left factor, the depth runs down."""
    if is_left:
        return f"(f32 *)({writer.dense(matrix).address})"
    (depth, columns), turned = matrix.type.shape, _untransposed(matrix)
    pairs = writer.buffer(writer.fresh("pairs"), Type("f32", (depth // 2, columns))).address
    held = writer.dense(turned or matrix).address
    if turned:
        writer.line(f"transpose({columns}, {depth // 2}, (f32 *)({held}), {pairs});")
    else:
        writer.line(f"pair_rows({depth}, {columns}, {held}, {pairs});")
    return pairs


def _factor(writer: Writer, op: Op, side: int) -> str:
    """The address of a factor in the form that `dot` of tiles.h reads."""
    turned = None if side else _turned_left(op)
    matrix = turned or op.operands[side]
    if not _may_pair(op):
        return _float32(writer, op, matrix)
    name = writer.fresh("factor")
    writer.line("#if NATIVE_BF16")
    writer.line(f"const f32 *{name} = {_in_pairs(writer, matrix, not side and not turned)};")
    writer.line("#else")
    writer.line(f"const f32 *{name} = {_float32(writer, op, matrix)};")
    writer.line("#endif")
    return name


def prepare_factors(writer: Writer, loop: Op) -> None:
    """Before a loop, converts and transposes the factors that are the same on every trip."""
    inside = list(walk(loop))
    varying = {x for op in (loop, *inside) for block in op.blocks for x in block.arguments}
    varying.update(result for op in inside for result in op.results)
    for op in inside:
        is_own_dot = op.name == "tt.dot" and writer.schedule.loops[op][-1] is loop
        if is_own_dot and op.result.type.element == "f32" and not (is_packed(op) or _is_thin(op)):
            for side, factor in enumerate(op.operands[:2]):
                if (_untransposed(factor) or factor) not in varying:
                    writer.factors[op, side] = _factor(writer, op, side)


def _start(writer: Writer, op: Op, result: Buffer) -> str:
    """The address of the sums so far, or null for zeros."""
    start = op.operands[2]
    constant = writer.pending(start, "arith.constant")
    is_zero = constant and re.search(r"dense<0(\.0+e\+00)?>", constant.text)
    if is_zero and len(start.type.shape) == 2:
        return "0"
    if isinstance(writer.homes.get(start), Buffer):
        return writer.dense(start).address
    return writer.fill(result, start).address


def _full_dot(writer: Writer, op: Op, result: Buffer) -> None:
    (*batch, rows, depth), columns = op.operands[0].type.shape, op.result.type.shape[-1]
    first = _start(writer, op, result)
    factors = [writer.factors.get((op, side)) or _factor(writer, op, side) for side in (0, 1)]
    pairs = "NATIVE_BF16" if _may_pair(op) else "0"
    form = f"{rows}, {columns}, {depth} >> {pairs}, {pairs}, {int(bool(_turned_left(op)))}"
    sizes = (rows * depth, depth * columns, rows * columns, rows * columns)
    with writer.each_index((math.prod(batch),)) as (n,):
        parts = zip((*factors, first, result.address), sizes, strict=True)
        places = (f"{address} + {n} * {size}" if batch else address for address, size in parts)
        writer.line(f"dot({form}, {', '.join(places)});")


def _following(writer: Writer, op: Op) -> Op | None:
    """The next dot, if it is thin too, and its rows are like this one's and already loaded."""
    order, position = writer.schedule.order, writer.schedule.position
    stops = (x for x in order[position[op] + 1 :] if x.name.startswith(("tt.dot", "scf.", "cf.")))
    later = next(stops, None)
    if not (later and later.name == "tt.dot" and _is_thin(later)):
        return None
    load = writer.pending(matrix := _stored(writer, later), "tt.load")
    is_alike = matrix.type == _stored(writer, op).type
    return later if load and position[load] < position[op] and is_alike else None


def _thin_dot(writer: Writer, op: Op, result: Buffer) -> None:
    """A transposed one fetches the rows of the dot that follows, as attention's values."""
    (a, b, start), stored = op.operands, _stored(writer, op)
    (rows, depth), columns, form = a.type.shape, b.type.shape[1], stored.type.element
    name = "fixed_thin_dot" if form == "i8" and re.search(r"= tf32\b", op.text) else "thin_dot"
    right, fetched = writer.factors.pop((op, 1), None), "0"
    if not right and _untransposed(b) and (later := _following(writer, op)):
        right, fetched = _row_addresses(writer, [stored, _stored(writer, later)])
        writer.factors[later, 1] = fetched
    with writer.braces():
        sums, left = writer.fill(result, start).address, _float32(writer, op, a)
        right = right or _row_addresses(writer, [stored])[0]
        if _untransposed(b):
            name, right = f"{name}_transposed", f"{right}, {fetched}"
        writer.line(f"{name}({rows}, {columns}, {depth}, FORMAT_{form}, {left}, {right}, {sums});")


def dot(writer: Writer, op: Op) -> None:
    start, (result,) = op.operands[2], result_buffers(writer, op)
    is_bytes = _is_matrix(op) and op.operands[1].type.element == "i8"
    has_words = is_packed(op) or is_bytes or packed.streamed_rows(writer, op)
    if not has_words and start.type.element == "f32" and _is_thin(op):
        return _thin_dot(writer, op, result)
    with writer.braces():
        if has_words:
            packed.dot(writer, op, _start(writer, op, result), result)
        elif start.type.element != "f32":
            _wide_dot(writer, op, writer.fill(result, start))
        else:
            _full_dot(writer, op, result)


def _decoded(
    writer: Writer, op: Op, side: str, matrix: Value, scale: Value | None, shape: tuple[int, int]
) -> str:
    """A scaled dot's factor, as float32. Scales are [rows or columns, groups along the depth]."""
    form, depth_axis = re.findall(rf"{side} = (\w+)", op.text)[0], int(side == "lhs")
    held, scales = writer.dense(matrix), scale and writer.dense(scale)
    buffer = writer.buffer(writer.fresh("decoded"), Type("f32", shape))
    with writer.each_index(shape) as index:
        bits = f"*({held.at(index)})"
        if form == "e2m1":  # two to a byte, the first in its low half
            axis = int(matrix.type.shape[1] != shape[1])
            halved = tuple(f"{i} / 2" if n == axis else i for n, i in enumerate(index))
            bits = f"*({held.at(halved)}) >> {index[axis]} % 2 * 4"
        code = f"decoded_{form}({bits})"
        if scale and scales:
            group = f"{index[depth_axis]} / {shape[depth_axis] // scale.type.shape[1]}"
            kind = "e8m0" if scale.type.element == "i8" else "e4m3"
            code += f" * decoded_{kind}(*({scales.at((index[1 - depth_axis], group))}))"
        writer.line(f"*({buffer.at(index)}) = {code};")
    return buffer.address


def scaled_dot(writer: Writer, op: Op) -> None:
    if len(op.result.type.shape) != 2:
        raise op.unsupported("on a batch of matrices")
    operands, (result,) = iter(op.operands), result_buffers(writer, op)
    (a, a_scale), (b, b_scale) = (
        (next(operands), next(operands) if " scale " in text else None)
        for text in op.text.split(",")[:2]
    )
    rows, columns = op.result.type.shape
    depth = a.type.size * (2 if "lhs = e2m1" in op.text else 1) // rows
    with writer.braces():
        writer.fill(result, next(operands))
        left = _decoded(writer, op, "lhs", a, a_scale, (rows, depth))
        right = _decoded(writer, op, "rhs", b, b_scale, (depth, columns))
        places = ", ".join([left, right, result.address, result.address])
        writer.line(f"dot({rows}, {columns}, {depth}, 0, 0, {places});")
