"""The latent cache of MLA, whose entries have no heads: writing, gathering and converting."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from flagops.checks import expected, positive
from flagops.kernels.cache.block_copy import block_axes
from flagops.kernels.cache.write import check_slots, write_slots_ref
from flagops.kernels.common import (
    as_table,
    cache_dtype,
    require_below,
    rounded,
    slot_ptr,
    stored_as,
    to_fp8_ref,
    warps_for,
)
from flagops.kernels.rows import own_place
from flagops.kernels.slots import last_writers
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, FP8, FP8_FORMATS, INDICES, TensorSpec


@triton.jit
def _convert(to, source, start, scale, BLOCK: tl.constexpr):
    """Copy BLOCK values between (pointer, stride, width) rows, scaling if one of them is fp8."""
    columns = start + tl.arange(0, BLOCK)
    other = 1.0 if to[0].dtype.element_ty.is_fp8() else 0.0  # a GPU divides zero slowly
    x = tl.load(source[0] + columns.to(tl.int64) * source[1], columns < source[2], other)
    if to[0].dtype.element_ty.is_fp8():
        x = rounded(tl.math.div_rn(x.to(tl.float32), scale), to[0].dtype.element_ty)
    elif x.dtype.is_fp8():
        x = x.to(tl.float32) * scale
    tl.store(to[0] + columns.to(tl.int64) * to[1], x, columns < source[2])


@triton.jit
def _convert_row(to, source, scale_ptr, BLOCK: tl.constexpr):
    scale = 1.0 if scale_ptr is None else tl.load(scale_ptr)
    for start in range(0, source[2], BLOCK):
        _convert(to, source, start, scale, BLOCK)


def _row_tile(target: Target, width: int, itemsize: int) -> dict[str, Any]:
    block = min(power_of_two(width), 1024) if target.gpu_tiles else 1024
    return {"BLOCK": block, "num_warps": warps_for(target, block * itemsize)}


def _fp8_scale(scale: TensorSpec, cache: TensorSpec) -> TensorSpec | None:
    if cache.dtype not in FP8:
        return None
    scale.expect_scalar()
    return scale


@triton.jit(
    do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["slots_ptr", "scale_ptr"]
)
def _concat_and_cache_mla_kernel(
    latent_ptr,  # [tokens, latent_size]
    rotary_ptr,  # [tokens, rotary_size]
    cache_ptr,  # [blocks, block_size, latent_size + rotary_size], overwritten
    slots_ptr,  # [tokens]; negative skips the token
    scale_ptr,  # None unless the cache is fp8
    num_slots,
    block_size,
    latent_size,
    rotary_size,
    latent_strides,
    rotary_strides,
    cache_strides,
    slots_strides,
    BLOCK: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr,
):
    """One program covers one token."""
    token, step = tl.program_id(0).to(tl.int64), cache_strides[2]
    slot = tl.load(slots_ptr + token * slots_strides[0]).to(tl.int64)
    if (slot >= 0) & (slot < num_slots):
        entry = slot_ptr(cache_ptr, cache_strides, slot, block_size)
        latent = (latent_ptr + token * latent_strides[0], latent_strides[1], latent_size)
        rotary = (rotary_ptr + token * rotary_strides[0], rotary_strides[1], rotary_size)
        _convert_row((entry, step), latent, scale_ptr, BLOCK)
        entry += tl.cast(latent_size, tl.int64) * step
        _convert_row((entry, step), rotary, scale_ptr, ROTARY_BLOCK)


def concat_and_cache_mla(
    target: Target,
    kv_c: TensorSpec,
    k_pe: TensorSpec,
    kv_cache: TensorSpec,
    slot_mapping: TensorSpec,
    kv_cache_dtype: str,
    scale: TensorSpec,
) -> Launches:
    rows, latent_size = kv_c.expect(FLOATS, "tokens", "latent_size")
    _, rotary_size = k_pe.expect(kv_c.dtype, rows, "rotary_size")
    tokens = check_slots(slot_mapping, kv_c)
    cache = stored_as(target, kv_cache, kv_cache_dtype, kv_c.dtype)
    width = latent_size + rotary_size
    blocks, block_size, _ = cache.expect(cache.dtype, "blocks", "block_size", width)
    slots = yield from last_writers(target, slot_mapping, blocks * block_size)
    yield Launch(
        _concat_and_cache_mla_kernel,
        (tokens,),
        work=kv_c.numel + k_pe.numel,
        latent=kv_c,
        rotary=k_pe,
        cache=cache,
        slots=slots,
        scale=_fp8_scale(scale, cache),
        num_slots=blocks * block_size,
        block_size=block_size,
        latent_size=latent_size,
        rotary_size=rotary_size,
        ROTARY_BLOCK=_row_tile(target, rotary_size, kv_c.dtype.itemsize)["BLOCK"],
        **_row_tile(target, latent_size, kv_c.dtype.itemsize),
    )


def concat_and_cache_mla_ref(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
) -> None:
    write_slots_ref(torch.cat([kv_c, k_pe], 1), kv_cache, slot_mapping, kv_cache_dtype, scale)


@triton.jit
def _convert_fp8_kernel(
    to_ptr,  # [blocks, ...], overwritten
    from_ptr,  # likewise
    scale,
    sizes,  # a block's axes, fastest first; all but the first count as rows
    to_steps,  # the strides of those axes, then of blocks
    from_steps,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK values of a row."""
    row, start = own_place(sizes[0], BLOCK)
    for axis in tl.static_range(1, len(sizes)):
        to_ptr += row % sizes[axis] * to_steps[axis]
        from_ptr += row % sizes[axis] * from_steps[axis]
        row //= sizes[axis]
    to = (to_ptr + row * to_steps[-1], to_steps[0])
    _convert(to, (from_ptr + row * from_steps[-1], from_steps[0], sizes[0]), start, scale, BLOCK)


