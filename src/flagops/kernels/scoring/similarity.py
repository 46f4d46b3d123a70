"""Cosine similarity between cached keys, in tiles: no keys-by-keys matrix is ever held.

Slots are `block * block_size + offset`, and a negative one is padding. A key's similarity to
itself counts as zero, as does that of a zero key to any other.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.errors import UnsupportedError
from flagops.kernels.common import require_below, warps_for
from flagops.kernels.pages import LARGEST_HEAD, is_turned, load_columns, load_slots, score_type
from flagops.kernels.rows import own_place
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

EPSILON = tl.constexpr(1e-8)  # added to each norm


@triton.jit
def _slot_tile(listed, start, COUNT: tl.constexpr):
    """COUNT of the (pointer, stride, length, slots in the cache) slots; -1 for padding."""
    places = start + tl.arange(0, COUNT)
    slots = tl.load(listed[0] + places.to(tl.int64) * listed[1], places < listed[2], -1)
    return tl.where((slots >= 0) & (slots < listed[3]), slots, -1).to(tl.int32)


@triton.jit
def _keys(
    cache,
    slots,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    DOT: tl.constexpr,
    TURNED: tl.constexpr,
):
    """Keys of the (pointer, strides, head) cache, and the reciprocals of their norms.

    The keys are rows or, if TURNED, columns.
    """
    places = (slots // BLOCK_SIZE, slots % BLOCK_SIZE, slots >= 0)
    if not TURNED:
        keys = load_slots(cache[0], cache[1], places, cache[2], HEAD_SIZE, DIMS)
    else:
        keys = load_columns(cache[0], cache[1], places, cache[2], HEAD_SIZE, DIMS)
    wide = keys.to(tl.float32)
    norms = tl.sqrt_rn(tl.sum(wide * wide, 0 if TURNED else 1))
    return keys.to(DOT), tl.math.div_rn(1.0, norms + EPSILON)


@triton.jit(do_not_specialize=["count", "slots_row"])
def _mean_similarity_kernel(
    means_ptr,  # [seqs, kv_heads] float32, overwritten
    cache_ptr,  # [blocks, BLOCK_SIZE, kv_heads, HEAD_SIZE]
    slots_ptr,  # [seqs, count]
    count,
    num_slots,
    slots_row,
    slots_step,
    means_strides,
    cache_strides,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    TURNED: tl.constexpr,
):
    """One program covers one head of one sequence. All pairs sum to the squared sum of the keys."""
    seq, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cache = (cache_ptr, cache_strides, head)
    total, diagonal, real = tl.zeros((DIMS,), tl.float32), 0.0, 0.0
    for start in range(0, count, KEYS):
        slots = _slot_tile((slots_ptr + seq * slots_row, slots_step, count, num_slots), start, KEYS)
        if tl.max(slots) >= 0:
            keys, inverse = _keys(cache, slots, HEAD_SIZE, BLOCK_SIZE, DIMS, tl.float32, TURNED)
            if TURNED:
                total += tl.sum(keys * inverse[None, :], 1)
            else:
                total += tl.sum(keys * inverse[:, None], 0)
            length = 1 - EPSILON * inverse
            diagonal += tl.sum(length * length)
            real += tl.sum((slots >= 0).to(tl.float32))
    mean = (tl.sum(total * total) - diagonal) / tl.maximum(real * real, 1.0)
    tl.store(means_ptr + seq * means_strides[0] + head * means_strides[1], mean)


@triton.jit(
    do_not_specialize=["count", "other_count", "slots_row", "others_row", "sums_row", "sums_head"]
)
def _similarity_kernel(
    sums_ptr,  # [seqs, kv_heads, count] float32, overwritten
    last_ptr,  # None, or like `sums`: the last of the others that is above the threshold, else 0
    last_value_ptr,  # likewise, its similarity. With these two, `sums` drops nothing.
    cache_ptr,  # [blocks, BLOCK_SIZE, kv_heads, HEAD_SIZE]
    slots_ptr,  # [seqs, count]
    others_ptr,  # [seqs, other_count]
    thresholds_ptr,  # [seqs, kv_heads] float32, or None for `threshold`
    threshold,
    count,
    other_count,
    num_slots,
    slots_row,
    slots_step,
    others_row,
    others_step,
    sums_row,
    sums_head,
    sums_step,
    thresholds_strides,
    cache_strides,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    TURNED: tl.constexpr,
):
    """One program covers ROWS keys of one head, against all the others."""
    head = tl.program_id(1).to(tl.int64)
    seq, first = own_place(count, ROWS)
    cache = (cache_ptr, cache_strides, head)
    slots = _slot_tile((slots_ptr + seq * slots_row, slots_step, count, num_slots), first, ROWS)
    if thresholds_ptr is not None:
        threshold = tl.load(
            thresholds_ptr + seq * thresholds_strides[0] + head * thresholds_strides[1]
        )
    sums, last_value = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    last = tl.zeros((ROWS,), tl.int32)
    if tl.max(slots) >= 0:
        keys, inverse = _keys(cache, slots, HEAD_SIZE, BLOCK_SIZE, DIMS, DOT, TURNED)
        # These keys lie along the last axis, so that sums over the others need no shuffles.
        columns = keys if TURNED else tl.trans(keys)
        listed = (others_ptr + seq * others_row, others_step, other_count, num_slots)
        for start in range(0, other_count, KEYS):
            others = _slot_tile(listed, start, KEYS)
            if tl.max(others) >= 0:
                left, scales = _keys(cache, others, HEAD_SIZE, BLOCK_SIZE, DIMS, DOT, TURNED)
                left = tl.trans(left) if TURNED else left
                cosines = tl.dot(left, columns, input_precision="ieee")
                cosines *= scales[:, None] * inverse[None, :]
                cosines = tl.where(others[:, None] == slots[None, :], 0.0, cosines)
                if last_ptr is None:
                    sums += tl.sum(tl.where(cosines >= threshold, cosines, 0.0), 0)
                else:
                    places = start + tl.arange(0, KEYS)[:, None]
                    above = (cosines > threshold) & (others >= 0)[:, None]
                    last = tl.maximum(last, tl.max(tl.where(above, places, 0), 0))
                    found = tl.sum(tl.where(places == last[None, :], cosines, 0.0), 0)
                    last_value = tl.where(last >= start, found, last_value)
                    sums += tl.sum(cosines, 0)
    rows = first + tl.arange(0, ROWS)
    at = seq * sums_row + head * sums_head + rows.to(tl.int64) * sums_step
    tl.store(sums_ptr + at, sums, rows < count)
    if last_ptr is not None:
        at = (seq * tl.num_programs(1) + head) * count + rows
        tl.store(last_ptr + at, last, rows < count)
        tl.store(last_value_ptr + at, last_value, rows < count)


@triton.jit(do_not_specialize=["count", "sums_row", "sums_head"])
def _spare_last_kernel(
    sums_ptr,  # [seqs, kv_heads, count], overwritten
    last_ptr,  # [seqs, kv_heads, count]
    last_value_ptr,
    count,
    sums_row,
    sums_head,
    sums_step,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program covers ROWS keys, and takes off what the keys that name them as last had added.

    Each looks through all the others, since atomics would add in an order that varies.
    """
    head = tl.program_id(1).to(tl.int64)
    seq, first = own_place(count, ROWS)
    rows, spared = first + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32)
    for start in range(0, count, KEYS):
        others = start + tl.arange(0, KEYS)
        at = (seq * tl.num_programs(1) + head) * count + others
        last = tl.load(last_ptr + at, others < count, -1)
        value = tl.load(last_value_ptr + at, others < count, 0.0)
        spared += tl.sum(tl.where(last[:, None] == rows[None, :], value[:, None], 0.0), 0)
    sums = sums_ptr + seq * sums_row + head * sums_head + rows.to(tl.int64) * sums_step
    tl.store(sums, tl.load(sums, rows < count) - spared, rows < count)


