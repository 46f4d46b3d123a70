"""Tiles of logits, for the kernels of `attention_mass`.

A tile's rows are tokens by HEADS query heads of one KV head, so that they can be summed by head.
"""

import triton
import triton.language as tl

from flagops.kernels.pages import soft_capped

INF = tl.constexpr(float("inf"))
VARYING = ["num_tokens", "num_seqs", "table_width", "table_row", "positions_row"]


@triton.jit
def query_rows(first, end, kv_head, GROUP: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """Each row's token and head, and whether the token exists. Spare heads repeat the last."""
    rows = tl.arange(0, ROWS)
    tokens = first + (rows // HEADS).to(tl.int64)
    return tokens, kv_head * GROUP + tl.minimum(rows % HEADS, GROUP - 1), tokens < end


@triton.jit
def load_queries(query_ptr, strides, rows, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr):
    tokens, heads, real = rows
    dims = tl.arange(0, DIMS).to(tl.int64)[None, :]
    at = (tokens * strides[0] + heads * strides[1])[:, None] + dims * strides[2]
    return tl.load(query_ptr + at, real[:, None] & (dims < HEAD_SIZE), 0.0)


@triton.jit
def masked_logits(query, columns, scale, soft_cap, seen, HEADS: tl.constexpr, SHARED: tl.constexpr):
    logits = tl.dot(query, columns, input_precision="ieee") * scale
    logits = tl.where(seen, soft_capped(logits, soft_cap), -INF)
    if SHARED:
        by_head = tl.reshape(logits, (seen.shape[0] // HEADS, HEADS, seen.shape[1]))
        best = tl.broadcast_to(tl.max(by_head, 1)[:, None, :], by_head.shape)
        logits = tl.reshape(best, seen.shape)
    return logits
