"""From the `forward` of vLLM's layers to our ops. `run` is the op and `self` the layer.

torch.compile traces these, so they never raise: `NotImplemented` leaves a call to the layer.
"""

from typing import Any

import torch
from torch import Tensor

from flagops.vllm.adapters import Run


def _can_add(x: Tensor, residual: Tensor) -> bool:
    return residual.dtype == x.dtype and residual.shape == x.shape


def rms_norm(run: Run, self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is not None or self.variance_size_override is not None:
        return NotImplemented
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    run(out, x, self.weight if self.has_weight else None, self.variance_epsilon)
    return out


def fused_add_rms_norm(run: Run, self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """In place, as the layer is on a GPU."""
    if residual is None or self.variance_size_override is not None or not _can_add(x, residual):
        return NotImplemented
    run(x, residual, self.weight if self.has_weight else None, self.variance_epsilon)
    return x, residual


def gemma_rms_norm(run: Run, self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is not None:
        if not _can_add(x, residual):
            return NotImplemented
        residual = residual.clone()  # this layer changes no input
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    run(out, x, self.weight, self.variance_epsilon, residual)
    return out if residual is None else (out, residual)


def rms_norm_gated(run: Run, self: Any, x: Tensor, z: Tensor | None = None) -> Any:
    if z is None or z.shape != x.shape:
        return NotImplemented
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    gating = self.norm_before_gate, self.activation == "sigmoid"
    run(out, x, z, self.weight, self.eps, self.group_size or 0, *gating)
    return out


def mamba2_norm(run: Run, self: Any, x: Tensor, gate: Tensor) -> Any:
    if not self.use_rms_norm or self.n_groups % self.tp_size:  # a group would span ranks
        return NotImplemented
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    run(out, x, gate, self.weight, self.variance_epsilon, self.group_size, False, False)
    return out


def _gated(run: Run, x: Tensor, *settings: float) -> Tensor:
    *rows, width = x.shape
    out = x.new_empty(*rows, width // 2)
    run(out, x, *settings)
    return out


def gated(run: Run, self: Any, x: Tensor) -> Tensor:
    return _gated(run, x)


def gelu_and_mul(run: Run, self: Any, x: Tensor) -> Any:
    return _gated(run, x) if self.approximate == "none" else NotImplemented


def gelu_tanh_and_mul(run: Run, self: Any, x: Tensor) -> Any:
    return _gated(run, x) if self.approximate == "tanh" else NotImplemented


def fatrelu_and_mul(run: Run, self: Any, x: Tensor) -> Tensor:
    return _gated(run, x, self.threshold)


def swigluoai_and_mul(run: Run, self: Any, x: Tensor) -> Tensor:
    return _gated(run, x, self.alpha, self.limit)


def silu_and_mul_with_clamp(run: Run, self: Any, x: Tensor) -> Tensor:
    return _gated(run, x, self.swiglu_limit, self.alpha, self.beta)


def ungated(run: Run, self: Any, x: Tensor) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    run(out, x)
    return out


def rotary_embedding(
    run: Run, self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    run(positions, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style)
    return query, key


def _rotary_settings(layer: Any) -> tuple[Tensor, int, int]:
    """These are the base class's."""
    return layer.cos_sin_cache, layer.head_size, layer.rotary_dim


def mrope(
    run: Run,
    self: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Any:
    """In place, as the layer is on a GPU. Text has one position for all three sections."""
    if key is None or offsets is not None or len(self.mrope_section or ()) != 3:
        return NotImplemented
    if positions.ndim == 1:
        positions = positions.expand(3, -1)
    sections = *self.mrope_section, self.mrope_interleaved
    run(positions, query, key, *_rotary_settings(self), *sections, self.is_neox_style)
    return query, key
