"""A norm or an activation, quantised with dynamic scales before it ever reaches memory."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kernels.activation.activations import gated_shape, times_sigmoid
from flagops.kernels.common import check_not_negative, to_fp8_ref
from flagops.kernels.norm.rms import norm_ref, summed, summed_ref
from flagops.kernels.quantisation.scaled import largest_of, quantised, scale_for, scale_ref
from flagops.kernels.rows import as_rows, check_rows, load_tile, row_of, row_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FP8, TensorSpec

_VARYING = ["scales_strides"]  # by column, they follow the batch
_LARGEST_GROUP = 1024


@triton.jit
def _store_groups(
    out,  # a (pointer, stride, width) row, as is the next
    scales,
    start,
    values,
    cap_ptr,
    LARGEST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
):
    groups = tl.reshape(values, (values.shape[0] // GROUP_SIZE, GROUP_SIZE))
    found = scale_for(tl.max(tl.abs(groups), 1), cap_ptr, LARGEST, LEAST_SCALE)
    store_tile(scales, start // GROUP_SIZE, found)
    steps = tl.reshape(groups * tl.math.div_rn(1.0, found)[:, None], (values.shape[0],))
    store_tile(out, start, quantised(steps, 0, out[0].dtype.element_ty))


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["scales_ptr", "cap_ptr"])
def _norm_quant_kernel(
    out_ptr,  # [outer, inner, width] fp8 or int8, overwritten
    x_ptr,  # [outer, inner, width]
    scales_ptr,  # [outer, inner, num_groups] float32, overwritten
    cap_ptr,  # one float32 that limits the largest magnitude, or None
    residual_ptr,  # None, or like x: added to x, and overwritten with the sum
    weight_ptr,  # [width]
    inner,
    width,
    num_groups,
    epsilon,
    out_strides,
    x_strides,
    residual_strides,
    weight_strides,
    scales_strides,
    LARGEST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # None for the whole row
    BLOCK: tl.constexpr,
):
    """One program covers one row, which it reads twice."""
    row, residual, weight = tl.program_id(0), None, (weight_ptr, weight_strides[0], width)
    x = row_of(x_ptr, x_strides, row, inner, width)
    out = row_of(out_ptr, out_strides, row, inner, width)
    scales = row_of(scales_ptr, scales_strides, row, inner, num_groups)
    if residual_ptr is not None:
        residual = row_of(residual_ptr, residual_strides, row, inner, width)
    squares, peak = 0.0, 0.0
    for start in range(0, width, BLOCK):
        values = summed(x, residual, start, BLOCK)
        squares += tl.sum(values * values)
        if GROUP_SIZE is None:  # the norm's factor is the same for all, so it can wait
            peak = tl.maximum(peak, tl.max(tl.abs(values * load_tile(weight, start, BLOCK))))
    factor = tl.rsqrt(squares / width + epsilon)
    if GROUP_SIZE is None:
        scale = scale_for(peak * factor, cap_ptr, LARGEST, LEAST_SCALE)
        tl.store(scales[0], scale)
        factor = tl.math.div_rn(factor, scale)
    for start in range(0, width, BLOCK):
        values = summed(x, residual, start, BLOCK)
        if residual_ptr is not None:
            store_tile(residual, start, values)
        values = values * load_tile(weight, start, BLOCK) * factor
        if GROUP_SIZE is None:
            store_tile(out, start, quantised(values, 0, out_ptr.dtype.element_ty))
        else:
            _store_groups(out, scales, start, values, cap_ptr, LARGEST, LEAST_SCALE, GROUP_SIZE)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["scales_ptr", "cap_ptr"])
def _silu_quant_kernel(
    out_ptr,  # [outer, inner, width] fp8 or int8, overwritten
    x_ptr,  # [outer, inner, 2 * width]
    scales_ptr,  # [outer, inner, num_groups] float32, overwritten
    cap_ptr,  # one float32 that limits the largest magnitude, or None
    inner,
    width,
    num_groups,
    out_strides,
    x_strides,
    scales_strides,
    LARGEST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK results of a row."""
    tiles = tl.cdiv(width, BLOCK)
    row, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK
    first = row_of(x_ptr, x_strides, row, inner, width)
    second = (first[0] + tl.cast(width, tl.int64) * x_strides[2], x_strides[2], width)
    gate = load_tile(first, start, BLOCK)
    values = times_sigmoid(gate, gate) * load_tile(second, start, BLOCK)
    out = row_of(out_ptr, out_strides, row, inner, width)
    scales = row_of(scales_ptr, scales_strides, row, inner, num_groups)
    _store_groups(out, scales, start, values, cap_ptr, LARGEST, LEAST_SCALE, GROUP_SIZE)


def _least_scale(dtype: torch.dtype) -> float:
    """As in vLLM's fused kernels."""
    return 1 / (512 * largest_of(dtype)) if dtype in FP8 else torch.finfo(torch.float32).eps


