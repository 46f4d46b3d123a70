"""Quantises an ordinary checkpoint's layers, each as soon as its weights have been read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import ModelWeightParameter

from flagops.kernels.matmul.rounding import for_serving
from flagops.vllm.linear import quantised, reloading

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
        data = quantised.blank(shape, params_dtype)
        layer.weight = ModelWeightParameter(
            data=data, input_dim=1, output_dim=0, weight_loader=extra["weight_loader"]
        )
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def _hold(self, layer: Any, weight: Tensor) -> None:
        rounded, scales = for_serving(weight, self.bits)
        quantised.hold(layer, rounded, len(weight), rounds=True, input_scales=scales)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data
        # vLLM asks again when the whole model is loaded. A convolution's weight has three axes.
        if weight.ndim != 2:
            return
        if isinstance(layer, ParallelLMHead):
            reloading.follow_table(layer, self._hold)
        self._hold(layer, weight)
        quantised.release(layer, "weight")  # a tied table stays with its embedding layer
        quantised.compile_for(layer, quantised.multiply, weight.shape[1], weight.dtype)

    apply = staticmethod(quantised.multiply)


def method_for(layer: Any, prefix: str, bits: int) -> Any:
    """None leaves a layer to vLLM."""
    if isinstance(layer, ParallelLMHead):
        model = get_current_vllm_config().model_config
        if model.head_dtype != model.dtype:  # vLLM then casts the head's plain weight
            return None
        return FlagopsLinearMethod(8, is_streamed=False)  # a model may yet tie its weight
    if hasattr(layer, "moe_config"):
        from flagops.vllm.linear import experts

        return experts.method_for(layer, bits)
    if not isinstance(layer, linear.LinearBase):
        return None
    if prefix.rpartition(".")[2] in _ROUTERS:
        return linear.UnquantizedLinearMethod()
    return FlagopsLinearMethod(bits, is_streamed=True)
