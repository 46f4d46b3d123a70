"""Slots that repeat, found on the host. Two programs would race for one, and leave a mixture."""

from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from flagops.kernels.common import require_below
from flagops.runtime.plan import Launch, Launches, Scratch, Target, power_of_two
from flagops.runtime.spec import TensorSpec


@triton.jit
def _clear(table):
    """A (pointer, size) hash table of slots. Under half of it is ever used."""
    for start in range(0, table[1], 16):
        tl.store(table[0] + start + tl.arange(0, 16), -1)


@triton.jit
def _place(table, slot):
    """Where the table holds `slot`, or else where it would."""
    at = (slot * 0x4F1BBCDCBFA53E0B >> 32) & table[1] - 1
    while (tl.load(table[0] + at) >= 0) & (tl.load(table[0] + at) != slot):
        at = (at + 1) & table[1] - 1
    return table[0] + at


def _table(count: int) -> dict[str, Any]:
    size = power_of_two(max(4 * count, 16))
    return {"table": Scratch(torch.int64, (size,)), "size": size, "count": count}


@triton.jit(do_not_specialize=["count", "size", "step", "end"])
def _last_writers_kernel(kept_ptr, slots_ptr, table_ptr, count, size, step, end):
    """One program copies the slots, and makes each that comes again later into padding."""
    highest, is_rising = tl.cast(-1, tl.int64), True
    for i in range(count):
        slot = tl.load(slots_ptr + tl.cast(i, tl.int64) * step).to(tl.int64)
        tl.device_assert(slot < end, "slot out of range")
        tl.store(kept_ptr + i, slot)
        is_rising &= (slot < 0) | (slot > highest)
        highest = tl.maximum(highest, slot)
    if not is_rising:
        _clear((table_ptr, size))
        for i in range(count - 1, -1, -1):
            slot = tl.load(kept_ptr + i).to(tl.int64)
            if slot >= 0:
                place = _place((table_ptr, size), slot)
                tl.store(kept_ptr + i, -1, tl.load(place) == slot)
                tl.store(place, slot)


def last_writers(
    target: Target, slots: TensorSpec, end: int
) -> Generator[Launch, None, TensorSpec | Scratch]:
    """The slots to write, so that on the host the last token wins. It raises as `require_below`.

    A repeat is no error, since engines point the tokens of a rehearsal at one slot.
    """
    for check in require_below(target, slots, end, padded=True):
        assert isinstance(check, Launch)
        kept = Scratch(slots.dtype, slots.shape)
        yield Launch(
            _last_writers_kernel, (1,), explain=check.explain,
            kept=kept, slots=slots, step=slots.strides[0], end=end, **_table(slots.numel),
        )  # fmt: skip
        return kept
    return slots


@triton.jit
def _pair(written_ptr, written_strides, read_ptr, read_strides, i):
    """Of the two lists, if neither is padding. A copy to itself is."""
    to = tl.load(written_ptr + tl.cast(i, tl.int64) * written_strides[0]).to(tl.int64)
    source = tl.cast(-1, tl.int64)
    if read_ptr is not None:
        source = tl.load(read_ptr + tl.cast(i, tl.int64) * read_strides[0]).to(tl.int64)
        to = tl.where(source < 0, -1, to)
    return to, tl.where((to < 0) | (to == source), -1, source)


@triton.jit(do_not_specialize=["count", "size", "written_strides", "read_strides"])
def _distinct_kernel(written_ptr, read_ptr, table_ptr, count, size, written_strides, read_strides):
    """One program checks that no slot is written twice, or written and read."""
    _clear((table_ptr, size))
    for is_reading in tl.static_range(1 if read_ptr is None else 2):
        for i in range(count):
            slot = _pair(written_ptr, written_strides, read_ptr, read_strides, i)[is_reading]
            if slot >= 0:
                place = _place((table_ptr, size), slot)
                tl.device_assert(tl.load(place) < 0, "slot repeated")
                tl.store(place, slot, not is_reading)


def require_distinct(
    target: Target, written: TensorSpec, read: TensorSpec | None = None
) -> Launches:
    """On the host, raise if a slot is written twice, or is read by another pair and written."""

    def explain(tensors: Sequence[torch.Tensor]) -> Exception:
        lists = tensors[written.slot].tolist(), tensors[(read or written).slot].tolist()
        pairs = [pair for pair in zip(*lists, strict=True) if min(pair) >= 0]
        counts = Counter(to for to, _ in pairs)
        if repeated := [slot for slot, count in counts.items() if count > 1]:
            return written.error("distinct slots", f"slot {repeated[0]} twice")
        both = next(source for to, source in pairs if source != to and source in counts)
        return written.error("copies that do not overlap", f"slot {both} as source and destination")

    if target.is_host:
        table = _table(written.numel)
        yield Launch(_distinct_kernel, (1,), explain=explain, written=written, read=read, **table)
