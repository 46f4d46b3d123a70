"""Index arithmetic that stays scalar: the rules that make loads contiguous and masks free.

Sums and products hold modulo the type's range. Widening and comparing do not, so they go through
`unwrapped`, which proves or tests that the row does not wrap.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from flagops.lowering.emit.forms import Affine, Form, Prefix, Scalar, byte_size
from flagops.lowering.ir import Op, Value
from flagops.lowering.ranges import Ranges

_UNCHANGED = ("tt.int_to_ptr", "tt.ptr_to_int")
Unwrapped = Callable[[Value, Affine], Affine]


def _line(form: Form) -> Affine | None:
    if isinstance(form, Scalar):
        return Affine(form.code, "0")
    return form if isinstance(form, Affine) else None


def _times(a: str, b: str) -> str:
    return b if a == "1" else "0" if a == "0" else f"(i64){a} * {b}"


def _sum(a: Affine, sign: str, b: Affine) -> Affine:
    if b.step == "0":
        return Affine(f"{a.base} {sign} {b.base}", a.step)
    step = b.step if (a.step, sign) == ("0", "+") else f"{a.step} {sign} {b.step}"
    return Affine(f"{a.base} {sign} {b.base}", step)


def _comparison(op: Op, lines: list[Affine], ranges: Ranges, unwrapped: Unwrapped) -> Prefix | None:
    order = -1 if op.keyword in ("sgt", "sge") else 1
    (a, b), values = lines[::order], op.operands[::order]
    if op.keyword not in ("slt", "sle", "sgt", "sge") or (a.step, b.step) != ("1", "0"):
        return None
    a, inclusive = unwrapped(values[0], a), op.keyword.endswith("e")
    if all(abs(end) < 2**61 for value in values for end in ranges.of(value)[:2]):
        return Prefix(f"(i64){b.base} - {a.base}" + (" + 1" if inclusive else ""))
    return Prefix(f"distance({a.base}, {b.base}, {int(inclusive)})")


def _conjunction(a: Form, b: Form) -> Prefix | None:
    if isinstance(a, Scalar):
        a, b = b, a
    if isinstance(a, Prefix) and isinstance(b, Prefix):
        return Prefix(f"MIN({a.limit}, {b.limit})")
    if isinstance(a, Prefix) and isinstance(b, Scalar):
        return Prefix(f"{b.code} ? {a.limit} : 0")
    return None


def simplified(
    op: Op, operands: list[Form], ranges: Ranges, length: int, unless: Callable[[str], None]
) -> Affine | Prefix | None:
    """The result of `op` as an affine row or a prefix mask, if it is one.

    `unless` takes a C condition under which that is not so.
    """

    def unwrapped(value: Value, line: Affine) -> Affine:
        if line.may_wrap:
            unless(f"wraps_{value.type.element}({line.base}, {line.step}, {length - 1})")
        return Affine(line.base, line.step)

    if op.name == "arith.andi":
        return _conjunction(*operands)
    lines = [line for line in map(_line, operands) if line]
    if len(lines) < len(operands):
        return None
    if op.name == "arith.cmpi":
        return _comparison(op, lines, ranges, unwrapped)
    if op.name == "arith.remsi" and (lines[0].step, lines[1].step) == ("1", "0"):
        # GPU kernels fold the last tile's indices back into range. No other tile is changed.
        if ranges.of(op.operands[1]).high < 4 * length:
            return None
        line = unwrapped(op.operands[0], lines[0])
        unless(f"{line.base} < 0 || {line.base} + {length - 1} >= {lines[1].base}")
        return line
    if op.name == "arith.extsi":
        line = unwrapped(op.operands[0], lines[0])
        return Affine(f"(i64){line.base}", line.step)
    if op.name in _UNCHANGED or (op.name == "tt.bitcast" and op.result.type.element == "ptr"):
        return replace(lines[0], may_wrap=True)
    if op.name == "tt.addptr":
        size, offsets = str(byte_size(op.result.type.pointee)), lines[1]
        if op.operands[1].type.element != "i64":
            offsets = unwrapped(op.operands[1], offsets)
        return _sum(lines[0], "+", Affine(_times(offsets.base, size), _times(offsets.step, size)))
    if op.name in ("arith.addi", "arith.subi"):
        result = _sum(lines[0], "+" if op.name == "arith.addi" else "-", lines[1])
    elif op.name == "arith.muli" and "0" in (lines[0].step, lines[1].step):
        line, factor = lines if lines[1].step == "0" else reversed(lines)
        result = Affine(_times(line.base, factor.base), _times(line.step, factor.base))
    else:
        return None
    may_wrap = op not in ranges.unwrapped or any(line.may_wrap for line in lines)
    return replace(result, may_wrap=may_wrap)
