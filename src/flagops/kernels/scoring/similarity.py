"""Cosine similarity between cached keys, in tiles: no keys-by-keys matrix is ever held.

Slots are `block * block_size + offset`, and a negative one is padding. A key's similarity to
itself counts as zero, as does that of a zero key to any other.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.kernels.common import Strided, as_table, load_indices, require_below, warps_for
from flagops.kernels.pages import LARGEST_HEAD, LARGEST_HEAD_ANYWHERE, codes
from flagops.kernels.pages.planning import is_turned, score_type
from flagops.kernels.pages.reference import read_ref
from flagops.kernels.pages.tiles import KeyTile, fetch_tile, load_tile
from flagops.kernels.rows import own_place
from flagops.kernels.scoring.logits import Scores, head_start
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

EPSILON = tl.constexpr(1e-8)  # added to each norm


class _Keys(NamedTuple):
    cache: Strided  # [blocks, BLOCK_SIZE, kv_heads, HEAD_SIZE]
    num_slots: int
    BLOCK_SIZE: tl.constexpr
    HEAD_SIZE: tl.constexpr
    DIMS: tl.constexpr
    TURNED: tl.constexpr  # load them as columns


@triton.jit
def _slot_tile(keys, listed, seq, start, COUNT: tl.constexpr):
    """-1 for padding."""
    slots = load_indices(listed, seq, start + tl.arange(0, COUNT))
    return tl.where((slots >= 0) & (slots < keys.num_slots), slots, -1).to(tl.int32)


@triton.jit
def _fetch(keys, slots, head):
    tile = KeyTile(slots // keys.BLOCK_SIZE, slots % keys.BLOCK_SIZE, slots, None, None)
    fetch_tile(keys, tile, head)


@triton.jit
def _load(keys, slots, head, DOT: tl.constexpr):
    """The keys, and the reciprocals of their norms."""
    # No function builds the tile: Triton 3.6 cannot return a tuple that holds None.
    tile = KeyTile(slots // keys.BLOCK_SIZE, slots % keys.BLOCK_SIZE, slots, None, None)
    stored = load_tile(keys.cache, keys, tile, head, keys.TURNED)
    wide = stored.to(tl.float32)
    norms = tl.sqrt_rn(tl.sum(wide * wide, 0 if keys.TURNED else 1))
    return stored.to(DOT), tl.math.div_rn(1.0, norms + EPSILON)


@triton.jit
def _places(sums, seq, head, rows):
    return head_start(sums, seq, head) + rows.to(tl.int64) * sums.slot_stride


@triton.jit
def _mean_similarity_kernel(
    means_ptr,  # [seqs, kv_heads] float32, overwritten
    keys,
    listed,
    means_strides,
    KEYS: tl.constexpr,
    FETCHES: tl.constexpr,
):
    """One program covers one head of one sequence. All pairs sum to the squared sum of the keys."""
    seq, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    total, diagonal, real = tl.zeros((keys.DIMS,), tl.float32), 0.0, 0.0
    for start in range(0, listed.width, KEYS):
        slots = _slot_tile(keys, listed, seq, start, KEYS)
        if FETCHES:
            _fetch(keys, _slot_tile(keys, listed, seq, start + KEYS, KEYS), head)
        if tl.max(slots) >= 0:
            stored, inverse = _load(keys, slots, head, tl.float32)
            if keys.TURNED:
                total += tl.sum(stored * inverse[None, :], 1)
            else:
                total += tl.sum(stored * inverse[:, None], 0)
            length = 1 - EPSILON * inverse
            diagonal += tl.sum(length * length)
            real += tl.sum((slots >= 0).to(tl.float32))
    mean = (tl.sum(total * total) - diagonal) / tl.maximum(real * real, 1.0)
    tl.store(means_ptr + seq * means_strides[0] + head * means_strides[1], mean)


@triton.jit
def _similarity_kernel(
    out,  # Scores, overwritten
    last_ptr,  # None, or like `out`: the last of the others that is above the threshold, else 0
    last_value_ptr,  # likewise, its similarity. With these two, `out` drops nothing.
    keys,
    listed,
    listed_others,
    thresholds_ptr,  # [seqs, kv_heads] float32, or None for `threshold`
    threshold,
    thresholds_strides,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program covers ROWS keys of one head, against all the others."""
    head, count = tl.program_id(1).to(tl.int64), listed.width
    seq, first = own_place(count, ROWS)
    slots = _slot_tile(keys, listed, seq, first, ROWS)
    if thresholds_ptr is not None:
        own_ptr = thresholds_ptr + seq * thresholds_strides[0] + head * thresholds_strides[1]
        threshold = tl.load(own_ptr)
    sums, last_value = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    last = tl.zeros((ROWS,), tl.int32)
    if tl.max(slots) >= 0:
        stored, inverse = _load(keys, slots, head, DOT)
        # These keys lie along the last axis, so that sums over the others need no shuffles.
        columns = stored if keys.TURNED else tl.trans(stored)
        for start in range(0, listed_others.width, KEYS):
            others = _slot_tile(keys, listed_others, seq, start, KEYS)
            if tl.max(others) >= 0:
                left, scales = _load(keys, others, head, DOT)
                left = tl.trans(left) if keys.TURNED else left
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
    tl.store(_places(out, seq, head, rows), sums, rows < count)
    if last_ptr is not None:
        at = (seq * tl.num_programs(1) + head) * count + rows
        tl.store(last_ptr + at, last, rows < count)
        tl.store(last_value_ptr + at, last_value, rows < count)


