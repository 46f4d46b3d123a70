"""Rotary position embedding, and the shift that moves cached keys to other positions."""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.kernels.common import (
    require_below,
    rounded,
    rows_for_wide_loads,
    to_fp8_ref,
    warps_for,
)
from flagops.kernels.slots import require_distinct
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

_FETCHED_BYTES = 2048  # how far a CPU's shift reads ahead


@triton.jit
def load_pairs(
    head_ptrs,  # [heads, 1]
    stride,
    real,  # [heads, 1]
    NUM_PAIRS: tl.constexpr,
    PAIRS: tl.constexpr,  # a power of two that holds NUM_PAIRS
    IS_NEOX: tl.constexpr,
):
    """The first and the second members of each head's pairs, as float32."""
    if IS_NEOX:
        pairs = tl.arange(0, PAIRS).to(tl.int64)[None, :]
        mask = real & (pairs < NUM_PAIRS)
        x = tl.load(head_ptrs + pairs * stride, mask, 0.0).to(tl.float32)
        y = tl.load(head_ptrs + (pairs + NUM_PAIRS) * stride, mask, 0.0).to(tl.float32)
    else:
        # Neighbours are paired in registers, so that memory is still read in whole runs.
        dims = tl.arange(0, 2 * PAIRS).to(tl.int64)[None, :]
        both = tl.load(head_ptrs + dims * stride, real & (dims < 2 * NUM_PAIRS), 0.0)
        x, y = tl.split(tl.reshape(both.to(tl.float32), (real.shape[0], PAIRS, 2)))
    return x, y


@triton.jit
def store_turned(
    head_ptrs, stride, real, x, y, cos, sin, NUM_PAIRS: tl.constexpr, IS_NEOX: tl.constexpr
):
    """Puts back what `load_pairs` gave, turned by [pairs] angles."""
    dtype: tl.constexpr = head_ptrs.dtype.element_ty
    cos, sin = cos[None, :], sin[None, :]
    if IS_NEOX:
        pairs = tl.arange(0, x.shape[1]).to(tl.int64)[None, :]
        mask = real & (pairs < NUM_PAIRS)
        tl.store(head_ptrs + pairs * stride, rounded(x * cos - y * sin, dtype), mask)
        tl.store(head_ptrs + (pairs + NUM_PAIRS) * stride, rounded(y * cos + x * sin, dtype), mask)
    else:
        dims = tl.arange(0, 2 * x.shape[1]).to(tl.int64)[None, :]
        turned = tl.interleave(x * cos - y * sin, y * cos + x * sin)
        tl.store(head_ptrs + dims * stride, rounded(turned, dtype), real & (dims < 2 * NUM_PAIRS))


