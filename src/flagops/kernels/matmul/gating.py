"""What lies between an expert's two products: the activation, and the gate."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from flagops.checks import expected
from flagops.kernels.activation.activations import clamped_up, gelu, gelu_tanh, times_sigmoid
from flagops.kernels.common import check_not_negative

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglustep")
_GATINGS = ("halves", "interleaved", "none")


class Gate(NamedTuple):
    alpha: float
    limit: float  # infinite, if there is none
    beta: float
    ACTIVATION: Any
    GATING: Any


def gate_of(activation: str, gating: str, limit: float, alpha: float, beta: float) -> Gate:
    if activation not in _ACTIVATIONS:
        raise expected("activation", f"one of {', '.join(_ACTIVATIONS)}", repr(activation))
    if gating not in _GATINGS:
        raise expected("gating", f"one of {', '.join(_GATINGS)}", repr(gating))
    check_not_negative("limit", limit)
    if alpha != 1 and activation != "silu":
        raise expected("alpha", f"1, since {activation} has none", alpha)
    if beta and gating == "none":
        raise expected("beta", "0, since nothing is gated", beta)
    settings = map(float, (alpha, limit or torch.inf, beta))
    return Gate(*settings, tl.constexpr(activation), tl.constexpr(gating))  # type: ignore[call-arg]


@triton.jit
def activated(gate, x):
    if gate.ACTIVATION == "swiglustep":
        x = times_sigmoid(x, x)
    x = tl.where(x > gate.limit, gate.limit, x)
    if gate.ACTIVATION == "silu":
        x = times_sigmoid(x, gate.alpha * x)
    elif gate.ACTIVATION == "gelu":
        x = gelu(x, gate)
    elif gate.ACTIVATION == "gelu_tanh":
        x = gelu_tanh(x, gate)
    elif gate.ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def gated(gate, x, values):
    return activated(gate, x) * clamped_up(values, gate)


def gated_ref(
    x: Tensor, activation: str, gating: str, limit: float, alpha: float, beta: float
) -> Tensor:
    limit, values = limit or torch.inf, None
    if gating != "none":
        x, values = x.chunk(2, 1) if gating == "halves" else (x[:, 0::2], x[:, 1::2])
    x = (functional.silu(x) if activation == "swiglustep" else x).clamp(max=limit)
    if activation == "silu":
        x = x * torch.sigmoid(alpha * x)
    elif activation == "relu2":
        x = x.relu().square()
    elif activation != "swiglustep":
        x = functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")
    return x if values is None else x * (values.clamp(-limit, limit) + beta)
