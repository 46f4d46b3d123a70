"""Linear layers of vLLM's GPU wheel on a CPU, on torch's oneDNN with weights packed at load."""

from collections.abc import Callable
from typing import Any

import torch

_TYPICAL_ROWS = 32


def _can_pack(weight: torch.Tensor) -> bool:
    if weight.is_meta or weight.ndim != 2 or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001 (as Inductor asks)
    return weight.dtype == torch.float32 and weight.numel() > 0


def pack(original: Callable[..., None], layer: Any, remove_weight: bool) -> None:
    """Stands in for vLLM's choice of a product, which without its C++ is torch's plain one."""
    from vllm.config import get_current_vllm_config_or_none

    weight, config = layer.weight.detach(), get_current_vllm_config_or_none()
    # Inductor takes no packed weights as a graph's inputs.
    if not (config and config.model_config.enforce_eager and _can_pack(weight)):
        original(layer, remove_weight)
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)  # noqa: SLF001
    product = torch.ops.mkldnn._linear_pointwise.default  # noqa: SLF001 (these are Inductor's)
    layer.cpu_linear = lambda x, _, bias: product(x, packed, bias, "none", [], "")
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