def convert_fp8(
    target: Target, dst_cache: TensorSpec, src_cache: TensorSpec, scale: float, kv_cache_dtype: str
) -> Launches:
    if kv_cache_dtype not in FP8_FORMATS:
        raise expected("kv_cache_dtype", ", ".join(FP8_FORMATS), repr(kv_cache_dtype))
    positive("scale", scale)
    src_cache.expect((*FLOATS, *FP8, torch.uint8))
    if not 2 <= src_cache.ndim <= 5:
        raise src_cache.error("shape (blocks, ...) with 2 to 5 axes", src_cache.shape)
    if src_cache.dtype in FLOATS:
        dst_cache = stored_as(target, dst_cache, kv_cache_dtype, src_cache.dtype)
    else:
        dst_cache.expect(FLOATS)
        src_cache = stored_as(target, src_cache, kv_cache_dtype, dst_cache.dtype)
    dst_cache.expect(dst_cache.dtype, *src_cache.shape)
    if not src_cache.numel:
        return
    sizes, from_steps, to_steps = block_axes(src_cache, dst_cache)
    block = target.tile("BLOCK", cpu=(4096, 16384), gpu=(2048, 1024))
    yield Launch(
        _convert_fp8_kernel,
        (src_cache.numel // sizes[0] * ceil_div(sizes[0], block),),
        work=src_cache.numel,
        to=dst_cache,
        from_ptr=src_cache,
        scale=scale,
        sizes=sizes,
        to_steps=to_steps,
        from_steps=from_steps,
        BLOCK=block,
    )


def convert_fp8_ref(
    dst_cache: torch.Tensor, src_cache: torch.Tensor, scale: float, kv_cache_dtype: str
) -> None:
    fp8, divisor = FP8_FORMATS[kv_cache_dtype], src_cache.new_full((), scale, dtype=torch.float32)
    if src_cache.itemsize == 1:
        dst_cache.copy_(src_cache.view(fp8).float() * divisor)
    else:
        dst_cache.copy_(to_fp8_ref(src_cache.float() / divisor, fp8).view(dst_cache.dtype))


@triton.jit(
    do_not_specialize=["num_seqs", "num_blocks"],
    do_not_specialize_on_alignment=["starts_ptr", "skips_ptr", "scale_ptr"],
)
def _gather_kernel(
    to_ptr,  # [tokens, width], overwritten
    cache_ptr,  # [num_blocks, block_size, width]
    table,  # of each sequence's blocks
    starts_ptr,  # [num_seqs + 1]: where each sequence's tokens go
    skips_ptr,  # [num_seqs] or None: its first token to gather
    scale_ptr,  # None unless the cache is fp8
    num_seqs,
    num_blocks,
    block_size,
    width,
    to_strides,
    cache_strides,
    starts_strides,
    skips_strides,
    BLOCK: tl.constexpr,
):
    """One program covers one token."""
    token, seq, end = tl.program_id(0), 0, num_seqs
    while end - seq > 1:
        middle = (seq + end) // 2
        reached = tl.load(starts_ptr + middle * starts_strides[0]) <= token
        seq, end = tl.where(reached, middle, seq), tl.where(reached, end, middle)
    place = token - tl.load(starts_ptr + seq * starts_strides[0]).to(tl.int32)
    wanted = (place >= 0) & (token < tl.load(starts_ptr + (seq + 1) * starts_strides[0]))
    if skips_ptr is not None:
        place += tl.load(skips_ptr + seq * skips_strides[0]).to(tl.int32)
    wanted &= (place >= 0) & (place // block_size < table.width)
    at = seq.to(tl.int64) * table.row_stride + place // block_size * table.step
    block = tl.load(table.ptr + at, wanted, -1).to(tl.int64)
    if (block >= 0) & (block < num_blocks):
        offset = (place % block_size).to(tl.int64)
        entry = cache_ptr + block * cache_strides[0] + offset * cache_strides[1]
        to = (to_ptr + token.to(tl.int64) * to_strides[0], to_strides[1])
        _convert_row(to, (entry, cache_strides[2], width), scale_ptr, BLOCK)


@triton.jit(do_not_specialize=["num_seqs", "tokens", "slots"])
def _check_spans_kernel(
    starts_ptr, skips_ptr, num_seqs, tokens, slots, starts_strides, skips_strides
):
    """One program reads every sequence's span. It runs on the host only."""
    for seq in range(num_seqs):
        first = tl.load(starts_ptr + seq * starts_strides[0])
        end = tl.load(starts_ptr + (seq + 1) * starts_strides[0])
        skip = 0 if skips_ptr is None else tl.load(skips_ptr + seq * skips_strides[0])
        tl.device_assert((first >= 0) & (first <= end) & (end <= tokens), "bad start")
        tl.device_assert((first == end) | (skip >= 0) & (skip + end - first <= slots), "too long")


def gather_and_maybe_dequant_cache(
    target: Target,
    src_cache: TensorSpec,
    dst: TensorSpec,
    block_table: TensorSpec,
    cu_seq_lens: TensorSpec,
    batch_size: int,
    kv_cache_dtype: str,
    scale: TensorSpec,
    seq_starts: TensorSpec | None,
) -> Launches:
    tokens, width = dst.expect(FLOATS, "tokens", "width")
    cache = stored_as(target, src_cache, kv_cache_dtype, dst.dtype)
    blocks, block_size, _ = cache.expect(cache.dtype, "blocks", "block_size", width)
    rows, table_width = block_table.expect(INDICES, "sequences", "blocks")
    if not 0 <= batch_size <= rows:
        raise expected("batch_size", f"0 to {rows}, the rows of block_table", batch_size)
    for spans, needed in ((cu_seq_lens, batch_size + 1), (seq_starts, batch_size)):
        if spans and spans.expect(INDICES, "count")[0] < needed:
            raise spans.error(f"at least {needed} values", spans.shape[0])
    used_scale, slots = _fp8_scale(scale, cache), table_width * block_size

    def explain(tensors: Sequence[torch.Tensor]) -> Exception:
        wanted = f"rising values in [0, {tokens}], and spans within the table's {slots} slots"
        if seq_starts:
            wanted += f" from seq_starts {tensors[seq_starts.slot].tolist()}"
        return cu_seq_lens.error(wanted, tensors[cu_seq_lens.slot].tolist())

    listed: dict[str, Any] = {"starts": cu_seq_lens, "skips": seq_starts, "num_seqs": batch_size}
    yield from require_below(target, block_table, blocks, padded=True)
    if target.is_host:
        yield Launch(
            _check_spans_kernel, (1,), explain=explain, tokens=tokens, slots=slots, **listed
        )
    yield Launch(
        _gather_kernel,
        (tokens * bool(batch_size and block_size),),
        work=dst.numel,
        to=dst,
        cache=cache,
        table=as_table(block_table),
        scale=used_scale,
        num_blocks=blocks,
        block_size=block_size,
        width=width,
        **listed,
        **_row_tile(target, width, cache.dtype.itemsize),
    )


def gather_and_maybe_dequant_cache_ref(
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    batch_size: int,
    kv_cache_dtype: str,
    scale: torch.Tensor,
    seq_starts: torch.Tensor | None = None,
) -> None:
    fp8 = cache_dtype(kv_cache_dtype) if src_cache.itemsize == 1 else None
    starts, block_size = cu_seq_lens.tolist(), src_cache.shape[1]
    for seq in range(batch_size):
        places = torch.arange(starts[seq + 1] - starts[seq], device=dst.device)
        places = places if seq_starts is None else places + seq_starts[seq]
        entries = src_cache[block_table[seq, places // block_size], places % block_size]
        dst[starts[seq] : starts[seq + 1]] = entries.view(fp8).float() * scale if fp8 else entries
