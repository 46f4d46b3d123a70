"""Writes a random Triton kernel for a seed, with a defined result and every access in bounds.

Integers meet the ends of their types. Loads and stores meet through repeated indices, aliased
arguments and pointers that loops advance. Floats hold small integers, so every result is exact.
"""

from __future__ import annotations

import random
from typing import NamedTuple

SIZE = 4096  # of each array
# `b` may be a view of `a`. `out` gets what is left at the end.
ARRAYS = {
    **{"a": "int32", "b": "int32", "wide": "int64", "fixed": "int32"},
    **{"half": "bfloat16", "single": "float32", "out": "int64"},
}
_HEADER = """\
import triton
import triton.language as tl

@triton.jit
def kernel(a, b, wide, fixed: tl.const, half, single, out, edge, other_edge, count, stride):
"""
_INTEGERS = ("int32", "int32", "int32", "int64", "int64", "uint32", "int8", "int16", "uint8")
_RELATIONS = ("<", "<", "<=", ">", ">=", "==", "!=")


class Value(NamedTuple):
    code: str
    dtype: str
    rank: int  # a scalar, a row, or rows


def edge_value(rng: random.Random, dtype: str = "int32") -> int:
    bits = int(dtype.lstrip("uint"))
    low = 0 if dtype.startswith("u") else -(1 << bits - 1)
    near = rng.choice((0, 0, 1 << bits - 1, 1 << bits - 2, rng.getrandbits(bits)))
    return (near + rng.choice((0, -1, 1, rng.randint(-70, 70))) - low) % (1 << bits) + low


