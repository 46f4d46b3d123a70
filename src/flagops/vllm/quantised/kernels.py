"""Our entries in vLLM's lists of kernels, from which a checkpoint's layers choose."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.scalar_type import scalar_types

from flagops.errors import UnsupportedError
from flagops.kernels.matmul.packing import GROUP
from flagops.runtime.spec import FLOATS
from flagops.vllm import engine
from flagops.vllm.quantised import formats, held

_Answer = tuple[bool, str | None]
_CODES = (scalar_types.uint4, scalar_types.uint4b8, scalar_types.uint8, scalar_types.uint8b128)
_AMX = False, "vLLM has AMX kernels for it"


def has_amx_kernels() -> bool:
    return engine.has_extension() and torch.cpu._is_amx_tile_supported()  # noqa: SLF001 (as vLLM asks)


def _by_output(parameter: Any, bits: int = 0) -> Tensor:
    """vLLM's parameters say which of their axes is which."""
    data = parameter.data
    data = formats.unpack_words(data, bits, parameter.packed_dim) if bits else data
    return data.movedim(parameter.output_dim, 0)


class FlagopsWeightOnlyKernel(linear.MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, c: Any) -> _Answer:
        if c.weight_type not in _CODES or c.act_type not in FLOATS:
            return False, f"it takes no {c.weight_type} weights with {c.act_type} activations"
        is_theirs = has_amx_kernels() and c.act_type == torch.bfloat16
        return (
            _AMX if is_theirs and linear.CPUWNA16LinearKernel.can_implement(c)[0] else (True, None)
        )

    def __init__(self, c: Any, *names: Any, **named: Any) -> None:
        super().__init__(c, *names, **named)
        inputs = c.partition_weight_shape[0]
        if c.group_size != -1 and inputs % c.group_size:  # vLLM would drop some of the scales
            raise UnsupportedError(
                f"weight_only_linear: group_size: expected a divisor of the {inputs} inputs that "
                f"a layer has on each rank, got {c.group_size}"
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        config = self.config
        (inputs, outputs), size = config.partition_weight_shape, config.group_size
        bits, scales = config.weight_type.size_bits, _by_output(getattr(layer, self.w_s_name))
        if scales.shape != (wanted := (outputs, 1 if size == -1 else inputs // size)):
            raise UnsupportedError(
                f"weight_only_linear: scales: expected shape {wanted} on each rank for a "
                f"group_size of {size}, got {tuple(scales.shape)}"
            )
        codes, zeros = _by_output(getattr(layer, self.w_q_name), bits)[:, :inputs], None
        if config.zero_points:
            zeros = _by_output(getattr(layer, self.w_zp_name), bits)[:outputs]
        if size == -1 or size % GROUP == 0:
            held.hold(layer, formats.packed(codes, scales, zeros, bits, size), outputs)
        else:
            groups = torch.arange(inputs) // size
            weight, order = formats.regrouped(codes, scales, zeros, bits, groups, size)
            held.hold(layer, weight, outputs, order)
        held.release(layer, self.w_q_name, self.w_s_name, self.w_zp_name)
        held.compile_for(layer, held.multiply, inputs, config.act_type)

    apply_weights = staticmethod(held.multiply)


def _one_range(scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that span those of a fused layer's parts."""
    if scales.numel() == 1:
        return scales.reshape(1), zeros.reshape(1)
    low, high = (scales * (-128 - zeros)).min(), (scales * (127 - zeros)).max()
    scale = ((high - low) / 255).reshape(1)
    return scale, (-128 - low / scale).round().int()


class FlagopsInt8Kernel(linear.Int8ScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> _Answer:
        return _AMX if has_amx_kernels() else (True, None)

    @classmethod
    def can_implement(cls, c: Any) -> _Answer:
        return True, None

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


class FlagopsFp8Kernel(linear.FP8ScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> _Answer:
        return _AMX if has_amx_kernels() else (True, None)

    @classmethod
    def can_implement(cls, c: Any) -> _Answer:
        key = c.weight_quant_key
        if key.dtype != torch.float8_e4m3fn or min(key.scale.group_shape) > 0:
            return False, "it takes e4m3 weights with a scale for the tensor or for each output"
        return True, None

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
