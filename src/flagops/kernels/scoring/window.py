"""`attention_mass` for a few queries on a CPU, whose caches can hold their logits."""

import torch
import triton
import triton.language as tl

from flagops.kernels.common import INF, row_programs
from flagops.kernels.pages import tiles
from flagops.kernels.pages.planning import Pages, is_turned, score_type
from flagops.kernels.scoring.logits import Scores, head_start, masked_logits, query_rows, sink_of
from flagops.runtime.plan import Launch, Scratch, ceil_div

MOST_LOGITS = 2**20  # of one program
_SPAN = tl.constexpr(64)


@triton.jit
def _add_softmax(mass_ptr, mass_step, logits_ptr, length, sink):
    """Adds one row's softmax to the mass. Its logits are padded with -inf, and are overwritten."""
    lanes = tl.arange(0, _SPAN)
    highest, totals = tl.full((_SPAN,), -INF, tl.float32), tl.zeros((_SPAN,), tl.float32)
    for start in range(0, length, _SPAN):
        highest = tl.maximum(highest, tl.load(logits_ptr + start + lanes))
    best = tl.maximum(tl.max(highest), sink)
    anchor = tl.where(best == -INF, 0.0, best)
    for start in range(0, length, _SPAN):
        weights = tl.exp(tl.load(logits_ptr + start + lanes) - anchor)
        tl.store(logits_ptr + start + lanes, weights)
        totals += weights
    tl.debug_barrier()
    total = tl.sum(totals) + tl.exp(sink - anchor)
    share = tl.where(total == 0, 0.0, 1 / total)
    for start in range(0, length, _SPAN):
        mass_ptrs = mass_ptr + (start + lanes).to(tl.int64) * mass_step
        used = start + lanes < length
        added = tl.load(logits_ptr + start + lanes) * share
        tl.store(mass_ptrs, tl.load(mass_ptrs, used) + added, used)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["width", "kv_heads"])
def _window_mass_kernel(
    mass,  # Scores, added to; if SHARED, of KV heads
    logits_ptr,  # [programs, ROWS, width] scratch
    queries,
    keys,
    kv_heads,
    width,
    SHARED: tl.constexpr,
    DOT: tl.constexpr,
    TURNED: tl.constexpr,
):
    """One program covers one KV head of one sequence at a time, and reads its keys once a tile."""
    ROWS: tl.constexpr = queries.ROWS
    HEADS: tl.constexpr = queries.HEADS
    OUTPUTS: tl.constexpr = 1 if SHARED else queries.GROUP
    logits_ptr += tl.program_id(0).to(tl.int64) * ROWS * width
    tile_ptrs = logits_ptr + tl.arange(0, ROWS)[:, None] * width + tl.arange(0, keys.TILE)[None, :]
    for unit in range(tl.program_id(0), queries.num_seqs * kv_heads, tl.num_programs(0)):
        seq, kv_head = tl.cast(unit // kv_heads, tl.int64), tl.cast(unit % kv_heads, tl.int64)
        first, count = tiles.sequence_span(queries, seq)
        listed, factor = tiles.table_row(keys, seq, kv_head), tiles.logit_scale(queries, keys, seq)
        length = tiles.slots_in_use(keys, listed)
        for token in range(first, first + count, ROWS // HEADS):
            rows = query_rows(queries, token, first + count, kv_head)
            query = tiles.load_queries(queries, rows, keys).to(DOT)
            positions, lowest, highest = tiles.row_positions(queries, rows, length - count - first)
            for start in range(0, length, keys.TILE):
                too_old = lowest - queries.window
                tile = tiles.key_tile(keys, listed, start, length, too_old, highest)
                if not TURNED:
                    ahead = start + keys.TILE
                    later = tiles.key_tile(keys, listed, ahead, length, too_old, highest)
                    tiles.fetch_tile(keys, later, kv_head)
                if tl.max(tile.positions) >= 0:
                    stored = tiles.load_tile(keys.cache, keys, tile, kv_head, TURNED).to(DOT)
                    columns = stored if TURNED else tl.trans(stored)
                    scale = tiles.scaled(factor, keys.cache, keys, tile, kv_head)
                    logits = masked_logits(queries, query, positions, columns, tile, scale, SHARED)
                    tl.store(tile_ptrs + start, logits)
                else:
                    tl.store(tile_ptrs + start, -INF)
            tl.debug_barrier()
            for row in range(0, tl.minimum((first + count - token) * HEADS, ROWS), HEADS):
                for head in range(OUTPUTS):
                    mass_ptr = head_start(mass, seq, kv_head * OUTPUTS + head)
                    own_ptr = logits_ptr + (row + head) * width
                    sink = sink_of(queries, seq, kv_head * queries.GROUP + head, kv_head, SHARED)
                    _add_softmax(mass_ptr, mass.slot_stride, own_ptr, length, sink)


def window_mass(pages: Pages, mass: Scores, heads: int, rows: int, shared: bool) -> Launch:
    target = pages.target
    programs = row_programs(target, pages.seqs * pages.kv_heads, 4)
    # The rows are one vector more apart than they need be, so that they share no cache set.
    width = ceil_div(pages.slots, _SPAN.value) * _SPAN.value + 16
    arguments = pages.arguments(heads, rows, _SPAN.value)
    arguments["DOT"] = score_type(target, pages.query.dtype, pages.key_cache)
    return Launch(
        _window_mass_kernel,
        (programs,),
        mass=mass,
        logits=Scratch(torch.float32, (programs, rows, width)),
        width=width,
        kv_heads=pages.kv_heads,
        SHARED=shared,
        TURNED=is_turned(target, pages.key_cache),
        **arguments,
    )
