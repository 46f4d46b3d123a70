"""A layer's layouts, by vLLM's reading of the checkpoint's config.

A reader takes that config, the layer, and the name of one of its matrices. None is unquantised.
Only the first expert is asked about: another that differs has other tensors, which are refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flagops.errors import UnsupportedError
from flagops.patch import functions
from flagops.vllm.linear.stored_experts import layouts
from flagops.vllm.linear.stored_experts.layouts import ALL, Layout

_UTILS = "vllm.model_executor.layers.quantization.utils"


def _fp8(config: Any, layer: Any, _: str) -> Layout | None:
    is_skipped = functions.value(f"{_UTILS}.quant_utils:is_layer_skipped")
    names = layer.layer_name, config.ignored_layers, config.packed_modules_mapping
    if is_skipped(*names, match_mode=config.ignored_layers_match_mode):
        return None
    if not config.is_checkpoint_fp8_serialized:
        return None
    if config.store_dtype == "mxfp4":
        return layouts.mxfp4("weight")
    block = config.weight_block_size
    return layouts.fp8("weight_scale_inv", *block) if block else layouts.fp8("weight_scale")


def _modelopt(config: Any, layer: Any, _: str) -> Layout | None:
    by_layer = getattr(config, "_resolve_quant_algo", lambda _: config.quant_method)
    if config.is_layer_excluded(layer.layer_name) or not (kind := by_layer(layer.layer_name)):
        return None
    if kind in ("NVFP4", "W4A16_NVFP4"):
        return layouts.nvfp4("weight", "weight_scale_2", divides=False)
    if kind in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return layouts.fp8("weight_scale", ALL if kind == "FP8" else 1)
    raise UnsupportedError(f"quant_algo: expected NVFP4, or FP8 by tensor or channel, got {kind}")


def _compressed(config: Any, layer: Any, name: str) -> Layout | None:
    config._add_fused_moe_to_target_scheme_map()  # noqa: SLF001 (as vLLM does before it asks)
    if not (scheme := config.get_scheme_dict(layer, name)) or not (weights := scheme["weights"]):
        return None
    if weights.actorder == "group":
        raise UnsupportedError("actorder: expected weight or none, got group")
    outputs = ALL if weights.strategy == "tensor" else 1
    outputs, size = weights.block_structure or (outputs, weights.group_size)
    match weights.type, weights.num_bits, size:
        case "int", bits, _ if scheme["format"] == "pack-quantized":
            return layouts.compressed_words(bits, outputs, size, not weights.symmetric)
        case "int", 8, _ if weights.symmetric:
            return layouts.int8(outputs, size)
        case "float", 8, _:
            return layouts.fp8("weight_scale", outputs, size)
        case "float", 4, 32:
            return layouts.mxfp4("weight_packed")
        case "float", 4, 16:
            return layouts.nvfp4("weight_packed", "weight_global_scale", divides=True)
    raise UnsupportedError(
        "format: expected packed integers, symmetric int8, fp8, MXFP4 or NVFP4, got "
        f"{scheme['format']} of {weights.num_bits} bits"
    )


def _awq(config: Any, _: Any, name: str) -> Layout | None:
    if any(left_out in name.rpartition(".")[0] for left_out in config.modules_to_not_convert):
        return None
    return layouts.awq(config.weight_bits, config.group_size, config.zero_point)


def _gptq(config: Any, layer: Any, _: str) -> Layout | None:
    if not hasattr(config, "for_experts"):  # `weight_only_linear` is not enabled
        return None
    if not (rule := config.for_experts(layer, layer.layer_name)):
        return None
    return layouts.gptq(rule["bits"], rule["group_size"], not rule["sym"], config.is_first_format)


def _auto_round(config: Any, layer: Any, name: str) -> Layout | None:
    is_whole = layer.layer_name in (config.extra_config or ())
    rule = config.config_parser.resolve(layer, layer.layer_name if is_whole else name)
    if not rule.quantized:
        return None
    if rule.data_type != "int":
        raise UnsupportedError(f"data_type: expected int, got {rule.data_type}")
    # Zero points are always there, and only they show that a later expert has no `sym`.
    layout = layouts.awq if "awq" in rule.packing_format else layouts.gptq
    return layout(rule.bits, rule.group_size, True)


_READERS: dict[str, Callable[[Any, Any, str], Layout | None]] = {
    "fp8": _fp8,
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), lambda *_: layouts.mxfp4("weight")),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
    "compressed-tensors": _compressed,
    "auto_awq": _awq,
    "auto_gptq": _gptq,
    "inc": _auto_round,
}


def is_known(config: Any) -> bool:
    """Not if the user has vLLM quantise the checkpoint again."""
    is_as_stored = config and not getattr(config, "online_quantization_config", None)
    return bool(is_as_stored and config.get_name() in _READERS)


def matrices(layer: Any) -> dict[str, str]:
    """The checkpoint's names for an expert's matrices, by vLLM's."""
    names = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name}
    used = list(names.items())[: 1 + layer.moe_config.is_act_and_mul]
    return dict(used, w2=layer.ckpt_down_proj_name)


def layouts_of(config: Any, layer: Any, prefix: str) -> tuple[Layout, Layout] | None:
    """Those of the first product and of the second, which may have another width."""
    read = _READERS[config.get_name()]
    try:
        found = [read(config, layer, f"{prefix}.0.{name}") for name in matrices(layer).values()]
    except UnsupportedError as error:
        raise UnsupportedError(f"{prefix}: {error}") from None
    if len({layout and layout.scales.inputs for layout in found}) > 1:
        got = [layout.scales.inputs or -1 if layout else "unquantised" for layout in found]
        raise UnsupportedError(f"{prefix}: group_size: expected one for all matrices, got {got}")
    first, last = found[0], found[-1]
    return first and last and (first, last)
