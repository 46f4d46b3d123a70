"""Stores and atomics, and the checked mode's inspection of every access."""

from __future__ import annotations

import re

from flagops.lowering.emit import across, compress, weave
from flagops.lowering.emit.forms import Affine, byte_size, c_type
from flagops.lowering.emit.loops import LONG_ROW, Row, Writer
from flagops.lowering.ir import NARROW_FLOATS, Op, Value
from flagops.lowering.schedule import load_of

# For each op that touches memory: its kind in checker.c, and which operand is its mask.
_SYNCHRONISES = 3
ACCESSES = {
    **{"tt.load": (0, 1), "tt.store": (1, 2), "tt.atomic_rmw": (2, 2), "tt.atomic_cas": (2, 3)},
    **{"tt.atomic_load": (2, 1), "tt.atomic_store": (2, 2), "tt.atomic_poll": (_SYNCHRONISES, 3)},
}

_UPDATES = {
    **{"exch": "{new}", "add": "{old} + {new}", "fadd": "{old} + {new}"},
    **{"and": "{old} & {new}", "or": "{old} | {new}", "xor": "{old} ^ {new}"},
    **{"max": "MAX({old}, {new})", "min": "MIN({old}, {new})"},
    "umax": "MAX((u{bits}){old}, (u{bits}){new})",
    "umin": "MIN((u{bits}){old}, (u{bits}){new})",
}


def _mask(op: Op) -> Value | None:
    position = ACCESSES[op.name][1]
    return op.operands[position] if len(op.operands) > position else None


def _selected(row: Row, op: Op) -> str:
    mask = _mask(op)
    return row.scalar(mask) if mask else "1"


def _streams(store: Op) -> bool:
    """Whether the kernel says, by `cache_modifier=".cs"`, that this will not be read soon."""
    asks = re.search(r"cache(Modifier|_modifier) = cs\b", store.text)
    return bool(asks) and byte_size(store.operands[1].type.element) <= 4


def _copy(row: Row, store: Op) -> bool:
    """Write a store of a load as a plain copy, if it is one."""
    pointer, value = store.operands[:2]
    if not (load := row.writer.pending(value, "tt.load")):
        return False
    size = byte_size(value.type.element)
    to, source = row.form(pointer), row.form(load.operands[0])
    if not (isinstance(to, Affine) and isinstance(source, Affine)):
        return False
    if _mask(load) not in (None, _mask(store)) or (count := row.limit(_mask(store))) is None:
        return False
    if {to.step, source.step} == {str(size)}:
        places = f"{to.base}, {source.base}"
        row.writer.line(
            f"stream_row({places}, {count} * {size});"
            if _streams(store)
            else f"copy_row({places}, {count} * {size}, {row.length * size});"
        )
    else:
        left, right = (f"*(i{8 * size} *)({x.base} + j * {x.step})" for x in (to, source))
        row.writer.line(
            "#pragma GCC unroll 8", f"for (i64 j = 0; j < {count}; j++) {left} = {right};"
        )
    return True


def _list_busy_vectors(row: Row, store: Op) -> None:
    """List the vectors that have a lane to store, without a branch.

    A branch on a mask that comes from data is mispredicted, and cache misses then cannot overlap.
    """
    row.writer.line(f"i32 busy[{row.length} / LANES + 1], busy_count = 0;")
    lanes = row.lanes(_mask(store))
    row.body += ["busy[busy_count] = j;", f"busy_count += ({lanes}) != 0;"]
    row.sweep(unroll=4)


def _unrounded(row: Row, value: Value) -> Value | None:
    """The float32 that `value` is rounded from, if it is bfloat16 and yet to be computed."""
    rounding = row.writer.pending(value, "arith.truncf")
    is_nearest = rounding and value.type.element == "bf16" and "rtz" not in rounding.text
    return rounding.operands[0] if rounding and is_nearest else None


def _store_woven(row: Row, op: Op) -> None:
    place, source = row.woven_place(op, _mask(op)), _unrounded(row, op.operands[1])
    if not source:
        raise weave.OrderMatters
    wide = row.vector(source)
    row.writer.line("v_f32 held = {0};")
    row.body.append(f"if (odd) store_woven({place}, held, {wide}); else held = {wide};")
    row.sweep(end=row.limit(_mask(op)), unroll=4)


