"""Decides which tiles are kept in buffers, and which are recomputed inside the loops that use them.

A tile is lazy by default: an expression of the tile index, evaluated by each *sink* (a store,
reduction, dot or buffer) that needs it. That fuses loads, arithmetic and the store into one loop,
and keeps addresses visibly contiguous. A tile gets a buffer when being lazy would repeat real
arithmetic or a gather, would move a load past a store, or would nest too deeply.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from flagops.lowering import runs
from flagops.lowering.ir import VIEWS, Op, Value, walk
from flagops.lowering.pointers import Origins, lane_steps

_WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_store")
_SINKS = (
    *(*_WRITES, "tt.reduce", "tt.scan", "tt.dot", "tt.dot_scaled", "tt.reshape", "tt.split"),
    *("tt.join", "tt.cat", "tt.histogram", "tt.gather", "tt.call", "tt.map_elementwise"),
    *("tt.atomic_load", "tt.atomic_poll", runs.NAME),
)
_FREE = (*VIEWS, "arith.constant", "arith.extf", "tt.bitcast", "tt.load")
_LOOPS = ("scf.for", "scf.while")
_DEEPEST = 64  # of a lazy expression, which is evaluated by recursion


def is_sink(op: Op) -> bool:
    return op.name in _SINKS or op.name.startswith(("scf.", "cf."))


def load_of(op: Op) -> Op | None:
    """A widened load counts as one: buffering it saves widening it again in each sink."""
    source = op.operands[0].op if op.name == "arith.extf" else op
    return source if source and source.name == "tt.load" else None


class Schedule:
    """`buffered` has the elementwise tiles that are computed once, where they are defined.

    `read_first` has, for a write, the loaded tiles that it may overwrite. It must read those whole
    before it writes a lane. `may_meet` has those that lie in a line, as the store does, so that a
    test of their addresses can tell.
    """

    def __init__(self, kernel: Op, origins: Origins) -> None:
        self.origins, self.steps = origins, lane_steps(kernel)
        self.order = list(walk(kernel))
        self.position = {op: index for index, op in enumerate(self.order)}
        self.loops: dict[Op, list[Op]] = defaultdict(list)  # around an op, outermost first
        self.end: dict[Op, int] = {}
        for loop in (op for op in self.order if op.name in _LOOPS):
            for op in walk(loop):
                self.loops[op].append(loop)
                self.end[loop] = self.position[op]
        self.writes = [op for op in self.order if op.name in _WRITES]
        self.sinks: dict[Value, set[Op]] = defaultdict(set)
        self.repeated: set[Value] = set()  # evaluated more than once per element by one sink
        self.reordered: set[Value] = set()  # evaluated at another index than the sink's own
        self.loaded: set[Value] = set()  # tiles that are, or are computed from, a loaded tile
        for op in self.order:
            if op.name == "tt.load" or self.loaded.intersection(op.operands):
                self.loaded.update(result for result in op.results if result.type.shape)
        self.read_first: dict[Op, list[Value]] = defaultdict(list)
        self.may_meet: dict[Op, list[Value]] = defaultdict(list)
        self.buffered = self.choose_buffers()

    def crosses_write(self, load: Op, value: Value) -> bool:
        """Whether evaluating `load` in the sinks of `value` could see a later write."""
        for sink in self.sinks[value]:
            entered = [loop for loop in self.loops[sink] if loop not in self.loops[load]]
            last = self.end[entered[0]] if entered else self.position[sink] - 1
            if any(self.position[load] < self.position[write] <= last for write in self.writes):
                return True
        return False

    def overwriters(self, load: Op, value: Value) -> Iterator[Op]:
        """The sinks of `value` in which one lane may write what another reads through `load`."""
        pointer = load.operands[0]
        for sink in self.sinks[value]:
            if sink.name in _WRITES and self.origins.may_alias(sink.operands[0], pointer):
                in_place = sink.operands[0] is pointer and value not in self.reordered
                if not (in_place and self.steps.get(pointer)):
                    yield sink

    def needs_buffer(self, op: Op) -> bool:
        value = op.result
        if load := load_of(op):
            return "isVolatile = true" in load.text or self.crosses_write(load, value)
        if op.name in _FREE:
            return False
        if value.type.element.startswith(("i", "ptr")):
            # Indices stay lazy, to be seen as contiguous. Those read from memory never are.
            is_data = value.type.element == "i32" and value in self.loaded
            return is_data and value in self.repeated and len(self.sinks[value]) > 1
        return len(self.sinks[value]) > 1 or value in self.repeated

    def choose_buffers(self) -> set[Value]:
        kept: set[Value] = set()
        depth: dict[Value, int] = defaultdict(int)
        unwidened = {x for op in self.order if op.name != "arith.extf" for x in op.operands}
        for op in reversed(self.order):
            lazy = bool(op.results and op.result.type.shape) and not is_sink(op)
            if lazy and (depth[op.result] >= _DEEPEST or self.needs_buffer(op)):
                kept.add(op.result)
                lazy = False
            if lazy and (load := load_of(op)) and (load is not op or op.result in unwidened):
                for sink in self.overwriters(load, op.result):
                    lines = all(self.steps.get(access.operands[0]) for access in (load, sink))
                    testable = lines and sink.name == "tt.store" and op.result not in self.reordered
                    (self.may_meet if testable else self.read_first)[sink].insert(0, op.result)
            repeats = op.name == "tt.broadcast" or (lazy and op.result in self.repeated)
            for operand in op.operands:
                self.sinks[operand] |= self.sinks[op.result] if lazy else {op}
                depth[operand] = max(depth[operand], depth[op.result] + 1 if lazy else 0)
                in_deeper_loop = operand.op and len(self.loops[op]) > len(self.loops[operand.op])
                if in_deeper_loop or repeats:
                    self.repeated.add(operand)
                if lazy and (op.name in VIEWS or op.result in self.reordered):
                    self.reordered.add(operand)
        return kept
