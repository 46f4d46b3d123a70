"""Which integer additions and products provably never wrap, so that their rows need no guard."""

from __future__ import annotations

from typing import NamedTuple

from flagops.lowering.ir import VIEWS, Op, Value, walk


class Range(NamedTuple):
    low: int
    high: int
    zeros: int = 0  # so many low bits are zero


class Ranges:
    def __init__(self, kernel: Op) -> None:
        self._known: dict[Value, Range] = {}
        self.unwrapped: set[Op] = set()
        for op in walk(kernel):
            if op.name == "scf.for":
                start, stop, step = map(self.of, op.operands[:3])
                counter = Range(start.low, stop.high - 1, min(start.zeros, step.zeros))
                if op.keyword != "unsigned" and counter.low <= counter.high:
                    self._known[op.blocks[0].arguments[0]] = counter
            elif len(op.results) == 1 and op.result.type.element in ("i32", "i64"):
                if found := self._result(op):
                    self._known[op.result] = found

    def of(self, value: Value) -> Range:
        return self._known.get(value) or _whole(value)

    def _result(self, op: Op) -> Range | None:
        if (number := op.constant()) is not None:
            return Range(number, number, (number & -number).bit_length() - 1 if number else 64)
        if op.name == "tt.make_range":
            return Range(op.integer("start"), op.integer("end") - 1)
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            return Range(0, 2**31 - 1)
        if op.name in (*VIEWS, "arith.extsi"):
            return self.of(op.operands[0])
        if op.name in ("arith.addi", "arith.subi", "arith.muli"):
            return self._arithmetic(op, *map(self.of, op.operands))
        if op.name in ("arith.divsi", "arith.remsi"):  # neither is larger than the dividend
            size = max(map(abs, self.of(op.operands[0])[:2]))
            return Range(-size, size) if size <= _whole(op.result).high else None
        if op.name in ("arith.minsi", "arith.maxsi"):
            a, b = map(self.of, op.operands)
            pick = min if op.name == "arith.minsi" else max
            return Range(pick(a.low, b.low), pick(a.high, b.high), min(a.zeros, b.zeros))
        return None

    def _arithmetic(self, op: Op, a: Range, b: Range) -> Range:
        whole, zeros = _whole(op.result), min(a.zeros, b.zeros)
        if op.name == "arith.muli":
            ends, zeros = [x * y for x in a[:2] for y in b[:2]], a.zeros + b.zeros
        elif op.name == "arith.subi":
            ends = [a.low - b.high, a.high - b.low]
        else:
            ends = [a.low + b.low, a.high + b.high]
            # As in `block * 64 + arange(0, 64)`: one side only fills the other's low bits.
            sides = (a, b), (b, a)
            if any(0 <= y.low <= y.high < min(1 << x.zeros, whole.high) for x, y in sides):
                ends = [min(end, whole.high) for end in ends]
        if whole.low <= min(ends) and max(ends) <= whole.high:
            self.unwrapped.add(op)
            return Range(min(ends), max(ends), zeros)
        return whole._replace(zeros=zeros)


def _whole(value: Value) -> Range:
    half = 1 << int(value.type.element[1:]) - 1
    return Range(-half, half - 1)
