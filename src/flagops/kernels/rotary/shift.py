"""The shift that moves cached keys to other positions."""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.kernels.cache.int8 import head_rows, row_tiles
from flagops.kernels.common import require_below, slot_ptr, to_fp8_ref
from flagops.kernels.pages import codes
from flagops.kernels.rotary.rotation import head_tiles, rotate_heads, rotate_ref
from flagops.kernels.slots import require_distinct
from flagops.runtime.plan import Launch, Launches, Target, ceil_div
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

_FETCHED_BYTES = 2048  # how far a CPU's shift reads ahead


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
                    later_ptr = slot_ptr(cache_ptr, cache_strides, later, BLOCK_SIZE)
                rotate_heads(
                    slot_ptr(cache_ptr, cache_strides, slot, BLOCK_SIZE), cache_strides,
                    num_heads, (0, 1), cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS, later_ptr, True,
                )  # fmt: skip
            entry += 1
            following = tl.load(deltas_ptr + entry * deltas_strides[0], entry < end, 0)
            same = (entry < end) & (following == delta)


@triton.jit(do_not_specialize=["count", "num_slots", "num_heads"])
def _shift_int8_kernel(
    cache_ptr,  # [blocks, BLOCK_SIZE, num_heads, HEAD_SIZE + 4], overwritten
    slots_ptr,
    deltas_ptr,
    inv_freq_ptr,
    count,
    num_slots,
    num_heads,
    cache_strides,
    slots_strides,
    deltas_strides,
    inv_freq_strides,
    NUM_PAIRS: tl.constexpr,
    IS_NEOX: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One program covers ROWS heads. It undoes their Hadamard rotation, and redoes it after."""
    entries, heads, slots, real = head_rows(
        slots_ptr, slots_strides[0], count, num_heads, num_slots, ROWS
    )
    deltas = tl.load(deltas_ptr + entries * deltas_strides[0], real, 0)
    real, dims = deltas != 0, tl.arange(0, DIMS)
    row_ptrs = slot_ptr(cache_ptr, cache_strides, slots, BLOCK_SIZE) + heads * cache_strides[2]
    stored = tl.load(
        row_ptrs[:, None] + dims[None, :], real[:, None] & (dims < HEAD_SIZE)[None, :], 0
    )
    scales = tl.load(codes.scale_ptrs(row_ptrs, HEAD_SIZE), real, 0.0)
    x = codes.hadamard(stored.to(tl.float32), HEAD_SIZE) * scales[:, None]
    is_first = dims < NUM_PAIRS if IS_NEOX else dims % 2 == 0
    pairs = dims % NUM_PAIRS if IS_NEOX else dims // 2
    partners = (dims + NUM_PAIRS) % (2 * NUM_PAIRS) if IS_NEOX else dims ^ 1
    inv_freq = tl.load(inv_freq_ptr + pairs * inv_freq_strides[0], dims < 2 * NUM_PAIRS, 0.0)
    angles = deltas.to(tl.float32)[:, None] * tl.where(is_first, -inv_freq, inv_freq)[None, :]
    others = tl.gather(x, tl.broadcast_to(partners[None, :], x.shape), 1)
    tl.debug_barrier()
    codes.store_rows(row_ptrs, real, x * tl.cos(angles) + others * tl.sin(angles), HEAD_SIZE)


def rotary_shift(
    target: Target,
    key_cache: TensorSpec,
    slots: TensorSpec,
    deltas: TensorSpec,
    inv_freq: TensorSpec,
    is_neox: bool,
    k_scale: TensorSpec | None,
) -> Launches:
    shape = key_cache.expect(
        (*FLOATS, *FP8, torch.int8), "blocks", "block_size", "heads", "head_size"
    )
    (blocks, block_size, num_heads, _), head_size = shape, codes.head_size_of(key_cache)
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
    shared: dict[str, Any] = {"cache": key_cache, "slots": slots, "deltas": deltas, "count": count}
    shared |= {"inv_freq": inv_freq, "IS_NEOX": is_neox}
    shared |= {"num_slots": blocks * block_size, "num_heads": num_heads}
    if key_cache.dtype == torch.int8:
        shared |= row_tiles(target, key_cache) | {"NUM_PAIRS": num_pairs}
        grid = (ceil_div(count * num_heads, shared["ROWS"]),)
        yield Launch(_shift_int8_kernel, grid, work=64 * count * num_heads * head_size, **shared)
        return
    entries = target.tile("ENTRIES", cpu=(128, 32), gpu=(8, 16))
    if target.gpu_tiles:  # only once the GPU is full
        entries = max(min(entries, count // (32 * target.workers)), 1)
    else:
        entries = min(entries, max(count // (4 * target.workers), 32))
    # Blocks lie anywhere, so a CPU cannot guess what comes next.
    slot_bytes = max(num_heads, 1) * head_size * key_cache.dtype.itemsize
    yield Launch(
        _rotary_shift_kernel,
        (ceil_div(count, entries),),
        work=count * num_heads * head_size,
        **shared,
        BLOCK_SIZE=block_size,
        entries=entries,
        maxnreg=96 if target.arch == "sm_80" else None,  # whose assembler would rather spill
        AHEAD=0 if target.gpu_tiles else ceil_div(_FETCHED_BYTES, slot_bytes),
        **head_tiles(target, num_heads, num_pairs, key_cache.dtype.itemsize),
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
    if key_cache.dtype == torch.int8:
        keys = codes.decoded(key_cache[blocks, offsets])
        keys[..., : 2 * len(inv_freq)] = rotate_ref(keys, angles.cos(), angles.sin(), is_neox)
        key_cache[blocks, offsets] = codes.encoded(keys)
        return
    turned = rotate_ref(key_cache[blocks, offsets], angles.cos(), angles.sin(), is_neox)
    if key_cache.dtype in FP8:
        turned = to_fp8_ref(turned, key_cache.dtype)
    key_cache[blocks, offsets, :, : 2 * len(inv_freq)] = turned.to(key_cache.dtype)
