"""Cases for quantisation."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad, silu

from flagops.cases import Arguments, Cases, Inputs, at_sizes
from flagops.kernels.common import cache_dtype
from flagops.kernels.norm.cases import ROW_RANGES
from flagops.kernels.norm.rms import norm_ref
from flagops.kernels.quantisation.fused import steps_ref

Masks = dict[str, torch.Tensor]


def _pair(inputs: Inputs, tokens: int, hidden: int, dtype: Any) -> Arguments:
    return inputs.output(tokens, hidden, dtype=dtype), inputs.normal(tokens, hidden, std=3)


def _per_tensor(inputs: Inputs, tokens: int, hidden: int, format: str = "fp8") -> Arguments:
    return *_pair(inputs, tokens, hidden, cache_dtype(format)), inputs.scalar(0.017).reshape(1)


def _per_token(
    inputs: Inputs, tokens: int, hidden: int, format: str = "fp8", capped: bool = False
) -> Arguments:
    scales, cap = inputs.output(tokens, 1, dtype=torch.float32), inputs.scalar(5.0)
    return *_pair(inputs, tokens, hidden, cache_dtype(format)), scales, cap if capped else None


def _static_int8(inputs: Inputs, tokens: int, hidden: int, asymmetric: bool = False) -> Arguments:
    zero_point = inputs.integers(-31, -30, 1, dtype=torch.int32) if asymmetric else None
    return *_pair(inputs, tokens, hidden, torch.int8), inputs.scalar(0.0625), zero_point


def _dynamic_int8(inputs: Inputs, tokens: int, hidden: int, asymmetric: bool = False) -> Arguments:
    scales, zero_points = (inputs.output(tokens, 1, dtype=x) for x in (torch.float32, torch.int32))
    return *_pair(inputs, tokens, hidden, torch.int8), scales, zero_points if asymmetric else None


# vLLM quantises rows of padding too, whose bytes are whatever the allocator left. What is not
# finite has no code, and neither have the values that share a dynamic scale with it.


def _open_values(result: Any, x: torch.Tensor, *_: Any, ties: bool) -> Masks:
    return {"result": ~x.isfinite()} if ties else {}


def _open_tensor(result: Any, x: torch.Tensor, *_: Any, ties: bool) -> Masks:
    return dict.fromkeys(("result", "scale"), ~x.isfinite().all()) if ties else {}


def _open_rows(result: Any, x: torch.Tensor, scale: torch.Tensor, last: Any, ties: bool) -> Masks:
    if not ties:
        return {}
    rows = ~x.isfinite().all(-1, keepdim=True)
    by_row = {"scale": scale}
    if result.dtype == torch.int8 and last is not None:  # a constant row has no range to map
        rows |= (x == x[..., :1]).all(-1, keepdim=True)
        by_row["azp"] = last
    return {"result": rows} | {
        name: pad(rows.flatten(), (0, len(values) - rows.numel())).view(values.shape)
        for name, values in by_row.items()
    }


def _open_groups(
    x: torch.Tensor, codes: Any, scales: Any, size: int, *settings: Any, ties: bool
) -> Masks:
    if not ties:
        return {}
    *_, largest, power_of_two = settings
    peaks = x.float().unflatten(-1, (-1, size)).abs().amax(-1)
    groups = ~peaks.isfinite()
    if power_of_two:  # at a power of two, the last bit of a division or logarithm doubles the scale
        exponents = (peaks.double() / largest).log2()
        groups |= (exponents - exponents.round()).abs() < 1e-5
    return {"output_q": groups.repeat_interleave(size, -1), "output_s": groups}


def _cases(make: Any, other: dict[str, Any], undecided: Any) -> Cases:
    return Cases(
        make=make,
        accuracy=[{"tokens": 3, "hidden": 576}, {"tokens": 130, "hidden": 1301, **other}],
        benchmark=at_sizes(lambda model: {"hidden": model.hidden}, {"Llama-3-8B": (32, 1, 4096)}),
        ranges=ROW_RANGES,
        exact=True,
        undecided=undecided,
    )


per_tensor_fp8 = _cases(_per_tensor, {"format": "fp8_e5m2"}, _open_values)
dynamic_fp8 = _cases(_per_tensor, {"format": "fp8_e5m2"}, _open_tensor)
per_token_fp8 = _cases(_per_token, {"format": "fp8_e5m2", "capped": True}, _open_rows)
static_int8 = _cases(_static_int8, {"asymmetric": True}, _open_values)
dynamic_int8 = _cases(_dynamic_int8, {"asymmetric": True}, _open_rows)


def _outputs(
    inputs: Inputs, tokens: int, width: int, groups: int, int8: bool, by_column: bool
) -> Arguments:
    codes = inputs.output(tokens, width, dtype=torch.int8 if int8 else torch.float8_e4m3fn)
    shape = (groups, tokens) if by_column else (tokens, groups)
    scales = inputs.output(*shape, dtype=torch.float32)
    return codes, scales.T if by_column else scales


def _per_group(
    inputs: Inputs,
    tokens: int,
    groups: int,
    group_size: int = 128,
    by_column: bool = False,
    power_of_two: bool = False,
) -> Arguments:
    x = inputs.normal(tokens, groups * group_size, std=3)
    codes, scales = _outputs(inputs, tokens, x.shape[1], groups, False, by_column)
    return x, codes, scales, group_size, 1e-10, -448.0, 448.0, power_of_two


per_token_group_fp8 = Cases(
    make=_per_group,
    accuracy=[
        {"tokens": 3, "groups": 19},
        {"tokens": 5, "groups": 3, "group_size": 48, "by_column": True, "power_of_two": True},
    ],
    benchmark=at_sizes(
        lambda model: {"groups": model.hidden // 128},
        {"DeepSeek-V3": (32, 1, 2048)},
        needs=lambda model: model.hidden % 128 == 0,
    ),
    ranges={"tokens": range(6), "groups": range(2, 40)},
    exact=True,
    undecided=_open_groups,
)


def _normed(
    group_size: int,
    inputs: Inputs,
    tokens: int,
    hidden: int,
    int8: bool = False,
    residual: bool = False,
    capped: bool = False,
    by_column: bool = False,
) -> Arguments:
    groups = hidden // group_size if group_size else 1
    codes, scales = _outputs(inputs, tokens, hidden, groups, int8, by_column)
    return (
        *(codes, inputs.normal(tokens, hidden, std=3), inputs.normal(hidden), scales, 1e-5),
        inputs.scalar(4.0) if capped else None,
        inputs.normal(tokens, hidden) if residual else None,
        *((group_size, by_column) if group_size else ()),
    )


def _gated(
    inputs: Inputs,
    tokens: int,
    width: int,
    group_size: int = 128,
    int8: bool = False,
    capped: bool = False,
    by_column: bool = False,
) -> Arguments:
    codes, scales = _outputs(inputs, tokens, width, width // group_size, int8, by_column)
    x, cap = inputs.normal(tokens, 2 * width, std=2), inputs.scalar(4.0) if capped else None
    return codes, x, scales, group_size, cap, by_column


def _open_fused(x: torch.Tensor, cap: Any, ties: bool, **outputs: torch.Tensor) -> Masks:
    """Of the codes and the scales. An int8 halfway between two steps may go either way."""
    codes, scales = outputs.values()
    size = x.shape[-1] // scales.shape[-1]
    steps, _ = steps_ref(x, codes.dtype, cap, size)
    halfway = ((steps.abs().frac() - 0.5).abs() < 1e-3) & (codes.dtype == torch.int8)
    garbage = ~x.isfinite().unflatten(-1, (-1, size)).all(-1) & ties
    masks = halfway | garbage.repeat_interleave(size, -1), garbage.view(scales.shape)
    return dict(zip(outputs, masks, strict=True))


def _open_normed(
    codes: Any, x: Any, weight: Any, scales: Any, epsilon: float, *optional: Any, ties: bool
) -> Masks:
    cap, residual, *_ = *optional, None, None
    total = x.float() + (0 if residual is None else residual)
    overflows = ~total.square().sum(-1, keepdim=True).isfinite()
    values = norm_ref(total, weight, epsilon).masked_fill(overflows, torch.nan)
    return _open_fused(values, cap, ties, result=codes, scale=scales)


def _open_gated(
    codes: Any, x: torch.Tensor, scales: Any, size: int, cap: Any = None, *_: Any, ties: bool
) -> Masks:
    gate, up = x.float().chunk(2, -1)
    return _open_fused(silu(gate) * up, cap, ties, out=codes, scales=scales)


def _as_precise_as_input(
    codes: torch.Tensor, x: torch.Tensor, weight: Any, scales: torch.Tensor, *_: Any
) -> dict[str, torch.Tensor]:
    """vLLM rounds the norm to the input's dtype twice before it quantises."""
    coarse = codes.dtype == torch.int8 and x.dtype == torch.bfloat16  # both have eight bits
    forms = {"scale": scales.to(x.dtype, copy=True)}
    return forms | {"result": codes.to(x.dtype)} if coarse else forms


