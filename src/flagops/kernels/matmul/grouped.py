"""The product with a weight that is quantised in groups. The input is split into bytes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flagops.kernels.matmul import layout
from flagops.kernels.matmul.product import along, cover, of_expert
from flagops.lowering.tuples import varying

# E2M1's magnitudes are whole numbers when doubled. A digit for each, from the last to the first.
_DOUBLED, _LARGEST = tl.constexpr(0xC8643210), tl.constexpr(12)


@varying("scales_ptr", "sums_ptr", "rows")
class Split(NamedTuple):
    """An input in an even number of runs. No tile crosses the end of a block of rows."""

    codes_ptr: Any  # [blocks, runs, rows, RUN] int8. Each row of the result has TERMS rows here.
    high_ptr: Any  # None, or likewise: codes have 16 bits, and these are their multiples of 256
    scales_ptr: Any  # [blocks, runs, rows] float32
    sums_ptr: Any  # likewise, int32: minus the sum of each run's codes
    rows: int  # of a block
    TERMS: tl.constexpr  # how many codes stand for each input
    RUN: tl.constexpr


@triton.jit
def _runs(split, inputs):
    return tl.cdiv(inputs, 2 * split.RUN) * 2


@triton.jit
def _first_run(split, place, inputs):
    """Where that of a row of the result lies, counted in runs."""
    row = place * split.TERMS
    return (row - row % split.rows).to(tl.int64) * _runs(split, inputs) + row % split.rows


@triton.jit(do_not_specialize=["start", "tokens", "experts"])
def split_kernel(
    split,  # overwritten
    input_ptr,  # [tokens, inputs]
    input_scales,  # ByExpert or None
    sources_ptr,  # None, or as `Product` has them. Those of unused places hold anything.
    owners_ptr,  # None, or likewise each place's expert
    start,
    tokens,
    experts,
    inputs,
    input_strides,
    RUNS: tl.constexpr,
):
    """One program rounds RUNS runs of one row. A second term takes what is left."""
    RUN: tl.constexpr = split.RUN
    STEPS: tl.constexpr = 127.0 if split.high_ptr is None else 127.0 * 256
    place, runs = tl.program_id(0), _runs(split, inputs)
    token = place if sources_ptr is None else tl.load(sources_ptr + start + place)
    token = tl.minimum(tl.maximum(token, 0), tokens - 1).to(tl.int64)
    own, within = tl.program_id(1) * RUNS + tl.arange(0, RUNS), tl.arange(0, RUN)[None, :]
    columns = own[:, None] * RUN + within
    at = token * input_strides[0] + columns.to(tl.int64) * input_strides[1]
    x = tl.load(input_ptr + at, columns < inputs, 0.0).to(tl.float32)
    if input_scales is not None:
        expert = 0 if owners_ptr is None else tl.load(owners_ptr + start + place)
        expert = tl.minimum(tl.maximum(expert, 0), experts - 1).to(tl.int64)
        x *= along(of_expert(input_scales, expert), columns, inputs)
    # As integers, so that NaN is the largest, and reaches the result through the scale.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    x = tl.where(largest[:, None] > 0, tl.math.div_rn(x, largest[:, None]), 0.0) * STEPS
    scales = largest * (1 / STEPS)
    for term in tl.static_range(split.TERMS):
        codes = tl.floor(x + 0.5)
        to = own.to(tl.int64) * split.rows + (_first_run(split, place, inputs) + term)
        whole, each, is_real = codes.to(tl.int32), to[:, None] * RUN + within, own[:, None] < runs
        tl.store(split.codes_ptr + each, whole.to(tl.int8), is_real)
        if split.high_ptr is not None:  # the low byte has a sign too
            tl.store(split.high_ptr + each, (whole + 128 >> 8).to(tl.int8), is_real)
        tl.store(split.scales_ptr + to, scales, own < runs)
        tl.store(split.sums_ptr + to, -tl.sum(codes, 1).to(tl.int32), own < runs)
        x, scales = (x - codes) * (2 * STEPS), scales * (0.5 / STEPS)


@triton.jit
def _from_e2m1(nibbles):
    """Twice their values, raised so that none is negative."""
    every = tl.arange(0, 16)
    sizes = (_DOUBLED >> 4 * (every & 7).to(tl.uint32) & 15).to(tl.int32)
    table = tl.where(every < 8, _LARGEST + sizes, _LARGEST - sizes).to(tl.int8)
    table = tl.broadcast_to(table[None, :], (nibbles.shape[0], 16))
    return tl.gather(table, nibbles.to(tl.int32), 1) & 31  # tells a CPU how small they are


@triton.jit
def _factors(stored):
    if stored.dtype == tl.uint8:  # MXFP4's exponents
        factors = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        factors = stored.to(tl.float32)
    return factors


@triton.jit
def _load_bytes(start_ptr, ROWS: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr):
    within = tl.arange(0, DEPTH)[None, :]
    ptrs = start_ptr + (tl.arange(0, ROWS)[:, None] * RUN + within)
    return tl.load(ptrs) if DEPTH == RUN else tl.load(ptrs, within < RUN, 0)


@triton.jit
def _multiply(
    product, tile, places, columns, x, codes, scales, zeros, group_size, DEPTH: tl.constexpr
):
    TERMS: tl.constexpr = x.TERMS
    RUN: tl.constexpr = x.RUN
    HALVES: tl.constexpr = 2 if codes.ptr.dtype.element_ty == tl.uint8 else 1
    E2M1: tl.constexpr = scales.ptr.dtype.element_ty.primitive_bitwidth == 8
    SHAPE: tl.constexpr = (places.shape[0] * TERMS, columns.shape[0])
    rows, first_run = tl.arange(0, SHAPE[0]), _first_run(x, tile.first, product.inputs)
    is_real = rows < (tile.end - tile.first) * TERMS  # a CPU skips rows whose scale is zero
    codes_ptrs = layout.strips_start(codes, tile, columns)
    scales_ptrs = layout.groups_start(scales, tile, columns)
    total = tl.zeros(SHAPE, tl.float32)
    group, used, last = 0, 0, (product.inputs - 1) // group_size
    for first in range(0, tl.cdiv(product.inputs, RUN), HALVES):
        stored = layout.load_codes(codes_ptrs, first * (RUN // HALVES), RUN, DEPTH)
        for half in tl.static_range(HALVES):
            at = tl.cast(first + half, tl.int64) * x.rows + first_run
            left = _load_bytes(x.codes_ptr + at * RUN, SHAPE[0], RUN, DEPTH)
            right = stored if HALVES == 1 else ((stored >> 4 * half) & 15).to(tl.int8)
            own, sums = tl.minimum(group, last), tl.load(x.sums_ptr + at + rows)
            if zeros is not None:
                points = layout.load_group(layout.groups_start(zeros, tile, columns), own)
                start = sums[:, None] * points.to(tl.int32)[None, :]
            elif HALVES == 2:
                start = tl.broadcast_to((sums * (_LARGEST if E2M1 else 8))[:, None], SHAPE)
            else:
                start = tl.zeros(SHAPE, tl.int32)
            right = layout.unpacked(_from_e2m1(right) if E2M1 else right, codes.PER_WORD)
            if x.high_ptr is not None:
                high = _load_bytes(x.high_ptr + at * RUN, SHAPE[0], RUN, DEPTH)
                start += tl.dot(high, right, out_dtype=tl.int32) * 256
            exact = tl.dot(left, right, start, out_dtype=tl.int32).to(tl.float32)
            row_scales = tl.load(x.scales_ptr + at + rows, is_real, 0.0)
            if E2M1:
                row_scales *= 0.5  # its values were doubled
            factors = _factors(layout.load_group(scales_ptrs, own))
            total = tl.fma(exact * row_scales[:, None], factors[None, :], total)
            is_done = used + RUN == group_size
            group, used = group + is_done.to(tl.int32), tl.where(is_done, 0, used + RUN)
    if TERMS > 1:
        total = tl.sum(tl.reshape(total, (places.shape[0], TERMS, SHAPE[1])), 1)
    return total


@triton.jit(do_not_specialize=["group_size"])
def grouped_product_kernel(
    product,
    x,  # Split, with room for a whole tile after its last row
    codes,  # Strips
    scales,  # Panels
    zeros,  # Panels or None
    group_size,
    DEPTH: tl.constexpr,  # a run, or more if the device's products are deeper
):
    cover(product, _multiply, (x, codes, scales, zeros, group_size, DEPTH))
