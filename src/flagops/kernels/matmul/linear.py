"""An input times a weight: as floats, with the weight quantised, and with both quantised."""

from dataclasses import replace

import torch
from torch import Tensor

from flagops.kernels.common import Vector
from flagops.kernels.matmul.dense import RowVector, Scaling
from flagops.kernels.matmul.layout import run_length
from flagops.kernels.matmul.packing import Quantised, dequantise, unpack
from flagops.kernels.matmul.planning import Weight, product
from flagops.runtime.plan import Launches, Target
from flagops.runtime.spec import FLOATS, FP8, TensorSpec


def _sizes(out: TensorSpec, x: TensorSpec, bias: TensorSpec | None) -> tuple[int, int]:
    tokens, inputs = x.expect(FLOATS, "tokens", "inputs")
    _, outputs = out.expect((x.dtype, torch.float32), tokens, "outputs")
    if bias:
        bias.expect(FLOATS, outputs)
    return outputs, inputs


def linear(
    target: Target, out: TensorSpec, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None
) -> Launches:
    sizes = _sizes(out, input, bias)
    yield from product(target, out, input, Weight(weight, input.dtype, *sizes), bias)


def plain_ref(weight: Tensor, outputs: int, inputs: int, rank: int = 2) -> Tensor:
    return weight if weight.ndim == rank else unpack(weight, outputs, inputs)


def linear_ref(out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    weight = plain_ref(weight, out.shape[1], input.shape[1]).float()
    bias = None if bias is None else bias.float()
    out.copy_(torch.nn.functional.linear(input.float(), weight, bias))


def weight_only_linear(
    target: Target,
    out: TensorSpec,
    input: TensorSpec,
    codes: TensorSpec,
    scales: TensorSpec,
    zeros: TensorSpec | None,
    group_size: int,
    bias: TensorSpec | None,
    round_input: bool,
    input_scales: TensorSpec | None,
    output_scales: TensorSpec | None,
) -> Launches:
    outputs, inputs = _sizes(out, input, bias)
    given = scales, zeros, group_size, round_input, output_scales, input_scales
    weight = Weight(codes, input.dtype, outputs, inputs, (), *given)
    if weight.is_integer:
        target.allow_in_place(out, input)  # only the first launch reads it
    yield from product(target, out, input, weight, bias)


def rounded_ref(x: Tensor, group_size: int) -> Tensor:
    """float32, with each run rounded to 127ths of its largest."""
    run = run_length(group_size)
    runs = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % run)).unflatten(1, (-1, run))
    largest = runs.abs().amax(2, keepdim=True)
    codes = (torch.where(largest > 0, runs / largest, 0).double() * 127 + 0.5).floor().float()
    return (codes * (largest / 127)).flatten(1)[:, : x.shape[1]]


def weight_only_linear_ref(
    out: Tensor,
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    bias: Tensor | None = None,
    round_input: bool = False,
    input_scales: Tensor | None = None,
    output_scales: Tensor | None = None,
) -> None:
    weight = dequantise(Quantised(codes, scales, zeros, group_size), out.shape[1], input.shape[1])
    x = input if input_scales is None else input * input_scales
    weight = weight if output_scales is None else weight * output_scales[:, None]
    linear_ref(out, rounded_ref(x, group_size) if round_input else x, weight, bias)


def _stride(x: TensorSpec, dtype: torch.dtype, count: int) -> int:
    """Of a value for each of `count`, in any shape; 0 where one stands for all."""
    x.expect(dtype)
    if x.numel != 1 and (x.numel != count or x.ndim > 2 or count not in x.shape):
        raise x.error(f"one value, or {count} along one axis", f"shape {x.shape}")
    return 0 if x.numel == 1 else x.strides[x.shape.index(count)]


def scaled_mm(
    target: Target,
    out: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    a_scales: TensorSpec,
    b_scales: TensorSpec,
    bias: TensorSpec | None,
    azp_adj: TensorSpec | None,
    azp: TensorSpec | None,
) -> Launches:
    tokens, inputs = a.expect((torch.int8, *FP8), "tokens", "inputs")
    _, outputs = out.expect(FLOATS, tokens, "outputs")
    target.require(a.dtype)
    if b.ndim <= 2:
        b.expect(a.dtype, inputs, outputs)
        b = replace(b, shape=b.shape[::-1], strides=b.strides[::-1])
    if bias:
        bias.expect(FLOATS, outputs)
    if azp_adj and a.dtype != torch.int8:
        raise azp_adj.error("None, since only int8 has zero points", "a tensor")
    if azp and not azp_adj:
        raise azp.error("azp_adj with it", "only this one")
    scaling = Scaling(
        row_scales=RowVector(a_scales, _stride(a_scales, torch.float32, tokens)),
        row_zeros=RowVector(azp, _stride(azp, torch.int32, tokens)) if azp else None,
        column_scales=Vector(b_scales, _stride(b_scales, torch.float32, outputs)),
        column_offsets=Vector(azp_adj, _stride(azp_adj, torch.int32, outputs)) if azp_adj else None,
    )
    yield from product(target, out, a, Weight(b, a.dtype, outputs, inputs), bias, scaling=scaling)


def scaled_mm_ref(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None = None,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
) -> None:
    sums = a.double() @ (b if b.ndim == 2 else unpack(b, out.shape[1], a.shape[1]).T).double()
    if azp_adj is not None:
        sums -= azp_adj.reshape(1, -1).long() * (1 if azp is None else azp.reshape(-1, 1))
    scaled = sums * a_scales.reshape(-1, 1) * b_scales.reshape(1, -1)
    out.copy_(scaled + (0 if bias is None else bias))