def _shrink(target: Target, cache: TensorSpec) -> int:
    """Wide keys need smaller tiles to stay in a GPU's registers."""
    return 1 + (target.gpu_tiles and (cache.dtype == torch.float32 or cache.shape[3] > 128))


def _cache_arguments(target: Target, cache: TensorSpec, slots: TensorSpec) -> dict[str, Any]:
    blocks, block_size, _, head_size = cache.expect(
        (*FLOATS, *FP8), "blocks", "block_size", "kv_heads", "head_size"
    )
    _, count = slots.expect(INDICES, "sequences", "keys")
    target.require(cache.dtype)
    if head_size > LARGEST_HEAD or blocks * block_size >= 2**31:
        wanted = f"a head size up to {LARGEST_HEAD} and under 2^31 slots"
        raise UnsupportedError(f"key_cache: expected {wanted}, got shape {cache.shape}")
    return {
        "cache": cache,
        "slots": slots,
        "count": count,
        "num_slots": blocks * block_size,
        "slots_row": slots.strides[0],
        "slots_step": slots.strides[1],
        "HEAD_SIZE": head_size,
        "BLOCK_SIZE": max(block_size, 1),
        "KEYS": target.tile("KEYS", cpu=(32, 64), gpu=(64, 32)) // _shrink(target, cache),
        "DIMS": max(power_of_two(head_size), 16),
        "TURNED": is_turned(target, cache),
    }


def _sums_arguments(sums: TensorSpec) -> dict[str, Any]:
    return {
        "sums": sums,
        **dict(zip(("sums_row", "sums_head", "sums_step"), sums.strides, strict=True)),
    }


