"""Spreads most of top-k and top-p over a GPU: all but a row's few likely survivors are dropped.

Logits are counted by level, a level being half a unit wide. The counts prove how deep the filters
can reach, and only the logits down to there are listed for the exact search. A row that would need
too long a list, or too many levels, is left whole.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flagops.kernels.common import INF, Vector, element
from flagops.kernels.rows import load_tile, own_tile, store_tile
from flagops.runtime.plan import Launch, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import TensorSpec

LEVELS = tl.constexpr(64)  # the last one holds all that is deeper
FAR = tl.constexpr(1e6)  # levels end here
_CAPACITY = 16384


class Lists(NamedTuple):
    values_ptr: Any  # [batch, CAPACITY], in the order of the row; -inf pads to a multiple of 16
    tokens_ptr: Any  # likewise, padded with -1
    lengths_ptr: Any  # [batch]; 0 leaves the row whole
    totals_ptr: Any  # [batch]: the mass that p is a share of, or 0 if top-k decides that
    CAPACITY: tl.constexpr


@triton.jit
def filters(ks, ps, index, vocab):
    """A row's k and p. They are `vocab` and 1 or more where off."""
    k, p = tl.cast(vocab, tl.int32), 1.0
    if ks is not None:
        wanted = tl.load(element(ks, index))
        k = tl.where((wanted > 0) & (wanted < vocab), wanted, vocab).to(tl.int32)
    if ps is not None:
        p = tl.load(element(ps, index)).to(tl.float32)
    return k, p


@triton.jit
def _level(x):
    return tl.ceil(2 * tl.where(x > -FAR, tl.minimum(x, FAR), -FAR)).to(tl.int32)


@triton.jit
def _count_levels_kernel(
    counts_ptr,  # [batch, chunks, LEVELS] scratch, from the level of the chunk's best down
    bests_ptr,  # [batch, chunks] scratch
    masses_ptr,  # [batch, chunks] scratch, where the chunk's best weighs 1
    logits_ptr,  # [batch, vocab]
    ks,
    ps,
    vocab,
    logits_strides,
    CHUNK: tl.constexpr,
):
    """One program covers one chunk of a row."""
    index, row, start = own_tile(logits_ptr, logits_strides, vocab, CHUNK)
    k, p = filters(ks, ps, index, vocab)
    if (k < vocab) | (p < 1.0):
        x = load_tile(row, start, CHUNK, -INF)
        best, chunk = tl.max(tl.where(x > -INF, x, -INF)), tl.program_id(0).to(tl.int64)
        counts = tl.histogram(tl.minimum(_level(best) - _level(x), LEVELS - 1), LEVELS, x > -INF)
        tl.store(counts_ptr + chunk * LEVELS + tl.arange(0, LEVELS), counts)
        tl.store(bests_ptr + chunk, best)
        tl.store(masses_ptr + chunk, tl.sum(tl.where(x > -INF, tl.exp(x - best), 0.0)))


