"""What a tile's row looks like in C, along the axis that a loop vectorises.

In the inner loop, `j` is the index of the first lane. Only a `Vector` depends on it: the other
forms hold for the whole row, so their code runs once, before that loop.
"""

from __future__ import annotations

import re
import string
from dataclasses import dataclass

from flagops.lowering.ir import Op

LANE = "j"
Index = tuple[str, ...]  # a C expression, or LANE, per axis

_C_TYPES = {
    "i1": "i32",
    "ptr": "i64",
    "f16": "i16",
    "bf16": "i16",
    "f8E4M3FN": "i8",
    "f8E5M2": "i8",
}
_PLAIN = string.ascii_letters + string.digits + " ./:_-"
ELEMENTS = (*_C_TYPES, "i8", "i16", "i32", "i64", "f32", "f64")


def c_type(element: str) -> str:
    """Narrow floats are held as their bits, and a truth value as 0 or -1."""
    return _C_TYPES.get(element, element)


def c_string(text: str) -> str:
    """A literal in which nothing of `text` is read as C."""
    return '"' + "".join(chr(b) if chr(b) in _PLAIN else f"\\{b:03o}" for b in text.encode()) + '"'


def byte_size(element: str) -> int:
    """The size in memory."""
    return 1 if element == "i1" else int(c_type(element)[1:]) // 8


@dataclass(frozen=True)
class Scalar:
    """The same value in every lane."""

    code: str


@dataclass(frozen=True)
class Affine:
    """Integers or addresses `base + step * j`, modulo their type's range."""

    base: str
    step: str
    may_wrap: bool = False  # from one lane of the row to another


@dataclass(frozen=True)
class Prefix:
    """A mask that is true for `j < limit`."""

    limit: str


@dataclass(frozen=True)
class Vector:
    code: str


Form = Scalar | Affine | Prefix | Vector


@dataclass(frozen=True)
class Buffer:
    """A tile on the stack, or a strided view of one."""

    address: str
    strides: tuple[int, ...]

    @staticmethod
    def dense(address: str, shape: tuple[int, ...]) -> Buffer:
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return Buffer(address, tuple(strides))

    def at(self, index: Index) -> str:
        """The address of an element."""
        terms = (
            i if stride == 1 else f"{i} * {stride}"
            for i, stride in zip(index, self.strides, strict=True)
            if i != "0"
        )
        return " + ".join([self.address, *terms])


@dataclass
class Detour:
    """Where a row goes if its indices wrap."""

    label: str
    is_used: bool = False


def viewed_index(op: Op, index: Index) -> Index | None:
    """For an op that only rearranges its operand, the operand's index."""
    if op.name == "tt.splat":
        return ()
    if op.name == "tt.expand_dims":
        axis = op.integer("axis")
        return index[:axis] + index[axis + 1 :]
    if op.name == "tt.broadcast":
        sizes = op.operands[0].type.shape
        return tuple("0" if size == 1 else i for i, size in zip(index, sizes, strict=True))
    if op.name == "tt.trans":
        order = [int(axis) for axis in re.findall(r"\d+", op.text.partition("i32:")[2])]
        return tuple(index[order.index(axis)] for axis in range(len(index)))
    return None
