"""`attention_mass` for a few queries on a CPU, whose caches can hold their logits."""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.kernels.common import row_programs
from flagops.kernels.pages import (
    Pages,
    is_turned,
    key_tile,
    load_columns,
    load_slots,
    row_positions,
    score_type,
    sequence_span,
    visible,
)
from flagops.kernels.scoring.logits import INF, VARYING, load_queries, masked_logits, query_rows
from flagops.runtime.plan import Launch, Scratch, ceil_div

MOST_LOGITS = 2**20  # of one program
_SPAN = tl.constexpr(64)


@triton.jit
def _add_softmax(mass_ptr, mass_step, logits_ptr, length):
    """Adds one row's softmax to the mass. Its logits are padded with -inf, and are overwritten."""
    lanes = tl.arange(0, _SPAN)
    highest, totals = tl.full((_SPAN,), -INF, tl.float32), tl.zeros((_SPAN,), tl.float32)
    for start in range(0, length, _SPAN):
        highest = tl.maximum(highest, tl.load(logits_ptr + start + lanes))
    best = tl.max(highest)
    anchor = tl.where(best == -INF, 0.0, best)
    for start in range(0, length, _SPAN):
        weights = tl.exp(tl.load(logits_ptr + start + lanes) - anchor)
        tl.store(logits_ptr + start + lanes, weights)
        totals += weights
    tl.debug_barrier()
    total = tl.sum(totals)
    share = tl.where(total == 0, 0.0, 1 / total)
    for start in range(0, length, _SPAN):
        mass_ptrs, used = (
            mass_ptr + (start + lanes).to(tl.int64) * mass_step,
            start + lanes < length,
        )
        added = tl.load(logits_ptr + start + lanes) * share
        tl.store(mass_ptrs, tl.load(mass_ptrs, used) + added, used)
    tl.debug_barrier()


@triton.jit(do_not_specialize=[*VARYING, "mass_row", "mass_head", "width", "kv_heads"])
def _window_mass_kernel(
    mass_ptr,  # [num_seqs, heads or, if SHARED, kv_heads, slots] float32, added to
    logits_ptr,  # [programs, ROWS, width] scratch; the rest is as for paged attention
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
    kv_heads,
    width,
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
    TURNED: tl.constexpr,
):
    """One program covers one KV head of one sequence at a time, and reads its keys once a tile."""
    OUTPUTS: tl.constexpr = 1 if SHARED else GROUP
    logits_ptr += tl.program_id(0).to(tl.int64) * ROWS * width
    tile_ptrs = logits_ptr + tl.arange(0, ROWS)[:, None] * width + tl.arange(0, KEYS)[None, :]
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr)
    for unit in range(tl.program_id(0), num_seqs * kv_heads, tl.num_programs(0)):
        seq, kv_head = tl.cast(unit // kv_heads, tl.int64), tl.cast(unit % kv_heads, tl.int64)
        first, count = sequence_span(starts_ptr, starts_strides[0], seq, num_tokens)
        length = tl.load(lengths_ptr + seq * lengths_strides[0])
        length = tl.minimum(length, table_width * BLOCK_SIZE).to(tl.int32)
        table = (table_ptr + seq * table_row, table_step, num_blocks, length)
        for token in range(first, first + count, ROWS // HEADS):
            rows = query_rows(token, first + count, kv_head, GROUP, HEADS, ROWS)
            query = load_queries(query_ptr, query_strides, rows, HEAD_SIZE, DIMS).to(DOT)
            positions, lowest, highest = row_positions(
                query_positions_ptr, query_positions_strides, rows[0], rows[2],
                length - count - first,
            )  # fmt: skip
            for start in range(0, length, KEYS):
                blocks, offsets, stored = key_tile(
                    table, key_positions_ptr, seq * positions_row, positions_step, start,
                    lowest - window, highest, BLOCK_SIZE, KEYS,
                )  # fmt: skip
                if tl.max(stored) >= 0:
                    slots, strides = (blocks, offsets, stored >= 0), key_cache_strides
                    if TURNED:
                        keys = load_columns(key_cache_ptr, strides, slots, kv_head, HEAD_SIZE, DIMS)
                        columns = keys.to(DOT)
                    else:
                        keys = load_slots(key_cache_ptr, strides, slots, kv_head, HEAD_SIZE, DIMS)
                        columns = tl.trans(keys.to(DOT))
                    seen = visible(positions, stored, window)
                    logits = masked_logits(query, columns, scale, soft_cap, seen, HEADS, SHARED)
                    tl.store(tile_ptrs + start, logits)
                else:
                    tl.store(tile_ptrs + start, -INF)
            tl.debug_barrier()
            for row in range(0, tl.minimum((first + count - token) * HEADS, ROWS), HEADS):
                for head in range(OUTPUTS):
                    head_ptr = mass_ptr + seq * mass_row + (kv_head * OUTPUTS + head) * mass_head
                    _add_softmax(head_ptr, mass_step, logits_ptr + (row + head) * width, length)


def window_mass(pages: Pages, arguments: dict[str, Any]) -> Launch:
    target = pages.target
    programs = row_programs(target, pages.seqs * pages.kv_heads, 4)
    # The rows are one vector more apart than they need be, so that they share no cache set.
    width = ceil_div(pages.slots, _SPAN.value) * _SPAN.value + 16
    own = {
        "logits": Scratch(torch.float32, (programs, arguments["ROWS"], width)),
        "width": width,
        "kv_heads": pages.kv_heads,
        "KEYS": _SPAN.value,
        "DOT": score_type(target, pages.query.dtype, pages.key_cache),
        "TURNED": is_turned(target, pages.key_cache),
    }
    return Launch(_window_mass_kernel, (programs,), **arguments | own)
