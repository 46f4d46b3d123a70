"""Cases for the norms."""

from typing import Any

import torch

from flagops.cases import Arguments, Cases, Inputs, at_sizes
from flagops.kernels.attention.cases import heads_of
from flagops.kernels.common import cache_dtype
from flagops.kernels.rotary.cases import cos_sin_table

ROW_SIZES = {"Llama-3-8B": (32, 1, 4096), "SmolLM2-135M": (32,)}
ROW_RANGES = {"tokens": range(6), "hidden": range(1100, 1500)}


def _plain(
    inputs: Inputs,
    tokens: int,
    hidden: int,
    heads: int = 0,
    weighted: bool = True,
    grouped: bool = False,
) -> Arguments:
    """With `heads`, the input is some heads of a wider tensor, as in a norm of queries.

    With `grouped`, each token has a weight of its own.
    """
    if heads:
        x = inputs.normal(tokens, heads + 2, hidden)[:, :heads]
    else:
        x = inputs.normal(tokens, hidden)
    weight = inputs.normal(*[tokens] * grouped, hidden) if weighted else None
    return inputs.output(*x.shape), x, weight, 1e-5


def _fused(
    inputs: Inputs, tokens: int, hidden: int, heads: int = 0, weighted: bool = True
) -> Arguments:
    _, x, *rest = _plain(inputs, tokens, hidden, heads, weighted)
    return x, inputs.normal(*x.shape, std=3), *rest


def _gemma(inputs: Inputs, tokens: int, hidden: int, residual: bool = False) -> Arguments:
    return *_plain(inputs, tokens, hidden), inputs.normal(tokens, hidden) if residual else None


def _quantised(inputs: Inputs, tokens: int, hidden: int, format: str = "fp8") -> Arguments:
    out = inputs.output(tokens, hidden, dtype=cache_dtype(format))
    return out, inputs.normal(tokens, hidden), inputs.normal(hidden), inputs.scalar(0.01), 1e-5


def _cases(make: Any, other: dict[str, Any], *further: dict[str, Any], **more: Any) -> Cases:
    return Cases(
        make=make,
        accuracy=[{"tokens": 3, "hidden": 576}, {"tokens": 2, "hidden": 5003, **other}, *further],
        benchmark=at_sizes(lambda model: {"hidden": model.hidden}, ROW_SIZES),
        ranges=ROW_RANGES,
        **more,
    )


rms_norm = _cases(
    _plain,
    {"heads": 3, "weighted": False},
    {"tokens": 4, "hidden": 64, "heads": 3, "grouped": True},
)
fused_add_rms_norm = _cases(
    _fused, {"heads": 3, "weighted": False}, traffic=lambda x, *_: 4 * x.nbytes
)
gemma_rms_norm = _cases(_gemma, {"residual": True})
rms_norm_static_fp8_quant = _cases(_quantised, {"format": "fp8_e5m2"})


def _qk(
    inputs: Inputs,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    rotary_dim: int = 0,
    neox: bool = True,
) -> Arguments:
    table = cos_sin_table(inputs, rotary_dim or head_size, inputs.dtype if neox else torch.float32)
    qkv = inputs.normal(tokens, (heads + 2 * kv_heads) * head_size)
    weights = inputs.normal(head_size), inputs.normal(head_size)
    positions = inputs.integers(0, len(table), tokens)
    return qkv, heads, kv_heads, kv_heads, head_size, 1e-6, *weights, table, neox, positions


fused_qk_norm_rope = Cases(
    make=_qk,
    accuracy=[
        {"tokens": 3, "heads": 9, "kv_heads": 3, "head_size": 64},
        {"tokens": 2, "heads": 7, "kv_heads": 2, "head_size": 80, "rotary_dim": 40, "neox": False},
    ],
    benchmark=at_sizes(heads_of, {"Qwen3-8B": (32, 1, 4096)}),
    ranges={"tokens": range(6), "heads": range(9, 17), "kv_heads": range(2, 5)},
    traffic=lambda qkv, q, k, v, size, *_: 2 * len(qkv) * (q + k) * size * qkv.itemsize,
)
