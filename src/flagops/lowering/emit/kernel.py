"""Turns a kernel's IR into a C file: its statements, control flow and entry point."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flagops.lowering import LoweringError, ir, rewrite, runs, schedule
from flagops.lowering.emit import across, dots, memory, packed, printing, weave
from flagops.lowering.emit.forms import ELEMENTS, Buffer, Scalar, c_string, c_type
from flagops.lowering.emit.loops import Row, Writer
from flagops.lowering.ir import Block, Op, Value
from flagops.lowering.pointers import Origins
from flagops.lowering.ranges import Ranges

_MAX_STACK_BYTES = 256 << 20  # the driver lends a stack to a thread whose own is too small

_TILE_STATEMENTS: dict[str, Callable[[Writer, Op], None]] = {
    "tt.store": memory.store,
    "tt.atomic_rmw": memory.atomic,
    "tt.atomic_cas": memory.atomic,
    "tt.atomic_load": memory.atomic_read,
    "tt.atomic_poll": memory.atomic_read,
    "tt.atomic_store": memory.atomic_store,
    "tt.reduce": across.reduce,
    "tt.scan": across.scan,
    "tt.histogram": across.histogram,
    "tt.dot": dots.dot,
    "tt.dot_scaled": dots.scaled_dot,
    runs.NAME: packed.run_dot,
    "tt.gather": across.gather,
    "tt.cat": across.cat,
    "tt.print": printing.device_print,
    "tt.reshape": across.reshape,
    "tt.split": across.split,
    "tt.join": across.join,
}
# One thread runs a whole program, and launches never overlap, so these have nothing to do.
_IGNORED = ("gpu.barrier", "ttg.barrier", "llvm.intr.assume", "tt.grid_dependency_")

_FILE = """\
#include "vector.h"
#include "floats.h"
#include "tiles.h"
#include "packed.h"
#include "runs.h"
#include "fixed.h"
#include "weave.h"
#include "library.h"

void flagops_check_next_store(void);
int flagops_check_access(int kind, i64 program, int argument, i64 address, int size);
{functions}
INLINE int run_program(const i64 *arguments, const i64 *grid, i64 program, i32 x, i32 y, i32 z) {{
{body}
}}

const char sites[] = {sites};
const i64 tile_bytes = {tile_bytes};

