"""Leads Qwen's sigmoid gates to `fused_sigmoid_gate_mul`, or each would be a call back to torch."""

from __future__ import annotations

import types
from typing import Any

from torch import Tensor

from flagops.patch import functions


def _shared_expert(self: Any, x: Tensor) -> Tensor:
    from vllm.kernels.triton.fused_sigmoid_gate_mul import fused_sigmoid_gate_mul  # as patched now

    out, _ = self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))
    return fused_sigmoid_gate_mul(out, self.expert_gate(x)[0].expand_as(out))[0]


def fuse(model: Any) -> None:
    """Unpatched, that function computes on a CPU what these layers did."""
    functions.find("vllm.kernels.triton.fused_sigmoid_gate_mul:fused_sigmoid_gate_mul")
    for layer in model.modules():
        if hasattr(layer, "use_fused_output_gate"):
            layer.use_fused_output_gate = not getattr(layer.o_proj, "_input_quant_key", None)
        elif type(layer).__name__ == "Qwen3MoeMLP" and layer.expert_gate is not None:
            layer.forward = types.MethodType(_shared_expert, layer)
