"""RMS norms. All round once, at the end, and normalise a residual sum before it is rounded."""

import math

import torch
import triton
import triton.language as tl

from flagops.kernels.common import check_not_negative, rounded, to_fp8_ref
from flagops.kernels.rows import as_rows, check_rows, load_tile, row_of, row_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Target
from flagops.runtime.spec import FP8, TensorSpec


@triton.jit
def summed(x, residual, start, BLOCK: tl.constexpr):
    values = load_tile(x, start, BLOCK)
    if residual is not None:
        values += load_tile(residual, start, BLOCK)
    return values


@triton.jit
def _gain(weight, start, PLUS_ONE: tl.constexpr, BLOCK: tl.constexpr):
    gain = 1.0
    if weight is not None:
        gain = load_tile(weight, start, BLOCK)
    return gain + 1 if PLUS_ONE else gain


@triton.jit(do_not_specialize_on_alignment=["scale_ptr"])
def _rms_norm_kernel(
    out_ptr,  # [outer, inner, hidden], overwritten; it may be x
    x_ptr,  # [outer, inner, hidden]
    residual_ptr,  # None, or like x: added to x, and overwritten with the sum
    weight_ptr,  # [hidden], [groups, hidden] or None
    scale_ptr,  # None, or what to divide by on the way into fp8
    inner,
    group_rows,  # None, or how many rows share a row of the weight
    hidden,
    epsilon,
    out_strides,
    x_strides,
    residual_strides,
    weight_strides,
    PLUS_ONE: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers one row: WHOLE in registers, or read twice, from the cache at last."""
    x = row_of(x_ptr, x_strides, tl.program_id(0), inner, hidden)
    out = row_of(out_ptr, out_strides, tl.program_id(0), inner, hidden)
    residual, weight, scale = None, None, 1.0
    if residual_ptr is not None:
        residual = row_of(residual_ptr, residual_strides, tl.program_id(0), inner, hidden)
    if weight_ptr is not None:
        if group_rows is not None:
            weight_ptr += (tl.program_id(0) // group_rows).to(tl.int64) * weight_strides[0]
        weight = (weight_ptr, weight_strides[-1], hidden)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
    if WHOLE:
        gain, values = _gain(weight, 0, PLUS_ONE, BLOCK), summed(x, residual, 0, BLOCK)
        if residual_ptr is not None:
            store_tile(residual, 0, values)
        factor = tl.rsqrt(tl.sum(values * values) / hidden + epsilon) / scale
        store_tile(out, 0, rounded(values * factor * gain, out_ptr.dtype.element_ty))
    else:
        squares = 0.0
        for start in range(0, hidden, BLOCK):
            values = summed(x, residual, start, BLOCK)
            squares += tl.sum(values * values)
        factor = tl.rsqrt(squares / hidden + epsilon) / scale
        for start in range(0, hidden, BLOCK):
            values = summed(x, residual, start, BLOCK)
            if residual_ptr is not None:
                store_tile(residual, start, values)
            values = values * factor * _gain(weight, start, PLUS_ONE, BLOCK)
            store_tile(out, start, rounded(values, out_ptr.dtype.element_ty))


def _norm(
    target: Target,
    out: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec | None,
    epsilon: float,
    residual: TensorSpec | None = None,
    scale: TensorSpec | None = None,
    plus_one: bool = False,
) -> Launch:
    *_, hidden = check_rows(x)
    out.expect(FP8 if scale else x.dtype, *x.shape)
    if residual:
        residual.expect(x.dtype, *x.shape)
    grouped = weight and weight.ndim == 2 and x.ndim > 1  # a row for each index of x's first axis
    if weight:
        weight.expect((x.dtype, torch.float32), *x.shape[: bool(grouped)], hidden)
    if scale:
        scale.expect_scalar()
    check_not_negative("epsilon", epsilon)
    target.require(out.dtype)
    target.allow_in_place(out, x)
    tile = row_tile(target, hidden, x.dtype.itemsize, gpu=(8192, 4096))
    return Launch(
        _rms_norm_kernel,
        (x.numel // hidden,),
        work=x.numel * (2 if residual or scale else 1),
        weight=weight,
        scale=scale,
        group_rows=math.prod(x.shape[1:-1]) if grouped else None,
        hidden=hidden,
        epsilon=epsilon,
        PLUS_ONE=plus_one,
        WHOLE=target.gpu_tiles and hidden <= tile["BLOCK"],
        **as_rows(out=out, x=x, residual=residual),
        **tile,
    )


def norm_ref(x: torch.Tensor, weight: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    if weight is not None and weight.ndim == 2:
        weight = weight[:, *[None] * (x.ndim - 2)]
    return x if weight is None else x * weight.float()


def summed_ref(x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """In float32. The residual is overwritten with the sum."""
    total = x.float()
    if residual is not None:
        total = total + residual.float()
        residual.copy_(total)
    return total


def rms_norm(
    target: Target, result: TensorSpec, input: TensorSpec, weight: TensorSpec | None, epsilon: float
) -> Launches:
    yield _norm(target, result, input, weight, epsilon)


def rms_norm_ref(
    result: torch.Tensor, input: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> None:
    result.copy_(norm_ref(input, weight, epsilon))


def fused_add_rms_norm(
    target: Target,
    input: TensorSpec,
    residual: TensorSpec,
    weight: TensorSpec | None,
    epsilon: float,
) -> Launches:
    yield _norm(target, input, input, weight, epsilon, residual)


def fused_add_rms_norm_ref(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, epsilon: float
) -> None:
    input.copy_(norm_ref(summed_ref(input, residual), weight, epsilon))


def gemma_rms_norm(
    target: Target,
    result: TensorSpec,
    input: TensorSpec,
    weight: TensorSpec,
    epsilon: float,
    residual: TensorSpec | None,
) -> Launches:
    yield _norm(target, result, input, weight, epsilon, residual, plus_one=True)


def gemma_rms_norm_ref(
    result: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    residual: torch.Tensor | None = None,
) -> None:
    result.copy_(norm_ref(summed_ref(input, residual), weight.float() + 1, epsilon))


def rms_norm_static_fp8_quant(
    target: Target,
    result: TensorSpec,
    input: TensorSpec,
    weight: TensorSpec,
    scale: TensorSpec,
    epsilon: float,
) -> Launches:
    yield _norm(target, result, input, weight, epsilon, scale=scale)


def rms_norm_static_fp8_quant_ref(
    result: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    epsilon: float,
) -> None:
    result.copy_(to_fp8_ref(norm_ref(input, weight, epsilon) / scale, result.dtype))
