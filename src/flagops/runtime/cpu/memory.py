"""Stores and atomics, and the checked mode's inspection of every access."""

from __future__ import annotations

from flagops.runtime.cpu.forms import Affine, Scalar, byte_size, c_type
from flagops.runtime.cpu.ir import Op, Value
from flagops.runtime.cpu.loops import Row, Writer

# For each op that touches memory: its kind in checker.c, and which operand is its mask.
ACCESSES = {"tt.load": (0, 1), "tt.store": (1, 2), "tt.atomic_rmw": (2, 2)}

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


def _copy(row: Row, store: Op) -> bool:
    """Write a store of a contiguous load as a plain copy, if it is one."""
    pointer, value = store.operands[:2]
    load = value.op
    if not load or load.name != "tt.load" or value in row.writer.homes:
        return False
    size = byte_size(value.type.element)
    to, source = row.form(pointer), row.form(load.operands[0])
    if not (isinstance(to, Affine) and isinstance(source, Affine)):
        return False
    if {to.step, source.step} != {str(size)} or _mask(load) not in (None, _mask(store)):
        return False
    if (count := row.limit(_mask(store))) is None:
        return False
    row.writer.line(f"copy_row({to.base}, {source.base}, {count} * {size}, {row.length * size});")
    return True


def store(writer: Writer, op: Op) -> None:
    pointer, value = op.operands[:2]
    element = c_type(value.type.element)
    if not value.type.shape:
        row = Row(writer)
        writer.line(
            f"if ({_selected(row, op)}) *({element} *){row.scalar(pointer)} = {row.scalar(value)};"
        )
        return
    with writer.each_row(value.type.shape) as row:
        if _copy(row, op):
            return
        # The mask comes first, so that a vector with no lane to store is never computed.
        row.body.append(f"u32 lanes = {row.lanes(_mask(op))};")
        row.body.append("if (!lanes) continue;")
        address, data = row.form(pointer), row.vector(value)
        if isinstance(address, Affine):
            place = f"{address.base} + j * {address.step}, {address.step}"
            row.body.append(f"store_{element}({place}, lanes, {data});")
        else:
            row.body.append(f"scatter_{element}({row.vector(pointer)}, lanes, {data});")
        row.sweep(end=row.limit(_mask(op)))


def atomic(writer: Writer, op: Op) -> None:
    pointer, value = op.operands[:2]
    element, name, shape = value.type.element, op.result.name, value.type.shape
    if element not in ("i32", "i64", "f32", "f64"):
        raise op.unsupported(f"on {element}")
    buffer = writer.buffer(name, value.type)
    with writer.each_element(shape) as row:
        update = _UPDATES[op.keyword].format(old="old", new=row.scalar(value), bits=element[1:])
        place = f"({element} *){row.scalar(pointer)}"
        writer.line(f"{element} old = 0, updated;")
        with writer.braces(f"if ({_selected(row, op)})"):
            writer.line(f"old = *{place};")
            if ", cta," in op.text:  # one thread runs the whole program
                writer.line(f"*{place} = {update};")
            else:
                swap = f"__atomic_compare_exchange({place}, &old, &updated, 0, 5, 5)"
                writer.line(f"do updated = {update}; while (!{swap});")
        writer.line(f"*({buffer.at(row.index or ('0',))}) = old;")
    writer.homes[op.result] = buffer if shape else Scalar(f"{name}[0]")


def inspect(writer: Writer, op: Op, argument: int, status: int) -> None:
    """Show the checker each address that `op` selects, and return `status` if it objects."""
    pointer = op.operands[0]
    writer.line("flagops_check_next_store();")
    with writer.each_element(pointer.type.shape) as row:
        size = byte_size(pointer.type.pointee)
        access = f"{ACCESSES[op.name][0]}, program, {argument}, {row.scalar(pointer)}, {size}"
        writer.line(f"if ({_selected(row, op)} && flagops_check_access({access})) return {status};")
