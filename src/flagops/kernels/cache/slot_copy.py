"""Moving single tokens' keys and values within a paged cache."""

import torch
import triton
import triton.language as tl

from flagops.kernels.cache.write import write_heads
from flagops.kernels.common import require_below, rows_for_wide_loads, slot_ptr, warps_for
from flagops.kernels.slots import require_distinct
from flagops.runtime.plan import Launch, Launches, Target, power_of_two
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@triton.jit
def _copy_slot(cache, pair, block_size, num_heads, HEADS: tl.constexpr, DIMS: tl.constexpr):
    """Within the (pointer, strides, head size) cache, from the pair's first slot to its second."""
    pointer, strides, head_size = cache
    from_ptr = slot_ptr(pointer, strides, pair[0], block_size)
    to_ptr = slot_ptr(pointer, strides, pair[1], block_size)
    write_heads(to_ptr, strides, from_ptr, strides, num_heads, head_size, None, None, HEADS, DIMS)


@triton.jit(
    do_not_specialize=["num_slots"],
    do_not_specialize_on_alignment=["sources_ptr", "destinations_ptr"],
)
def _copy_slots_kernel(
    key_cache_ptr,  # [blocks, block_size, num_heads, key_size] as integers, overwritten
    value_cache_ptr,  # [blocks, block_size, num_heads, value_size], likewise
    sources_ptr,  # [pairs]; negative skips the pair
    destinations_ptr,  # likewise
    num_slots,
    block_size,
    num_heads,
    key_size,
    value_size,
    key_cache_strides,
    value_cache_strides,
    sources_strides,
    destinations_strides,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers one pair."""
    place = tl.program_id(0).to(tl.int64)
    source = tl.load(sources_ptr + place * sources_strides[0]).to(tl.int64)
    destination = tl.load(destinations_ptr + place * destinations_strides[0]).to(tl.int64)
    if (tl.minimum(source, destination) >= 0) & (tl.maximum(source, destination) < num_slots):
        pair = (source, destination)
        keys = (key_cache_ptr, key_cache_strides, key_size)
        _copy_slot(keys, pair, block_size, num_heads, HEADS, DIMS)
        values = (value_cache_ptr, value_cache_strides, value_size)
        _copy_slot(values, pair, block_size, num_heads, HEADS, DIMS)


def copy_slots(
    target: Target,
    key_cache: TensorSpec,
    value_cache: TensorSpec,
    src_slots: TensorSpec,
    dst_slots: TensorSpec,
) -> Launches:
    blocks, block_size, heads, key_size = key_cache.expect(
        (*FLOATS, *FP8, torch.uint8, torch.int8), "blocks", "block_size", "kv_heads", "head_size"
    )
    *_, value_size = value_cache.expect(key_cache.dtype, blocks, block_size, heads, "head_size")
    (pairs,) = src_slots.expect(INDICES, "pairs")
    dst_slots.expect(INDICES, pairs)
    for slots in (src_slots, dst_slots):
        yield from require_below(target, slots, blocks * block_size, padded=True)
    yield from require_distinct(target, dst_slots, src_slots)
    target.allow_in_place(key_cache, value_cache)
    itemsize, dims = key_cache.dtype.itemsize, min(power_of_two(max(key_size, value_size)), 256)
    rows = min(power_of_two(heads), 8) if target.gpu_tiles else 1
    rows = rows_for_wide_loads(target, rows, dims * itemsize)
    yield Launch(
        _copy_slots_kernel,
        (pairs,),
        work=pairs * heads * (key_size + value_size),
        uneven=True,
        num_warps=warps_for(target, rows * dims * itemsize),
        key_cache=key_cache.as_dtype(_BITS[itemsize]),
        value_cache=value_cache.as_dtype(_BITS[itemsize]),
        sources=src_slots,
        destinations=dst_slots,
        num_slots=blocks * block_size,
        block_size=block_size,
        num_heads=heads,
        key_size=key_size,
        value_size=value_size,
        HEADS=rows,
        DIMS=dims,
    )


def copy_slots_ref(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    src_slots: torch.Tensor,
    dst_slots: torch.Tensor,
) -> None:
    real, size = (src_slots >= 0) & (dst_slots >= 0), key_cache.shape[1]
    source, destination = src_slots[real].long(), dst_slots[real].long()
    for cache in (key_cache, value_cache):
        bits = cache.view(_BITS[cache.itemsize])
        bits[destination // size, destination % size] = bits[source // size, source % size]
