"""Loops over a tile, and the evaluation of lazy values inside them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from flagops.lowering.emit import affine, elementwise, weave
from flagops.lowering.emit.forms import (
    LANE,
    Affine,
    Buffer,
    Detour,
    Form,
    Index,
    Prefix,
    Scalar,
    Vector,
    byte_size,
    c_type,
    viewed_index,
)
from flagops.lowering.ir import Op, Type, Value
from flagops.lowering.ranges import Ranges
from flagops.lowering.schedule import Schedule

LONG_ROW = 512  # from this length, fetching ahead pays
_UNROLLED_ROW = 128  # rows up to this long get a loop of constant length


class Writer:
    """The C text so far, and the variable or buffer that holds each computed value."""

    def __init__(self, woven: bool, ranges: Ranges, schedule: Schedule) -> None:
        self.woven, self.ranges, self.schedule = woven, ranges, schedule
        self.lines: list[str] = []
        self.functions: dict[str, str] = {}  # that the kernel calls: a name for each definition
        self.homes: dict[Value, Scalar | Buffer] = {}
        self.destinations: dict[Value, Buffer] = {}  # for results that have a place waiting
        self.factors: dict[tuple[Op, int], str] = {}  # of dots, made ready early
        self.stack_bytes = 0
        self._depth = 1
        self._numbers = itertools.count()

    def line(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    def fresh(self, stem: str = "t") -> str:
        return f"{stem}{next(self._numbers)}"

    @contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".strip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def buffer(self, name: str, type_: Type) -> Buffer:
        self.line(f"TILE({c_type(type_.element)}, {name}, {type_.size});")
        self.stack_bytes += type_.size * int(c_type(type_.element)[1:]) // 8
        return Buffer.dense(name, type_.shape)

    @contextmanager
    def each_index(self, shape: tuple[int, ...], unrolled: bool = False) -> Iterator[Index]:
        with ExitStack() as stack:
            stack.enter_context(self.braces())
            index = tuple("0" if size == 1 else self.fresh("index") for size in shape)
            for i, size in zip(index, shape, strict=True):
                if size > 1:
                    loop = f"for (i32 {i} = 0; {i} < {size}; {i}++)"
                    stack.enter_context(self.braces("UNROLL " * unrolled + loop))
            yield index

    @contextmanager
    def each_element(self, shape: tuple[int, ...]) -> Iterator[Row]:
        with self.each_index(shape) as index:
            yield Row(self, index)

    def each_row(self, shape: tuple[int, ...], unrolled: bool = False) -> Iterator[Row]:
        """Loop over all axes but the last. The caller fills the row's body and calls `sweep`.

        If that row's indices might wrap, a second one follows, which runs instead when they do.
        """
        with self.each_index(shape[:-1], unrolled) as index:
            detour = Detour(self.fresh("wrapped"))
            with self.braces():
                yield Row(self, (*index, LANE), shape[-1], detour)
            if detour.is_used:
                with self.braces("if (0)"):
                    self.line(f"{detour.label}: COLD;")
                    yield Row(self, (*index, LANE), shape[-1])

    def fill(self, buffer: Buffer, value: Value, convert: str = "") -> Buffer:
        """Compute `value` into a dense buffer, optionally through a conversion to float32."""
        element = "f32" if convert else c_type(value.type.element)
        unused_load = None if self.schedule.sinks[value] else self.pending(value, "tt.load")
        for row in self.each_row(value.type.shape):
            if unused_load and row.fetched(unused_load):
                continue
            row.reads_ahead = row.woven and row.length >= LONG_ROW
            row.body.append(
                f"AT({element}, {buffer.at(row.index)}) = {convert}({row.vector(value)});"
            )
            row.sweep()
        return buffer

    def pending(self, value: Value, name: str) -> Op | None:
        """The op that makes `value`, if it has this name and its result is yet to be computed."""
        return value.op if value.op and value.op.name == name and value not in self.homes else None

    @contextmanager
    def holding(self, tiles: list[Value]) -> Iterator[None]:
        """Computes lazy tiles now, for the code inside."""
        for tile in tiles:
            self.homes[tile] = self.dense(tile)
        yield
        for tile in tiles:
            del self.homes[tile]

    def dense(self, value: Value) -> Buffer:
        """A dense buffer that holds `value`: its own if it has one."""
        home = self.homes.get(value)
        if isinstance(home, Buffer) and home == Buffer.dense(home.address, value.type.shape):
            return home
        return self.fill(self.buffer(self.fresh(f"{value.name}_"), value.type), value)


class Row:
    """One row of a tile loop. Row-wide code is written at once; vector code gathers in `body`.

    Without a `detour` it assumes nothing: every index is a vector, and every access a gather.
    """

    def __init__(
        self, writer: Writer, index: Index = (), length: int = 1, detour: Detour | None = None
    ) -> None:
        self.detour = detour
        self.writer = writer
        self.index = index
        self.length = length
        self._in_woven_order = writer.woven and length >= weave.SHORTEST_ROW
        self.woven = self._in_woven_order and detour is not None
        self.body: list[str] = []
        self.reads_ahead = False
        self.tile_lanes = f"first_lanes({length})"
        self._limits: dict[str, None] = {}
        self._known: dict[tuple[Value, Index], Form] = {}

    def form(self, value: Value, index: Index | None = None) -> Form:
        index = (self.index if index is None else index) if value.type.shape else ()
        if (value, index) not in self._known:
            self._known[value, index] = self._evaluate(value, index)
        return self._known[value, index]

    def bind(self, argument: Value, form: Form) -> None:
        """Gives a combiner's argument its value."""
        self._known[argument, ()] = form

    def scalar(self, value: Value) -> str:
        form = self.form(value)
        assert isinstance(form, Scalar)
        return form.code

    def vector(self, value: Value, index: Index | None = None) -> str:
        form, element = self.form(value, index), c_type(value.type.element)
        if isinstance(form, Scalar):
            return f"splat_{element}({form.code})"
        if self.woven and not isinstance(form, Vector):
            raise weave.OrderMatters
        if isinstance(form, Affine):
            first = f"({element})({form.base} + j * {form.step})"
            return f"(IOTA({element}) * ({element}){form.step} + {first})"
        if isinstance(form, Prefix):
            self._limits[form.limit] = None
            return f"(whole ? splat_i32(-1) : first_lanes_mask({form.limit} - j))"
        return form.code

    def limit(self, mask: Value | None, index: Index | None = None) -> str | None:
        """How many leading elements `mask` selects; None if it is not of that kind."""
        form = self.form(mask, index) if mask else None
        if isinstance(form, Scalar):
            return self._named("i64", f"{form.code} ? {self.length} : 0")
        if isinstance(form, Prefix):
            return self._named("i64", f"MIN({form.limit}, {self.length})")
        return None if mask else str(self.length)

    def lanes(self, mask: Value | None, index: Index | None = None) -> str:
        """One bit for each lane of the current vector that `mask` selects."""
        if mask is None:
            return self.tile_lanes
        if (limit := self.limit(mask, index)) is None:
            return f"lane_bits({self.vector(mask, index)}) & {self.tile_lanes}"
        self._limits[limit] = None
        return f"whole ? {self.tile_lanes} : first_lanes({limit} - j)"

    def fetched(self, load: Op) -> bool:
        """Turn a load whose values go unused into a prefetch, if its row is contiguous."""
        pointer, mask = (*load.operands, None)[:2]
        assert pointer
        address, size = self.form(pointer), byte_size(load.result.type.element)
        if not (isinstance(address, Affine) and address.step == str(size)):
            return False
        if limit := self.limit(mask):
            self.writer.line(f"fetch_row({address.base}, {limit} * {size});")
        return bool(limit)

    def woven_place(self, access: Op, mask: Value | None, index: Index | None = None) -> str:
        """Where the current two vectors of a load or store lie, and how many elements count."""
        pointer = access.operands[0]
        address, limit = self.form(pointer, index), self.limit(mask, index)
        is_bf16 = pointer.type.pointee == "bf16"
        if not (limit and is_bf16 and isinstance(address, Affine) and address.step == "2"):
            raise weave.OrderMatters
        if mask:
            self._limits[limit] = None
        first = "(j - odd * LANES)"
        return f"{address.base} + {first} * 2, whole ? 2 * LANES : {limit} - {first}"

    def sweep(self, end: str | None = None, unroll: int = 1) -> None:
        """Write the inner loop: first where every prefix mask is wholly true, then up to `end`.

        In a row of 32 or more, the first part is an even number of vectors.
        """
        writer, length = self.writer, self.length

        def loop(header: str, whole: int, unroll: int) -> None:
            writer.line(f"#pragma GCC unroll {max(unroll // 2, 1) if self.woven else unroll}")
            with writer.braces(f"for ({header}; j += LANES)"):
                if self.woven:
                    with writer.braces():
                        writer.line(f"enum {{ whole = {whole}, odd = 0 }};", *self.body)
                    writer.line("j += LANES;", "enum { odd = 1 };")
                writer.line(f"enum {{ whole = {whole} }};", *self.body)

        every = f"i32 j = 0; j < {length}"
        short = length <= _UNROLLED_ROW
        if not self.detour:
            return loop(every, 0, 1)
        if not self._limits:
            return loop(every, 1, 8 if short else unroll)
        unmasked = writer.fresh("unmasked")
        writer.line(f"i64 {unmasked} = {length};")
        writer.line(*(f"{unmasked} = MIN({unmasked}, {limit});" for limit in self._limits))
        if short:
            with writer.braces(f"if ({unmasked} == {length})"):
                loop(every, 1, 8)
            with writer.braces("else"):
                loop(f"i32 j = 0; j < {end or length}", 0, 1)
        else:
            writer.line("i64 j = 0;")
            loop(f"; j < ({unmasked} & -2 * LANES)", 1, unroll)
            loop(f"; j < {end or length}", 0, 1)

    def temporary(self, element: str, code: str) -> Vector:
        name = self.writer.fresh()
        self.body.append(f"v_{c_type(element)} {name} = {code};")
        return Vector(name)

    def _named(self, type_name: str, code: str) -> str:
        if re.fullmatch(r"\w+", code):
            return code
        name = self.writer.fresh()
        self.writer.line(f"{type_name} {name} = {code};")
        return name

    def _evaluate(self, value: Value, index: Index) -> Form:
        home, op = self.writer.homes.get(value), value.op
        if isinstance(home, Buffer):
            if self.writer.woven and weave.is_long(value) and index[-1] != LANE:
                raise weave.OrderMatters
            return self._read(home, c_type(value.type.element), index)
        if home:
            return home
        assert op, "arguments always have a home"
        if op.name == "arith.constant":
            return Scalar(self._named(c_type(value.type.element), elementwise.constant(op)))
        if op.name == "tt.make_range":
            start = str(op.integer("start"))
            if index[0] == LANE and not self.detour:
                lanes = "WOVEN_IOTA(j)" if self._in_woven_order else "IOTA(i32) + j"
                return self.temporary("i32", f"{lanes} + {start}")
            if index[0] == LANE:
                return Affine(start, "1")
            return Scalar(self._named("i32", index[0] if start == "0" else f"{start} + {index[0]}"))
        if op.name == "tt.load":
            return self._load(op, index)
        widens = self.woven and op.name == "arith.extf" and LANE in index
        if widens and (load := self.writer.pending(op.operands[0], "tt.load")):
            return self._load_woven(load, index)
        if (source_index := viewed_index(op, index)) is not None:
            return self.form(op.operands[0], source_index)
        return self._elementwise(op, index)

    def _read(self, buffer: Buffer, element: str, index: Index) -> Form:
        address = buffer.at(index)
        if LANE not in index:
            return Scalar(self._named(element, f"*({address})"))
        stride = buffer.strides[index.index(LANE)]
        if stride == 1:
            return self.temporary(element, f"AT({element}, {address})")
        if stride == 2:
            pair = f"AT({element}, {address}), AT({element}, {address} + LANES)"
            return self.temporary(element, f"SHUFFLE({pair}, EVEN)")
        place = f"(i64)({address}), {stride} * sizeof({element})"
        return self.temporary(
            element, f"load_{element}({place}, {self.tile_lanes}, splat_{element}(0))"
        )

    def _load(self, op: Op, index: Index) -> Form:
        pointer, mask, other = (*op.operands, None, None)[:3]
        assert pointer
        element = c_type(op.result.type.element)
        forms = [self.form(operand, index) for operand in op.operands]
        codes = [form.code for form in forms if isinstance(form, Scalar)]
        if len(codes) == len(forms):
            qualifier = "volatile " if "isVolatile = true" in op.text else ""
            read = f"*({qualifier}{element} *){codes[0]}"
            masked = f"{codes[1]} ? {read} : {codes[2] if other else 0}" if mask else read
            return Scalar(self._named(element, masked))
        if self.woven:
            raise weave.OrderMatters
        fill = self.vector(other, index) if other else f"splat_{element}(0)"
        lanes = self.lanes(mask, index)
        if isinstance(address := forms[0], Affine):
            place = f"{address.base} + j * {address.step}, {address.step}"
            if self.reads_ahead and address.step == str(byte_size(op.result.type.element)):
                self.body.append(f"READ_AHEAD({place});")
            return self.temporary(element, f"load_{element}({place}, {lanes}, {fill})")
        gather = "GATHER" if self.detour else "RARE_GATHER"
        place = self.scattered(pointer, index)
        return self.temporary(element, f"{gather}({element}, {place}, {lanes}, {fill})")

    def _load_woven(self, op: Op, index: Index) -> Form:
        """A load of bfloat16, as float32."""
        _, mask, other = (*op.operands, None, None)[:3]
        place = self.woven_place(op, mask, index)
        fill = self.form(other, index) if other else Scalar("0")
        if not isinstance(fill, Scalar):
            raise weave.OrderMatters
        if self.reads_ahead:
            self.body.append(f"READ_WOVEN_AHEAD({place});")
        return self.temporary("f32", f"load_woven({place}, {fill.code}, odd)")

    def scattered(self, pointer: Value, index: Index | None = None) -> str:
        """A base, a vector of offsets and their unit. 32-bit offsets avoid slow 64-bit vectors."""
        if self.detour and (addition := self.writer.pending(pointer, "tt.addptr")):
            base, offsets = self.form(addition.operands[0], index), addition.operands[1]
            if widening := self.writer.pending(offsets, "arith.extsi"):
                offsets = widening.operands[0]
            if isinstance(base, Scalar):
                unit = byte_size(pointer.type.pointee)
                return f"{base.code}, {self.vector(offsets, index)}, {unit}"
        return f"0, {self.vector(pointer, index)}, 1"

    def unless(self, test: str) -> None:
        """Takes the detour if `test` holds. Nothing of the row may have been written yet."""
        assert self.detour
        self.detour.is_used = True
        self.writer.line(f"if (__builtin_expect({test}, 0)) goto {self.detour.label};")

    def _elementwise(self, op: Op, index: Index) -> Form:
        if op.name not in elementwise.RULES:
            raise op.unsupported()
        rule, element = elementwise.RULES[op.name], c_type(op.result.type.element)
        forms = [self.form(operand, index) for operand in op.operands]
        codes = [form.code for form in forms if isinstance(form, Scalar)]
        if len(codes) == len(forms):
            return Scalar(self._named(element, rule(op, codes, False)))
        simple = affine.simplified(op, forms, self.writer.ranges, self.length, self.unless)
        if isinstance(simple, Affine):
            base, step = self._named(element, simple.base), self._named("i64", simple.step)
            return Affine(base, step, simple.may_wrap)
        if simple:
            return Prefix(self._named("i64", simple.limit))
        return self.temporary(element, rule(op, [self.vector(x, index) for x in op.operands], True))
