"""MRoPE: each frequency turns by one of a token's three positions, in time, height or width."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import require_below
from flagops.kernels.rotary.rotation import (
    _by_head,
    _head_tiles,
    _rotate_heads,
    parts_for,
    rotate_ref,
    shares,
    table_row,
)
from flagops.runtime.plan import Launch, Launches, Target, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec


@triton.jit(
    do_not_specialize=["positions_strides"], do_not_specialize_on_alignment=["positions_ptr"]
)
def _mrope_kernel(
    positions_ptr,  # [3, tokens]
    query_ptr,  # [tokens, query_heads, head_size], overwritten
    key_ptr,  # [tokens, key_heads, head_size], overwritten
    table_ptr,  # [num_positions, 2 * NUM_PAIRS]: cosines, then sines
    query_heads,
    key_heads,
    num_positions,
    positions_strides,
    query_strides,
    key_strides,
    table_strides,
    NUM_PAIRS: tl.constexpr,
    HEIGHT_PAIRS: tl.constexpr,
    WIDTH_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """PARTS programs cover one token."""
    token, query_share, key_share = shares(PARTS)
    axis_stride, token_stride = positions_strides
    positions_ptr += token * token_stride
    time = tl.load(positions_ptr).to(tl.int64)
    height = tl.load(positions_ptr + axis_stride).to(tl.int64)
    width = tl.load(positions_ptr + axis_stride + axis_stride).to(tl.int64)
    if ((time | height | width) >= 0) & (max(time, height, width) < num_positions):
        pairs = tl.arange(0, BLOCK_PAIRS)
        if INTERLEAVED:
            by_height = (pairs % 3 == 1) & (pairs < 3 * HEIGHT_PAIRS)
            by_width = (pairs % 3 == 2) & (pairs < 3 * WIDTH_PAIRS)
        else:
            by_height = pairs >= NUM_PAIRS - WIDTH_PAIRS - HEIGHT_PAIRS
            by_width = pairs >= NUM_PAIRS - WIDTH_PAIRS
        # Three whole rows, so that no load is a gather.
        cos, sin = table_row(table_ptr, table_strides, time, NUM_PAIRS, BLOCK_PAIRS)
        cos_h, sin_h = table_row(table_ptr, table_strides, height, NUM_PAIRS, BLOCK_PAIRS)
        cos_w, sin_w = table_row(table_ptr, table_strides, width, NUM_PAIRS, BLOCK_PAIRS)
        cos = tl.where(by_width, cos_w, tl.where(by_height, cos_h, cos))
        sin = tl.where(by_width, sin_w, tl.where(by_height, sin_h, sin))
        _rotate_heads(
            query_ptr + token * query_strides[0], query_strides[1], query_strides[2],
            query_heads, query_share, cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
        )  # fmt: skip
        _rotate_heads(
            key_ptr + token * key_strides[0], key_strides[1], key_strides[2],
            key_heads, key_share, cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
        )  # fmt: skip


def mrope(
    target: Target,
    positions: TensorSpec,
    query: TensorSpec,
    key: TensorSpec,
    cos_sin_cache: TensorSpec,
    head_size: int,
    rotary_dim: int,
    mrope_section_t: int,
    mrope_section_h: int,
    mrope_section_w: int,
    mrope_interleaved: bool,
    is_neox_style: bool,
) -> Launches:
    _, tokens = positions.expect(INDICES, 3, "tokens")
    if head_size <= 0:
        raise expected("head_size", "a positive size", head_size)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        raise expected("rotary_dim", f"an even size from 2 to {head_size}", rotary_dim)
    sections, pairs = (mrope_section_t, mrope_section_h, mrope_section_w), rotary_dim // 2
    if min(sections) < 0 or sum(sections) != pairs:
        names = "mrope_section_t, mrope_section_h, mrope_section_w"
        raise expected(names, f"counts that add up to {pairs}", sections)
    query.expect(FLOATS)
    key.expect(query.dtype)
    times = replace(positions, shape=(tokens,), strides=positions.strides[1:])
    query, key = _by_head(query, times, head_size), _by_head(key, times, head_size)
    num_positions, _ = cos_sin_cache.expect((query.dtype, torch.float32), "positions", rotary_dim)
    yield from require_below(target, positions, num_positions)
    tiles = _head_tiles(target, query.shape[1], power_of_two(pairs), query.dtype.itemsize)
    parts = parts_for(target, query.shape[1], key.shape[1], tiles["BLOCK_HEADS"])
    yield Launch(
        _mrope_kernel,
        (tokens * parts,),
        work=(query.numel + key.numel) // 2,
        positions=positions,
        query=query,
        key=key,
        table=cos_sin_cache,
        query_heads=query.shape[1],
        key_heads=key.shape[1],
        num_positions=num_positions,
        NUM_PAIRS=pairs,
        HEIGHT_PAIRS=mrope_section_h,
        WIDTH_PAIRS=mrope_section_w,
        INTERLEAVED=mrope_interleaved,
        IS_NEOX=is_neox_style,
        BLOCK_PAIRS=power_of_two(pairs),
        PARTS=parts,
        **tiles,
    )


def mrope_ref(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    head_size: int,
    rotary_dim: int,
    mrope_section_t: int,
    mrope_section_h: int,
    mrope_section_w: int,
    mrope_interleaved: bool,
    is_neox_style: bool,
) -> None:
    time, height, width = cos_sin_cache[positions].unflatten(2, (2, rotary_dim // 2))
    if mrope_interleaved:
        by_height, by_width = slice(1, 3 * mrope_section_h, 3), slice(2, 3 * mrope_section_w, 3)
    else:
        end = mrope_section_t + mrope_section_h
        by_height, by_width = slice(mrope_section_t, end), slice(end, None)
    mixed = time.clone()
    mixed[..., by_height], mixed[..., by_width] = height[..., by_height], width[..., by_width]
    for x in (query, key):
        if x.numel():
            heads = x.view(len(x), -1, head_size)
            heads[..., :rotary_dim] = rotate_ref(heads, mixed[:, 0], mixed[:, 1], is_neox_style)
