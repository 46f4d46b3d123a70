"""W8A8 in fp8 for vLLM's other readers, as Quark's and FBGEMM's: our entry in its list."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from vllm.model_executor.kernels import linear

from flagops.patch.calls import Request
from flagops.vllm.linear import formats, quantised

# The first is its name before 0.36.
_Base: Any = getattr(linear, "FP8ScaledMMLinearKernel", None) or linear.Fp8LinearKernel


class FlagopsFp8Kernel(quantised.ScaledKernel, _Base):
    @classmethod
    def can_implement(cls, c: Any) -> quantised.Answer:
        key = c.weight_quant_key
        if key.dtype != torch.float8_e4m3fn or min(key.scale.group_shape) > 0:
            return False, "it takes e4m3 weights with a scale for the tensor or for each output"
        return quantised.OURS

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scales, scale, _ = self._get_layer_params(layer)
        weight = weight.data.T  # vLLM has turned it to [inputs, outputs]
        is_static = self.config.activation_quant_key.scale.static
        scale = scale.data.float().max().reshape(1) if is_static else None
        quantised.hold_scaled(layer, weight, scales.data, scale, None, is_symmetric=True)
        quantised.release(layer, self.layer_param_names[0])
        quantised.compile_for(
            layer, quantised.multiply_scaled, weight.shape[1], self.config.input_dtype
        )

    apply_scaled_mm = None  # only vLLM's `apply_weights` would call it


def offer(request: Request, undo: ExitStack) -> None:
    formats.go_first(FlagopsFp8Kernel, linear._POSSIBLE_FP8_KERNELS, undo)  # noqa: SLF001
