"""GPTQ checkpoints. vLLM's reader refuses `desc_act` and zero points, so this one extends it."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, quantization
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.scalar_type import scalar_types

from flagops.errors import FileFormatError, UnsupportedError
from flagops.kernels.matmul.layout import GROUP
from flagops.patch.calls import Request
from flagops.vllm import installed
from flagops.vllm.linear import quantised
from flagops.vllm.linear.formats import words

_KNOWN = {
    "checkpoint_format": ("gptq", "gptq_v2"),
    "format": ("gptq", "gptq_v2"),
    "pack_dtype": ("int32",),
    "is_marlin_format": (False,),
    "bits": (4, 8),
}


def _rules(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of most layers, and then those of the layers that `dynamic` singles out."""
    dynamic = (config.get("dynamic") or {}).items()
    return [config, *(config | rule for name, rule in dynamic if not name.startswith("-:"))]


class GptqConfig(AutoGPTQConfig):
    TYPE_MAP = AutoGPTQConfig.TYPE_MAP | {
        (4, False): scalar_types.uint4,
        (8, False): scalar_types.uint8,
    }
    stored_names: Mapping[str, str] = {}  # the checkpoint's, by vLLM's

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        rules = _rules(config)
        for rule in rules:
            for key, known in _KNOWN.items():
                if rule.get(key) not in (None, *known):
                    wanted = " or ".join(map(str, known))
                    raise UnsupportedError(f"GPTQ: {key}: expected {wanted}, got {rule[key]}")
        is_shuffled = any(r.get("desc_act") and r.get("group_size") != -1 for r in rules)
        is_plain = not is_shuffled and all(rule.get("sym") for rule in rules)
        in_order: dict[str, Any] = copy.deepcopy(config) | {"desc_act": False}
        for rule in (in_order.get("dynamic") or {}).values():
            if isinstance(rule, dict):
                rule.pop("desc_act", None)
        made = super().from_config(in_order)
        made.is_shuffled, made.is_plain = is_shuffled, is_plain
        version = config.get("checkpoint_format") or config.get("format")
        made.is_first_format = version != "gptq_v2"
        return made

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def get_checkpoint_weight_mapper(self) -> Any:
        drops_g_idx = super().get_checkpoint_weight_mapper()
        return type(drops_g_idx)() if self.is_shuffled else drops_g_idx

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.stored_names = {
            new: self.stored_names.get(old, old)
            for old in self.modules_in_block_to_quantize
            for new in hf_to_vllm_mapper.apply_list([old])
        }
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def _parts(self, layer: Any, prefix: str) -> list[str]:
        """The checkpoint's modules that make up a layer."""
        parent, dot, own = prefix.rpartition(".")
        if isinstance(layer, RoutedExperts):
            kinds = [getattr(layer, f"ckpt_{kind}_proj_name") for kind in ("gate", "up", "down")]
            experts = range(layer.global_num_experts)
            names = [f"{prefix}.{index}.{kind}" for index in experts for kind in kinds if kind]
        else:
            names = [parent + dot + part for part in self.packed_modules_mapping.get(own, [own])]
        return [self.stored_names.get(name, name) for name in names]

    def _settings(self, part: str, prefix: str) -> dict[str, Any] | None:
        """By the first rule that matches, which may spell out vLLM's name. None is unquantised."""
        usual = {"bits": self.weight_bits, "group_size": self.group_size, "sym": self.is_sym}
        for key, rule in self.dynamic.items():
            pattern = key[2:] if key.startswith(("+:", "-:")) else key
            is_named = prefix.rpartition(".")[2] in pattern and re.match(pattern, prefix)
            if is_named or re.match(pattern, part):
                return None if key.startswith("-:") else {k: rule.get(k, usual[k]) for k in usual}
        return usual

    def _for_layer(self, layer: Any, prefix: str) -> GptqConfig:
        """A copy with one rule. vLLM would match the rules against its own, fused names."""
        found = {part: self._settings(part, prefix) for part in self._parts(layer, prefix)}
        first, settings = next(iter(found.items()))
        for part, others in found.items():
            if others != settings:
                raise UnsupportedError(
                    f"GPTQ: {prefix}: expected one dynamic rule for the layers that vLLM fuses, "
                    f"got {settings or 'no quantisation'} for {first} and "
                    f"{others or 'no quantisation'} for {part}"
                )
        own = copy.copy(self)
        own.dynamic = {"+:": settings} if settings else {"-:": {}}
        own.full_config = self.full_config | (settings or {}) | {"dynamic": own.dynamic}
        own.stored_names = {}  # vLLM copies it deeply for each layer
        return own

    def for_experts(self, layer: Any, prefix: str) -> dict[str, Any] | None:
        """Their bits, group_size and sym. None is unquantised."""
        is_listed = getattr(gptq_utils, "is_moe_layer_gptq_quantized", lambda *_: True)  # in 0.36
        if not is_listed(prefix, self.modules_in_block_to_quantize):
            return None
        settings = self._for_layer(layer, prefix).dynamic.get("+:")
        if settings and self.is_shuffled:
            raise UnsupportedError("desc_act: expected False for experts, got True")
        return settings

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        own = self._for_layer(layer, prefix)
        if not isinstance(layer, RoutedExperts):
            is_theirs = self.is_plain and installed.has_better_kernel("cpu_gemm_wna16")
            method = AutoGPTQLinearMethod if is_theirs else FlagopsGptqMethod
            return gptq_utils.get_linear_quant_method(own, layer, prefix, method)
        if not self.for_experts(layer, prefix):
            return None
        if not self.is_plain:  # vLLM's own kernels would ignore the zero points
            raise UnsupportedError(
                f"GPTQ: {prefix}: expected experts with sym, or fused_moe enabled, got neither"
            )
        return AutoGPTQConfig.get_quant_method(own, layer, prefix)


