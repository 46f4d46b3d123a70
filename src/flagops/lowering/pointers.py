"""What the IR shows of a pointer: the arguments that it may come from, and its lanes' distance."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from flagops.lowering.ir import VIEWS, Op, Value, walk

ANYWHERE = -1  # the origin of a pointer that was loaded, or made from an integer
SEVERAL = -2  # of one that is chosen among arguments


def _flows(op: Op, labels: dict[str, list[Value]]) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value and one that it may be, or be an offset from."""

    def closing(block: int) -> list[Value]:
        return op.blocks[block].ops[-1].operands

    if op.name in (*VIEWS, "tt.addptr", "tt.bitcast", "tt.reshape", "tt.split", "tt.gather"):
        yield from ((result, op.operands[0]) for result in op.results)
    elif op.name in ("arith.select", "tt.join", "tt.cat"):
        yield from ((op.result, operand) for operand in op.operands[-2:])
    elif op.name == "scf.if" and op.results:
        for block in (0, 1):
            yield from zip(op.results, closing(block), strict=True)
    elif op.name == "scf.for" and op.results:
        carried = op.blocks[0].arguments[1:]
        for pair in ((carried, op.operands[3:]), (carried, closing(0)), (op.results, carried)):
            yield from zip(*pair, strict=True)
    elif op.name == "scf.while":
        carried, passed = op.blocks[0].arguments, closing(0)[1:]
        yield from zip(carried * 2, op.operands + closing(1), strict=True)
        yield from zip(op.results + op.blocks[1].arguments, passed * 2, strict=True)
    elif op.name == "tt.call":
        for last in (block.ops[-1] for block in op.blocks):
            if last.name == "tt.return":
                yield from zip(op.results, last.operands, strict=True)
    elif op.name.startswith("cf."):
        targets = [value for label in re.findall(r"\^(\w+)", op.text) for value in labels[label]]
        yield from zip(targets, op.operands[op.name == "cf.cond_br" :], strict=True)


class Origins:
    """`groups` has a number for each argument. Arguments that may share memory have the same."""

    def __init__(self, kernel: Op, groups: Sequence[int] | None) -> None:
        self._arguments = {value: i for i, value in enumerate(kernel.blocks[0].arguments)}
        self._groups = groups
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        self._known: dict[Value, set[int]] = {}
        holders = [kernel, *walk(kernel)]
        labels = {block.label: block.arguments for op in holders for block in op.blocks}
        for op in holders:
            for value, source in _flows(op, labels):
                self._sources[value].append(source)

    def arguments(self, pointer: Value) -> set[int]:
        if pointer not in self._known:
            seen, waiting = {pointer}, [pointer]
            while waiting:
                fresh = set(self._sources.get(waiting.pop(), ())) - seen
                seen |= fresh
                waiting += fresh
            roots = (value for value in seen if value not in self._sources)
            self._known[pointer] = {self._arguments.get(root, ANYWHERE) for root in roots}
        return self._known[pointer]

    def only_argument(self, pointer: Value) -> int:
        first, *others = sorted(self.arguments(pointer))
        return SEVERAL if others and first != ANYWHERE else first

    def may_alias(self, a: Value, b: Value) -> bool:
        left, right, groups = self.arguments(a), self.arguments(b), self._groups
        if groups is None or ANYWHERE in left | right:
            return True
        return not {groups[i] for i in left}.isdisjoint(groups[i] for i in right)


def is_one_row(value: Value) -> bool:
    return bool(value.type.shape) and value.type.shape[-1] == value.type.size


def lane_steps(kernel: Op) -> dict[Value, int]:
    """For each tile of one row whose lanes are a small constant apart, that distance."""
    steps: dict[Value, int] = {}
    for op in walk(kernel):
        if len(op.results) != 1 or not is_one_row(op.result):
            continue
        known = [steps[operand] for operand in op.operands if operand in steps]
        step = None
        if op.name == "tt.make_range":
            step = 1
        elif op.name == "tt.splat" or op.constant() is not None:
            step = 0
        elif len(known) < len(op.operands):
            continue
        elif op.name in ("tt.expand_dims", "arith.extsi"):
            step = known[0]
        elif op.name in ("arith.addi", "tt.addptr", "arith.subi"):
            step = known[0] - known[1] if op.name == "arith.subi" else sum(known)
        elif op.name == "arith.muli":
            factors = (x.op.constant() if x.op else None for x in reversed(op.operands))
            products = (s * f for s, f in zip(known, factors, strict=True) if f is not None)
            step = next(products, None if any(known) else 0)
        if step is not None and abs(step) * op.result.type.size < 2**31:
            steps[op.result] = step
    return steps
