"""Experts that a checkpoint holds quantised, on `fused_moe`.

`configs` finds a layer's format, `layouts` describes its tensors, and `method` loads and packs
them. vLLM's own loaders are not used: they pad silently, and cannot split a block among ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from flagops.patch import functions
from flagops.patch.calls import Request, Skip
from flagops.vllm import installed
from flagops.vllm.linear.stored_experts import configs


def _choose(original: Callable[..., Any], layer: Any, prefix: str, config: Any, moe: Any) -> Any:
    if not configs.is_known(config):
        return original(layer, prefix, config, moe)
    from flagops.vllm.linear import experts
    from flagops.vllm.linear.stored_experts import method

    if installed.has_more_kernels():
        with suppress(NotImplementedError, ValueError):  # none of them serves this layer
            theirs = original(layer, prefix, config, moe)
            if not isinstance(theirs, experts.Original):  # as it calls any of AutoRound's
                return theirs
    if layouts := configs.layouts_of(config, layer, prefix):
        return method.StoredExpertsMethod(layer, *layouts)
    return original(layer, prefix, config, moe)


def offer(request: Request, undo: ExitStack) -> None:
    if "cpu" not in request.devices or not installed.runs_on_cpu():
        raise Skip("quantised checkpoints are served in engines on a CPU")
    functions.wrap(*functions.find(request.variants[0].name), _choose, undo)