def _norm_cases(group_size: int, model: str, other: dict[str, Any]) -> Cases:
    return Cases(
        make=partial(_normed, group_size),
        accuracy=[
            {"tokens": 3, "hidden": 1152},
            {"tokens": 5, "int8": True, "residual": True, "capped": True, **other},
        ],
        benchmark=at_sizes(
            lambda model: {"hidden": model.hidden, "residual": True},
            {model: (32, 1, 2048)},
            needs=lambda model: model.hidden % (group_size or 1) == 0,
        ),
        ranges={"tokens": range(6), "hidden": (1152, 1280, 1408)},
        undecided=_open_normed,
        canonical=_as_precise_as_input,
    )


norm_per_token = _norm_cases(0, "Llama-3-8B", {"hidden": 5003})
norm_per_block = _norm_cases(128, "DeepSeek-V3", {"hidden": 4224, "by_column": True})
silu_per_block = Cases(
    make=_gated,
    accuracy=[
        {"tokens": 3, "width": 1152},
        {"tokens": 5, "width": 192, "group_size": 64}
        | {"int8": True, "capped": True, "by_column": True},
    ],
    benchmark=at_sizes(
        lambda model: {"width": model.intermediate},
        {"DeepSeek-V3": (32, 1, 512)},
        needs=lambda model: model.activation == "silu" and model.intermediate % 128 == 0,
    ),
    ranges={"tokens": range(6), "width": (1152, 1280, 1408)},
    undecided=_open_gated,
)
