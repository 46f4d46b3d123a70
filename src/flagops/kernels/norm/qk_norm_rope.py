"""An RMS norm of each query and key head, and their rotation, in one pass over fused QKV."""

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import check_not_negative, require_below
from flagops.kernels.norm.rms import norm_ref
from flagops.kernels.rotary.rotation import (
    check_table,
    head_tiles,
    load_pairs,
    parts_for,
    rotate_ref,
    shares,
    store_turned,
    table_row,
)
from flagops.runtime.plan import Launch, Launches, Target, power_of_two
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec


@triton.jit
def _norm_and_rotate(
    heads,  # (pointer, stride, count) of adjacent heads, overwritten
    share,  # (first tile, step)
    weight,  # (pointer, stride)
    epsilon,
    cos,
    sin,
    HEAD_SIZE: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    one = tl.zeros((1, 1), tl.int32)
    gain_x, gain_y = load_pairs(
        weight[0] + one, weight[1], one == 0, NUM_PAIRS, cos.shape[0], IS_NEOX
    )
    dims = 2 * NUM_PAIRS + tl.arange(0, BLOCK_DIMS).to(tl.int64)[None, :]  # those that do not turn
    for first in range(share[0] * BLOCK_HEADS, heads[2], share[1] * BLOCK_HEADS):
        numbers = (first + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
        head_ptrs, real = heads[0] + numbers * HEAD_SIZE * heads[1], numbers < heads[2]
        x, y = load_pairs(head_ptrs, heads[1], real, NUM_PAIRS, cos.shape[0], IS_NEOX)
        squares = tl.sum(x * x + y * y, 1)
        if 2 * NUM_PAIRS < HEAD_SIZE:
            rest_ptrs, mask = head_ptrs + dims * heads[1], real & (dims < HEAD_SIZE)
            rest = tl.load(rest_ptrs, mask, 0.0).to(tl.float32)
            squares += tl.sum(rest * rest, 1)
        factors = tl.rsqrt(squares / HEAD_SIZE + epsilon)[:, None]
        x, y = x * factors * gain_x, y * factors * gain_y
        store_turned(head_ptrs, heads[1], real, x, y, cos, sin, NUM_PAIRS, IS_NEOX)
        if 2 * NUM_PAIRS < HEAD_SIZE:
            rest *= factors * tl.load(weight[0] + dims * weight[1], dims < HEAD_SIZE).to(tl.float32)
            tl.store(rest_ptrs, rest, mask)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _fused_qk_norm_rope_kernel(
    qkv_ptr,  # [tokens, (query_heads + key_heads + value heads) * HEAD_SIZE], overwritten
    q_weight_ptr,  # [HEAD_SIZE]
    k_weight_ptr,
    table_ptr,  # [num_positions, 2 * NUM_PAIRS]: cosines, then sines
    positions_ptr,  # [tokens]
    query_heads,
    key_heads,
    num_positions,
    epsilon,
    qkv_strides,
    q_weight_strides,
    k_weight_strides,
    table_strides,
    positions_strides,
    HEAD_SIZE: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """PARTS programs cover one token."""
    token, query_share, key_share = shares(PARTS)
    step = qkv_strides[1]
    position = tl.load(positions_ptr + token * positions_strides[0]).to(tl.int64)
    if (position >= 0) & (position < num_positions):
        cos, sin = table_row(table_ptr, table_strides, position, NUM_PAIRS, BLOCK_PAIRS)
        query_ptr = qkv_ptr + token * qkv_strides[0]
        key_ptr = query_ptr + tl.cast(query_heads, tl.int64) * HEAD_SIZE * step
        _norm_and_rotate(
            (query_ptr, step, query_heads), query_share, (q_weight_ptr, q_weight_strides[0]),
            epsilon, cos, sin, HEAD_SIZE, NUM_PAIRS, IS_NEOX, BLOCK_HEADS, BLOCK_DIMS,
        )  # fmt: skip
        _norm_and_rotate(
            (key_ptr, step, key_heads), key_share, (k_weight_ptr, k_weight_strides[0]),
            epsilon, cos, sin, HEAD_SIZE, NUM_PAIRS, IS_NEOX, BLOCK_HEADS, BLOCK_DIMS,
        )  # fmt: skip


def fused_qk_norm_rope(
    target: Target,
    qkv: TensorSpec,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: TensorSpec,
    k_weight: TensorSpec,
    cos_sin_cache: TensorSpec,
    is_neox: bool,
    position_ids: TensorSpec,
) -> Launches:
    counts = {"num_heads_q": num_heads_q, "num_heads_k": num_heads_k, "num_heads_v": num_heads_v}
    for name, count in counts.items():
        check_not_negative(name, count)
    if head_dim <= 0:
        raise expected("head_dim", "a positive size", head_dim)
    tokens, _ = qkv.expect(FLOATS, "tokens", sum(counts.values()) * head_dim)
    for weight in (q_weight, k_weight):
        weight.expect((qkv.dtype, torch.float32), head_dim)
    num_positions, num_pairs = check_table(cos_sin_cache, qkv.dtype, head_dim)
    position_ids.expect(INDICES, tokens)
    check_not_negative("eps", eps)
    yield from require_below(target, position_ids, num_positions)
    # A CPU takes the roots of several heads at once.
    tiles = head_tiles(target, num_heads_q, num_pairs, qkv.dtype.itemsize, cpu_heads=8)
    parts = parts_for(target, num_heads_q, num_heads_k, tiles["BLOCK_HEADS"])
    yield Launch(
        _fused_qk_norm_rope_kernel,
        (tokens * parts,),
        work=2 * qkv.numel,
        qkv=qkv,
        q_weight=q_weight,
        k_weight=k_weight,
        table=cos_sin_cache,
        positions=position_ids,
        query_heads=num_heads_q,
        key_heads=num_heads_k,
        num_positions=num_positions,
        epsilon=eps,
        HEAD_SIZE=head_dim,
        IS_NEOX=is_neox,
        BLOCK_DIMS=power_of_two(head_dim - 2 * num_pairs),
        PARTS=parts,
        **tiles,
    )


def fused_qk_norm_rope_ref(
    qkv: torch.Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    position_ids: torch.Tensor,
) -> None:
    heads, width = qkv.unflatten(1, (-1, head_dim)), cos_sin_cache.shape[1]
    cos, sin = cos_sin_cache[position_ids].chunk(2, -1)
    query, key = heads[:, :num_heads_q], heads[:, num_heads_q : num_heads_q + num_heads_k]
    for x, weight in ((query, q_weight), (key, k_weight)):
        normed = norm_ref(x, weight, eps)
        x.copy_(torch.cat([rotate_ref(normed, cos, sin, is_neox), normed[..., width:]], -1))
