"""`tl.store(pointer + (first + tl.cumsum(mask.to(tl.int32)) - 1), x, mask)` packs chosen values.

A CPU does that a vector at a time, with neither the running sum nor a scatter.
"""

from __future__ import annotations

from dataclasses import dataclass

from flagops.lowering.emit.loops import Row, Writer
from flagops.lowering.ir import Op, Value


@dataclass(frozen=True)
class Packing:
    """A store whose pointers are `base + (scan + the signed terms)`. Nothing else uses `scan`."""

    base: Value
    scan: Op
    terms: list[tuple[str, Value]]


def _maker(value: Value, *names: str) -> Op | None:
    return value.op if value.op and value.op.name in names else None


def _is_uniform(value: Value) -> bool:
    return bool(_maker(value, "tt.splat", "arith.constant"))


def _counts(scan: Op, mask: Value) -> bool:
    """Whether `scan` counts the lanes of `mask` from the first on."""
    block, widening = scan.blocks[0], _maker(scan.operands[0], "arith.extui")
    first, *rest = block.ops
    adds = first.name == "arith.addi" and set(first.operands) == set(block.arguments)
    is_sum = adds and [op.operands for op in rest] == [first.results] and "true" not in scan.text
    return is_sum and bool(widening and widening.operands[0] is mask)


def packing_of(writer: Writer, store: Op) -> Packing | None:
    if store.name != "tt.store" or len(store.operands) < 3 or writer.schedule.may_meet[store]:
        return None
    pointer, value, mask = store.operands
    addition = _maker(pointer, "tt.addptr")
    if not addition or len(value.type.shape) != 1 or value.type.element not in ("i32", "f32"):
        return None
    base, offsets = addition.operands
    terms, chain = [], {pointer, offsets}
    while step := _maker(offsets, "arith.addi", "arith.subi"):
        offsets, term = step.operands
        if step.name == "arith.addi" and _is_uniform(offsets):
            offsets, term = term, offsets
        terms.append(("+" if step.name == "arith.addi" else "-", term))
        chain.add(offsets)
    scan = _maker(offsets, "tt.scan")
    if not (scan and offsets.type.element == "i32" and _counts(scan, mask)):
        return None
    uses = sum(operand in chain for op in writer.schedule.order for operand in op.operands)
    is_private = uses == len(chain) and chain.isdisjoint(writer.schedule.buffered)
    is_line = _is_uniform(base) and all(_is_uniform(term) for _, term in terms)
    return Packing(base, scan, terms) if is_private and is_line else None


def absorbs(writer: Writer, scan: Op) -> bool:
    """Whether `scan` only places the values of such a store."""
    packings = (packing_of(writer, sink) for sink in writer.schedule.sinks[scan.results[0]])
    return any(packing and packing.scan is scan for packing in packings)


def store(row: Row, op: Op, packing: Packing) -> None:
    (_, value, mask), to = op.operands, row.writer.fresh("to")
    first = "".join(f" {sign} {row.scalar(term)}" for sign, term in packing.terms)
    row.writer.line(f"i64 {to} = {row.scalar(packing.base)} + (i64)(i32)(1{first}) * 4;")
    chosen = f"{row.lanes(mask)}, {row.vector(value)}"
    row.body.append(f"{to} += 4 * compress_{value.type.element}({to}, {chosen});")
    row.sweep(unroll=2)
