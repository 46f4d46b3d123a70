"""W8A8 in fp8: our entry in vLLM's list of its kernels."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.kernels import linear

from flagops.vllm.quantised import held

# The first is its name before 0.36.
_Base: Any = getattr(linear, "FP8ScaledMMLinearKernel", None) or linear.Fp8LinearKernel


class FlagopsFp8Kernel(_Base):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> held.Answer:
        return held.THEIRS if held.has_amx_kernels() else held.OURS

    @classmethod
    def can_implement(cls, c: Any) -> held.Answer:
        key = c.weight_quant_key
        if key.dtype != torch.float8_e4m3fn or min(key.scale.group_shape) > 0:
            return False, "it takes e4m3 weights with a scale for the tensor or for each output"
        return held.OURS

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scales, scale, _ = self._get_layer_params(layer)
        weight = weight.data.T  # vLLM has turned it to [inputs, outputs]
        is_static = self.config.activation_quant_key.scale.static
        scale = scale.data.float().max().reshape(1) if is_static else None
        held.hold_scaled(layer, weight, scales.data, scale, None, is_symmetric=True)
        held.release(layer, self.layer_param_names[0])
        held.compile_for(layer, held.multiply_scaled, weight.shape[1], self.config.input_dtype)

    apply_weights = staticmethod(held.multiply_scaled)
    apply_scaled_mm = None  # only vLLM's `apply_weights` would call it
