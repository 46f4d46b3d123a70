"""A layer's quantised weight: how the layer holds it, and its product, eager or in a graph."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flagops.kernels.matmul.packing import Quantised, pack, pack_codes, pack_floats
from flagops.vllm import installed
from flagops.vllm.linear import products, reloading

Answer = tuple[bool, str | None]  # to vLLM, on whether a kernel of ours serves a layer
OURS: Answer = True, None
THEIRS: Answer = False, "vLLM has a better kernel for this CPU"

_QUANTISERS = {  # of activations: with a scale for each token, and with a given one
    torch.int8: ("dynamic_scaled_int8_quant", "static_scaled_int8_quant"),
    torch.float8_e4m3fn: ("dynamic_per_token_scaled_fp8_quant", "static_scaled_fp8_quant"),
}
_weight_only = products.product("weight_only_linear")


def blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written.

    A meta tensor would lose whatever a model writes past the `weight_loader` that we were given.
    """
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def release(layer: Any, *names: str | None) -> None:
    """Frees parameters. They stay as empty ones, since models ask for their dtype and device."""
    for name in names:
        if name and (old := getattr(layer, name, None)) is not None:
            empty = torch.empty(0, dtype=old.dtype, device=old.device)
            setattr(layer, name, torch.nn.Parameter(empty, requires_grad=False))


def keep(layer: Any, **tensors: Tensor | None) -> None:
    """As plain attributes. After a reload, vLLM would put a buffer's old contents back."""
    for name, tensor in tensors.items():
        setattr(layer, f"flagops_{name}", tensor)
    reloading.follow(layer)


def compile_for(layer: Any, apply: Callable[..., Tensor], inputs: int, dtype: torch.dtype) -> None:
    """Builds the layer's kernels now, so that no request waits for a compiler."""
    bias = getattr(layer, "bias", None)
    with torch.no_grad():
        # A layer's bias may be left to its caller, or to another rank.
        for rows, given in itertools.product((1, 2), {bias, None}):
            apply(layer, torch.zeros(rows, inputs, dtype=dtype), given)


def each_output(layer: Any, by_part: Tensor) -> Tensor:
    """From one value for each part of a fused layer."""
    return by_part.repeat_interleave(torch.tensor(layer.logical_widths))


def hold(
    layer: Any,
    weight: Quantised,
    outputs: int,
    order: Tensor | None = None,
    rounds: bool = False,
    input_scales: Tensor | None = None,
    output_scales: Tensor | None = None,
) -> None:
    """For `multiply`. With `order`, the weight wants those columns of the input."""
    keep(layer, codes=weight.codes, scales=weight.scales, zeros=weight.zeros, order=order)
    keep(layer, input_scales=input_scales, output_scales=output_scales)
    layer.flagops_settings = outputs, weight.group_size, rounds


def _reordered(x: Tensor, outputs: int, order: Tensor, *others: Any) -> Tensor:
    return _weight_only(x.index_select(-1, order), outputs, *others)


_reordered_in_graph = products.in_graph(
    "reordered_linear",
    "Tensor order, Tensor codes, Tensor scales, Tensor? zeros, int group_size, Tensor? bias",
    _reordered,
)


def multiply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, group_size, rounds = layer.flagops_settings
    weight = layer.flagops_codes, layer.flagops_scales, layer.flagops_zeros, group_size
    if (order := layer.flagops_order) is None:
        scales = layer.flagops_input_scales, layer.flagops_output_scales
        return _weight_only(x, outputs, *weight, bias, rounds, *scales)
    return (_reordered_in_graph if is_compiling() else _reordered)(x, outputs, order, *weight, bias)


def hold_scaled(
    layer: Any,
    weight: Tensor,
    scales: Tensor,
    input_scale: Tensor | None,
    input_zero: Tensor | None,
    is_symmetric: bool,
) -> None:
    """For `multiply_scaled`. Without `input_scale`, each token gets a scale of its own."""
    scales = scales.float().flatten()
    if 1 < len(scales) < len(weight):  # one for each part of a fused layer
        scales = each_output(layer, scales)
    # Latent attention finds this layer's weight by multiplying ones, which must not be rounded.
    layer.flagops_is_exact = getattr(layer, "_cpu_skip_gemm_dispatch", False)
    if layer.flagops_is_exact:
        parts = weight, scales.expand(len(weight))[:, None]
        whole = (
            pack_floats(*parts, -1)
            if weight.is_floating_point()
            else pack_codes(*parts, None, 8, -1)
        )
        return hold(layer, whole, len(weight))
    sums = None if is_symmetric else weight.sum(1, dtype=torch.int32)
    keep(layer, codes=pack(weight), scales=scales, sums=sums)
    keep(layer, input_scale=input_scale, input_zero=input_zero)
    layer.flagops_outputs = len(weight)


def _scaled(
    x: Tensor,
    outputs: int,
    weight: Tensor,
    scales: Tensor,
    sums: Tensor | None,
    scale: Tensor | None,
    zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    codes = rows.new_empty(rows.shape, dtype=weight.dtype)
    dynamic, static = _QUANTISERS[weight.dtype]
    quantise = products.routed(dynamic if scale is None else static)
    if scale is None:
        scale = rows.new_empty((len(rows), 1), dtype=torch.float32)
        zero = None if sums is None else torch.empty_like(scale, dtype=torch.int32)
    quantise(codes, rows, scale) if zero is None else quantise(codes, rows, scale, zero)
    product = products.product("scaled_mm", x.dtype)
    out = product(codes, outputs, weight, scale, scales, bias, sums, zero)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], outputs)


_scaled_in_graph = products.in_graph(
    "scaled_linear",
    "Tensor weight, Tensor scales, Tensor? sums, Tensor? scale, Tensor? zero, Tensor? bias",
    _scaled,
)


def multiply_scaled(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if layer.flagops_is_exact:
        return multiply(layer, x, bias)
    weight = layer.flagops_codes, layer.flagops_scales, layer.flagops_sums
    given = layer.flagops_input_scale, layer.flagops_input_zero, bias
    run = _scaled_in_graph if is_compiling() else _scaled
    return run(x, layer.flagops_outputs, *weight, *given)


class ScaledKernel:
    """What our entries in vLLM's lists of W8A8 kernels share."""

    apply_weights = staticmethod(multiply_scaled)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Answer:
        return THEIRS if installed.has_amx_kernels() else OURS