def _pair_up_bf16(row: Row, value: Value, address: Affine) -> None:
    """Where no lane is masked, hold each other vector back, and round it with the next."""
    if (source := _unrounded(row, value)) and row.length >= weave.SHORTEST_ROW:
        wide, place = row.vector(source), f"{address.base} + (j - LANES) * 2"
        row.writer.line("v_f32 held = {0};")
        row.body.append(f"if (whole && j & LANES) store_two_bf16({place}, held, {wide});")
        row.body.append(f"if (whole) {{ held = {wide}; continue; }}")


def store(writer: Writer, op: Op) -> None:
    pointer, value = op.operands[:2]
    element = c_type(value.type.element)
    if not value.type.shape:
        row = Row(writer)
        writer.line(
            f"if ({_selected(row, op)}) *({element} *){row.scalar(pointer)} = {row.scalar(value)};"
        )
        return
    with writer.holding(writer.schedule.read_first[op]):
        for row in writer.each_row(value.type.shape):
            if packing := compress.packing_of(writer, op):
                compress.store(row, op, packing)
            elif row.detour:
                _require_apart(row, op)
                if not _copy(row, op):
                    _store_row(row, op)
            else:
                with writer.holding(writer.schedule.may_meet[op]):
                    _scatter_row(row, op)


def _require_apart(row: Row, store: Op) -> None:
    """Takes the detour if the store meets what it reads, other than each lane its own element."""

    def span(pointer: Value) -> str:
        form, size = row.form(pointer), byte_size(pointer.type.pointee)
        return f"{form.base}, {form.step}, {size}" if isinstance(form, Affine) else ""

    for tile in row.writer.schedule.may_meet[store]:
        load = tile.op and load_of(tile.op)
        assert load
        spans = span(store.operands[0]), span(load.operands[0])
        count = row.limit(_mask(store)) or row.length
        row.unless(f"meet({', '.join(spans)}, {count})" if all(spans) else "1")


def _scatter_row(row: Row, op: Op) -> None:
    pointer, value = op.operands[:2]
    place = f"{row.scattered(pointer)}, {row.lanes(_mask(op))}"
    row.body.append(f"RARE_SCATTER({c_type(value.type.element)}, {place}, {row.vector(value)});")
    row.sweep()


def _store_row(row: Row, op: Op) -> None:
    writer, (pointer, value) = row.writer, op.operands[:2]
    element, limit = c_type(value.type.element), row.limit(_mask(op))
    sparse = limit is None and row.length >= LONG_ROW
    if sparse:
        _list_busy_vectors(row, op)
        row = Row(writer, row.index, row.length, row.detour)
    row.reads_ahead = not sparse and row.length >= LONG_ROW
    if row.woven:
        return _store_woven(row, op)
    # The mask comes first, so that a vector with no lane to store is never computed.
    row.body.append(f"u32 lanes = {row.lanes(_mask(op))};")
    row.body.append("if (!lanes) continue;")
    address, data = row.form(pointer), row.vector(value)
    if limit and isinstance(address, Affine) and address.step == "2":
        _pair_up_bf16(row, value, address)
    if isinstance(address, Affine):
        place = f"{address.base} + j * {address.step}, {address.step}"
        verb = "stream" if _streams(op) else "store"
        row.body.append(f"{verb}_{element}({place}, lanes, {data});")
    else:
        row.body.append(f"SCATTER({element}, {row.scattered(pointer)}, lanes, {data});")
    if not sparse:
        row.sweep(end=limit, unroll=2)
        return
    with writer.braces("for (i32 n = 0; n < busy_count; n++)"):
        if isinstance(address, Affine):
            ahead = f"busy[MIN(n + 16, busy_count - 1)] * {address.step}"
            writer.line(f"__builtin_prefetch((void *)({address.base} + {ahead}), 1);")
        writer.line("enum { whole = 0 };", "i64 j = busy[n];", *row.body)


