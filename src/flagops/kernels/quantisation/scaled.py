"""Quantising activations to fp8 and int8. A stored value times its scale gives the original."""

from typing import Any

import torch
import triton
import triton.language as tl

from flagops.errors import UnsupportedError
from flagops.kernels.common import rounded, to_fp8_ref
from flagops.kernels.rows import as_rows, check_rows, load_tile, row_of, row_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FP8, TensorSpec

INF = tl.constexpr(float("inf"))
TINY = tl.constexpr(2.0**-100)  # the scale of zeros: positive, with a finite reciprocal
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to even, into the low bits


@triton.jit
def quantised(x, zero_point, dtype: tl.constexpr):
    if dtype == tl.int8:
        x = tl.clamp(x, -128.0 - zero_point, 127.0 - zero_point) + _ROUNDER
        return (x.to(tl.int32, bitcast=True) + zero_point).to(tl.int8)
    else:
        return rounded(x, dtype)


@triton.jit
def _with_any_zero(x, zero_point, dtype: tl.constexpr):
    """`quantised` rounds only below 2^22, so the bulk of a large zero point is added first."""
    if zero_point is None:
        return quantised(x, 0, dtype)
    else:
        bulk = zero_point // 2**21 * 2**21
        return quantised(x + bulk, zero_point - bulk, dtype)


@triton.jit
def scale_for(peak, cap_ptr, LARGEST: tl.constexpr, LEAST_SCALE: tl.constexpr):
    if cap_ptr is not None:
        peak = tl.minimum(peak, tl.load(cap_ptr))
    return tl.maximum(tl.math.div_rn(peak, LARGEST), LEAST_SCALE)


@triton.jit
def _largest_magnitude(x, BLOCK: tl.constexpr):
    largest = 0.0
    for start in range(0, x[2], BLOCK):
        largest = tl.maximum(largest, tl.max(tl.abs(load_tile(x, start, BLOCK))))
    return largest


@triton.jit(do_not_specialize=["rows"])
def _partial_maxima_kernel(
    partials_ptr, x_ptr, rows, inner, hidden, x_strides, BLOCK: tl.constexpr
):
    """One program covers whole rows in turn, and stores their largest magnitude."""
    largest = 0.0
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x = row_of(x_ptr, x_strides, row, inner, hidden)
        largest = tl.maximum(largest, _largest_magnitude(x, BLOCK))
    tl.store(partials_ptr + tl.program_id(0), largest)