@triton.jit
def _choose_floor_kernel(
    floors_ptr,  # [batch] scratch: the lowest level to list
    offsets_ptr,  # [batch, chunks] scratch: each chunk's place in the list
    lists,  # padded and measured here
    counts_ptr,
    bests_ptr,
    masses_ptr,
    ks,
    ps,
    vocab,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """One program covers one row."""
    index, length = tl.program_id(0).to(tl.int64), 0
    k, p = filters(ks, ps, index, vocab)
    if (k < vocab) | (p < 1.0):
        chunks, depths = index * tl.cdiv(vocab, CHUNK) + tl.arange(0, CHUNKS), tl.arange(0, LEVELS)
        real = tl.arange(0, CHUNKS) < tl.cdiv(vocab, CHUNK)
        bests = tl.load(bests_ptr + chunks, real, -INF)
        masses = tl.load(masses_ptr + chunks, real, 0.0)
        best = tl.max(bests)
        total = tl.sum(masses * tl.exp(bests - best))
        # Rotated to the row's levels. What wraps around is deeper than the last of them.
        own = depths[None, :] - (_level(best) - _level(bests))[:, None]
        counts = tl.load(
            counts_ptr + chunks[:, None] * LEVELS + (own & LEVELS - 1), real[:, None], 0
        )
        finite = tl.sum(counts)
        counts = tl.where((own >= 0) & (depths < LEVELS - 1)[None, :], counts, 0)
        by_depth = tl.sum(counts, 0)
        by_depth = tl.where(depths < LEVELS - 1, by_depth, finite - tl.sum(by_depth))
        most_mass = by_depth * tl.exp(0.5 * (_level(best) - depths) - best)
        depth = tl.where(
            k < vocab,
            tl.sum((tl.cumsum(by_depth) < tl.minimum(k, finite)).to(tl.int32)),
            tl.max(tl.where(tl.cumsum(most_mass, reverse=True) > (1 - p) * total, depths, 0)),
        )
        listed = tl.sum(tl.where(depths[None, :] <= depth, counts, 0), 1)
        count = tl.sum(listed)
        if (tl.abs(best) < FAR / 2) & (depth < LEVELS - 1) & (count <= lists.CAPACITY):
            length, padding = tl.cdiv(count, 16) * 16, count + tl.arange(0, 16)
            tl.store(lists.values_ptr + index * lists.CAPACITY + padding, -INF, padding < length)
            tl.store(lists.tokens_ptr + index * lists.CAPACITY + padding, -1, padding < length)
            tl.store(offsets_ptr + chunks, tl.cumsum(listed) - listed, real)
            tl.store(floors_ptr + index, _level(best) - depth)
            tl.store(lists.totals_ptr + index, tl.where(k < vocab, 0.0, total))
    tl.store(lists.lengths_ptr + index, length)


@triton.jit
def _shortlist_kernel(
    logits_ptr,  # [batch, vocab]: what is not listed is dropped
    lists,  # filled here
    floors_ptr,
    offsets_ptr,
    vocab,
    logits_strides,
    CHUNK: tl.constexpr,
):
    """One program covers one chunk of a row."""
    index, row, start = own_tile(logits_ptr, logits_strides, vocab, CHUNK)
    if tl.load(lists.lengths_ptr + index) > 0:
        floor, offset = tl.load(floors_ptr + index), tl.load(offsets_ptr + tl.program_id(0))
        x = load_tile(row, start, CHUNK, -INF)
        listed = _level(x) >= floor
        store_tile(row, start, tl.where(listed, x, -INF))
        first, places = index * lists.CAPACITY + offset, tl.cumsum(listed.to(tl.int32)) - 1
        tl.store(lists.values_ptr + first + places, x, listed)
        tl.store(lists.tokens_ptr + first + places, start + tl.arange(0, CHUNK), listed)


def shortlist(
    target: Target, logits: TensorSpec, ks: Vector | None, ps: Vector | None
) -> Generator[Launch, None, Lists]:
    """For a GPU. A CPU has too few workers to gain from it."""
    (batch, vocab), chunk = logits.shape, target.tile("CHUNK", cpu=(), gpu=(2048, 4096))
    chunks, capacity = ceil_div(vocab, chunk), min(ceil_div(vocab, 16) * 16, _CAPACITY)
    lists = Lists(
        values_ptr=Scratch(logits.dtype, (batch, capacity)),
        tokens_ptr=Scratch(torch.int32, (batch, capacity)),
        lengths_ptr=Scratch(torch.int32, (batch,)),
        totals_ptr=Scratch(torch.float32, (batch,)),
        CAPACITY=tl.constexpr(capacity),
    )
    known: dict[str, Any] = {
        "lists": lists,
        "logits": logits,
        "ks": ks,
        "ps": ps,
        "vocab": vocab,
        "counts": Scratch(torch.int32, (batch, chunks, LEVELS.value)),
        "bests": Scratch(torch.float32, (batch, chunks)),
        "masses": Scratch(torch.float32, (batch, chunks)),
        "offsets": Scratch(torch.int32, (batch, chunks)),
        "floors": Scratch(torch.int32, (batch,)),
        "CHUNK": chunk,
        "CHUNKS": power_of_two(chunks),
    }
    for kernel, programs in (
        (_count_levels_kernel, batch * chunks),
        (_choose_floor_kernel, batch),
        (_shortlist_kernel, batch * chunks),
    ):
        wanted = {name.removesuffix("_ptr") for name in kernel.arg_names}
        yield Launch(kernel, (programs,), **{n: x for n, x in known.items() if n in wanted})
    return lists
