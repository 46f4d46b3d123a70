"""Decides which tiles are kept in buffers, and which are recomputed inside the loops that use them.

A tile is lazy by default: an expression of the tile index, evaluated by each *sink* (a store,
reduction, dot or buffer) that needs it. That fuses loads, arithmetic and the store into one loop,
and keeps addresses visibly contiguous. A tile gets a buffer when being lazy would repeat real
arithmetic or a gather, or would move a load past a store.
"""

from __future__ import annotations

from collections import defaultdict

from flagops.lowering.ir import Op, Value

_WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas")
_SINKS = (
    *_WRITES,
    "tt.reduce",
    "tt.scan",
    "tt.dot",
    "tt.reshape",
    "tt.split",
    "tt.join",
    "tt.histogram",
)
_VIEWS = ("tt.broadcast", "tt.expand_dims", "tt.splat", "tt.trans")
_FREE = (*_VIEWS, "arith.constant", "arith.extf", "tt.bitcast", "tt.load")
_LOOPS = ("scf.for", "scf.while")


def is_sink(op: Op) -> bool:
    return op.name in _SINKS or op.name.startswith(("scf.", "cf."))


def root(pointer: Value) -> Value:
    """The kernel argument, or other opaque pointer, that `pointer` is an offset from."""
    while pointer.op and pointer.op.name in (*_VIEWS, "tt.addptr", "tt.bitcast"):
        pointer = pointer.op.operands[0]
    return pointer


class _Scheduler:
    def __init__(self, kernel: Op) -> None:
        self.order = [op for block in kernel.blocks for op in block.walk()]
        self.position = {op: index for index, op in enumerate(self.order)}
        self.loops: dict[Op, list[Op]] = defaultdict(
            list
        )  # the loops around an op, outermost first
        self.end: dict[Op, int] = {}
        for loop in (op for op in self.order if op.name in _LOOPS):
            for op in (op for block in loop.blocks for op in block.walk()):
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

    def crosses_write(self, load: Op, value: Value) -> bool:
        """Whether evaluating `load` in the sinks of `value` could see a later write."""
        for sink in self.sinks[value]:
            entered = [loop for loop in self.loops[sink] if loop not in self.loops[load]]
            last = self.end[entered[0]] if entered else self.position[sink] - 1
            if any(self.position[load] < self.position[write] <= last for write in self.writes):
                return True
            if sink.name in _WRITES and root(sink.operands[0]) is root(load.operands[0]):
                in_place = sink.operands[0] is load.operands[0]
                if value in self.reordered or not in_place:
                    return True
        return False

    def needs_buffer(self, op: Op) -> bool:
        value = op.result
        source = op.operands[0].op if op.name == "arith.extf" else op
        if source and source.name == "tt.load":
            # Buffering a widened load saves widening it again in each sink.
            return self.crosses_write(source, value)
        if op.name in _FREE:
            return False
        if value.type.element.startswith(("i", "ptr")):
            # Indices stay lazy, to be seen as contiguous. Those read from memory never are.
            is_data = value.type.element == "i32" and value in self.loaded
            return is_data and value in self.repeated and len(self.sinks[value]) > 1
        return len(self.sinks[value]) > 1 or value in self.repeated

    def buffered(self) -> set[Value]:
        kept = set()
        for op in reversed(self.order):
            lazy = bool(op.results and op.result.type.shape) and not is_sink(op)
            if lazy and self.needs_buffer(op):
                kept.add(op.result)
                lazy = False
            for operand in op.operands:
                self.sinks[operand] |= self.sinks[op.result] if lazy else {op}
                in_deeper_loop = operand.op and len(self.loops[op]) > len(self.loops[operand.op])
                if in_deeper_loop or (lazy and op.result in self.repeated):
                    self.repeated.add(operand)
                if op.name == "tt.broadcast":
                    self.repeated.add(operand)
                if lazy and (op.name in _VIEWS or op.result in self.reordered):
                    self.reordered.add(operand)
        return kept


def buffered_values(kernel: Op) -> set[Value]:
    """The elementwise tiles of `kernel` that are computed once, where they are defined."""
    return _Scheduler(kernel).buffered()
