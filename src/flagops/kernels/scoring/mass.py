"""How much attention cached tokens get, without ever holding a queries-by-keys matrix.

One pass finds each query's normaliser, unless attention has supplied it; another adds up. On a CPU,
a few queries go to `window_mass` instead.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.kernels.pages import (
    Pages,
    find_rows,
    key_tile,
    load_slots,
    row_positions,
    sequence_span,
    sequences_ref,
    visible,
)
from flagops.kernels.scoring.logits import INF, VARYING, load_queries, masked_logits, query_rows
from flagops.kernels.scoring.window import MOST_LOGITS, window_mass
from flagops.runtime.plan import Launch, Launches, Scratch, Target, power_of_two
from flagops.runtime.spec import TensorSpec


@triton.jit(do_not_specialize=VARYING)
def _normalisers_kernel(
    lse_ptr,  # [num_tokens, heads], overwritten; the rest is as for paged attention
    query_ptr,
    key_cache_ptr,
    table_ptr,
    lengths_ptr,
    starts_ptr,
    query_positions_ptr,
    key_positions_ptr,
    k_scale_ptr,
    num_tokens,
    num_seqs,
    num_blocks,
    table_width,
    window,
    scale,
    soft_cap,
    table_row,
    table_step,
    positions_row,
    positions_step,
    lse_strides,
    query_strides,
    key_cache_strides,
    lengths_strides,
    starts_strides,
    query_positions_strides,
    SHARED: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers one tile of rows, against all of its sequence's keys."""
    kv_head = tl.program_id(1).to(tl.int64)
    seq, first, count, row = find_rows(
        starts_ptr, starts_strides[0], num_seqs, num_tokens, HEADS, ROWS
    )
    if row < count * HEADS:
        rows = query_rows(first + row // HEADS, first + count, kv_head, GROUP, HEADS, ROWS)
        query = load_queries(query_ptr, query_strides, rows, HEAD_SIZE, DIMS).to(DOT)
        length = tl.load(lengths_ptr + seq * lengths_strides[0])
        length = tl.minimum(length, table_width * BLOCK_SIZE).to(tl.int32)
        positions, lowest, highest = row_positions(
            query_positions_ptr, query_positions_strides, rows[0], rows[2], length - count - first
        )
        if k_scale_ptr is not None:
            scale *= tl.load(k_scale_ptr)
        table = (table_ptr + seq * table_row, table_step, num_blocks, length)
        best, total = tl.full((ROWS,), -INF, tl.float32), tl.zeros((ROWS,), tl.float32)
        for start in range(0, length, KEYS):
            blocks, offsets, stored = key_tile(
                table, key_positions_ptr, seq * positions_row, positions_step, start,
                lowest - window, highest, BLOCK_SIZE, KEYS,
            )  # fmt: skip
            if tl.max(stored) >= 0:
                slots = (blocks, offsets, stored >= 0)
                keys = load_slots(key_cache_ptr, key_cache_strides, slots, kv_head, HEAD_SIZE, DIMS)
                seen = visible(positions, stored, window)
                logits = masked_logits(
                    query, tl.trans(keys.to(DOT)), scale, soft_cap, seen, HEADS, SHARED
                )
                new_best = tl.maximum(best, tl.max(logits, 1))
                anchor = tl.where(new_best == -INF, 0.0, new_best)
                total = total * tl.exp(best - anchor) + tl.sum(tl.exp(logits - anchor[:, None]), 1)
                best = new_best
        own = rows[2] & (tl.arange(0, ROWS) % HEADS < GROUP)
        at = rows[0] * lse_strides[0] + rows[1] * lse_strides[1]
        tl.store(lse_ptr + at, best + tl.log(total), own)


@triton.jit(do_not_specialize=[*VARYING, "mass_row", "mass_head"])
def _attention_mass_kernel(
    mass_ptr,  # [num_seqs, heads or, if SHARED, kv_heads, slots] float32, added to
    lse_ptr,  # [num_tokens, heads]; the rest is as for paged attention
    query_ptr,
    key_cache_ptr,
    table_ptr,
    lengths_ptr,
    starts_ptr,
    query_positions_ptr,
    key_positions_ptr,
    k_scale_ptr,
    num_tokens,
    num_seqs,
    num_blocks,
    table_width,
    window,
    scale,
    soft_cap,
    table_row,
    table_step,
    positions_row,
    positions_step,
    mass_row,
    mass_head,
    mass_step,
    lse_strides,
    query_strides,
    key_cache_strides,
    lengths_strides,
    starts_strides,
    query_positions_strides,
    SHARED: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers one tile of keys of one KV head, against all of its sequence's queries."""
    seq, start = (tl.program_id(0) % num_seqs).to(tl.int64), tl.program_id(0) // num_seqs * KEYS
    kv_head = tl.program_id(1).to(tl.int64)
    first, count = sequence_span(starts_ptr, starts_strides[0], seq, num_tokens)
    length = tl.load(lengths_ptr + seq * lengths_strides[0])
    length = tl.minimum(length, table_width * BLOCK_SIZE).to(tl.int32)
    if start < length:
        blocks, offsets, stored = key_tile(
            (table_ptr + seq * table_row, table_step, num_blocks, length), key_positions_ptr,
            seq * positions_row, positions_step, start, -1, 2**31 - 1, BLOCK_SIZE, KEYS,
        )  # fmt: skip
        slots = (blocks, offsets, stored >= 0)
        keys = load_slots(key_cache_ptr, key_cache_strides, slots, kv_head, HEAD_SIZE, DIMS).to(DOT)
        oldest = tl.min(tl.where(stored >= 0, stored, 2**31 - 1))
        if k_scale_ptr is not None:
            scale *= tl.load(k_scale_ptr)
        mass = tl.zeros((HEADS, KEYS), tl.float32)
        for token in range(first, first + count, ROWS // HEADS):
            rows = query_rows(token, first + count, kv_head, GROUP, HEADS, ROWS)
            positions, _, highest = row_positions(
                query_positions_ptr, query_positions_strides, rows[0], rows[2],
                length - count - first,
            )  # fmt: skip
            if highest >= oldest:
                query = load_queries(query_ptr, query_strides, rows, HEAD_SIZE, DIMS).to(DOT)
                seen = visible(positions, stored, window)
                logits = masked_logits(query, tl.trans(keys), scale, soft_cap, seen, HEADS, SHARED)
                at = rows[0] * lse_strides[0] + rows[1] * lse_strides[1]
                lse = tl.load(lse_ptr + at, rows[2], 0.0)
                weights = tl.exp(logits - tl.where(lse == -INF, 0.0, lse)[:, None])
                mass += tl.sum(tl.reshape(weights, (ROWS // HEADS, HEADS, KEYS)), 0)
        OUTPUTS: tl.constexpr = 1 if SHARED else GROUP
        heads, places = tl.arange(0, HEADS)[:, None], start + tl.arange(0, KEYS)[None, :]
        mass_ptrs = mass_ptr + seq * mass_row + (kv_head * OUTPUTS + heads) * mass_head
        mass_ptrs += places.to(tl.int64) * mass_step
        mask = (heads < OUTPUTS) & (places < length)
        tl.store(mass_ptrs, tl.load(mass_ptrs, mask) + mass, mask)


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
) -> Launches:
    pages = Pages(
        target, query, key_cache, block_tables, seq_lens, query_starts, scale,
        query_positions, key_positions, window, soft_cap, k_scale,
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
    arguments: dict[str, Any] = pages.arguments | {"SHARED": shared, "HEADS": padded, "ROWS": rows}
    added: dict[str, Any] = {"mass": mass}
    added |= zip(("mass_row", "mass_head", "mass_step"), mass.strides, strict=True)
    if is_window and not (lse or target.gpu_tiles) and rows * pages.slots <= MOST_LOGITS:
        yield window_mass(pages, arguments | added)
        return
    arguments |= {"lse": lse or Scratch(torch.float32, (tokens, heads)), "num_warps": 4}
    if not lse:
        grid = (tokens * padded // rows + pages.seqs, pages.kv_heads)
        yield Launch(_normalisers_kernel, grid, **arguments)
    grid = (pages.seqs * pages.key_tiles, pages.kv_heads)
    yield Launch(_attention_mass_kernel, grid, **added, **arguments)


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
) -> None:
    for part in sequences_ref(
        query, key_cache, block_tables, seq_lens, query_starts, scale,
        query_positions, key_positions, window, soft_cap, k_scale,
    ):  # fmt: skip
        logits = (part.logits.amax(1, keepdim=True) if shared else part.logits).flatten(0, 1)
        weights = (
            logits.softmax(-1) if lse is None else (logits - lse[part.tokens].T[..., None]).exp()
        )
        mass[part.index][:, part.slots] += torch.where(part.seen, weights, 0).sum(1)