int run(const i64 *arguments, const i64 *grid, i64 begin, i64 end) {{
    i32 x = begin % grid[0], y = begin / grid[0] % grid[1], z = begin / grid[0] / grid[1];
    for (i64 program = begin; program < end; program++) {{
        int status = run_program(arguments, grid, program, x, y, z);
        if (status) return status;
        if (++x == grid[0] && (x = 0, ++y == grid[1])) y = 0, z++;
    }}
    return 0;
}}
"""


@dataclass
class _Variable:
    """A value that control flow assigns. A tile has two buffers, which swap at each assignment."""

    value: Value
    spare: str = ""


class _Emitter:
    def __init__(self, kernel: Op, plan: schedule.Schedule, checked: bool, woven: bool) -> None:
        self.writer = Writer(woven, Ranges(kernel), plan)
        self.kernel = kernel
        self.checked = checked
        self.buffered, self.origins = plan.buffered, plan.origins
        self.sites: list[str] = []  # what a kernel's status means: status n is sites[n - 1]
        self.labels: dict[str, list[_Variable]] = {}
        self.location = ""
        self.calls: list[tuple[list[_Variable], str]] = []  # each one's results and end label
        self.used = {operand for op in ir.walk(kernel) for operand in op.operands}

    def site(self, op: Op, what: str) -> int:
        self.sites.append(f"{op.location}: {what}".replace("\n", " "))
        return len(self.sites)

    def program(self) -> None:
        writer = self.writer
        for index, argument in enumerate(self.kernel.blocks[0].arguments):
            element = c_type(argument.type.element)
            array = "((const f64 *)arguments)" if element[0] == "f" else "arguments"
            writer.line(f"const {element} {argument.name} = {array}[{index}];")
            writer.homes[argument] = Scalar(argument.name)
        self.function(self.kernel)

    def function(self, op: Op) -> None:
        self.labels |= {block.label: self.declare(block.arguments) for block in op.blocks[1:]}
        for block in op.blocks:
            if block.label:
                self.writer.line(f"{block.label}:;")
            self.statements(block.ops)

    def statements(self, ops: list[Op]) -> None:
        for op in ops:
            self.statement(op)

    def statement(self, op: Op) -> None:
        writer = self.writer
        for value in op.results:
            for element in filter(None, (value.type.element, value.type.pointee)):
                if element not in ELEMENTS:
                    raise op.unsupported(f"on {element}")
        if self.checked and op.name in memory.ACCESSES:
            argument = self.origins.only_argument(op.operands[0])
            status = self.site(op, op.name.replace("tt.", "tl."))
            memory.inspect(writer, op, argument, status, not self.used.isdisjoint(op.results))
        if op.name == "tt.elementwise_inline_asm":
            raise op.unsupported()
        is_lazy = op.results and op.result.type.shape and op.result not in self.buffered
        if op.name.startswith(_IGNORED) or (is_lazy and not schedule.is_sink(op)):
            return
        if op.location and op.location != self.location:
            self.location = op.location
            writer.line(f"// {c_string(os.path.basename(op.location))}")
        if op.name in _TILE_STATEMENTS:
            _TILE_STATEMENTS[op.name](writer, op)
        elif op.name in _CONTROL:
            _CONTROL[op.name](self, op)
        elif len(op.results) != 1 or op.blocks or schedule.is_sink(op):
            raise op.unsupported()
        elif op.result.type.shape:
            writer.homes[op.result] = writer.dense(op.result)
        else:
            writer.homes[op.result] = Scalar(self.scalar(op.result))

    def scalar(self, value: Value) -> str:
        return Row(self.writer).scalar(value)

    def declare(self, values: list[Value]) -> list[_Variable]:
        writer, variables = self.writer, []
        for value in values:
            element, name = c_type(value.type.element), value.name
            if value.type.shape:
                first, second = (writer.buffer(f"{name}_{n}", value.type).address for n in "ab")
                writer.line(f"{element} *{name} = {first}, *{name}_spare = {second};")
                writer.homes[value] = Buffer.dense(name, value.type.shape)
                variables.append(_Variable(value, f"{name}_spare"))
            else:
                writer.line(f"{element} {name};")
                writer.homes[value] = Scalar(name)
                variables.append(_Variable(value))
        return variables

    def assign(self, variables: list[_Variable], sources: list[Value]) -> None:
        """Assign all at once: no source sees another variable's new value."""
        writer, updates = self.writer, []
        for variable, source in zip(variables, sources, strict=True):
            name, element, new = variable.value.name, c_type(source.type.element), writer.fresh()
            if variable.spare and writer.homes.get(source) is writer.homes[variable.value]:
                continue
            if variable.spare:
                spare = Buffer.dense(variable.spare, source.type.shape)
                if writer.homes.get(source) != spare:
                    writer.fill(spare, source)
                writer.line(f"{element} *{new} = {variable.spare};")
                updates.append(f"{variable.spare} = {name};")
            else:
                writer.line(f"{element} {new} = {self.scalar(source)};")
            updates.append(f"{name} = {new};")
        writer.line(*updates)

    def body(self, block: Block, variables: list[_Variable]) -> None:
        """A block whose closing yield, if it has one, assigns `variables`."""
        yielded = block.ops[-1].operands if variables else []
        for variable, source in zip(variables, yielded, strict=True):
            if source.op in block.ops and source.op and source.op.name == "tt.dot":
                self.writer.destinations[source] = Buffer.dense(variable.spare, source.type.shape)
        self.statements([op for op in block.ops if op.name != "scf.yield"])
        self.assign(variables, yielded)

    def alias(self, values: list[Value], variables: list[_Variable]) -> None:
        for value, variable in zip(values, variables, strict=True):
            self.writer.homes[value] = self.writer.homes[variable.value]

    def for_loop(self, op: Op) -> None:
        counter, *carried = op.blocks[0].arguments
        start, stop, step = map(self.scalar, op.operands[:3])
        dots.prepare_factors(self.writer, op)
        variables = self.declare(carried)
        self.assign(variables, op.operands[3:])
        i, element, trips = counter.name, c_type(counter.type.element), self.writer.fresh("trips")
        self.writer.homes[counter] = Scalar(i)
        # The last step may pass the type's end, so the trips are counted first.
        bits, kind = f"u{element[1:]}", f"u{element[1:]}" if op.keyword == "unsigned" else element
        self.writer.line(
            f"{bits} {trips} = ({kind}){start} < ({kind}){stop} && ({kind}){step} > 0"
            f" ? ({bits})(({bits}){stop} - {start} - 1) / ({bits}){step} + 1 : 0;"
        )
        with self.writer.braces(f"for ({element} {i} = {start}; {trips}--; {i} += {step})"):
            self.body(op.blocks[0], variables)
        self.alias(op.results, variables)

    def while_loop(self, op: Op) -> None:
        before, after = op.blocks
        carried, results = self.declare(before.arguments), self.declare(op.results)
        self.assign(carried, op.operands)
        self.alias(after.arguments, results)
        with self.writer.braces("for (;;)"):
            self.statements(before.ops[:-1])
            condition, *passed = before.ops[-1].operands
            self.assign(results, passed)
            self.writer.line(f"if (!{self.scalar(condition)}) break;")
            self.body(after, carried)

    def conditional(self, op: Op) -> None:
        results = self.declare(op.results)
        headers = (f"if ({self.scalar(op.operands[0])})", "else")
        for header, block in zip(headers, op.blocks, strict=False):
            with self.writer.braces(header):
                self.body(block, results)

    def branch(self, op: Op) -> None:
        """The jumps that an early `return` becomes."""
        operands = list(op.operands)
        test = f"if ({self.scalar(operands.pop(0))})" if op.name == "cf.cond_br" else ""
        labels = re.findall(r"\^(\w+)", op.text)
        for header, label in zip((test, "else"), labels, strict=False):
            variables = self.labels[label]
            with self.writer.braces(header):
                self.assign(variables, [operands.pop(0) for _ in variables])
                self.writer.line(f"goto {label};")

    def call(self, op: Op) -> None:
        self.calls.append((self.declare(op.results), self.writer.fresh("returned")))
        with self.writer.braces():
            self.function(op)
        self.writer.line(f"{self.calls.pop()[1]}:;")

    def leave(self, op: Op) -> None:
        if not self.calls:
            return self.writer.line("return 0;")
        results, label = self.calls[-1]
        self.assign(results, op.operands)
        self.writer.line(f"goto {label};")

    def assertion(self, op: Op) -> None:
        (condition,) = op.operands
        status = self.site(op, op.quoted)
        with self.writer.each_element(condition.type.shape) as row:
            self.writer.line(f"if (!{row.scalar(condition)}) return {status};")

    def grid_query(self, op: Op) -> None:
        size = f"(i32)grid[{'xyz'.index(op.keyword)}]"
        self.writer.line(f"i32 {op.result.name} = {op.keyword if 'id' in op.name else size};")
        self.writer.homes[op.result] = Scalar(op.result.name)


