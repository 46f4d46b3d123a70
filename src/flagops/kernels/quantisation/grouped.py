"""Quantising to fp8 with a scale for each group of a row, as DeepSeek-V3 does."""

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kernels.common import warps_for
from flagops.kernels.quantisation.scaled import TINY, largest_of, scale_ref
from flagops.kernels.rows import as_rows, check_rows, own_place, row_of
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FP8, TensorSpec

_POWER_FLOOR = tl.constexpr(1e-10)  # vLLM's least scale before it is rounded up, whatever `eps` is


@triton.jit(do_not_specialize=["scales_strides"], do_not_specialize_on_alignment=["scales_ptr"])
def _per_group_kernel(
    out_ptr,  # [outer, inner, num_groups * GROUP_SIZE] fp8, overwritten
    x_ptr,  # likewise
    scales_ptr,  # [outer, inner, num_groups] float32, overwritten; often stored by column
    inner,
    num_groups,
    least,
    low,
    high,
    out_strides,
    x_strides,
    scales_strides,
    POWER_OF_TWO: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
):
    """One program covers GROUPS groups of a row."""
    row, first = own_place(num_groups, GROUPS)
    groups = (first + tl.arange(0, GROUPS)).to(tl.int64)
    columns = groups[:, None] * GROUP_SIZE + tl.arange(0, MEMBERS)[None, :]
    mask = (groups < num_groups)[:, None] & (tl.arange(0, MEMBERS) < GROUP_SIZE)[None, :]
    x_row = row_of(x_ptr, x_strides, row, inner, 0)
    out_row = row_of(out_ptr, out_strides, row, inner, 0)
    x = tl.load(x_row[0] + columns * x_strides[2], mask, 0.0).to(tl.float32)
    scales = tl.maximum(tl.math.div_rn(tl.maximum(tl.max(tl.abs(x), 1), least), high), TINY)
    if POWER_OF_TWO:  # any mantissa carries into the exponent
        bits = tl.maximum(scales, _POWER_FLOOR).to(tl.int32, bitcast=True)
        scales = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    scales_row = row_of(scales_ptr, scales_strides, row, inner, 0)
    tl.store(scales_row[0] + groups * scales_strides[2], scales, groups < num_groups)
    values = tl.math.div_rn(x, scales[:, None])
    values = tl.clamp(values, low, high, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out_row[0] + columns * out_strides[2], values.to(out_ptr.dtype.element_ty), mask)


def per_token_group_fp8_quant(
    target: Target,
    input: TensorSpec,
    output_q: TensorSpec,
    output_s: TensorSpec,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool,
) -> Launches:
    *leading, hidden = check_rows(input)
    if group_size < 1 or hidden % group_size:
        raise expected("group_size", f"a divisor of {hidden}", group_size)
    output_q.expect(FP8, *input.shape)
    if output_s.dtype == torch.int32:
        raise UnsupportedError("output_s: expected float32 scales, got packed exponents")
    output_s.expect(torch.float32, *leading, hidden // group_size)
    largest = largest_of(output_q.dtype)
    if not -largest <= fp8_min < 0 < fp8_max <= largest:
        wanted = f"a range around 0 within ±{largest:g}"
        raise expected("fp8_min, fp8_max", wanted, (fp8_min, fp8_max))
    target.require(output_q.dtype)
    members = power_of_two(group_size)
    groups = max(target.tile("ELEMENTS", cpu=(1024, 4096), gpu=(1024, 2048)) // members, 1)
    yield Launch(
        _per_group_kernel,
        (input.numel // hidden * ceil_div(hidden // group_size, groups),),
        work=2 * input.numel,
        num_warps=warps_for(target, groups * members * input.dtype.itemsize),
        num_groups=hidden // group_size,
        least=eps,
        low=fp8_min,
        high=fp8_max,
        POWER_OF_TWO=scale_ue8m0,
        GROUP_SIZE=group_size,
        GROUPS=groups,
        MEMBERS=members,
        **as_rows(out=output_q, x=input, scales=output_s),
    )


def per_token_group_fp8_quant_ref(
    input: torch.Tensor,
    output_q: torch.Tensor,
    output_s: torch.Tensor,
    group_size: int,
    eps: float = 1e-10,
    fp8_min: float = -448.0,
    fp8_max: float = 448.0,
    scale_ue8m0: bool = False,
) -> None:
    x = input.float().unflatten(-1, (-1, group_size))
    scales = scale_ref(x.abs().amax(-1).clamp(min=eps), fp8_max)
    if scale_ue8m0:
        scales = scales.clamp(min=_POWER_FLOOR.value).double().log2().ceil().exp2().float()
    output_s.copy_(scales)
    output_q.copy_((x / scales[..., None]).clamp(fp8_min, fp8_max).flatten(-2).to(output_q.dtype))
