"""`tl.device_print`: a line for each element, as a GPU prints them."""

from __future__ import annotations

import re

from flagops.lowering.emit.forms import c_string, c_type
from flagops.lowering.emit.loops import Writer
from flagops.lowering.ir import NARROW_FLOATS, Op


def _conversion(element: str, code: str, signed: bool, hexadecimal: bool) -> tuple[str, str]:
    """printf's conversion, and its argument."""
    held = c_type(element)
    bits = f"(unsigned long long)(union {{ {held} from; u{held[1:]} to; }}){{{code}}}.to"
    if element == "i1":
        return "%d", f"{code} & 1"
    if hexadecimal or element == "ptr":
        return f"0x%0{int(held[1:]) // 4}llx", bits
    if element in NARROW_FLOATS:
        return "%f", f"from_{element}(splat_{held}({code}))[0]"
    if element[0] == "f":
        return "%f", code
    return ("%lld", f"(long long){code}") if signed else ("%llu", bits)


def device_print(writer: Writer, op: Op) -> None:
    prefix, hexadecimal = c_string(op.quoted), "hex = true" in op.text
    signs = re.findall(r"-?\d+", op.text.rpartition("array<i32")[2].partition(">")[0])
    if not op.operands:
        writer.line(f'printf("pid (%d, %d, %d)%s\\n", x, y, z, {prefix});')
    for number, (value, sign) in enumerate(zip(op.operands, signs, strict=True)):
        with writer.each_element(value.type.shape) as row:
            code = row.scalar(value)
            form, item = _conversion(value.type.element, code, sign != "0", hexadecimal)
            place = ", ".join(f"%{len(str(size - 1))}d" for size in value.type.shape)
            which = f"(operand {number}) " if len(op.operands) > 1 else ""
            arguments = ", ".join(["x, y, z", *row.index, prefix, item])
            writer.line(f'printf("pid (%d, %d, %d) idx ({place})%s{which}{form}\\n", {arguments});')
    writer.line("fflush(0);")