class _Writer:
    def __init__(self, rng: random.Random) -> None:
        self.rng, self.pick = rng, rng.choice
        self.width, self.height = self.pick((2, 8, 16, 32, 64, 64, 512)), self.pick((2, 4))
        self.lines: list[str] = []
        self.depth = 1
        self.values = [Value(name, "int32", 0) for name in ("edge", "other_edge", "count")]
        self.let(f"tl.arange(0, {self.width})", "int32", 1, "lanes")
        self.let(
            f"tl.arange(0, {self.height})[:, None] * stride + lanes[None, :]", "int32", 2, "grid"
        )

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def let(self, code: str, dtype: str, rank: int, name: str = "") -> Value:
        self.values.append(value := Value(name or f"v{len(self.lines)}", dtype, rank))
        self.line(f"{value.code} = {code}")
        return value

    def any(self, dtype: str = "", most: int = 2, least: int = 0) -> Value:
        """An earlier value, most likely a recent one."""
        choices = [value for value in self.values if least <= value.rank <= most]
        value = self.pick(choices[-self.pick((2, 4, len(choices))) :])
        if dtype in ("", value.dtype):
            return value
        return Value(f"{value.code}.to(tl.{dtype})", dtype, value.rank)

    def constant(self, dtype: str) -> Value:
        return Value(f"tl.full((), {edge_value(self.rng, dtype)}, tl.{dtype})", dtype, 0)

    def operand(self, dtype: str, most: int = 2) -> Value:
        return self.constant(dtype) if self.rng.random() < 0.3 else self.any(dtype, most)

    def condition(self, rank: int) -> str:
        dtype = self.pick(("int32", "int32", "int64", "uint32"))
        a, b = self.any(dtype, rank, rank).code, self.operand(dtype, rank).code
        if rank and self.rng.random() < 0.6:
            start = self.operand(dtype, 0).code
            a = self.pick(("lanes", f"({start} + lanes)", f"(lanes + edge).to(tl.{dtype})"))
            b = self.pick(("count", self.operand(dtype, 0).code))
        return f"({a} {self.pick(_RELATIONS)} {b})"

    def place(self, array: str, rank: int) -> tuple[str, str]:
        """A pointer, and the mask that it needs or may have."""
        start = self.pick((1024, 1025, 1027, 1040, 1024 + self.width))
        # The interpreter cannot broadcast a truth value.
        everywhere = f"({'lanes * 0 + ' * bool(rank)}{self.condition(0)}.to(tl.int32) != 0)"
        mask = self.pick(("None", self.condition(rank), f"{self.condition(rank)} & {everywhere}"))
        scattered = f"({self.any('int32', rank, rank).code} & {self.pick((7, 1023))})"
        choices = (
            (scattered, "count"),
            (
                *(
                    "lanes",
                    "lanes",
                    "lanes",
                    "(-lanes)",
                    "lanes * 2",
                    "lanes * stride",
                    "lanes // 2",
                ),
                *("lanes * 0", "tl.minimum(lanes, count)", "((edge + lanes) - edge)", scattered),
                "(edge + lanes) + tl.where(edge + lanes < edge, 2**32, 0) + (-edge.to(tl.int64))",
                "lanes * 1073741824",
            ),
            ("grid", "grid", "(-grid)", scattered),
        )
        offset = self.pick(choices[rank])
        if offset.endswith("824"):
            mask = "lanes % 4 == 0"
        return f"{array} + {start} + {offset}", mask

    def loaded(self, pointer: str, mask: str) -> str:
        return f"tl.load({pointer})" if mask == "None" else f"tl.load({pointer}, {mask}, 3)"

    # Statements.

    def arithmetic(self) -> None:
        dtype = self.pick(_INTEGERS)
        (a, _, a_rank), (b, _, b_rank) = self.any(dtype), self.operand(dtype)
        rank, divisor = max(a_rank, b_rank), f"({b} + ({b} == 0).to(tl.{dtype}))"
        code = self.pick((
            *(f"{a} {sign} {b}" for sign in "++--**&|^"),
            *(f"{a} // {divisor}", f"{a} % {divisor}", f"{a} << ({b} & 7)", f"{a} >> ({b} & 7)"),
            *(f"tl.minimum({a}, {b})", f"tl.maximum({a}, {b})", f"tl.abs({a}) + {b}"),
            f"tl.where({self.condition(rank)}, {a}, {b})",
        ))  # fmt: skip
        self.let(f"({code}).to(tl.{dtype})", dtype, rank)

    def line_of_lanes(self) -> None:
        dtype = self.pick(("int32", "int32", "int64"))
        step, start = self.pick(("1", self.operand(dtype, 0).code)), self.operand(dtype, 0).code
        self.let(f"(lanes * {step} + {start}).to(tl.int64)", "int64", 1)

    def across(self) -> None:
        dtype = self.pick(("int32", "int64"))
        code, _, rank = self.any(dtype, 2, 1)
        kind = self.pick(("sum", "max", "min", "cumsum"))
        if kind == "cumsum":
            self.let(f"tl.cumsum({code}, {self.rng.randrange(rank)}).to(tl.{dtype})", dtype, rank)
        else:
            self.let(f"tl.{kind}({code}, 0).to(tl.{dtype})", dtype, rank - 1)

    def load(self) -> None:
        array, rank = self.pick(("a", "b", "wide", "fixed")), self.pick((0, 1, 1, 1, 2))
        self.let(self.loaded(*self.place(array, rank)), ARRAYS[array], rank)

    def store(self) -> None:
        array, rank = self.pick(("a", "a", "b", "wide")), self.pick((0, 1, 1, 1, 2))
        pointer, mask = self.place(array, rank)
        value = self.any(ARRAYS[array], rank).code
        source = self.place(self.pick(("a", "b")), rank)
        copied = self.loaded(source[0], mask if source[1] == "None" else source[1])
        self.line(self.pick((
            f"tl.store({pointer}, {value}, {mask})",
            f"tl.store({pointer}, {self.loaded(pointer, mask)} + {value}, {mask})",
            f"tl.store({pointer}, {self.loaded(*source)}, {mask})",
            f"tl.store({pointer}, {copied}, {mask})",
            f"tl.atomic_add({pointer}, {self.loaded(*source)}.to(tl.{ARRAYS[array]}))"
            if "824" not in pointer else "pass",
        )))  # fmt: skip

    def floats(self) -> None:
        columns = self.pick(("lanes", "(edge + lanes)"))
        at = "lanes" if columns == "lanes" else f"({columns} - edge)"
        mask = f"{columns} < {self.pick(('count', 'edge + count', 'other_edge'))}"
        source, target = (self.pick(("half", "half", "half", "single")) for _ in "ab")
        x = f"x{len(self.lines)}"
        self.line(
            f"{x} = tl.load({source} + {self.pick((0, 1, 40))} + {at}, {mask}, 1.0).to(tl.float32)"
        )
        result = self.pick((f"{x} * 2 + 1", f"tl.max({x}, 0) - {x}", f"tl.where({x} > 0, {x}, 5)"))
        bounded = f"tl.minimum(tl.maximum({result}, -99), 99)"
        self.line(f"tl.store({target} + {self.pick((0, 1, 40))} + {at}, {bounded}, {mask})")

    def chain(self) -> None:
        code, dtype, rank = self.any("int32", 1, 1)
        name = self.let(code, dtype, rank).code
        self.line(f"for {name}_ in tl.static_range({self.pick((10, 10, 10, 200))}):")
        self.line(f"    {name} = ({name} ^ edge) + count")

    def nested(self) -> None:
        """A loop or a branch, which changes a value and moves a pointer."""
        rank = self.pick((0, 1))
        total, pointer = (
            self.let(self.any("int32", 1, 1).code, "int32", 1).code,
            f"p{len(self.lines)}",
        )
        self.line(f"{pointer} = {self.pick('ab')} + 1024" + " + lanes" * rank)
        dtype, counter = self.pick(("int32", "uint32", "int64")), f"n{len(self.lines)}"
        self.line(f"{counter} = {self.operand(dtype, 0).code}")
        end = f"{counter} + {self.pick('137')}"
        header = self.pick((
            f"for {counter}_ in range({counter}, {end}, {self.pick('125')}):",
            f"for {counter}_ in range(count & 3):",
            f"if {self.condition(0)}:",
            f"while ({counter} & 3) != 0:",
        ))  # fmt: skip
        self.line(header)
        outer, self.depth = list(self.values), self.depth + 1
        self.statement()
        at = pointer + " + lanes" * (1 - rank)
        self.line(f"tl.store({self.pick('ab')} + 1025 + lanes, tl.load({at}) + {total})")
        self.line(f"{total} += {self.any('int32', 1).code}")
        self.line(f"{pointer} += {self.pick(('1', 'stride', '16'))}")
        if header.startswith("while"):
            self.line(f"{counter} += 1")
        self.values, self.depth = outer, self.depth - 1
        if self.rng.random() < 0.3:
            self.line(f"tl.store({at}, tl.load({self.pick('ab')} + 1024 + lanes))")

    def leave(self) -> None:
        if self.depth == 1:
            self.line(f"if {self.condition(0)} & (count % 3 == 0):")
            self.line("    return")

    def statement(self) -> None:
        weights = {self.arithmetic: 8, self.line_of_lanes: 2, self.across: 2, self.load: 4}
        weights |= {self.store: 5, self.floats: 1, self.chain: 1, self.leave: 1}
        weights[self.nested] = 2 * (self.depth < 3)
        self.rng.choices(list(weights), list(weights.values()))[0]()

    def finish(self) -> None:
        whole = f"tl.arange(0, {self.height})[:, None] * {self.width} + lanes[None, :]"
        for number, (code, _, rank) in enumerate(self.values[5:][-2:]):
            offset = ("0", "lanes", whole)[rank]
            self.line(f"tl.store(out + {number * SIZE // 2} + {offset}, {code}.to(tl.int64))")


def source(rng: random.Random) -> str:
    writer = _Writer(rng)
    if rng.random() < 0.1:  # floats alone, which can take the woven order
        writer.floats()
    else:
        for _ in range(rng.choice((1, 1, 2, 2, 3, 4))):
            writer.statement()
        writer.finish()
    return _HEADER + "\n".join(writer.lines) + "\n"
