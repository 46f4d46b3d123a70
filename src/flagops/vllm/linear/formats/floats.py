"""fp8, MXFP4 and NVFP4: which tensors a layer has, by each tool's config.

Both products offer this, and each takes the layers that it multiplies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from flagops.patch import functions
from flagops.patch.calls import Request, alone
from flagops.vllm.linear.formats.float_layers import (
    CHANNEL,
    MXFP4,
    NVFP4,
    TENSOR,
    FlagopsFloatMethod,
    FloatFormat,
)

Found = tuple[FloatFormat | None, str]  # with the layer's name. None is another format, or none.

_READERS = "vllm.model_executor.layers.quantization"
_MODELOPT_NVFP4 = NVFP4._replace(factor="weight_scale_2", input_scale="input_scale")
_MODELOPT = {
    "FP8": FloatFormat(TENSOR, is_w8a8=True, input_scale="input_scale"),
    "W8A16_FP8": FloatFormat(TENSOR, input_scale="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": FloatFormat(CHANNEL, is_w8a8=True),
    "FP8_PB_WO": FloatFormat((128, 128), is_w8a8=True),
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}
_COMPRESSED_NVFP4 = NVFP4._replace(
    codes="weight_packed",
    factor="weight_global_scale",
    divides=True,
    input_scale="input_global_scale",
)


def _blocks(size: Any) -> FloatFormat:
    return FloatFormat(tuple(size), scales="weight_scale_inv", is_w8a8=True)  # which yet multiplies


def _fp8(original: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Found:
    readers = functions.value(f"{_READERS}:fp8")
    if not isinstance(layer, readers.LinearBase):
        return None, prefix
    if type(original(config, layer, prefix)) is not readers.Fp8LinearMethod:
        return None, prefix
    if config.weight_block_size:
        return _blocks(config.weight_block_size), prefix
    is_static = config.activation_scheme == "static"
    return FloatFormat(TENSOR, is_w8a8=True, input_scale="input_scale" * is_static), prefix


def _compressed(_: Any, config: Any, layer: Any, layer_name: str = "") -> Found:
    group = config.get_scheme_dict(layer, layer_name) or {}
    weights, given = group.get("weights"), group.get("input_activations")
    if not weights or weights.type != "float" or not weights.symmetric or weights.dynamic:
        return None, layer_name
    if weights.num_bits == 4:
        known = {("group", 32): MXFP4, ("tensor_group", 16): _COMPRESSED_NVFP4}
        return known.get((weights.strategy, weights.group_size)), layer_name
    blocks = {"tensor": TENSOR, "channel": CHANNEL, "block": tuple(weights.block_structure or ())}
    if weights.num_bits != 8 or not (block := blocks.get(weights.strategy)):
        return None, layer_name
    is_w8a8 = bool(given and (given.type, given.num_bits, given.symmetric) == ("float", 8, True))
    is_static = bool(given and not given.dynamic)
    return FloatFormat(block, is_w8a8=is_w8a8, input_scale="input_scale" * is_static), layer_name


def _modelopt(_: Any, config: Any, algo: str, prefix: str) -> Found:
    stored = _MODELOPT.get(algo)
    if stored and not stored.is_fp8 and config.group_size != NVFP4.block[1]:
        return None, prefix
    return stored, prefix


def _auto_round(_: Any, scheme: Any, config: Any, layer: Any, prefix: str, own: Any) -> Found:
    return MXFP4 if own.is_mxfp4 else _blocks(own.group_size), prefix


_CHOICES: dict[str, Callable[..., Found]] = {
    "fp8:Fp8Config.get_quant_method": _fp8,
    "compressed_tensors.compressed_tensors:CompressedTensorsConfig.get_scheme": _compressed,
    "modelopt:build_linear_method": _modelopt,
    "inc.schemes.inc_fp8_scheme:INCFp8Scheme.get_linear_method": _auto_round,
    "inc.schemes.inc_mxfp4_scheme:INCMxfp4Scheme.get_linear_method": _auto_round,
}


def _choose(
    op: str, find: Callable[..., Found], original: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    stored, name = find(original, *given, **named)
    if stored and stored.op == op and not stored.is_better_in_vllm():
        return FlagopsFloatMethod(stored, name)
    return original(*given, **named)


def offer(request: Request, undo: ExitStack) -> None:
    for place, find in _CHOICES.items():
        with alone(f"the reading of narrow floats at {place}", undo) as own:
            choose = functools.partial(_choose, request.op.name, find)
            functions.wrap(*functions.find(f"{_READERS}.{place}"), choose, own)