def atomic(writer: Writer, op: Op) -> None:
    pointer, value = op.operands[:2]
    element, shape = value.type.element, value.type.shape
    narrow, element = element if element in NARROW_FLOATS else "", c_type(element)
    if narrow and op.name == "tt.atomic_rmw" and op.keyword not in ("fadd", "exch"):
        raise op.unsupported(f"{op.keyword} on {narrow}")
    (buffer,) = across.result_buffers(writer, op)
    with writer.holding(writer.schedule.read_first[op]), writer.each_element(shape) as row:
        place, new = f"({element} *){row.scalar(pointer)}", row.scalar(value)
        swap = f"__atomic_compare_exchange({place}, &old, &updated, 0, 5, 5)"
        if op.name == "tt.atomic_cas":
            writer.line(
                f"{element} old = {new}, updated = {row.scalar(op.operands[2])};", f"{swap};"
            )
        else:
            update = _UPDATES[op.keyword].format(old="old", new=new, bits=element[1:])
            if narrow and op.keyword == "fadd":
                terms = (f"from_{narrow}(splat_{element}({x}))" for x in ("old", new))
                update = f"to_{narrow}({' + '.join(terms)})[0]"
            writer.line(f"{element} old = 0, updated;")
            with writer.braces(f"if ({_selected(row, op)})"):
                writer.line(f"old = *{place};")
                if ", cta," in op.text:  # one thread runs the whole program
                    writer.line(f"*{place} = {update};")
                else:
                    writer.line(f"do updated = {update}; while (!{swap});")
        writer.line(f"*({buffer.at(row.index or ('0',))}) = old;")


def atomic_read(writer: Writer, op: Op) -> None:
    """A load, or a poll: loads until one gives the expected value, or the time is up."""
    pointer, (buffer,) = op.operands[0], across.result_buffers(writer, op)
    element, began = c_type(pointer.type.pointee), writer.fresh("began")
    if has_timeout := " timeout " in op.text:
        writer.line(f"u64 {began} = nanoseconds();")
    with writer.each_element(pointer.type.shape) as row:
        load = f"__atomic_load(({element} *){row.scalar(pointer)}, &seen, __ATOMIC_ACQUIRE);"
        writer.line(f"{element} seen = 0;")
        if op.name == "tt.atomic_load":
            writer.line(f"if ({_selected(row, op)}) {load}")
            result = "seen"
        else:
            result = f"-(seen == {row.scalar(op.operands[1])})"
            patience = has_timeout and f"nanoseconds() - {began} < {row.scalar(op.operands[2])}"
            writer.line(f"do {load} while (!{result} && {patience or 1});")
        writer.line(f"*({buffer.at(row.index or ('0',))}) = {result};")


def atomic_store(writer: Writer, op: Op) -> None:
    pointer, value = op.operands[:2]
    element, shape = c_type(value.type.element), value.type.shape
    with writer.holding(writer.schedule.read_first[op]), writer.each_element(shape) as row:
        write = f"__atomic_store(({element} *){row.scalar(pointer)}, &stored, __ATOMIC_RELEASE);"
        writer.line(f"{element} stored = {row.scalar(value)};")
        writer.line(f"if ({_selected(row, op)}) {write}")


def inspect(writer: Writer, op: Op, argument: int, status: int, is_used: bool) -> None:
    """Show the checker each address that `op` selects, and return `status` if it objects."""
    pointer, kind = op.operands[0], ACCESSES[op.name][0]
    if "atomic" in op.name and is_used and not pointer.type.shape and ", cta," not in op.text:
        kind = _SYNCHRONISES  # as a lock or a count of finished programs does
    if packing := compress.packing_of(writer, op):
        across.write_scan(writer, packing.scan)
    writer.line("flagops_check_next_store();")
    with writer.each_element(pointer.type.shape) as row:
        size = byte_size(pointer.type.pointee)
        access = f"{kind}, program, {argument}, {row.scalar(pointer)}, {size}"
        writer.line(f"if ({_selected(row, op)} && flagops_check_access({access})) return {status};")
