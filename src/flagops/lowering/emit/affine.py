"""Index arithmetic that stays scalar: the rules that make loads contiguous and masks free."""

from __future__ import annotations

from flagops.lowering.emit.forms import Affine, Form, Prefix, Scalar, byte_size
from flagops.lowering.ir import Op

_UNCHANGED = ("arith.extsi", "tt.int_to_ptr", "tt.ptr_to_int")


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


def _comparison(predicate: str, a: Affine, b: Affine) -> Prefix | None:
    if predicate in ("sgt", "sge"):
        predicate, a, b = predicate.replace("g", "l"), b, a
    if predicate in ("slt", "sle") and (a.step, b.step) == ("1", "0"):
        return Prefix(f"(i64){b.base} - {a.base}" + " + 1" * (predicate == "sle"))
    return None


def _conjunction(a: Form, b: Form) -> Prefix | None:
    if isinstance(a, Scalar):
        a, b = b, a
    if isinstance(a, Prefix) and isinstance(b, Prefix):
        return Prefix(f"MIN({a.limit}, {b.limit})")
    if isinstance(a, Prefix) and isinstance(b, Scalar):
        return Prefix(f"{b.code} ? {a.limit} : 0")
    return None


def simplified(op: Op, operands: list[Form]) -> Affine | Prefix | None:
    """The result of `op` as an affine row or a prefix mask, if it is one."""
    if op.name == "arith.andi":
        return _conjunction(*operands)
    lines = [line for line in map(_line, operands) if line]
    if len(lines) < len(operands):
        return None
    if op.name in _UNCHANGED or (op.name == "tt.bitcast" and op.result.type.element == "ptr"):
        return lines[0]
    if op.name in ("arith.addi", "arith.subi"):
        return _sum(lines[0], "+" if op.name == "arith.addi" else "-", lines[1])
    if op.name == "tt.addptr":
        size = str(byte_size(op.result.type.pointee))
        return _sum(lines[0], "+", Affine(_times(lines[1].base, size), _times(lines[1].step, size)))
    if op.name == "arith.muli":
        line, factor = lines if lines[1].step == "0" else reversed(lines)
        if factor.step == "0":
            return Affine(_times(line.base, factor.base), _times(line.step, factor.base))
    return _comparison(op.keyword, *lines) if op.name == "arith.cmpi" else None
