"""The product with a weight that has the input's dtype or is widened to it, and its scales."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flagops.kernels.common import Vector
from flagops.kernels.matmul import layout
from flagops.kernels.matmul.product import along, cover, listed
from flagops.lowering.tuples import varying


@varying("ptr", "stride")
class RowVector(NamedTuple):
    """As `Vector`, for each row. A batch of one has a stride of 0, and needs no build for it."""

    ptr: Any
    stride: int


class Scaling(NamedTuple):
    row_scales: RowVector | None = None
    column_scales: Vector | None = None  # with those
    column_offsets: Vector | None = None  # taken off the sums
    row_zeros: RowVector | None = None  # multiply those


@triton.jit
def _scaled(sums, scaling, places, end, columns, outputs):
    if scaling.column_offsets is not None:
        # A row of little spread has a zero point of 2^20, which a column's sum multiplies.
        offsets = along(scaling.column_offsets, columns, outputs).to(tl.int64)[None, :]
        if scaling.row_zeros is not None:
            offsets *= along(scaling.row_zeros, places, end)[:, None]
        sums = sums - offsets
    sums = sums.to(tl.float32) * along(scaling.row_scales, places, end)[:, None]
    return sums * along(scaling.column_scales, columns, outputs)[None, :]


@triton.jit
def _multiply(
    product, tile, places, columns, x, weight, scaling, scales, group_size,
    PACKED: tl.constexpr, SUMS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows, inputs = listed(tile, places), product.inputs
    if PACKED:
        start_ptr = layout.strips_start(weight, tile, columns)
    else:
        start_ptr = weight.ptr + tile.expert * weight.strides[0]
    sums = tl.zeros((rows.shape[0], columns.shape[0]), SUMS)
    for start in range(0, inputs, DEPTH):
        depth = start + tl.arange(0, DEPTH)[None, :]
        at = rows[:, None] * x.strides[0] + depth.to(tl.int64) * x.strides[1]
        left = tl.load(x.ptr + at, depth < inputs, 0.0)
        if PACKED:
            right = layout.load_weights(weight, start_ptr, start, inputs, DEPTH)
        else:
            own = tl.minimum(columns, product.outputs - 1).to(tl.int64)[:, None]
            at = own * weight.strides[1] + depth.to(tl.int64) * weight.strides[2]
            right = tl.trans(tl.load(start_ptr + at, depth < inputs, 0.0))
        if scales is not None:
            factors = layout.load_group(
                layout.groups_start(scales, tile, columns), start // group_size
            )
            part = tl.dot(left, right.to(left.dtype), input_precision="ieee")
            sums += part * factors.to(tl.float32)[None, :]
        elif SUMS == tl.int64:
            sums += tl.dot(left, right, out_dtype=tl.int32)
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=SUMS)
    if scaling.row_scales is not None:
        sums = _scaled(sums, scaling, places, tile.end, columns, product.outputs)
    return sums


@triton.jit(do_not_specialize=["group_size"])
def dense_product_kernel(
    product,
    x,  # Strided [tokens, inputs]
    weight,  # Strips if PACKED, or else Strided [experts, outputs, inputs]
    scaling,
    scales,  # Panels, for fp8 weights under wider inputs, or None
    group_size,  # with those: DEPTH never crosses the end of one
    PACKED: tl.constexpr,
    SUMS: tl.constexpr,  # their dtype
    DEPTH: tl.constexpr,
):
    cover(product, _multiply, (x, weight, scaling, scales, group_size, PACKED, SUMS, DEPTH))
