"""Whether our `forward` of a recurrent layer computes what its own does."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagops.hf import mixers
from flagops.kv import State
from flagops.registry import OPS

_TOKENS = 12


def layers(decoder: Any) -> dict[str, Any]:
    """By their paths."""
    return {path: x for path, x in decoder.named_modules() if mixers.forward_of(type(x))}


def alone(layer: int, recurrence: mixers.Recurrence, out: Tensor, x: Tensor, *_: Tensor) -> None:
    """Stands in for a recurrence, so that no token meets another."""
    out.flatten(1).copy_(x[:, : out[0].numel()])


def _own_result(module: Any, x: Tensor) -> Tensor:
    """Without transformers' advice to install other kernels, which would not be used."""
    logger, hide = logging.getLogger("transformers.integrations.hub_kernels"), lambda _: False
    logger.addFilter(hide)
    try:
        return type(module).forward(module, x)
    finally:
        logger.removeFilter(hide)


def _agrees(module: Any, decoder: Any) -> bool:
    """On the ops' references, which need no build."""
    device, shapes = decoder.device, mixers.shapes(module)
    shape, seeded = (1, _TOKENS, decoder.config.hidden_size), torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=seeded, device="cpu").to(device, decoder.dtype)
    row, starts = (torch.tensor(numbers, device=device) for numbers in ([0], [0, _TOKENS]))

    def fresh(name: str) -> Any:
        pool = torch.zeros(1, *shapes[name], dtype=torch.float32, device=device)
        return nullcontext(State(pool, row, starts, row.bool(), row))

    def recur(layer: int, recurrence: mixers.Recurrence, *tensors: Tensor) -> None:
        recurrence(mixers.States(fresh, lambda op: OPS[op].reference), *tensors)

    forward: Any = mixers.forward_of(type(module))
    with torch.autocast(device.type, enabled=False):
        ours, theirs = mixers.recurring(recur, partial(forward, module, x)), _own_result(module, x)
    tolerance = max(5e-3, 8 * torch.finfo(x.dtype).eps)  # allows for TF32
    return not (ours.float() - theirs.float()).norm() > tolerance * theirs.float().norm()


def problem(modules: list[Any], decoder: Any) -> str | None:
    if what := mixers.obstacle(modules):
        return what
    for kind, module in {type(x): x for x in modules}.items():
        if not _agrees(module, decoder):
            return f"a {kind.__name__} that computes otherwise than our recurrent ops"
    return None
