"""W8A8 in int8: our entry in vLLM's list of its kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.kernels import linear

from flagops.vllm.quantised import held

# The first is its name before 0.36.
_Base: Any = getattr(linear, "Int8ScaledMMLinearKernel", None) or linear.Int8LinearKernel


def _one_range(scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that span those of a fused layer's parts."""
    if scales.numel() == 1:
        return scales.reshape(1), zeros.reshape(1)
    low, high = (scales * (-128 - zeros)).min(), (scales * (127 - zeros)).max()
    scale = ((high - low) / 255).reshape(1)
    return scale, (-128 - low / scale).round().int()


class FlagopsInt8Kernel(_Base):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> held.Answer:
        return held.THEIRS if held.has_amx_kernels() else held.OURS

    @classmethod
    def can_implement(cls, c: Any) -> held.Answer:
        return held.OURS

    def process_weights_after_loading(self, layer: Any) -> None:
        config = self.config
        weight, scales, scale, zero, _ = (
            None if (parameter := getattr(layer, name, None)) is None else parameter.data
            for name in self.layer_param_names
        )
        assert weight is not None and scales is not None
        if not config.is_static_input_scheme or scale is None:
            scale = zero = None
        elif config.input_symmetric or zero is None:
            scale, zero = scale.float().max().reshape(1), None
        else:
            scale, zero = _one_range(scale.float(), zero.int())
        held.hold_scaled(layer, weight, scales, scale, zero, config.input_symmetric)
        held.release(layer, self.layer_param_names[0])
        held.compile_for(layer, held.multiply_scaled, weight.shape[1], layer.params_dtype)

    apply_weights = staticmethod(held.multiply_scaled)
