"""W8A8 in int8: our entry in vLLM's list of its kernels."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.model_executor.kernels import linear

from flagops.patch.calls import Request
from flagops.vllm import installed
from flagops.vllm.linear import formats, quantised

# The first is its name before 0.36.
_Base: Any = getattr(linear, "Int8ScaledMMLinearKernel", None) or linear.Int8LinearKernel


def _one_range(scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that span those of a fused layer's parts."""
    if scales.numel() == 1:
        return scales.reshape(1), zeros.reshape(1)
    low, high = (scales * (-128 - zeros)).min(), (scales * (127 - zeros)).max()
    scale = ((high - low) / 255).reshape(1)
    return scale, (-128 - low / scale).round().int()


class FlagopsInt8Kernel(quantised.ScaledKernel, _Base):
    @classmethod
    def can_implement(cls, c: Any) -> quantised.Answer:
        is_theirs = installed.has_better_kernel("onednn_scaled_mm")
        return quantised.THEIRS if is_theirs else quantised.OURS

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
        quantised.hold_scaled(layer, weight, scales, scale, zero, config.input_symmetric)
        quantised.release(layer, self.layer_param_names[0])
        quantised.compile_for(layer, quantised.multiply_scaled, weight.shape[1], layer.params_dtype)


def offer(request: Request, undo: ExitStack) -> None:
    formats.go_first(FlagopsInt8Kernel, linear._POSSIBLE_INT8_KERNELS, undo)  # noqa: SLF001
