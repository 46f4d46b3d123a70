"""Quantises an ordinary checkpoint's layers, each as soon as its weights have been read."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import ModelWeightParameter

from flagops.kernels.matmul.packing import GROUP, quantise
from flagops.vllm import products
from flagops.vllm.quantised import held

logger = logging.getLogger("vllm.flagops")

_experts = products.product("fused_moe")
# Tiny layers, in which a small error changes a token's experts.
_ROUTERS = ("gate", "router", "shared_expert_gate")


@linear.register_weight_loader_v2_supported_method
class FlagopsLinearMethod(linear.LinearMethodBase):
    def __init__(self, bits: int, is_streamed: bool) -> None:
        self.bits, self.uses_meta_device = bits, is_streamed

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
        shape = sum(output_partition_sizes), input_size_per_partition
        data = torch.empty(
            shape, dtype=params_dtype, device="meta" if self.uses_meta_device else None
        )
        layer.weight = ModelWeightParameter(
            data=data, input_dim=1, output_dim=0, weight_loader=extra["weight_loader"]
        )
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data
        if weight.ndim == 1:  # vLLM asks again when the whole model is loaded
            return
        held.hold(layer, quantise(weight, self.bits), len(weight), rounds=True)
        held.release(layer, "weight")  # a tied table stays with its embedding layer
        held.compile_for(layer, held.multiply, weight.shape[1], weight.dtype)

    apply = staticmethod(held.multiply)


class FlagopsExpertsMethod(fused_moe.FusedMoEMethodBase):
    """vLLM chooses each token's experts, and adds the shared ones."""

    uses_meta_device = True

    def __init__(self, moe: Any, bits: int) -> None:
        super().__init__(moe)
        self.bits = bits

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        self.width = width = intermediate_size_per_partition
        for name, shape in ("w13", (2 * width, hidden_size)), ("w2", (hidden_size, width)):
            data = torch.empty(num_experts, *shape, dtype=params_dtype, device="meta")
            weight = torch.nn.Parameter(data, requires_grad=False)
            vars(weight).update(extra)
            layer.register_parameter(f"{name}_weight", weight)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.w2_weight.ndim == 1:
            return
        size, dtype = layer.w2_weight.shape[1], layer.w2_weight.dtype
        for name in "w13", "w2":
            each = [quantise(one, self.bits)[:3] for one in getattr(layer, f"{name}_weight").data]
            held.release(layer, f"{name}_weight")
            for kind, parts in zip(("", "_scales", "_zeros"), zip(*each, strict=True), strict=True):
                held.keep(layer, **{name + kind: None if parts[0] is None else torch.stack(parts)})
        for rows in 1, 2:  # so that no request waits for a compiler
            shares = torch.zeros(rows, self.moe.experts_per_token, dtype=torch.float32)
            self.apply(layer, torch.zeros(rows, size, dtype=dtype), shares, shares.int())

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return _experts(
            x, x.shape[1], layer.flagops_w13, layer.flagops_w2, topk_weights, topk_ids, self.width,
            layer.flagops_w13_scales, layer.flagops_w2_scales,
            layer.flagops_w13_zeros, layer.flagops_w2_zeros, GROUP, True,
        )  # fmt: skip


def _experts_method(layer: Any, bits: int) -> Any:
    moe = layer.moe_config
    foreign = {
        f"the activation {moe.activation.value}": moe.activation.value != "silu",
        "a clamp": any(getattr(layer, f"swiglu_{name}") for name in ("limit", "alpha", "beta")),
        "biases": moe.has_bias,
        "weights on their inputs": layer.apply_router_weight_on_input,
        "expert or data parallelism": moe.use_ep or moe.dp_size > 1,
        "LoRA": moe.is_lora_enabled,
    }
    if reasons := [name for name, has in foreign.items() if has]:
        logger.warning("flagops: experts with %s stay unquantised", " and ".join(reasons))
        return None
    return FlagopsExpertsMethod(moe, bits)


def method_for(layer: Any, prefix: str, bits: int) -> Any:
    """None leaves a layer to vLLM."""
    if isinstance(layer, ParallelLMHead):  # a model may yet tie its weight, so that has to exist
        return FlagopsLinearMethod(8, is_streamed=False)
    if isinstance(layer, fused_moe.RoutedExperts):
        return _experts_method(layer, bits)
    if not isinstance(layer, linear.LinearBase):
        return None
    if prefix.rpartition(".")[2] in _ROUTERS:
        return linear.UnquantizedLinearMethod()
    return FlagopsLinearMethod(bits, is_streamed=True)