def _pairs(
    target: Target, sums: TensorSpec, others: TensorSpec, shared: dict[str, Any], **mode: Any
) -> Launch:
    seqs, heads, count = sums.shape
    cache = shared["cache"]
    rows = target.tile("ROWS", cpu=(64, 128), gpu=(64, 32)) // _shrink(target, cache)
    if count <= 16 and not target.gpu_tiles:
        rows = 16  # a CPU pays for a tile's padding
    return Launch(
        _similarity_kernel,
        (seqs * ceil_div(count, rows), heads),
        work=sums.numel * others.shape[1] * shared["HEAD_SIZE"],
        uneven=True,
        num_warps=warps_for(target, rows * shared["DIMS"] * cache.dtype.itemsize, 8),
        num_stages=2,
        others=others,
        other_count=others.shape[1],
        others_row=others.strides[0],
        others_step=others.strides[1],
        DOT=score_type(target, torch.float16 if cache.dtype in FP8 else cache.dtype, cache),
        ROWS=rows,
        **_sums_arguments(sums),
        **shared,
        **mode,
    )


def mean_key_similarity(
    target: Target, means: TensorSpec, key_cache: TensorSpec, slots: TensorSpec
) -> Launches:
    shared = _cache_arguments(target, key_cache, slots)
    grid = means.expect(torch.float32, slots.shape[0], key_cache.shape[2])
    yield from require_below(target, slots, shared["num_slots"], padded=True)
    work = means.numel * slots.shape[1] * key_cache.shape[3]
    if target.gpu_tiles:  # there are few programs, so each is large
        shared["KEYS"] = 16384 // shared["DIMS"]
    yield Launch(_mean_similarity_kernel, grid, work=work, num_warps=8, means=means, **shared)


def key_similarity(
    target: Target,
    sums: TensorSpec,
    key_cache: TensorSpec,
    slots: TensorSpec,
    other_slots: TensorSpec,
    thresholds: TensorSpec,
) -> Launches:
    shared = _cache_arguments(target, key_cache, slots)
    seqs, heads, _ = sums.expect(torch.float32, slots.shape[0], key_cache.shape[2], slots.shape[1])
    other_slots.expect(INDICES, seqs, "others")
    thresholds.expect(torch.float32, seqs, heads)
    for listed in (slots, other_slots):
        yield from require_below(target, listed, shared["num_slots"], padded=True)
    mode = {"thresholds": thresholds, "threshold": 0.0, "last": None, "last_value": None}
    yield _pairs(target, sums, other_slots, shared, **mode)


def key_redundancy(
    target: Target, sums: TensorSpec, key_cache: TensorSpec, slots: TensorSpec, threshold: float
) -> Launches:
    shared = _cache_arguments(target, key_cache, slots)
    shape = sums.expect(torch.float32, slots.shape[0], key_cache.shape[2], slots.shape[1])
    yield from require_below(target, slots, shared["num_slots"], padded=True)
    last: dict[str, Any] = {
        "last": Scratch(torch.int32, shape),
        "last_value": Scratch(torch.float32, shape),
    }
    yield _pairs(target, sums, slots, shared, thresholds=None, threshold=threshold, **last)
    rows, keys = (16, 256) if target.gpu_tiles else (128, 32)
    yield Launch(
        _spare_last_kernel,
        (shape[0] * ceil_div(shape[2], rows), shape[1]),
        work=sums.numel * shape[2],
        count=shape[2],
        num_warps=8,
        ROWS=rows,
        KEYS=keys,
        **_sums_arguments(sums),
        **last,
    )


def cosines_ref(cache: torch.Tensor, slots: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """[sequences, kv_heads, slots, others]"""

    def unit(listed: torch.Tensor) -> torch.Tensor:
        safe = listed.clamp(min=0).long()
        keys = cache[safe // cache.shape[1], safe % cache.shape[1]].float()
        keys = torch.where((listed >= 0)[..., None, None], keys, 0).transpose(1, 2)
        return keys / (keys.norm(dim=-1, keepdim=True) + EPSILON.value)

    same = slots[:, None, :, None] == others[:, None, None, :]
    return (unit(slots) @ unit(others).transpose(2, 3)).masked_fill(same, 0)


def mean_key_similarity_ref(
    means: torch.Tensor, key_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    pairs = (slots >= 0).sum(1, keepdim=True).square().clamp(min=1)
    means.copy_(cosines_ref(key_cache, slots, slots).sum((2, 3)) / pairs)


def key_similarity_ref(
    sums: torch.Tensor,
    key_cache: torch.Tensor,
    slots: torch.Tensor,
    other_slots: torch.Tensor,
    thresholds: torch.Tensor,
) -> None:
    cosines = cosines_ref(key_cache, slots, other_slots)
    sums.copy_(torch.where(cosines >= thresholds[..., None, None], cosines, 0).sum(3))


def key_redundancy_ref(
    sums: torch.Tensor, key_cache: torch.Tensor, slots: torch.Tensor, threshold: float
) -> None:
    if sums.numel():
        cosines = cosines_ref(key_cache, slots, slots)
        above = (cosines > threshold) & (slots >= 0)[:, None, None]
        places = torch.arange(slots.shape[1], device=slots.device)
        last = torch.where(above, places, 0).amax(3, keepdim=True)
        sums.copy_(cosines.scatter(3, last, 0.0).sum(2))
