"""How much attention cached tokens get, without ever holding a queries-by-keys matrix.

One pass finds each query's normaliser, unless attention has supplied it; another adds up. On a CPU,
a few queries go to `window_mass` instead.
"""

import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from flagops.kernels.common import INF
from flagops.kernels.pages import tiles
from flagops.kernels.pages.planning import Pages
from flagops.kernels.pages.reference import sequences_ref
from flagops.kernels.scoring.logits import Scores, head_start, masked_logits, query_rows, sink_of
from flagops.kernels.scoring.window import MOST_LOGITS, window_mass
from flagops.runtime.plan import Launch, Launches, Scratch, Target, power_of_two
from flagops.runtime.spec import TensorSpec


@triton.jit
def _normalisers_kernel(
    lse_ptr,  # [num_tokens, heads], overwritten
    queries,
    keys,
    lse_strides,
    SHARED: tl.constexpr,
    DOT: tl.constexpr,
):
    """One program covers one tile of rows, against all of its sequence's keys."""
    ROWS: tl.constexpr = queries.ROWS
    kv_head = tl.program_id(1).to(tl.int64)
    seq, first, count, row = tiles.find_rows(queries)
    if row < count * queries.HEADS:
        rows = query_rows(queries, first + row // queries.HEADS, first + count, kv_head)
        query = tiles.load_queries(queries, rows, keys).to(DOT)
        listed = tiles.table_row(keys, seq, kv_head)
        length = tiles.slots_in_use(keys, listed)
        positions, lowest, highest = tiles.row_positions(queries, rows, length - count - first)
        factor = tiles.logit_scale(queries, keys, seq)
        best = sink_of(queries, seq, rows.heads, kv_head, SHARED)
        total = tl.where(best == -INF, 0.0, 1.0)
        for start in range(0, length, keys.TILE):
            tile = tiles.key_tile(keys, listed, start, length, lowest - queries.window, highest)
            if tl.max(tile.positions) >= 0:
                columns = tl.trans(tiles.load_tile(keys.cache, keys, tile, kv_head).to(DOT))
                scale = tiles.scaled(factor, keys.cache, keys, tile, kv_head)
                logits = masked_logits(queries, query, positions, columns, tile, scale, SHARED)
                new_best = tl.maximum(best, tl.max(logits, 1))
                anchor = tl.where(new_best == -INF, 0.0, new_best)
                total = total * tl.exp(best - anchor) + tl.sum(tl.exp(logits - anchor[:, None]), 1)
                best = new_best
        own = rows.real & (tl.arange(0, ROWS) % queries.HEADS < queries.GROUP)
        at = rows.tokens * lse_strides[0] + rows.heads * lse_strides[1]
        tl.store(lse_ptr + at, best + tl.log(total), own)


@triton.jit
def _attention_mass_kernel(
    mass,
    lse_ptr,
    queries,
    keys,
    lse_strides,
    SHARED: tl.constexpr,
    LARGEST: tl.constexpr,
    DOT: tl.constexpr,
):
    """One program covers one tile of keys of one KV head, against all of its sequence's queries."""
    HEADS: tl.constexpr = queries.HEADS
    seq = (tl.program_id(0) % queries.num_seqs).to(tl.int64)
    start, kv_head = tl.program_id(0) // queries.num_seqs * keys.TILE, tl.program_id(1).to(tl.int64)
    first, count = tiles.sequence_span(queries, seq)
    listed = tiles.table_row(keys, seq, kv_head)
    length = tiles.slots_in_use(keys, listed)
    if start < length:
        tile = tiles.key_tile(keys, listed, start, length, -1, 2**31 - 1)
        stored = tiles.load_tile(keys.cache, keys, tile, kv_head).to(DOT)
        oldest = tl.min(tl.where(tile.positions >= 0, tile.positions, 2**31 - 1))
        scale = tiles.scaled(tiles.logit_scale(queries, keys, seq), keys.cache, keys, tile, kv_head)
        added = tl.zeros((HEADS, keys.TILE), tl.float32)
        for token in range(first, first + count, queries.ROWS // HEADS):
            rows = query_rows(queries, token, first + count, kv_head)
            positions, _, highest = tiles.row_positions(queries, rows, length - count - first)
            if highest >= oldest:
                query, columns = tiles.load_queries(queries, rows, keys).to(DOT), tl.trans(stored)
                logits = masked_logits(queries, query, positions, columns, tile, scale, SHARED)
                at = rows.tokens * lse_strides[0] + rows.heads * lse_strides[1]
                lse = tl.load(lse_ptr + at, rows.real, 0.0)
                weights = tl.exp(logits - tl.where(lse == -INF, 0.0, lse)[:, None])
                weights = tl.reshape(weights, (queries.ROWS // HEADS, HEADS, keys.TILE))
                added = (
                    tl.maximum(added, tl.max(weights, 0)) if LARGEST else added + tl.sum(weights, 0)
                )
        OUTPUTS: tl.constexpr = 1 if SHARED else queries.GROUP
        heads, places = tl.arange(0, HEADS)[:, None], start + tl.arange(0, keys.TILE)[None, :]
        mass_ptrs = head_start(mass, seq, kv_head * OUTPUTS + heads)
        mass_ptrs += places.to(tl.int64) * mass.slot_stride
        mask = (heads < OUTPUTS) & (places < length)
        before = tl.load(mass_ptrs, mask)
        tl.store(mass_ptrs, tl.maximum(before, added) if LARGEST else before + added, mask)


def attention_mass(
    target: Target,
    mass: TensorSpec,
    query: TensorSpec,
    key_cache: TensorSpec,
    block_tables: TensorSpec,
    seq_lens: TensorSpec,
    query_starts: TensorSpec,
    scale: float,
    query_positions: TensorSpec | None,
    key_positions: TensorSpec | None,
    window: int,
    soft_cap: float,
    k_scale: TensorSpec | None,
    lse: TensorSpec | None,
    shared: bool,
    sinks: TensorSpec | None,
    largest: bool,
) -> Launches:
    pages = Pages(
        target, query, key_cache, block_tables, seq_lens, query_starts, scale,
        query_positions, key_positions, window, soft_cap, k_scale, sinks,
    )  # fmt: skip
    tokens, heads, _ = query.shape
    mass.expect(torch.float32, pages.seqs, pages.kv_heads if shared else heads, pages.slots)
    if lse:
        lse.expect(torch.float32, tokens, heads)
        if shared:
            raise lse.error("None, since shared heads have a softmax of their own", "a tensor")
    if not query.numel or not pages.seqs:
        return
    yield from pages.checks()
    padded = power_of_two(pages.group)
    # A window of queries is a small tile, and a whole prompt takes many of the usual ones.
    is_window = tokens <= 32 * pages.seqs
    rows = max(padded, min(pages.rows, 32 if target.gpu_tiles or is_window else 128))
    added = Scores(mass, *mass.strides)
    if is_window and not (lse or largest or target.gpu_tiles) and rows * pages.slots <= MOST_LOGITS:
        yield window_mass(pages, added, padded, rows, shared)
        return
    arguments = pages.arguments(padded, rows, pages.keys)
    arguments.update(SHARED=shared, num_warps=4)
    arguments["lse"] = lse or Scratch(torch.float32, (tokens, heads))
    if not lse:
        grid = (tokens * padded // rows + pages.seqs, pages.kv_heads)
        yield Launch(_normalisers_kernel, grid, **arguments)
    grid = (pages.seqs * pages.key_tiles, pages.kv_heads)
    yield Launch(_attention_mass_kernel, grid, mass=added, LARGEST=largest, **arguments)


def attention_mass_ref(
    mass: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    query_starts: torch.Tensor,
    scale: float,
    query_positions: torch.Tensor | None = None,
    key_positions: torch.Tensor | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    k_scale: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    shared: bool = False,
    sinks: torch.Tensor | None = None,
    largest: bool = False,
) -> None:
    for part in sequences_ref(
        query, key_cache, block_tables, seq_lens, query_starts, scale,
        query_positions, key_positions, window, soft_cap, k_scale, sinks,
    ):  # fmt: skip
        logits = (part.logits.amax(1, keepdim=True) if shared else part.logits).flatten(0, 1)
        given = None if lse is None else lse[part.tokens, part.heads].T[..., None]
        weights = logits.softmax(-1) if given is None else (logits - given).exp()
        weights = pad(torch.where(part.seen, weights[..., :-1], 0), (0, 0, 0, 1))  # if no query
        first = (part.heads.start or 0) * mass.shape[1] // query.shape[1]
        own = mass[part.seq, first : first + len(weights)]
        before = own[:, part.slots]
        own[:, part.slots] = before.maximum(weights.amax(1)) if largest else before + weights.sum(1)
