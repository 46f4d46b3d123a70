"""Attention over a paged cache, for decode and chunked prefill alike.

The query heads that share a KV head are flattened with the tokens into rows, so each key is read
once per tile of rows. A query sees the keys whose positions are at most its own, wherever they are
stored. With few rows the keys are split across programs, and a second kernel joins the parts.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.kernels.common import INF, as_vector, element, warps_for
from flagops.kernels.pages import codes, tiles
from flagops.kernels.pages.planning import Pages, score_type
from flagops.kernels.pages.reference import read_ref, sequences_ref
from flagops.kernels.pages.tiles import Rows
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import FP8, TensorSpec

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["v_scale_ptr"])
def _paged_attention_kernel(
    out_ptr,  # [num_tokens, heads, head_size], overwritten
    lse_ptr,  # [num_tokens, heads] float32 or None, overwritten
    parts_ptr,  # [splits, num_tokens, heads, head_size] scratch, used if splits > 1
    part_lse_ptr,  # [splits, num_tokens, heads] scratch
    queries,
    keys,
    value_cache,  # Strided, and paged as the keys are
    v_scale_ptr,  # None unless the cache is fp8
    splits,
    out_strides,
    lse_strides,
    SKIP: tl.constexpr,  # look out for tiles that no row sees; a GPU then cannot load ahead
    DOT: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program covers ROWS rows of one sequence and KV head, and every `splits`th key tile."""
    GROUP: tl.constexpr = queries.GROUP
    kv_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    seq, first, count, first_row = tiles.find_rows(queries)
    if first_row < count * GROUP:
        places = first_row + tl.arange(0, queries.ROWS)
        real = places < count * GROUP
        tokens = first + (places // GROUP).to(tl.int64)
        heads = kv_head * GROUP + places % GROUP
        rows = Rows(tokens, heads, real)
        query = tiles.load_queries(queries, rows, keys).to(DOT)
        row = tiles.table_row(keys, seq, kv_head)
        length = tiles.slots_in_use(keys, row)
        positions, lowest, highest = tiles.row_positions(queries, rows, length - count - first)
        begin = split * keys.TILE
        if keys.positions_ptr is None:
            length = tl.minimum(length, highest + 1)
            if SKIP:
                begin += tl.maximum(lowest - queries.window + 1, 0) // 16 * 16  # for `scaled`
        scale = tiles.logit_scale(queries, keys, seq) * LOG2_E  # logits are to base 2 from here
        soft_cap = None if queries.soft_cap is None else queries.soft_cap * LOG2_E

        best = tl.full((queries.ROWS,), -INF, tl.float32)
        total = tl.zeros((queries.ROWS,), tl.float32)
        if queries.sinks is not None:  # one more key, whose value is zero, for the first split
            best = tl.where(split == 0, tiles.load_sinks(queries, seq, heads) * LOG2_E, best)
            total = tl.where(best == -INF, total, 1.0)
        result = tl.zeros(query.shape, tl.float32)
        for start in range(begin, length, splits * keys.TILE):
            tile = tiles.key_tile(keys, row, start, length, lowest - queries.window, highest)
            if not SKIP or tl.max(tile.positions) >= 0:
                stored = tiles.load_tile(keys.cache, keys, tile, kv_head)
                values = tiles.load_tile(value_cache, keys, tile, kv_head)  # early, to be fetched
                logits = tl.dot(query, tl.trans(stored.to(DOT)), input_precision=PRECISION)
                logits *= tiles.scaled(scale, keys.cache, keys, tile, kv_head)
                logits = tiles.soft_capped(logits, soft_cap)
                seen = tiles.visible(positions, tile.positions, queries.window)
                logits = tl.where(seen, logits, -INF)
                new_best = tl.maximum(best, tl.max(logits, 1))
                anchor = tl.where(new_best == -INF, 0.0, new_best)  # a row may have seen nothing
                weights, decay = tl.exp2(logits - anchor[:, None]), tl.exp2(best - anchor)
                best, total = new_best, total * decay + tl.sum(weights, 1)
                weights = tiles.scaled(weights, value_cache, keys, tile, kv_head)
                result = tl.dot(
                    weights.to(DOT),
                    values.to(DOT),
                    result * decay[:, None],
                    input_precision=PRECISION,
                )

        dims = tl.arange(0, keys.DIMS).to(tl.int64)[None, :]
        mask = real[:, None] & (dims < keys.HEAD_SIZE)
        factor = tl.where(total == 0, 0.0, 1 / total)
        if v_scale_ptr is not None:
            factor *= tl.load(v_scale_ptr)
        result, lse = result * factor[:, None], best / LOG2_E + tl.log(total)
        if value_cache.ptr.dtype.element_ty == tl.int8:
            result = codes.hadamard(result.to(DOT), keys.HEAD_SIZE)
        if splits > 1:
            part = (split * queries.num_tokens + tokens) * (tl.num_programs(1) * GROUP) + heads
            tl.store(parts_ptr + part[:, None] * keys.HEAD_SIZE + dims, result, mask)
            tl.store(part_lse_ptr + part, lse, real)
        else:
            at = tokens * out_strides[0] + heads * out_strides[1]
            tl.store(out_ptr + at[:, None] + dims * out_strides[2], result, mask)
            if lse_ptr is not None:
                tl.store(lse_ptr + tokens * lse_strides[0] + heads * lse_strides[1], lse, real)


@triton.jit(do_not_specialize=["num_seqs", "splits"])
def _join_splits_kernel(
    out_ptr,
    lse_ptr,
    parts_ptr,
    part_lse_ptr,
    starts,
    num_seqs,
    splits,
    out_strides,
    lse_strides,
    HEAD_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers one head of one token."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if (token >= tl.load(starts.ptr)) & (token < tl.load(element(starts, num_seqs))):
        numbers, dims = tl.arange(0, SPLITS), tl.arange(0, DIMS).to(tl.int64)
        parts = (numbers.to(tl.int64) * tl.num_programs(0) + token) * tl.num_programs(1) + head
        part_lse = tl.load(part_lse_ptr + parts, numbers < splits, -INF)
        best = tl.max(part_lse)
        weights = tl.exp(part_lse - tl.where(best == -INF, 0.0, best))
        total = tl.sum(weights)
        mask = (numbers < splits)[:, None] & (dims < HEAD_SIZE)[None, :]
        results = tl.load(parts_ptr + parts[:, None] * HEAD_SIZE + dims[None, :], mask, 0.0)
        result = tl.sum(results * weights[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
        at = token * out_strides[0] + head * out_strides[1] + dims * out_strides[2]
        tl.store(out_ptr + at, result, dims < HEAD_SIZE)
        if lse_ptr is not None:
            tl.store(lse_ptr + token * lse_strides[0] + head * lse_strides[1], best + tl.log(total))


def _splits(target: Target, pages: Pages, most: int) -> int:
    """Enough to occupy the device, as long as each has a few tiles of keys."""
    busy = max(ceil_div(pages.tokens * pages.group, pages.rows), min(pages.seqs, pages.tokens))
    programs = max(busy * pages.kv_heads, 1)
    if not target.gpu_tiles:
        # As for a step that is padded, which so gives the same bits.
        rows = power_of_two(pages.tokens) * (pages.rows if pages.decoding else pages.group)
        programs = ceil_div(rows, pages.rows) * pages.kv_heads
        wanted = power_of_two(ceil_div(4 * target.workers, programs))  # these share out evenly
    elif pages.decoding:
        wanted = target.tile("DECODE_WAVES", cpu=(), gpu=(2, 4, 1)) * target.workers // programs
    else:
        wanted = 2 * target.workers // programs
    return max(min(wanted, ceil_div(pages.reach, pages.keys) // 2, most), 1)


def paged_attention(
    target: Target,
    out: TensorSpec,
    query: TensorSpec,
    key_cache: TensorSpec,
    value_cache: TensorSpec,
    block_tables: TensorSpec,
    seq_lens: TensorSpec,
    query_starts: TensorSpec,
    scale: float,
    query_positions: TensorSpec | None,
    key_positions: TensorSpec | None,
    window: int,
    soft_cap: float,
    k_scale: TensorSpec | None,
    v_scale: TensorSpec | None,
    lse: TensorSpec | None,
    sinks: TensorSpec | None,
) -> Launches:
    pages = Pages(
        target, query, key_cache, block_tables, seq_lens, query_starts, scale,
        query_positions, key_positions, window, soft_cap, k_scale, sinks,
    )  # fmt: skip
    tokens, heads, head_size = out.expect(query.dtype, *query.shape)
    value_cache.expect(key_cache.dtype, *key_cache.shape)
    codes.check_rows(value_cache)
    if v_scale:
        v_scale.expect_scalar()
    if lse:
        lse.expect(torch.float32, tokens, heads)
    if not query.numel:
        return
    yield from pages.checks()
    loads_ahead = target.gpu_tiles and query.dtype != torch.float32  # which would spill
    most = (64 if pages.dims <= 256 else 16) if target.gpu_tiles and pages.decoding else 8
    splits = _splits(target, pages, most)
    row_tiles = tokens * pages.group // pages.rows + pages.seqs if pages.seqs else 0
    parts = splits * tokens * heads * (splits > 1)
    outputs: dict[str, Any] = {
        "out": out,
        "lse": lse,
        "parts": Scratch(torch.float32, (parts, head_size)),
        "part_lse": Scratch(torch.float32, (parts,)),
        "splits": splits,
    }
    arguments = pages.arguments(pages.group, pages.rows, pages.keys)
    if not pages.decoding:  # so bound by its products; weights are then rounded, as on a GPU
        arguments["DOT"] = score_type(target, query.dtype, key_cache)
    yield Launch(
        _paged_attention_kernel,
        (row_tiles, pages.kv_heads, splits),
        value_cache=pages.by_head(value_cache),
        v_scale=v_scale if key_cache.dtype in FP8 else None,
        SKIP=not loads_ahead or bool(window or (key_positions and not pages.decoding)),
        # Beside int8, a CPU then takes its other factors in 16 bits, as a GPU does.
        PRECISION="tf32" if (key_cache.dtype, query.dtype.itemsize) == (torch.int8, 2) else "ieee",
        **outputs,
        **arguments,
    )
    if splits > 1:
        yield Launch(
            _join_splits_kernel,
            (tokens, heads),
            work=parts * head_size,
            starts=as_vector(query_starts),
            num_seqs=seq_lens.shape[0],
            HEAD_SIZE=head_size,
            SPLITS=most,
            num_warps=warps_for(target, most * head_size),
            DIMS=power_of_two(head_size),
            **outputs,
        )


def paged_attention_ref(
    out: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    query_starts: torch.Tensor,
    scale: float,
    query_positions: torch.Tensor | None = None,
    key_positions: torch.Tensor | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    for part in sequences_ref(
        query, key_cache, block_tables, seq_lens, query_starts, scale,
        query_positions, key_positions, window, soft_cap, k_scale, sinks,
    ):  # fmt: skip
        weights = torch.where(part.seen.any(-1, keepdim=True), part.logits.softmax(-1)[..., :-1], 0)
        results = torch.einsum(
            "hgtn,nhd->thgd", weights, read_ref(value_cache, part.places, v_scale)
        )
        out[part.tokens, part.heads] = results.flatten(1, 2).to(out.dtype)
        if lse is not None:
            lse[part.tokens, part.heads] = part.logits.logsumexp(-1).flatten(0, 1).T
