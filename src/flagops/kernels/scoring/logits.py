"""What the scores' kernels share. HEADS is a power of two, so that rows can be summed by head."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flagops.kernels.common import INF
from flagops.kernels.pages.tiles import Rows, load_sinks, soft_capped, visible
from flagops.lowering.tuples import varying


@varying("seq_stride", "head_stride")
class Scores(NamedTuple):
    ptr: Any  # [num_seqs, heads, slots] float32
    seq_stride: int
    head_stride: int
    slot_stride: int


@triton.jit
def head_start(scores, seq, head):
    return scores.ptr + seq * scores.seq_stride + head * scores.head_stride


@triton.jit
def query_rows(queries, first, end, kv_head):
    """From the token `first` on. Spare heads repeat the last."""
    rows = tl.arange(0, queries.ROWS)
    tokens = first + (rows // queries.HEADS).to(tl.int64)
    heads = kv_head * queries.GROUP + tl.minimum(rows % queries.HEADS, queries.GROUP - 1)
    return Rows(tokens, heads, tokens < end)


@triton.jit
def sink_of(queries, seq, heads, kv_head, SHARED: tl.constexpr):
    """The logit of each head's sink, or -inf. Shared heads take their highest, as of any key."""
    sinks = tl.zeros_like(heads).to(tl.float32) - INF
    if queries.sinks is not None:
        if SHARED:
            for head in range(queries.GROUP):
                sinks = tl.maximum(sinks, load_sinks(queries, seq, kv_head * queries.GROUP + head))
        else:
            sinks = load_sinks(queries, seq, heads)
    return sinks


@triton.jit
def masked_logits(queries, query, positions, columns, tile, scale, SHARED: tl.constexpr):
    """Of a tile of `queries` at these positions, with the keys of `tile` as `columns`."""
    HEADS: tl.constexpr = queries.HEADS
    seen = visible(positions, tile.positions, queries.window)
    logits = tl.dot(query, columns, input_precision="ieee") * scale
    logits = tl.where(seen, soft_capped(logits, queries.soft_cap), -INF)
    if SHARED:
        by_head = tl.reshape(logits, (seen.shape[0] // HEADS, HEADS, seen.shape[1]))
        best = tl.broadcast_to(tl.max(by_head, 1)[:, None, :], by_head.shape)
        logits = tl.reshape(best, seen.shape)
    return logits
