"""Quantises an ordinary checkpoint's experts, a layer at a time, as they are read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from flagops.kernels.matmul.layout import GROUP
from flagops.kernels.matmul.packing import quantise
from flagops.vllm import logger
from flagops.vllm.linear import products, quantised

_experts = products.product("fused_moe")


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
            data = quantised.blank((num_experts, *shape), params_dtype)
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
            quantised.release(layer, f"{name}_weight")
            for kind, parts in zip(("", "_scales", "_zeros"), zip(*each, strict=True), strict=True):
                stacked = None if parts[0] is None else torch.stack(parts)
                quantised.keep(layer, **{name + kind: stacked})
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


def method_for(layer: Any, bits: int) -> Any:
    if not isinstance(layer, fused_moe.RoutedExperts):
        return None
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
