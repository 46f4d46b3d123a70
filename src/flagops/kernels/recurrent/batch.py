"""A ragged batch whose sequences each read a state from a slot, and write one back."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.lowering.tuples import varying
from flagops.runtime.plan import Launch, Scratch, Target
from flagops.runtime.spec import INDICES, TensorSpec


class Addressing(NamedTuple):
    """The arguments that all of the family's stateful ops share: tensors, or their specs."""

    state_indices: Any
    query_starts: Any
    has_initial_state: Any
    dst_indices: Any
    null_index: int
    num_accepted: Any = None


@varying("ptr", "stride", "size")
class Column(NamedTuple):
    """A value for each sequence. An absent one is empty, so that all calls share a build."""

    ptr: Any
    stride: int
    size: int


@varying("step", "drafts", "null", "tokens", "slots")
class Batch(NamedTuple):
    sources: Column
    starts: Column
    resumes: Column
    destinations: Column
    accepted: Column
    step: int  # from one token's slot to the next one's, in `sources`; 0 if they share it
    drafts: int  # with `accepted`, the most tokens that a sequence may have
    null: int
    tokens: int
    slots: int


@triton.jit
def _value(column, seq, default):
    value = tl.load(column.ptr + seq * column.stride, seq < column.size, 0).to(tl.int64)
    return tl.where(seq < column.size, value, default)


@triton.jit
def _listed(batch, seq, place):
    sources = batch.sources
    return tl.load(sources.ptr + seq * sources.stride + place * batch.step).to(tl.int64)


@triton.jit
def _usable(batch, slot):
    return tl.where((slot < 0) | (slot == batch.null) | (slot >= batch.slots), -1, slot)


@triton.jit
def locate(batch, seq):
    """A sequence's first token, its count, the slot to read or else -1, and whether to read it."""
    first, end = _value(batch.starts, seq, seq), _value(batch.starts, seq + 1, seq + 1)
    count, place = end - first, accepted(batch, seq) - 1
    is_inside = (first >= 0) & (count >= 0) & (end <= batch.tokens)
    fits = (count > 0) & (count <= batch.drafts) & (place >= 0) & (place < batch.drafts)
    is_served = is_inside & (fits | (batch.accepted.size == 0))
    source = tl.where(is_served, _usable(batch, _listed(batch, seq, place * is_served)), -1)
    return first, tl.where(is_inside, count, 0), source, _value(batch.resumes, seq, 1) != 0


@triton.jit
def accepted(batch, seq):
    return _value(batch.accepted, seq, 1)


@triton.jit
def destination(batch, seq, token):
    """The slot for the state after a sequence's `token`, or -1."""
    return _usable(batch, _value(batch.destinations, seq, _listed(batch, seq, token)))


@triton.jit
def _check_kernel(batch, writers_ptr):
    """One program, on the host. `writers` is cleared only where it is used, since pools are big."""
    for phase in range(3):
        for i in range(batch.sources.size):
            seq = tl.cast(i, tl.int64)
            first, end = _value(batch.starts, seq, seq), _value(batch.starts, seq + 1, seq + 1)
            tl.device_assert((first >= 0) & (first <= end) & (end <= batch.tokens), "starts")
            count, place = end - first, accepted(batch, seq) - 1
            if (batch.accepted.size == 0) | (count > 0):
                fits = (count <= batch.drafts) & (place >= 0) & (place < batch.drafts)
                tl.device_assert(fits | (batch.accepted.size == 0), "drafts")
                source = _listed(batch, seq, place)
                tl.device_assert(source < batch.slots, "source")
                if _usable(batch, source) >= 0:
                    tl.store(writers_ptr + source, -1, phase == 0)
                    writer = tl.load(writers_ptr + source)
                    tl.device_assert((phase < 2) | (writer < 0) | (writer == i), "overwritten")
                    for token in range(tl.where(batch.step != 0, count, 1)):
                        slot = _value(batch.destinations, seq, _listed(batch, seq, token))
                        tl.device_assert(slot < batch.slots, "destination")
                        if _usable(batch, slot) >= 0:
                            is_free = tl.load(writers_ptr + slot, phase == 1, -1) < 0
                            tl.device_assert(is_free, "repeated")
                            tl.store(writers_ptr + slot, tl.where(phase == 0, -1, i))


class Run(NamedTuple):
    """One sequence, on the host. Padding is -1."""

    tokens: range
    source: int
    resumes: bool
    destinations: list[int]  # for the last state, or for the one after each token
    accepted: int