@triton.jit
def _rotate_heads(
    token_ptr,  # [num_heads, head_size], overwritten
    head_stride,
    dim_stride,
    num_heads,
    share,  # (this program's first tile of heads, how many programs take turns)
    cos,
    sin,
    NUM_PAIRS: tl.constexpr,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    later_ptr=None,  # a token whose turn comes soon
):
    for first in range(share[0] * BLOCK_HEADS, num_heads, share[1] * BLOCK_HEADS):
        heads = (first + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
        head_ptrs, real = token_ptr + heads * head_stride, heads < num_heads
        if BLOCK_HEADS == 1:
            real = tl.full((1, 1), True, tl.int1)  # with no mask, a CPU keeps the head in registers
        if later_ptr is not None:  # on a CPU, a volatile load that nothing uses is a prefetch
            dims = tl.arange(0, 2 * cos.shape[0]).to(tl.int64)[None, :]
            later_ptrs = later_ptr + heads * head_stride + dims * dim_stride
            tl.load(later_ptrs, real & (dims < 2 * NUM_PAIRS), volatile=True)
        x, y = load_pairs(head_ptrs, dim_stride, real, NUM_PAIRS, cos.shape[0], IS_NEOX)
        store_turned(head_ptrs, dim_stride, real, x, y, cos, sin, NUM_PAIRS, IS_NEOX)


@triton.jit
def shares(PARTS: tl.constexpr):
    """A program's token, and its shares of the query and key heads, taken from opposite ends."""
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    return token, (part, PARTS), (PARTS - 1 - part, PARTS)


def parts_for(target: Target, query_heads: int, key_heads: int, tile_heads: int) -> int:
    """On a GPU each tile has a program, since one load after another takes too long."""
    tiles = ceil_div(query_heads, tile_heads) + ceil_div(key_heads, tile_heads)
    return max(min(tiles, target.tile("PARTS", cpu=(1,), gpu=(64, 1))), 1)


@triton.jit
def table_row(table_ptr, strides, position, NUM_PAIRS: tl.constexpr, BLOCK_PAIRS: tl.constexpr):
    """A position's cosines and sines."""
    pairs = tl.arange(0, BLOCK_PAIRS).to(tl.int64)
    cos_ptrs = table_ptr + position * strides[0] + pairs * strides[1]
    cos = tl.load(cos_ptrs, pairs < NUM_PAIRS).to(tl.float32)
    return cos, tl.load(cos_ptrs + NUM_PAIRS * strides[1], pairs < NUM_PAIRS).to(tl.float32)


def block_heads(target: Target, num_heads: int, block_pairs: int, itemsize: int) -> int:
    pairs = target.tile("PAIRS", cpu=(32, 64, 256, 1024), gpu=(1024, 512))
    heads = min(power_of_two(num_heads), max(pairs // block_pairs, 1))
    return rows_for_wide_loads(target, heads, block_pairs * itemsize)


def _head_tiles(target: Target, num_heads: int, block_pairs: int, itemsize: int) -> dict[str, Any]:
    heads = block_heads(target, num_heads, block_pairs, itemsize)
    return {"BLOCK_HEADS": heads, "num_warps": warps_for(target, heads * block_pairs * itemsize)}


def rotate_ref(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_neox: bool
) -> torch.Tensor:
    """The rotary part of `x` [tokens, heads, head_size], turned by [tokens, pairs] angles."""
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    part = x[..., : 2 * cos.shape[-1]].float()
    a, b = part.chunk(2, -1) if is_neox else (part[..., 0::2], part[..., 1::2])
    turned = (a * cos - b * sin, b * cos + a * sin)
    return torch.cat(turned, -1) if is_neox else torch.stack(turned, -1).flatten(-2)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _rotary_embedding_kernel(
    positions_ptr,  # [tokens]
    query_ptr,  # [tokens, query_heads, head_size], overwritten
    key_ptr,  # [tokens, key_heads, head_size] or None, overwritten
    table_ptr,  # [num_positions, 2 * NUM_PAIRS]: cosines, then sines
    query_heads,
    key_heads,
    NUM_PAIRS: tl.constexpr,
    num_positions,
    positions_strides,
    query_strides,
    key_strides,
    table_strides,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """PARTS programs cover one token."""
    token, query_share, key_share = shares(PARTS)
    position = tl.load(positions_ptr + token * positions_strides[0]).to(tl.int64)
    if (position >= 0) & (position < num_positions):
        cos, sin = table_row(table_ptr, table_strides, position, NUM_PAIRS, BLOCK_PAIRS)
        _rotate_heads(
            query_ptr + token * query_strides[0], query_strides[1], query_strides[2],
            query_heads, query_share, cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
        )  # fmt: skip
        if key_ptr is not None:
            _rotate_heads(
                key_ptr + token * key_strides[0], key_strides[1], key_strides[2],
                key_heads, key_share, cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
            )  # fmt: skip


def _by_head(x: TensorSpec, positions: TensorSpec, head_size: int) -> TensorSpec:
    """`x` as [tokens, heads, head_size]. It may come with its heads flattened."""
    rest = x.shape[positions.ndim :]
    flat = len(rest) == 1 and rest[0] % head_size == 0
    if x.shape[: positions.ndim] != positions.shape or not (flat or rest[1:] == (head_size,)):
        tokens = ", ".join(map(str, positions.shape))
        raise x.error(
            f"shape ({tokens}, heads * {head_size}) or ({tokens}, heads, {head_size})", x.shape
        )
    return x.view(positions.numel, rest[0] // head_size if flat else rest[0], head_size)


def rotary_embedding(
    target: Target,
    positions: TensorSpec,
    query: TensorSpec,
    key: TensorSpec | None,
    head_size: int,
    cos_sin_cache: TensorSpec,
    is_neox: bool,
) -> Launches:
    positions.expect(INDICES)
    if positions.ndim not in (1, 2):
        raise positions.error("shape (tokens,) or (batch, tokens)", positions.shape)
    if head_size <= 0:
        raise expected("head_size", "a positive size", head_size)
    query.expect(FLOATS)
    query = _by_head(query, positions, head_size)
    if key:
        key.expect(query.dtype)
        key = _by_head(key, positions, head_size)
    num_positions, width = cos_sin_cache.expect(
        (query.dtype, torch.float32), "positions", "rotary_dim"
    )
    if width % 2 or not 0 < width <= head_size:
        raise cos_sin_cache.error(f"an even width from 2 to {head_size}", width)
    yield from require_below(target, positions, num_positions)
    block_pairs = power_of_two(width // 2)
    query_heads, key_heads = query.shape[1], key.shape[1] if key else 0
    tiles = _head_tiles(target, query_heads, block_pairs, query.dtype.itemsize)
    parts = parts_for(target, query_heads, key_heads, tiles["BLOCK_HEADS"])
    yield Launch(
        _rotary_embedding_kernel,
        (positions.numel * parts,),
        work=(query.numel + (key.numel if key else 0)) // 2,
        positions=positions.view(positions.numel),
        query=query,
        key=key,
        table=cos_sin_cache,
        query_heads=query_heads,
        key_heads=key_heads,
        NUM_PAIRS=width // 2,
        num_positions=num_positions,
        IS_NEOX=is_neox,
        BLOCK_PAIRS=block_pairs,
        PARTS=parts,
        **tiles,
    )


def rotary_embedding_ref(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    cos, sin = cos_sin_cache[positions.flatten()].chunk(2, -1)
    for x in (query, key):
        if x is not None and x.numel():
            heads = x.view(positions.numel(), -1, head_size)
            heads[..., : cos_sin_cache.shape[1]] = rotate_ref(heads, cos, sin, is_neox)


@triton.jit
def _slot_ptr(cache_ptr, strides, slot, block_size):
    return cache_ptr + (slot // block_size * strides[0] + slot % block_size * strides[1])


@triton.jit(do_not_specialize=["count", "entries"])
def _rotary_shift_kernel(
    cache_ptr,  # [blocks, block_size, num_heads, head_size], overwritten
    slots_ptr,  # [count]; negative skips the entry
    deltas_ptr,  # [count]; zero skips the entry
    inv_freq_ptr,  # [NUM_PAIRS] float32
    count,
    entries,
    num_slots,
    BLOCK_SIZE: tl.constexpr,  # a division takes as long as turning a head
    num_heads,
    NUM_PAIRS: tl.constexpr,
    cache_strides,
    slots_strides,
    deltas_strides,
    inv_freq_strides,
    IS_NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    AHEAD: tl.constexpr,  # 0, or how many entries early a slot is fetched
):
    """One program covers `entries` slots. A run of equal deltas shares its sines and cosines."""
    entry = tl.program_id(0).to(tl.int64) * entries
    end = tl.minimum(entry + entries, count)
    pairs = tl.arange(0, BLOCK_PAIRS)
    inv_freq = tl.load(inv_freq_ptr + pairs * inv_freq_strides[0], pairs < NUM_PAIRS, 0.0)
    while entry < end:
        delta = tl.load(deltas_ptr + entry * deltas_strides[0])
        angles = delta.to(tl.float32) * inv_freq
        cos, sin = tl.cos(angles), tl.sin(angles)
        same = entry < end
        while same:
            slot = tl.load(slots_ptr + entry * slots_strides[0]).to(tl.int64)
            if (slot >= 0) & (slot < num_slots) & (delta != 0):
                later_ptr = None
                if AHEAD:
                    later = tl.minimum(entry + AHEAD, end - 1)
                    later = tl.load(slots_ptr + later * slots_strides[0]).to(tl.int64)
                    later = tl.where((later >= 0) & (later < num_slots), later, slot)
                    later_ptr = _slot_ptr(cache_ptr, cache_strides, later, BLOCK_SIZE)
                _rotate_heads(
                    _slot_ptr(cache_ptr, cache_strides, slot, BLOCK_SIZE), cache_strides[2],
                    cache_strides[3], num_heads, (0, 1), cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS,
                    later_ptr,
                )  # fmt: skip
            entry += 1
            following = tl.load(deltas_ptr + entry * deltas_strides[0], entry < end, 0)
            same = (entry < end) & (following == delta)


def rotary_shift(
    target: Target,
    key_cache: TensorSpec,
    slots: TensorSpec,
    deltas: TensorSpec,
    inv_freq: TensorSpec,
    is_neox: bool,
    k_scale: TensorSpec | None,
) -> Launches:
    shape = key_cache.expect((*FLOATS, *FP8), "blocks", "block_size", "heads", "head_size")
    blocks, block_size, num_heads, head_size = shape
    (count,) = slots.expect(INDICES, "count")
    deltas.expect(INDICES, count)
    (num_pairs,) = inv_freq.expect(torch.float32, "rotary_dim / 2")
    if not 0 < 2 * num_pairs <= head_size:
        raise inv_freq.error(f"1 to {head_size // 2} frequencies", num_pairs)
    if k_scale:
        k_scale.expect_scalar()  # a rotation is linear, so the scale cancels
    target.require(key_cache.dtype)
    yield from require_below(target, slots, blocks * block_size, padded=True)
    yield from require_distinct(target, slots)
    entries = target.tile("ENTRIES", cpu=(128, 32), gpu=(8, 16))
    if target.gpu_tiles:  # only once the GPU is full
        entries = max(min(entries, count // (32 * target.workers)), 1)
    else:
        entries = min(entries, max(count // (4 * target.workers), 32))
    block_pairs = power_of_two(num_pairs)
    # Blocks lie anywhere, so a CPU cannot guess what comes next.
    slot_bytes = max(num_heads, 1) * head_size * key_cache.dtype.itemsize
    yield Launch(
        _rotary_shift_kernel,
        (ceil_div(count, entries),),
        work=count * num_heads * head_size,
        cache=key_cache,
        slots=slots,
        deltas=deltas,
        inv_freq=inv_freq,
        count=count,
        num_slots=blocks * block_size,
        BLOCK_SIZE=block_size,
        num_heads=num_heads,
        NUM_PAIRS=num_pairs,
        IS_NEOX=is_neox,
        entries=entries,
        AHEAD=0 if target.gpu_tiles else ceil_div(_FETCHED_BYTES, slot_bytes),
        BLOCK_PAIRS=block_pairs,
        **_head_tiles(target, num_heads, block_pairs, key_cache.dtype.itemsize),
    )


def rotary_shift_ref(
    key_cache: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    inv_freq: torch.Tensor,
    is_neox: bool,
    k_scale: torch.Tensor | None = None,
) -> None:
    moved = (slots >= 0) & (deltas != 0)
    slots, angles = slots[moved].long(), deltas[moved].float()[:, None] * inv_freq
    blocks, offsets = slots // key_cache.shape[1], slots % key_cache.shape[1]
    turned = rotate_ref(key_cache[blocks, offsets], angles.cos(), angles.sin(), is_neox)
    stored = (
        to_fp8_ref(turned, key_cache.dtype)
        if key_cache.dtype in FP8
        else turned.to(key_cache.dtype)
    )
    key_cache[blocks, offsets, :, : 2 * len(inv_freq)] = stored
