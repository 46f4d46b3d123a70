"""Finds the step of a grouped product, which a CPU does in its registers:

    total = fma(dot(left, codes, start) * row_scales[:, None], column_scales[None, :], total)

The codes are packed bytes, halves of those, or what a table makes of the halves. `start` is zero,
a value for each row, or that times a value for each column. For a left factor of 16 bits,
`dot(high, codes) * 256` is added to it.
"""

from __future__ import annotations

from flagops.lowering.ir import Op, Value, walk
from flagops.lowering.layout import is_packed, source

NAME = "tt.run_dot"  # ours, not Triton's
_DEEPEST = 32


def _operands(value: Value | None, name: str) -> list[Value]:
    return value.op.operands if value and value.op and value.op.name == name else []


def _with_constant(value: Value, name: str, constant: int) -> Value | None:
    both = _operands(value, name)
    return both[0] if both and both[1].op and both[1].op.constant() == constant else None


def _vector(tile: Value, axis: int) -> Value | None:
    """What `tile` repeats along this axis."""
    line = source(tile, "tt.broadcast") or tile
    vector = source(line, "tt.expand_dims")
    return vector if vector and line.op and line.op.integer("axis") == axis else None


def _codes(tile: Value) -> tuple[str, Value, Value | None]:
    """Their format, the bytes that hold them, and the table."""
    table, held = None, tile
    if both := _operands(_with_constant(tile, "arith.andi", 31), "tt.gather"):
        table, held = _vector(both[0], 0), source(both[1], "arith.extsi") or tile
    low = _with_constant(held, "arith.andi", 15)
    if not low or (both and not (table and table.type.shape == (16,))):
        return "i8", tile, None
    high = _with_constant(low, "arith.shrui", 4)
    return ("high_nibbles", high, table) if high else ("low_nibbles", low, table)


def _is_zero(tile: Value) -> bool:
    return tile.op is not None and tile.op.constant() == 0


def _high(term: Value, right: Value) -> Value | None:
    """The left factor, if `term` is 256 times its product with `right`."""
    parts = _operands(_with_constant(term, "arith.muli", 256), "tt.dot")
    return parts[0] if parts and parts[1] is right and _is_zero(parts[2]) else None


def _starts(start: Value, right: Value) -> dict[str, Value | None]:
    if _is_zero(start):
        return {}
    if high := _high(start, right):
        return {"high": high}
    if (both := _operands(start, "arith.addi")) and (high := _high(both[1], right)):
        rest = _starts(both[0], right)
        return rest | {"high": None if "high" in rest else high}
    if both := _operands(start, "arith.muli"):
        return {"row_starts": _vector(both[0], 1), "column_starts": _vector(both[1], 0)}
    return {"row_starts": _vector(start, 1)}


def _fuse(fma: Op) -> None:
    if not (scaled := _operands(fma.operands[0], "arith.mulf")):
        return
    exact = source(scaled[0], "arith.sitofp")
    if not (exact and exact.op and exact.op.name == "tt.dot" and is_packed(exact.op)):
        return
    left, right, start = exact.op.operands
    form, stored, table = _codes(right)
    parts = {"left": left, "codes": stored, "total": fma.operands[2], **_starts(start, right)}
    parts |= {"row_scales": _vector(scaled[1], 1), "column_scales": _vector(fma.operands[1], 0)}
    parts |= {"table": table} if table else {}
    if all(parts.values()) and left.type.shape[1] <= _DEEPEST and fma.result.type.element == "f32":
        fma.name, fma.text = NAME, " ".join([form, *parts])
        fma.operands = [part for part in parts.values() if part]


def parts_of(op: Op) -> dict[str, Value]:
    return dict(zip(op.text.split()[1:], op.operands, strict=True))


def fuse(kernel: Op) -> None:
    for op in walk(kernel):
        if op.name == "math.fma" and len(op.result.type.shape) == 2:
            _fuse(op)
