"""AWQ and compressed-tensors' W4A16 and W8A16: our entry in vLLM's list of their kernels."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.scalar_type import scalar_types

from flagops.errors import UnsupportedError
from flagops.kernels.matmul.layout import GROUP
from flagops.patch.calls import Request
from flagops.runtime.spec import FLOATS
from flagops.vllm import installed
from flagops.vllm.linear import formats, quantised
from flagops.vllm.linear.formats import words

_CODES = (scalar_types.uint4, scalar_types.uint4b8, scalar_types.uint8, scalar_types.uint8b128)


def _by_output(parameter: Any, bits: int = 0) -> Tensor:
    """vLLM's parameters say which of their axes is which."""
    data = parameter.data
    data = words.unpack_words(data, bits, parameter.packed_dim) if bits else data
    return data.movedim(parameter.output_dim, 0)


class FlagopsWeightOnlyKernel(linear.MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, c: Any) -> quantised.Answer:
        if c.weight_type not in _CODES or c.act_type not in FLOATS:
            return False, f"it takes no {c.weight_type} weights with {c.act_type} activations"
        is_better = installed.has_better_kernel("cpu_gemm_wna16") and c.act_type == torch.bfloat16
        is_theirs = is_better and linear.CPUWNA16LinearKernel.can_implement(c)[0]
        return quantised.THEIRS if is_theirs else quantised.OURS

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
            quantised.hold(layer, words.packed(codes, scales, zeros, bits, size), outputs)
        else:
            groups = torch.arange(inputs) // size
            weight, order = words.regrouped(codes, scales, zeros, bits, groups, size)
            quantised.hold(layer, weight, outputs, order)
        quantised.release(layer, self.w_q_name, self.w_s_name, self.w_zp_name)
        quantised.compile_for(layer, quantised.multiply, inputs, config.act_type)

    apply_weights = staticmethod(quantised.multiply)


def offer(request: Request, undo: ExitStack) -> None:
    formats.go_first(FlagopsWeightOnlyKernel, linear._POSSIBLE_KERNELS, undo)  # noqa: SLF001