@triton.jit(do_not_specialize=["count"])
def _spare_last_kernel(
    out,  # Scores, overwritten
    last_ptr,  # [seqs, kv_heads, count]
    last_value_ptr,
    count,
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
    sums = _places(out, seq, head, rows)
    tl.store(sums, tl.load(sums, rows < count) - spared, rows < count)


def _shrink(target: Target, cache: TensorSpec) -> int:
    """Wide keys need smaller tiles to stay in a GPU's registers."""
    return 1 + (
        target.gpu_tiles and (cache.dtype == torch.float32 or codes.head_size_of(cache) > 128)
    )


def _tile_keys(target: Target, cache: TensorSpec) -> int:
    return target.tile("KEYS", cpu=(32, 64), gpu=(64, 32)) // _shrink(target, cache)


def _checked_keys(target: Target, cache: TensorSpec, slots: TensorSpec) -> _Keys:
    blocks, block_size, *_ = cache.expect(
        (*FLOATS, *FP8, torch.int8), "blocks", "block_size", "kv_heads", "head_size"
    )
    codes.check_rows(cache)
    head_size = codes.head_size_of(cache)  # a cosine needs neither their scales nor their rotation
    slots.expect(INDICES, "sequences", "keys")
    target.require(cache.dtype)
    largest = LARGEST_HEAD if target.is_host else LARGEST_HEAD_ANYWHERE
    if head_size > largest or blocks * block_size >= 2**31:
        wanted = f"a head size up to {largest} and under 2^31 slots"
        raise UnsupportedError(f"key_cache: expected {wanted}, got shape {cache.shape}")
    sizes = max(block_size, 1), head_size, max(power_of_two(head_size), 16)
    constants = map(tl.constexpr, (*sizes, is_turned(target, cache)))
    return _Keys(Strided(cache, cache.strides), blocks * block_size, *constants)


def _pairs(
    target: Target, out: TensorSpec, keys: _Keys, slots: TensorSpec, others: TensorSpec, **mode: Any
) -> Launch:
    (seqs, heads, count), cache = out.shape, keys.cache.ptr
    rows = target.tile("ROWS", cpu=(64, 128), gpu=(64, 32)) // _shrink(target, cache)
    if count <= 16 and not target.gpu_tiles:
        rows = 16  # a CPU pays for a tile's padding
    return Launch(
        _similarity_kernel,
        (seqs * ceil_div(count, rows), heads),
        work=out.numel * others.shape[1] * cache.shape[3],
        uneven=True,
        num_warps=warps_for(target, rows * keys.DIMS.value * cache.dtype.itemsize, 8),
        num_stages=2,
        out=Scores(out, *out.strides),
        keys=keys,
        listed=as_table(slots),
        listed_others=as_table(others),
        DOT=score_type(target, torch.float16 if cache.dtype.itemsize == 1 else cache.dtype, cache),
        ROWS=rows,
        KEYS=_tile_keys(target, cache),
        **mode,
    )


def mean_key_similarity(
    target: Target, means: TensorSpec, key_cache: TensorSpec, slots: TensorSpec
) -> Launches:
    keys, tile = _checked_keys(target, key_cache, slots), _tile_keys(target, key_cache)
    grid = means.expect(torch.float32, slots.shape[0], key_cache.shape[2])
    yield from require_below(target, slots, keys.num_slots, padded=True)
    if target.gpu_tiles:  # there are few programs, so each is large
        tile = 16384 // keys.DIMS.value
    work = means.numel * slots.shape[1] * key_cache.shape[3]
    own: dict[str, Any] = {"means": means, "keys": keys, "listed": as_table(slots), "KEYS": tile}
    fetches = not (target.gpu_tiles or keys.TURNED)
    yield Launch(_mean_similarity_kernel, grid, work=work, num_warps=8, FETCHES=fetches, **own)


def key_similarity(
    target: Target,
    sums: TensorSpec,
    key_cache: TensorSpec,
    slots: TensorSpec,
    other_slots: TensorSpec,
    thresholds: TensorSpec,
) -> Launches:
    keys = _checked_keys(target, key_cache, slots)
    seqs, heads, _ = sums.expect(torch.float32, slots.shape[0], key_cache.shape[2], slots.shape[1])
    other_slots.expect(INDICES, seqs, "others")
    thresholds.expect(torch.float32, seqs, heads)
    for listed in (slots, other_slots):
        yield from require_below(target, listed, keys.num_slots, padded=True)
    mode = {"thresholds": thresholds, "threshold": 0.0, "last": None, "last_value": None}
    yield _pairs(target, sums, keys, slots, other_slots, **mode)


def key_redundancy(
    target: Target, sums: TensorSpec, key_cache: TensorSpec, slots: TensorSpec, threshold: float
) -> Launches:
    keys = _checked_keys(target, key_cache, slots)
    shape = sums.expect(torch.float32, slots.shape[0], key_cache.shape[2], slots.shape[1])
    yield from require_below(target, slots, keys.num_slots, padded=True)
    places, values = Scratch(torch.int32, shape), Scratch(torch.float32, shape)
    last: dict[str, Any] = {"last": places, "last_value": values}
    yield _pairs(target, sums, keys, slots, slots, thresholds=None, threshold=threshold, **last)
    rows, tile = (16, 256) if target.gpu_tiles else (128, 32)
    yield Launch(
        _spare_last_kernel,
        (shape[0] * ceil_div(shape[2], rows), shape[1]),
        work=sums.numel * shape[2],
        count=shape[2],
        num_warps=8,
        ROWS=rows,
        KEYS=tile,
        out=Scores(sums, *sums.strides),
        **last,
    )


def cosines_ref(cache: Tensor, slots: Tensor, others: Tensor) -> Tensor:
    """[sequences, kv_heads, slots, others]"""

    def unit(listed: Tensor) -> Tensor:
        safe = listed.clamp(min=0).long()
        keys = read_ref(cache, (safe // cache.shape[1], safe % cache.shape[1], slice(None)), None)
        keys = torch.where((listed >= 0)[..., None, None], keys, 0).transpose(1, 2)
        return keys / (keys.norm(dim=-1, keepdim=True) + EPSILON.value)

    same = slots[:, None, :, None] == others[:, None, None, :]
    return (unit(slots) @ unit(others).transpose(2, 3)).masked_fill(same, 0)


def mean_key_similarity_ref(means: Tensor, key_cache: Tensor, slots: Tensor) -> None:
    pairs = (slots >= 0).sum(1, keepdim=True).square().clamp(min=1)
    means.copy_(cosines_ref(key_cache, slots, slots).sum((2, 3)) / pairs)


def key_similarity_ref(
    sums: Tensor, key_cache: Tensor, slots: Tensor, other_slots: Tensor, thresholds: Tensor
) -> None:
    cosines = cosines_ref(key_cache, slots, other_slots)
    sums.copy_(torch.where(cosines >= thresholds[..., None, None], cosines, 0).sum(3))


def key_redundancy_ref(sums: Tensor, key_cache: Tensor, slots: Tensor, threshold: float) -> None:
    if sums.numel():
        cosines = cosines_ref(key_cache, slots, slots)
        above = (cosines > threshold) & (slots >= 0)[:, None, None]
        places = torch.arange(slots.shape[1], device=slots.device)
        last = torch.where(above, places, 0).amax(3, keepdim=True)
        sums.copy_(cosines.scatter(3, last, 0.0).sum(2))
