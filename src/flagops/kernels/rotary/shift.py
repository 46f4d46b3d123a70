"""The shift that moves cached keys to other positions."""

import torch
import triton
import triton.language as tl

from flagops.kernels.common import require_below, slot_ptr, to_fp8_ref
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
                    num_heads, (0, 1), cos, sin, NUM_PAIRS, IS_NEOX, BLOCK_HEADS, later_ptr,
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
        IS_NEOX=is_neox,
        entries=entries,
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
    turned = rotate_ref(key_cache[blocks, offsets], angles.cos(), angles.sin(), is_neox)
    if key_cache.dtype in FP8:
        turned = to_fp8_ref(turned, key_cache.dtype)
    key_cache[blocks, offsets, :, : 2 * len(inv_freq)] = turned.to(key_cache.dtype)