_CONTROL: dict[str, Callable[[_Emitter, Op], None]] = {
    "scf.for": _Emitter.for_loop,
    "scf.while": _Emitter.while_loop,
    "scf.if": _Emitter.conditional,
    "cf.br": _Emitter.branch,
    "cf.cond_br": _Emitter.branch,
    "tt.call": _Emitter.call,
    "tt.return": _Emitter.leave,
    "tt.assert": _Emitter.assertion,
    "tt.get_program_id": _Emitter.grid_query,
    "tt.get_num_programs": _Emitter.grid_query,
}


def lower(triton_ir: str, checked: bool = False, groups: Sequence[int] | None = None) -> str:
    """The C source of a kernel. It exports `run`, `tile_bytes` and `sites`, a line per status.

    `groups` has a number for each run-time argument; those that differ in it share no memory.
    """
    kernel = ir.parse(triton_ir)
    rewrite.rewrite(kernel)
    plan = schedule.Schedule(kernel, Origins(kernel, groups))
    try:
        emitter = _Emitter(kernel, plan, checked, woven=weave.may_suit(kernel))
        emitter.program()
    except weave.OrderMatters:
        emitter = _Emitter(kernel, plan, checked, woven=False)
        emitter.program()
    if emitter.writer.stack_bytes > _MAX_STACK_BYTES:
        raise LoweringError(
            f"{emitter.location}: the kernel's tiles need {emitter.writer.stack_bytes} bytes, "
            f"and the CPU lowering allows {_MAX_STACK_BYTES}; use smaller tiles"
        )
    sites = c_string("\n".join(emitter.sites))
    writer = emitter.writer
    functions = "".join(f"OUTLINE void {name}{text}\n" for text, name in writer.functions.items())
    return _FILE.format(
        functions=functions,
        body="\n".join(writer.lines),
        sites=sites,
        tile_bytes=writer.stack_bytes,
    )
