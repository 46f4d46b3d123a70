"""Writing new keys and values into the slots of a paged cache."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from flagops.kernels.cache.int8 import write_int8
from flagops.kernels.common import rounded, rows_for_wide_loads, stored_as, to_fp8_ref, warps_for
from flagops.kernels.pages.codes import encoded
from flagops.kernels.slots import last_writers
from flagops.runtime.plan import Launch, Launches, Target, power_of_two
from flagops.runtime.spec import FLOATS, FP8, FP8_FORMATS, INDICES, TensorSpec

_STREAMED_BYTES = 16 << 20  # a CPU writes this much past its caches, which it would only flush


@triton.jit
def _to_store(to_ptrs, from_ptrs, mask, scale_ptr, scale_step, heads, num_heads):
    x = tl.load(from_ptrs, mask, None if scale_ptr is None else 1.0)  # a GPU divides zero slowly
    if scale_ptr is not None:
        if scale_step is None:
            scale = tl.load(scale_ptr)
        else:
            scale = tl.load(scale_ptr + heads * scale_step, heads < num_heads, 1.0)
        x = rounded(tl.math.div_rn(x.to(tl.float32), scale), to_ptrs.dtype.element_ty)
    return x


@triton.jit
def _store(to_ptrs, from_ptrs, mask, scale_ptr, scale_step, heads, num_heads, streams=None):
    # Each branch loads for itself, or a CPU would set the tile aside.
    if streams is not None and streams != 0:
        x = _to_store(to_ptrs, from_ptrs, mask, scale_ptr, scale_step, heads, num_heads)
        tl.store(to_ptrs, x, mask, cache_modifier=".cs")
    else:
        x = _to_store(to_ptrs, from_ptrs, mask, scale_ptr, scale_step, heads, num_heads)
        tl.store(to_ptrs, x, mask)


@triton.jit
def write_heads(
    to_ptr,
    to_strides,  # of heads and of dimensions, last
    from_ptr,
    from_strides,  # likewise
    num_heads,
    head_size,
    scale_ptr,  # None, or what to divide by on the way into fp8
    scale_step,  # None, or the stride of a scale for each head
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    streams=None,  # None, or whether to write past the caches
):
    """Copy one token's [num_heads, head_size]."""
    for first_head in range(0, num_heads, BLOCK_HEADS):
        for first_dim in range(0, head_size, BLOCK_DIMS):
            heads = (first_head + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
            dims = (first_dim + tl.arange(0, BLOCK_DIMS)).to(tl.int64)[None, :]
            _store(
                to_ptr + heads * to_strides[-2] + dims * to_strides[-1],
                from_ptr + heads * from_strides[-2] + dims * from_strides[-1],
                (heads < num_heads) & (dims < head_size),
                scale_ptr,
                scale_step,
                heads,
                num_heads,
                streams,
            )


@triton.jit(
    do_not_specialize=["num_slots", "streams"],
    do_not_specialize_on_alignment=["slots_ptr", "k_scale_ptr", "v_scale_ptr"],
)
def _reshape_and_cache_kernel(
    key_ptr,  # [tokens, num_heads, key_size]
    value_ptr,  # [tokens, num_heads, value_size]
    key_cache_ptr,  # [blocks, block_size, num_heads, key_size], overwritten
    value_cache_ptr,  # [blocks, block_size, num_heads, value_size], overwritten
    slots_ptr,  # [tokens]; negative skips the token
    k_scale_ptr,  # None unless the cache is fp8
    v_scale_ptr,
    k_scale_step,  # None unless each head has a scale
    v_scale_step,
    num_slots,
    block_size,
    num_heads,
    key_size,
    value_size,
    key_strides,
    value_strides,
    key_cache_strides,
    value_cache_strides,
    slots_strides,
    streams,
    X: tl.constexpr,  # None, or the key cache's last axis is two: [key_size / X, X]
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """One program covers one token or, with two PARTS, its key or its value."""
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    slot = tl.load(slots_ptr + token * slots_strides[0]).to(tl.int64)
    if (slot >= 0) & (slot < num_slots):
        block, offset = slot // block_size, slot % block_size
        if part == 0:
            to_ptr = key_cache_ptr + block * key_cache_strides[0] + offset * key_cache_strides[1]
            from_ptr = key_ptr + token * key_strides[0]
            if X is None:
                write_heads(
                    to_ptr, key_cache_strides, from_ptr, key_strides, num_heads, key_size,
                    k_scale_ptr, k_scale_step, BLOCK_HEADS, BLOCK_DIMS, streams,
                )  # fmt: skip
            else:
                for first_head in range(0, num_heads, BLOCK_HEADS):
                    for first in range(0, key_size // X, BLOCK_DIMS // X):
                        heads = (first_head + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None, None]
                        packs = (first + tl.arange(0, BLOCK_DIMS // X)).to(tl.int64)[None, :, None]
                        lanes = tl.arange(0, X).to(tl.int64)[None, None, :]
                        packed = heads * key_cache_strides[2] + packs * key_cache_strides[3]
                        plain = heads * key_strides[1] + (packs * X + lanes) * key_strides[2]
                        _store(
                            to_ptr + packed + lanes * key_cache_strides[4], from_ptr + plain,
                            (heads < num_heads) & (packs < key_size // X),
                            k_scale_ptr, k_scale_step, heads, num_heads,
                        )  # fmt: skip
        if part == PARTS - 1:
            write_heads(
                value_cache_ptr + block * value_cache_strides[0] + offset * value_cache_strides[1],
                value_cache_strides, value_ptr + token * value_strides[0], value_strides,
                num_heads, value_size, v_scale_ptr, v_scale_step, BLOCK_HEADS, BLOCK_DIMS, streams,
            )  # fmt: skip


def check_slots(slot_mapping: TensorSpec, x: TensorSpec) -> int:
    """How many there are. `x` may have padding rows beyond them."""
    (tokens,) = slot_mapping.expect(INDICES, "tokens")
    if tokens > x.shape[0]:
        raise slot_mapping.error(f"at most {x.shape[0]} slots, one per row of {x.name}", tokens)
    return tokens


def _scale(name: str, scale: TensorSpec, cache: TensorSpec, heads: int) -> dict[str, Any]:
    if cache.dtype not in FP8:
        return {name: None, f"{name}_step": None}
    scale.expect(torch.float32)
    if scale.numel != 1 and scale.shape != (heads,):
        raise scale.error(f"one element, or one for each of {heads} heads", f"shape {scale.shape}")
    return {name: scale, f"{name}_step": scale.strides[0] if scale.numel != 1 else None}


def _head_tiles(target: Target, num_heads: int, head_size: int, itemsize: int) -> dict[str, Any]:
    """The constants of `write_heads`, and the warps that suit them."""
    elements = target.tile("ELEMENTS", cpu=(4096, 1024), gpu=(1024, 2048))
    dims = min(power_of_two(head_size), elements)
    heads = min(power_of_two(num_heads), elements // dims)
    heads = rows_for_wide_loads(target, heads, dims * itemsize)
    warps = warps_for(target, heads * dims * itemsize, 2)
    return {"BLOCK_HEADS": heads, "BLOCK_DIMS": dims, "num_warps": warps}


def _check_packed(key: TensorSpec, key_cache: TensorSpec, value_cache: TensorSpec) -> None:
    _, heads, head_size = key.shape
    layout = ("blocks", heads, f"{head_size} / x", "block_size", "x")
    blocks, _, packs, block_size, x = key_cache.expect(key_cache.dtype, *layout)
    if packs * x != head_size or x != power_of_two(x):
        wanted = f"{head_size} dimensions in packs of a power of two"
        raise key_cache.error(wanted, f"{packs} packs of {x}")
    value_cache.expect(key_cache.dtype, blocks, heads, head_size, block_size)


def _by_slot(cache: TensorSpec) -> TensorSpec:
    """With its fourth axis, of a block's slots, as the second."""
    shape, strides = ((x[0], x[3], *x[1:3], *x[4:]) for x in (cache.shape, cache.strides))
    return replace(cache, shape=shape, strides=strides)


def _write(
    packed: bool,  # the caches have the layout of `_check_packed`, and not the kernel's own
    target: Target,
    key: TensorSpec,
    value: TensorSpec,
    key_cache: TensorSpec,
    value_cache: TensorSpec,
    slot_mapping: TensorSpec,
    kv_cache_dtype: str,
    k_scale: TensorSpec,
    v_scale: TensorSpec,
) -> Launches:
    rows, heads, key_size = key.expect(FLOATS, "tokens", "heads", "head_size")
    *_, value_size = value.expect(key.dtype, rows, heads, key_size if packed else "head_size")
    tokens = check_slots(slot_mapping, key)
    if kv_cache_dtype == "int8" and not packed:
        return (yield from write_int8(target, key, value, (key_cache, value_cache), slot_mapping))
    key_cache = stored_as(target, key_cache, kv_cache_dtype, key.dtype)
    value_cache = stored_as(target, value_cache, kv_cache_dtype, key.dtype)
    if packed:
        _check_packed(key, key_cache, value_cache)
        key_cache, value_cache = _by_slot(key_cache), _by_slot(value_cache)
    else:
        key_cache.expect(key_cache.dtype, "blocks", "block_size", heads, key_size)
        value_cache.expect(key_cache.dtype, *key_cache.shape[:2], heads, value_size)
    scales = _scale("k_scale", k_scale, key_cache, heads)
    scales |= _scale("v_scale", v_scale, value_cache, heads)
    if not packed and scales["k_scale_step"] is scales["v_scale_step"] is None:
        # Where a token's heads are adjacent on both sides, they are copied as one long head.
        tensors = key, value, key_cache, value_cache
        merged = [x.try_view(*x.shape[:-2], 1, heads * x.shape[-1]) for x in tensors]
        if all(merged):
            key, value, key_cache, value_cache = filter(None, merged)
            heads, key_size, value_size = 1, heads * key_size, heads * value_size
    blocks, block_size, *_ = key_cache.shape
    slots = yield from last_writers(target, slot_mapping, blocks * block_size)
    written = tokens * heads * (key_size + value_size) * key_cache.dtype.itemsize
    # On a GPU a token's two parts have a program each, so that their loads overlap.
    parts = target.tile("PARTS", cpu=(1,), gpu=(2, 1))
    yield Launch(
        _reshape_and_cache_kernel,
        (tokens * parts,),
        work=8 * key.numel if packed else key.numel + value.numel,
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slots=slots,
        **scales,
        num_slots=blocks * block_size,
        block_size=block_size,
        num_heads=heads,
        key_size=key_size,
        value_size=value_size,
        streams=None if packed or target.gpu_tiles else int(written >= _STREAMED_BYTES),
        X=key_cache.shape[4] if packed else None,
        PARTS=parts,
        **_head_tiles(target, heads, max(key_size, value_size), key.dtype.itemsize),
    )


reshape_and_cache = partial(_write, True)
reshape_and_cache_flash = partial(_write, False)


def write_slots_ref(
    x: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
) -> None:
    """Write `x` [tokens, ...] into `cache` [blocks, block_size, ...]."""
    x = x[: len(slots)]
    if (slots < 0).any():
        x, slots = x[slots >= 0], slots[slots >= 0]
    if kv_cache_dtype in FP8_FORMATS:
        scale = scale.reshape(-1, *[1] * (x.ndim - 2))  # perhaps one for each head
        x = to_fp8_ref(x.float() / scale, FP8_FORMATS[kv_cache_dtype]).view(cache.dtype)
    elif kv_cache_dtype == "int8":
        x = encoded(x)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = x


def reshape_and_cache_ref(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    if key_cache.ndim == 5:  # packed; otherwise the layout is that of `reshape_and_cache_flash`
        key = key.unflatten(2, (key_cache.shape[2], key_cache.shape[4]))
        key_cache, value_cache = key_cache.movedim(3, 1), value_cache.movedim(3, 1)
    write_slots_ref(key, key_cache, slot_mapping, kv_cache_dtype, k_scale)
    write_slots_ref(value, value_cache, slot_mapping, kv_cache_dtype, v_scale)
