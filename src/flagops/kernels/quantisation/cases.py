"""Cases for quantisation."""

from typing import Any

import torch
from torch.nn.functional import pad

from flagops.cases import Arguments, Cases, Inputs, at_sizes
from flagops.kernels.common import cache_dtype
from flagops.kernels.norm.cases import ROW_RANGES

Masks = dict[str, torch.Tensor]


def _pair(inputs: Inputs, tokens: int, hidden: int, dtype: Any) -> Arguments:
    return inputs.output(tokens, hidden, dtype=dtype), inputs.normal(tokens, hidden, std=3)


def _per_tensor(inputs: Inputs, tokens: int, hidden: int, format: str = "fp8") -> Arguments:
    return *_pair(inputs, tokens, hidden, cache_dtype(format)), inputs.scalar(0.017).reshape(1)


def _per_token(
    inputs: Inputs, tokens: int, hidden: int, format: str = "fp8", capped: bool = False
) -> Arguments:
    scales = inputs.output(tokens, 1, dtype=torch.float32)
    return (
        *_pair(inputs, tokens, hidden, cache_dtype(format)),
        scales,
        inputs.scalar(5.0) if capped else None,
    )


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


def _per_group(
    inputs: Inputs,
    tokens: int,
    groups: int,
    group_size: int = 128,
    by_column: bool = False,
    power_of_two: bool = False,
) -> Arguments:
    out, x = _pair(inputs, tokens, groups * group_size, torch.float8_e4m3fn)
    shape = (groups, tokens) if by_column else (tokens, groups)
    scales = inputs.output(*shape, dtype=torch.float32)
    return x, out, scales.T if by_column else scales, group_size, 1e-10, -448.0, 448.0, power_of_two


per_token_group_fp8 = Cases(
    make=_per_group,
    accuracy=[
        {"tokens": 3, "groups": 19},
        {"tokens": 5, "groups": 3, "group_size": 48, "by_column": True, "power_of_two": True},
    ],
    benchmark=at_sizes(
        lambda model: {"groups": model.hidden // 128}, {"DeepSeek-V3": (32, 1, 2048)}
    ),
    ranges={"tokens": range(6), "groups": range(2, 40)},
    exact=True,
    undecided=_open_groups,
)
