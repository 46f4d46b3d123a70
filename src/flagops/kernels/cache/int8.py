"""Writing new keys and values into an int8 cache."""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.errors import UnsupportedError
from flagops.kernels.common import slot_ptr, strided
from flagops.kernels.pages import LARGEST_HEAD, codes
from flagops.kernels.slots import last_writers
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import TensorSpec


@triton.jit
def head_rows(slots_ptr, slots_stride, count, num_heads, num_slots, ROWS: tl.constexpr):
    """This program's rows, each one head of one entry: entries, heads, slots, and which exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    entries, heads = rows // num_heads, rows % num_heads
    slots = tl.load(slots_ptr + entries * slots_stride, entries < count, -1).to(tl.int64)
    return entries, heads, slots, (slots >= 0) & (slots < num_slots)


@triton.jit
def _write_rows(new, cache, rows, block_size, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr):
    tokens, heads, slots, real = rows
    dims = tl.arange(0, DIMS).to(tl.int64)[None, :]
    at = (tokens * new.strides[0] + heads * new.strides[1])[:, None] + dims * new.strides[2]
    x = tl.load(new.ptr + at, real[:, None] & (dims < HEAD_SIZE), 0.0).to(tl.float32)
    if new.ptr.dtype.element_ty == tl.float16:  # or attention's result would not fit
        x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    row_ptrs = slot_ptr(cache.ptr, cache.strides, slots, block_size) + heads * cache.strides[2]
    codes.store_rows(row_ptrs, real, x, HEAD_SIZE)


@triton.jit(
    do_not_specialize=["tokens", "num_slots", "num_heads"],
    do_not_specialize_on_alignment=["slots_ptr"],
)
def _write_int8_kernel(
    key,  # Strided [tokens, num_heads, HEAD_SIZE]
    value,
    key_cache,  # Strided [blocks, block_size, num_heads, HEAD_SIZE + 4], overwritten
    value_cache,
    slots_ptr,  # [tokens]; negative skips the token
    tokens,
    num_slots,
    num_heads,
    slots_strides,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One program covers ROWS heads."""
    rows = head_rows(slots_ptr, slots_strides[0], tokens, num_heads, num_slots, ROWS)
    _write_rows(key, key_cache, rows, BLOCK_SIZE, HEAD_SIZE, DIMS)
    _write_rows(value, value_cache, rows, BLOCK_SIZE, HEAD_SIZE, DIMS)


def row_tiles(target: Target, cache: TensorSpec) -> dict[str, Any]:
    """The constants and warps of a kernel that calls `head_rows`."""
    codes.check_rows(cache)
    if (size := codes.head_size_of(cache)) > LARGEST_HEAD:
        wanted = f"a head size up to {LARGEST_HEAD} in int8"
        raise UnsupportedError(f"{cache.name}: expected {wanted}, got {size}")
    sizes = {"BLOCK_SIZE": max(cache.shape[1], 1), "HEAD_SIZE": size, "num_warps": 8}
    return sizes | {"DIMS": max(power_of_two(size), 16), "ROWS": 16 if target.gpu_tiles else 8}


def write_int8(
    target: Target,
    key: TensorSpec,
    value: TensorSpec,
    caches: tuple[TensorSpec, TensorSpec],
    slot_mapping: TensorSpec,
) -> Launches:
    _, heads, size = value.expect(key.dtype, *key.shape)
    shape = caches[0].expect(torch.int8, "blocks", "block_size", heads, size + codes.TAIL)
    caches[1].expect(torch.int8, *shape)
    codes.check_rows(caches[1])
    tiles, (tokens,) = row_tiles(target, caches[0]), slot_mapping.shape
    slots = yield from last_writers(target, slot_mapping, shape[0] * shape[1])
    yield Launch(
        _write_int8_kernel,
        (ceil_div(tokens * heads, tiles["ROWS"]),),
        work=32 * key.numel,
        key=strided(key),
        value=strided(value),
        key_cache=strided(caches[0]),
        value_cache=strided(caches[1]),
        slots=slots,
        tokens=tokens,
        num_slots=shape[0] * shape[1],
        num_heads=heads,
        **tiles,
    )