@triton.jit(
    do_not_specialize=["num_partials"],
    do_not_specialize_on_alignment=["scale_ptr", "zero_point_ptr"],
)
def _per_tensor_kernel(
    out_ptr,  # [outer, inner, hidden] fp8 or int8, overwritten
    x_ptr,  # [outer, inner, hidden]
    scale_ptr,  # one float32: read or, if there are partials, overwritten
    zero_point_ptr,  # one int32, or None
    partials_ptr,  # [num_partials] largest magnitudes, or None
    num_partials,
    inner,
    hidden,
    out_strides,
    x_strides,
    LARGEST: tl.constexpr,
    PARTIALS: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers one row or, if TILED, one tile of it."""
    x = row_of(x_ptr, x_strides, tl.program_id(0), inner, hidden)
    out = row_of(out_ptr, out_strides, tl.program_id(0), inner, hidden)
    start = tl.program_id(1) * BLOCK
    if TILED:  # on its way while the scale is found
        values = load_tile(x, start, BLOCK)
    if partials_ptr is None:
        scale = tl.load(scale_ptr)
    else:
        largest = tl.max(load_tile((partials_ptr, 1, num_partials), 0, PARTIALS))
        scale = tl.maximum(tl.math.div_rn(largest, LARGEST), TINY)
        tl.store(scale_ptr, scale, tl.program_id(0) + start == 0)
    zero_point = None if zero_point_ptr is None else tl.load(zero_point_ptr)
    inverse = tl.math.div_rn(1.0, tl.maximum(scale, TINY))
    if TILED:
        values *= inverse
        store_tile(out, start, _with_any_zero(values, zero_point, out_ptr.dtype.element_ty))
    else:
        for start in range(0, hidden, BLOCK):
            values = load_tile(x, start, BLOCK) * inverse
            store_tile(out, start, _with_any_zero(values, zero_point, out_ptr.dtype.element_ty))


@triton.jit(do_not_specialize_on_alignment=["scales_ptr", "zero_points_ptr", "cap_ptr"])
def _per_token_kernel(
    out_ptr,  # [outer, inner, hidden] fp8 or int8, overwritten
    x_ptr,  # [outer, inner, hidden]
    scales_ptr,  # [rows] float32, overwritten
    zero_points_ptr,  # [rows] int32, overwritten; None for a symmetric range
    cap_ptr,  # one float32 that limits a row's largest magnitude, or None
    inner,
    hidden,
    out_strides,
    x_strides,
    scales_strides,
    zero_points_strides,
    LARGEST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program covers one row."""
    row, zero_point = tl.program_id(0).to(tl.int64), 0
    x = row_of(x_ptr, x_strides, row, inner, hidden)
    out = row_of(out_ptr, out_strides, row, inner, hidden)
    if zero_points_ptr is None:
        scale = scale_for(_largest_magnitude(x, BLOCK), cap_ptr, LARGEST, LEAST_SCALE)
    else:
        low, high = INF, -INF
        for start in range(0, hidden, BLOCK):
            low = tl.minimum(low, tl.min(load_tile(x, start, BLOCK, INF)))
            high = tl.maximum(high, tl.max(load_tile(x, start, BLOCK, -INF)))
        # The lower bound keeps the zero point of a constant row within float32's whole numbers.
        least = tl.maximum(tl.abs(low) * 2.0**-20, LEAST_SCALE)
        scale = tl.maximum(tl.math.div_rn(0.5 * high - 0.5 * low, 127.5), least)
        zero_point = (-128 - tl.math.div_rn(low, scale) + _ROUNDER - _ROUNDER).to(tl.int32)
        tl.store(zero_points_ptr + row * zero_points_strides[0], zero_point)
    tl.store(scales_ptr + row * scales_strides[0], scale)
    inverse = tl.math.div_rn(1.0, scale)
    for start in range(0, hidden, BLOCK):
        values = load_tile(x, start, BLOCK, 1.0)  # a GPU divides zero slowly
        # As in vLLM, fp8 divides and int8 multiplies.
        values = values * inverse if LARGEST == 127 else tl.math.div_rn(values, scale)
        store_tile(out, start, quantised(values, zero_point, out_ptr.dtype.element_ty))


def largest_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype in FP8 else 127.0


def _least_token_scale(dtype: torch.dtype) -> float:
    return 1 / (512 * largest_of(dtype)) if dtype in FP8 else TINY.value


def _shared(target: Target, out: TensorSpec, x: TensorSpec, dtypes: Any) -> dict[str, Any]:
    """Checks the two tensors, and returns the arguments that both quantising kernels take."""
    *_, hidden = check_rows(x)
    out.expect(dtypes, *x.shape)
    target.require(out.dtype)
    tile = row_tile(target, hidden, x.dtype.itemsize, gpu=(4096, 2048))
    sizes = {"work": 2 * x.numel, "hidden": hidden, "LARGEST": largest_of(out.dtype)}
    return {**sizes, **tile, **as_rows(out=out, x=x)}


def _per_tensor(
    target: Target, shared: dict[str, Any], scale: TensorSpec, azp: TensorSpec | None, dynamic: bool
) -> Launches:
    if not dynamic and scale.numel > 1 and scale.ndim <= 2 and scale.dtype == torch.float32:
        raise UnsupportedError(f"scale: expected one scale, got shape {scale.shape}")
    scale.expect_scalar()
    if azp:
        azp.expect_scalar(torch.int32)
    rows = shared["x"].numel // shared["hidden"]
    most = target.tile("PARTIALS", cpu=(128,), gpu=(1024, 512))
    programs = min(rows, most)
    partials = Scratch(torch.float32, (programs,)) if dynamic else None
    if partials:
        reading = {name: value for name, value in shared.items() if name not in ("out", "LARGEST")}
        yield Launch(_partial_maxima_kernel, (programs,), partials=partials, rows=rows, **reading)
    yield Launch(
        _per_tensor_kernel,
        (rows, ceil_div(shared["hidden"], shared["BLOCK"]) if target.gpu_tiles else 1),
        TILED=target.gpu_tiles,
        scale=scale,
        zero_point=azp,
        partials=partials,
        num_partials=programs,
        PARTIALS=most,
        **shared,
    )


def _by_row(values: TensorSpec, dtype: torch.dtype, rows: int) -> TensorSpec:
    """One value for each row. vLLM may pad them."""
    values.expect(dtype)
    if values.ndim not in (1, 2) or values.shape[0] < rows or values.shape[1:] not in ((), (1,)):
        raise values.error(f"shape ({rows}, 1) or ({rows},)", values.shape)
    return values


def _per_token(
    shared: dict[str, Any], scales: TensorSpec, azp: TensorSpec | None, cap: TensorSpec | None
) -> Launch:
    rows = shared["x"].numel // shared["hidden"]
    if cap:
        cap.expect_scalar()
    scales, azp = _by_row(scales, torch.float32, rows), azp and _by_row(azp, torch.int32, rows)
    shared |= {"cap": cap, "LEAST_SCALE": _least_token_scale(shared["out"].dtype)}
    return Launch(_per_token_kernel, (rows,), scales=scales, zero_points=azp, **shared)


def static_scaled_fp8_quant(
    target: Target, result: TensorSpec, input: TensorSpec, scale: TensorSpec
) -> Launches:
    yield from _per_tensor(target, _shared(target, result, input, FP8), scale, None, dynamic=False)


def dynamic_scaled_fp8_quant(
    target: Target, result: TensorSpec, input: TensorSpec, scale: TensorSpec
) -> Launches:
    yield from _per_tensor(target, _shared(target, result, input, FP8), scale, None, dynamic=True)


def dynamic_per_token_scaled_fp8_quant(
    target: Target,
    result: TensorSpec,
    input: TensorSpec,
    scale: TensorSpec,
    scale_ub: TensorSpec | None,
) -> Launches:
    yield _per_token(_shared(target, result, input, FP8), scale, azp=None, cap=scale_ub)


def static_scaled_int8_quant(
    target: Target, result: TensorSpec, input: TensorSpec, scale: TensorSpec, azp: TensorSpec | None
) -> Launches:
    shared = _shared(target, result, input, torch.int8)
    yield from _per_tensor(target, shared, scale, azp, dynamic=False)


def dynamic_scaled_int8_quant(
    target: Target, result: TensorSpec, input: TensorSpec, scale: TensorSpec, azp: TensorSpec | None
) -> Launches:
    yield _per_token(_shared(target, result, input, torch.int8), scale, azp, cap=None)


def scale_ref(
    peaks: torch.Tensor, largest: float, least: float = TINY.value, cap: torch.Tensor | None = None
) -> torch.Tensor:
    peaks = peaks if cap is None else peaks.minimum(cap.reshape(()))
    # On a GPU, torch turns division by a number into a less exact product.
    return (peaks / torch.full_like(peaks, largest)).clamp(min=least)


def _to_int8_ref(x: torch.Tensor, scale: torch.Tensor, azp: torch.Tensor | None) -> torch.Tensor:
    steps = (x.float() * scale.reciprocal()).round()
    return (steps if azp is None else steps + azp).clamp(-128, 127).to(torch.int8)


def _set_rows(values: torch.Tensor, new: torch.Tensor) -> None:
    values[: new.numel()] = new.reshape(-1, *values.shape[1:])


def static_scaled_fp8_quant_ref(
    result: torch.Tensor, input: torch.Tensor, scale: torch.Tensor
) -> None:
    result.copy_(to_fp8_ref(input.float() * scale.reshape(()).reciprocal(), result.dtype))


def dynamic_scaled_fp8_quant_ref(
    result: torch.Tensor, input: torch.Tensor, scale: torch.Tensor
) -> None:
    if input.numel():
        scale.copy_(scale_ref(input.float().abs().max(), largest_of(result.dtype)))
        static_scaled_fp8_quant_ref(result, input, scale)


def dynamic_per_token_scaled_fp8_quant_ref(
    result: torch.Tensor,
    input: torch.Tensor,
    scale: torch.Tensor,
    scale_ub: torch.Tensor | None = None,
) -> None:
    peaks = input.float().abs().amax(-1, keepdim=True)
    scales = scale_ref(peaks, largest_of(result.dtype), _least_token_scale(result.dtype), scale_ub)
    _set_rows(scale, scales)
    result.copy_(to_fp8_ref(input.float() / scales, result.dtype))


def static_scaled_int8_quant_ref(
    result: torch.Tensor, input: torch.Tensor, scale: torch.Tensor, azp: torch.Tensor | None = None
) -> None:
    result.copy_(_to_int8_ref(input, scale.reshape(()), None if azp is None else azp.reshape(())))


def dynamic_scaled_int8_quant_ref(
    result: torch.Tensor, input: torch.Tensor, scale: torch.Tensor, azp: torch.Tensor | None = None
) -> None:
    x, zero_points = input.float(), None
    if azp is None:
        scales = scale_ref(x.abs().amax(-1, keepdim=True), 127)
    else:
        low, high = x.aminmax(dim=-1, keepdim=True)
        scales = scale_ref(high - low, 255).maximum(low.abs() * 2**-20)
        zero_points = (-128 - low / scales).round().int()
        _set_rows(azp, zero_points)
    _set_rows(scale, scales)
    result.copy_(_to_int8_ref(x, scales, zero_points))