def runs(given: Addressing) -> Iterator[Run]:
    def values(tensor: torch.Tensor | None, default: Any) -> list[Any]:
        return list(default) if tensor is None else tensor.tolist()

    def slot(index: int) -> int:
        return -1 if index < 0 or index == given.null_index else index

    rows = given.state_indices.tolist()
    starts = values(given.query_starts, range(len(rows) + 1))
    resumes = values(given.has_initial_state, [True] * len(rows))
    counts, written = values(given.num_accepted, [1] * len(rows)), values(given.dst_indices, rows)
    for seq, row in enumerate(rows):
        tokens, count = range(starts[seq], starts[seq + 1]), counts[seq]
        if given.state_indices.ndim == 1:
            source, slots = row, [written[seq]]
        else:
            source, slots = row[(count - 1) % len(row)], row[: len(tokens)]
        if tokens or given.num_accepted is None:
            yield Run(tokens, slot(source), resumes[seq], list(map(slot, slots)), count)


def _fault(given: Addressing, batch: Batch) -> Exception:
    """What `_check_kernel` found, in words."""
    starts = [] if given.query_starts is None else given.query_starts.tolist()
    for low, start in zip([0, *starts], starts, strict=False):
        if not low <= start <= batch.tokens:
            return expected("query_starts", f"rising values in [0, {batch.tokens}]", start)
    for run in runs(given) if given.num_accepted is not None else ():
        if not 1 <= run.accepted <= batch.drafts:
            return expected("num_accepted", f"values in [1, {batch.drafts}]", run.accepted)
        if len(run.tokens) > batch.drafts:
            wanted = f"at most {batch.drafts} tokens a sequence, which the states have room for"
            return expected("query_starts", wanted, len(run.tokens))
    real = [run for run in runs(given) if run.source >= 0]
    name = "state_indices" if given.dst_indices is None else "dst_indices"
    writes = Counter(slot for run in real for slot in run.destinations if slot >= 0)
    for argument, slots in (("state_indices", [run.source for run in real]), (name, writes)):
        if (highest := max(slots, default=0)) >= batch.slots:
            return expected(argument, f"values below {batch.slots}", highest)
    if repeated := [slot for slot, count in writes.items() if count > 1]:
        return expected(name, "distinct slots", f"slot {repeated[0]} twice")
    both = next(r.source for r in real if r.source in writes and r.source not in r.destinations)
    return expected(name, "slots that no other sequence reads", f"slot {both}")


def plan_batch(
    target: Target, given: Addressing, tokens: int, slots: int, drafts: int | None = None
) -> Generator[Launch, None, Batch]:
    """Checks the indices, and on the host their values too.

    `drafts` is how many speculative tokens one state has room for. Otherwise each needs a slot.
    """
    indices, starts, resumes, destinations, null_index, counts = given
    seqs, step = "sequences" if starts else tokens, 0
    if counts and drafts is None:
        seqs, drafts = indices.expect(INDICES, seqs, "drafts")
        step = indices.strides[1] if drafts > 1 else 0
        if not drafts or (drafts > 1 and not step):
            raise indices.error("a slot for each draft", f"shape {indices.shape}, step {step}")
    else:
        (seqs,) = indices.expect(INDICES, seqs)
    if counts and destinations:
        raise destinations.error("None with num_accepted", "a tensor")

    def column(x: TensorSpec | None, dtypes: tuple[torch.dtype, ...], size: Any = seqs) -> Column:
        if not x:
            return Column(Scratch(indices.dtype if dtypes is INDICES else dtypes[0], (0,)), 0, 0)
        x.expect(dtypes, size)
        return Column(x, x.strides[0], size)

    batch = Batch(
        Column(indices, indices.strides[0], indices.shape[0]),
        column(starts, INDICES, indices.shape[0] + 1),
        column(resumes, (torch.bool,)),
        column(destinations, INDICES),
        column(counts, INDICES),
        *(step, drafts or 0, null_index, tokens, slots),
    )

    def explain(tensors: Sequence[torch.Tensor]) -> Exception:
        values: list[Any] = [tensors[x.slot] if isinstance(x, TensorSpec) else x for x in given]
        return _fault(Addressing(*values), batch)

    if target.is_host:
        writers = Scratch(torch.int32, (slots,))
        yield Launch(_check_kernel, (1,), explain=explain, batch=batch, writers=writers)
    return batch
