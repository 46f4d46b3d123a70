"""What every matrix product does: it covers its result in tiles of some rows by some strips."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flagops.kernels.common import Strided, Vector, element
from flagops.lowering.tuples import varying


@varying("ptr")
class ByExpert(NamedTuple):
    """A `Vector` for each expert."""

    ptr: Any
    expert_stride: int
    stride: int


@varying("start", "rows", "bands_each")
class Product(NamedTuple):
    out: Strided  # [rows, outputs], overwritten
    output_scales: ByExpert | None
    bias: Vector | None
    spans_ptr: Any  # None or [lists, 3]: an expert, and the first and the end of its places
    sources_ptr: Any  # with those, the input's row for each place
    start: int  # the place of `out`'s first row
    rows: int
    outputs: int
    inputs: int
    bands_each: int  # for a program
    BAND: tl.constexpr  # the outputs of a tile: a panel, or some of its strips
    ROWS: tl.constexpr  # of the largest tile
    SIZES: tl.constexpr  # of tiles, each a quarter of the last, or one row. The least serves.


class Tile(NamedTuple):
    expert: Any
    column: Any  # the first
    sources_ptr: Any  # None, or the input's row for each of `out`
    first: Any  # row of `out`
    end: Any


@triton.jit
def listed(tile, places):
    """The input's rows. Those past the end repeat the last, which costs a CPU nothing."""
    rows = tl.minimum(places, tile.end - 1).to(tl.int64)
    return rows if tile.sources_ptr is None else tl.load(tile.sources_ptr + rows).to(tl.int64)


@triton.jit
def along(vector, places, end):
    return tl.load(element(vector, places.to(tl.int64)), places < end, 0)


@triton.jit
def of_expert(vectors, expert):
    return Vector(vectors.ptr + expert * vectors.expert_stride, vectors.stride)


@triton.jit
def _fill(product, tile, multiply: tl.constexpr, factors, ROWS: tl.constexpr):
    places = tile.first + tl.arange(0, ROWS)
    columns = tile.column + tl.arange(0, product.BAND)
    sums = multiply(product, tile, places, columns, *factors)
    if product.output_scales is not None:
        scales = of_expert(product.output_scales, tile.expert)
        sums *= along(scales, columns, product.outputs)[None, :]
    if product.bias is not None:
        sums += along(product.bias, columns, product.outputs).to(tl.float32)[None, :]
    out_ptr, strides = product.out
    at = places.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]
    mask = (places < tile.end)[:, None] & (columns < product.outputs)[None, :]
    tl.store(out_ptr + at, sums, mask)


@triton.constexpr_function
def _size(largest, index):
    return max(largest >> 2 * index, 1)


@triton.jit
def cover(product, multiply: tl.constexpr, factors):
    """One program covers some bands of one expert, for every so many tiles of its rows.

    `multiply(product, tile, places, columns, *factors)` gives the sums of one tile.
    """
    ROWS: tl.constexpr = product.ROWS
    expert, sources_ptr = tl.program_id(2).to(tl.int64), product.sources_ptr
    begin, end = tl.program_id(0) * ROWS, product.rows
    if sources_ptr is not None:
        span_ptr, sources_ptr = product.spans_ptr + 3 * expert, sources_ptr + product.start
        expert = tl.load(span_ptr).to(tl.int64)
        begin += tl.maximum(tl.load(span_ptr + 1) - product.start, 0)
        end = tl.minimum(tl.load(span_ptr + 2) - product.start, end)
    start, bands = tl.program_id(1) * product.bands_each, tl.cdiv(product.outputs, product.BAND)
    for band in range(start, tl.minimum(start + product.bands_each, bands)):
        for first in range(begin, end, tl.num_programs(0) * ROWS):
            left = tl.minimum(end - first, ROWS)
            for i in tl.static_range(product.SIZES):
                smaller = _size(ROWS, i + 1) * (i + 1 < product.SIZES)
                if (left <= _size(ROWS, i)) & (left > smaller):
                    tile = Tile(expert, band * product.BAND, sources_ptr, first, end)
                    _fill(product, tile, multiply, factors, _size(ROWS, i))
