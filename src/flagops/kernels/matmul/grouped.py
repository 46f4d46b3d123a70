"""The product with a weight that is quantised in groups. The input is split into terms of int8."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flagops.kernels.matmul import layout
from flagops.kernels.matmul.product import cover, listed
from flagops.lowering.tuples import varying

PANEL, GROUP = tl.constexpr(layout.PANEL), tl.constexpr(layout.GROUP)


@varying("scales_ptr", "sums_ptr")
class Split(NamedTuple):
    """An input in runs of GROUP, of which each token has an even number."""

    codes_ptr: Any  # [tokens, TERMS, runs, GROUP] int8
    scales_ptr: Any  # [tokens, TERMS, runs] float32
    sums_ptr: Any  # likewise: the sum of each run's codes
    TERMS: tl.constexpr  # how many int8 stand for each input


@triton.jit
def split_kernel(
    split,  # overwritten
    input_ptr,  # [tokens, inputs]
    inputs,
    input_strides,
    RUNS: tl.constexpr,
):
    """One program rounds RUNS runs of one token to int8. Each further term takes what is left."""
    token, runs = tl.program_id(0).to(tl.int64), tl.cdiv(inputs, 2 * GROUP) * 2
    own = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    columns = own[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    at = token * input_strides[0] + columns.to(tl.int64) * input_strides[1]
    x = tl.load(input_ptr + at, columns < inputs, 0.0).to(tl.float32)
    # As integers, so that NaN is the largest, and reaches the result through the scale.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    x = tl.where(largest[:, None] > 0, tl.math.div_rn(x, largest[:, None]), 0.0) * 127.0
    scales = largest * (1 / 127)
    for term in tl.static_range(split.TERMS):
        codes = tl.floor(x + 0.5)
        row = (token * split.TERMS + term) * runs
        tl.store(split.codes_ptr + row * GROUP + columns, codes.to(tl.int8), columns < runs * GROUP)
        tl.store(split.scales_ptr + row + own, scales, own < runs)
        tl.store(split.sums_ptr + row + own, tl.sum(codes, 1), own < runs)
        x, scales = (x - codes) * 254.0, scales * (1 / 254)


@triton.jit
def _multiply(
    product, tile, places, columns, x, codes, scales, zeros, group_size, HALVES: tl.constexpr
):
    TERMS: tl.constexpr = x.TERMS
    terms = tl.arange(0, places.shape[0] * TERMS)
    rows = listed(tile, tile.first + terms // TERMS) * TERMS
    rows += tl.where(tile.first + terms // TERMS < tile.end, terms % TERMS, TERMS - 1)
    codes_ptr, scales_ptr = layout.panel_start(codes, tile), layout.panel_start(scales, tile)
    zeros_ptr = None if zeros is None else layout.panel_start(zeros, tile)
    total = tl.zeros((rows.shape[0], PANEL), tl.float32)
    runs, last = tl.cdiv(product.inputs, 2 * GROUP) * 2, (product.inputs - 1) // group_size
    group, used = 0, 0
    for first in range(0, tl.cdiv(product.inputs, GROUP), HALVES):
        stored = layout.load_codes(codes, codes_ptr, first, HALVES)
        for half in tl.static_range(HALVES):
            at, own = rows * runs + first + half, tl.minimum(group, last)
            left = tl.load(x.codes_ptr + at[:, None] * GROUP + tl.arange(0, GROUP)[None, :])
            right = layout.run_of(codes, stored, half, HALVES)
            sums = tl.dot(left, right, out_dtype=tl.int32).to(tl.float32)
            if zeros is not None:
                offsets = layout.load_group(zeros_ptr, own)
                sums -= tl.load(x.sums_ptr + at)[:, None] * offsets[None, :]
            elif HALVES == 2:
                sums -= tl.load(x.sums_ptr + at)[:, None] * 8.0
            factors = layout.load_group(scales_ptr, own)
            total += sums * tl.load(x.scales_ptr + at)[:, None] * factors[None, :]
            is_done = used + GROUP == group_size
            group, used = group + is_done.to(tl.int32), tl.where(is_done, 0, used + GROUP)
    if TERMS > 1:
        total = tl.sum(tl.reshape(total, (places.shape[0], TERMS, PANEL)), 1)
    return total


@triton.jit(do_not_specialize=["group_size"])
def grouped_product_kernel(
    product,
    x,  # Split
    codes,  # Strips
    scales,  # Panels
    zeros,  # Panels or None
    group_size,
):
    HALVES: tl.constexpr = 2 if codes.ptr.dtype.element_ty == tl.uint8 else 1
    cover(product, _multiply, (x, codes, scales, zeros, group_size, HALVES))