@linear.register_weight_loader_v2_supported_method
class FlagopsGptqMethod(linear.LinearMethodBase):
    """A rank that has some of a layer's inputs loads all its groups, and then drops the unused."""

    def __init__(self, config: GptqConfig) -> None:
        self.config = config

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        self.name, self.dtype = getattr(layer, "prefix", ""), params_dtype
        self.inputs, self.all_inputs = input_size_per_partition, input_size
        self.outputs, per_word = sum(output_partition_sizes), self.config.pack_factor
        if any(size % per_word for size in (self.inputs, *output_partition_sizes)):
            raise UnsupportedError(
                f"GPTQ: {self.name}: expected sizes on each rank that are multiples of {per_word}, "
                f"got {self.inputs} inputs and {output_partition_sizes} outputs"
            )
        size = self.config.group_size
        groups = 1 if size == -1 else -(-input_size // size)
        columns = {"output_dim": 1, "weight_loader": extra["weight_loader"]}
        packed = columns | {"packed_factor": per_word}
        codes = torch.empty(self.inputs // per_word, self.outputs, dtype=torch.int32)
        zeros = torch.empty(groups, self.outputs // per_word, dtype=torch.int32)
        scales = torch.empty(groups, self.outputs, dtype=torch.float32)  # bfloat16 would round them
        layer.qweight = parameter.PackedvLLMParameter(
            data=codes, input_dim=0, packed_dim=0, **packed
        )
        layer.qzeros = parameter.PackedColumnParameter(data=zeros, packed_dim=1, **packed)
        layer.qzeros.flagops_is_unused = self.config.is_sym
        layer.scales = parameter.ChannelQuantScaleParameter(data=scales, **columns)
        if self.config.is_shuffled:
            # A row for each part, since a reload counts what is copied to know when all has come.
            order = torch.full((len(output_partition_sizes), input_size), -1, dtype=torch.int32)
            if get_current_vllm_config().load_config.load_format == "dummy":  # it skips integers
                order[:] = torch.arange(input_size) // (input_size if size == -1 else size)
            layer.g_idx = parameter.BasevLLMParameter(data=order, weight_loader=self._load_groups)

    def _load_groups(self, param: Any, loaded_weight: Tensor, shard_id: Any = None) -> None:
        if loaded_weight.shape != param.shape[1:]:
            raise FileFormatError(
                f"GPTQ: {self.name}.g_idx: expected shape {tuple(param.shape[1:])}, "
                f"got {tuple(loaded_weight.shape)}"
            )
        parts = shard_id if isinstance(shard_id, tuple) else [shard_id]
        for part in range(len(param)) if shard_id is None else parts:
            param.data["qkv".index(part) if isinstance(part, str) else part].copy_(loaded_weight)

    def _groups(self, layer: Any) -> Tensor:
        """The group of each of this rank's inputs."""
        if not self.config.is_shuffled:
            groups = torch.arange(self.all_inputs) // self.config.group_size
        elif not 0 <= (each := layer.g_idx.data).min() <= each.max() < len(layer.scales):
            raise FileFormatError(
                f"GPTQ: {self.name}.g_idx: expected a group from 0 to {len(layer.scales) - 1} for "
                "each input, as desc_act needs, got none or others"
            )
        elif not each.eq(groups := each[0]).all():
            raise UnsupportedError(
                f"GPTQ: {self.name}.g_idx: expected one order for the layers that vLLM fuses, "
                "got several"
            )
        return groups.view(-1, self.inputs)[layer.tp_rank if self.inputs < self.all_inputs else 0]

    def process_weights_after_loading(self, layer: Any) -> None:
        config = self.config
        bits, size, zeros = config.weight_bits, config.group_size, None
        if not config.is_sym:
            zeros = words.gptq_zeros(layer.qzeros.data, bits, config.is_first_format).T
        codes = words.unpack_words(layer.qweight.data, bits, 0).T
        parts = codes, layer.scales.data.T, zeros, bits
        if size == -1:
            quantised.hold(layer, words.packed(*parts, size), self.outputs)
        else:
            # A rank that has only parts of groups would fill most of a long run with zeros.
            is_cut = self.inputs < self.all_inputs and (config.is_shuffled or self.inputs % size)
            weight, order = words.regrouped(*parts, self._groups(layer), GROUP if is_cut else size)
            is_needed = config.is_shuffled or len(order) != self.inputs
            quantised.hold(layer, weight, self.outputs, order if is_needed else None)
        quantised.release(layer, "qweight", "qzeros", "scales", "g_idx")
        quantised.compile_for(layer, quantised.multiply, self.inputs, self.dtype)

    apply = staticmethod(quantised.multiply)


def offer(request: Request, undo: ExitStack) -> None:
    """The registry has no undo, so vLLM's reader is registered again. Another plugin's stays."""
    for name in "gptq", "auto_gptq", "gptq_marlin":
        if quantization.get_quantization_config(name) is AutoGPTQConfig:
            register = quantization.register_quantization_config(name)
            register(GptqConfig)
            undo.callback(register, AutoGPTQConfig)