def _shared(
    target: Target,
    out: TensorSpec,
    shape: tuple[int, ...],
    scales: TensorSpec,
    cap: TensorSpec | None,
    group_size: int | None,
    gpu_blocks: tuple[int, ...],
    **sources: TensorSpec | None,
) -> dict[str, Any]:
    """Checks the outputs, and returns the arguments that both kernels take."""
    *leading, width = out.expect((*FP8, torch.int8), *shape)
    if group_size is not None and (group_size < 1 or width % group_size):
        raise expected("group_size", f"a divisor of {width}", group_size)
    num_groups = width // (group_size or width)
    rows = leading if scales.ndim == out.ndim else [math.prod(leading)]
    scales.expect(torch.float32, *rows, num_groups)
    if cap:
        cap.expect_scalar()
    if group_size and (group_size != power_of_two(group_size) or group_size > _LARGEST_GROUP):
        raise UnsupportedError(
            f"group_size: expected a power of two up to {_LARGEST_GROUP}, got {group_size}"
        )
    target.require(out.dtype)
    tile = row_tile(target, width, out.dtype.itemsize, gpu_blocks)
    return {
        "work": 3 * out.numel,
        "num_warps": tile["num_warps"],
        "cap": cap,
        "width": width,
        "num_groups": num_groups,
        "LARGEST": largest_of(out.dtype),
        "LEAST_SCALE": _least_scale(out.dtype),
        "GROUP_SIZE": group_size,
        "BLOCK": max(tile["BLOCK"], group_size or 1),
        **as_rows(out=out, scales=scales.view(*leading, num_groups), **sources),
    }


def rms_norm_per_block_quant(
    target: Target,
    result: TensorSpec,
    input: TensorSpec,
    weight: TensorSpec,
    scale: TensorSpec,
    epsilon: float,
    scale_ub: TensorSpec | None,
    residual: TensorSpec | None,
    group_size: int | None,
    is_scale_transposed: bool,  # it only repeats what the strides say
) -> Launches:
    shape = check_rows(input)
    weight.expect((input.dtype, torch.float32), shape[-1])
    if residual:
        residual.expect(input.dtype, *shape)
    check_not_negative("epsilon", epsilon)
    shared = _shared(
        target, result, shape, scale, scale_ub, group_size, (4096, 2048), x=input, residual=residual
    )
    rows = math.prod(shape[:-1])
    yield Launch(_norm_quant_kernel, (rows,), weight=weight, epsilon=epsilon, **shared)


def rms_norm_dynamic_per_token_quant(
    target: Target,
    result: TensorSpec,
    input: TensorSpec,
    weight: TensorSpec,
    scale: TensorSpec,
    epsilon: float,
    scale_ub: TensorSpec | None,
    residual: TensorSpec | None,
) -> Launches:
    arguments = result, input, weight, scale, epsilon, scale_ub, residual
    yield from rms_norm_per_block_quant(target, *arguments, None, False)


def silu_and_mul_per_block_quant(
    target: Target,
    out: TensorSpec,
    input: TensorSpec,
    scales: TensorSpec,
    group_size: int,
    scale_ub: TensorSpec | None,
    is_scale_transposed: bool,
) -> Launches:
    shape = gated_shape(input)
    shared = _shared(target, out, shape, scales, scale_ub, group_size, (1024, 2048), x=input)
    tiles = ceil_div(shape[-1], shared["BLOCK"])
    yield Launch(_silu_quant_kernel, (math.prod(shape[:-1]) * tiles,), **shared)


def steps_ref(
    x: torch.Tensor, dtype: torch.dtype, cap: torch.Tensor | None, group_size: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` over its scales, not yet rounded, and those scales."""
    groups = x.unflatten(-1, (-1, group_size or x.shape[-1]))
    scales = scale_ref(groups.abs().amax(-1), largest_of(dtype), _least_scale(dtype), cap)
    return (groups / scales[..., None]).flatten(-2), scales


def _quantise_ref(
    out: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor,
    cap: torch.Tensor | None,
    group_size: int | None,
) -> None:
    steps, found = steps_ref(x, out.dtype, cap, group_size)
    scales.copy_(found.view(scales.shape))
    out.copy_(to_fp8_ref(steps, out.dtype) if out.dtype in FP8 else steps.round().clamp(-128, 127))


def rms_norm_per_block_quant_ref(
    result: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    epsilon: float,
    scale_ub: torch.Tensor | None,
    residual: torch.Tensor | None,
    group_size: int | None,
    is_scale_transposed: bool = False,
) -> None:
    normed = norm_ref(summed_ref(input, residual), weight, epsilon)
    _quantise_ref(result, scale, normed, scale_ub, group_size)


def rms_norm_dynamic_per_token_quant_ref(
    result: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    epsilon: float,
    scale_ub: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> None:
    rms_norm_per_block_quant_ref(result, input, weight, scale, epsilon, scale_ub, residual, None)


def silu_and_mul_per_block_quant_ref(
    out: torch.Tensor,
    input: torch.Tensor,
    scales: torch.Tensor,
    group_size: int,
    scale_ub: torch.Tensor | None = None,
    is_scale_transposed: bool = False,
) -> None:
    gate, up = input.float().chunk(2, -1)
    _quantise_ref(out, scales, functional.silu(gate) * up, scale_ub, group_size)
