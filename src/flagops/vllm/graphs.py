"""Our ops inside the graphs that vLLM compiles."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from flagops.patch import functions
from flagops.patch.calls import Moved

CACHE_KEYS = ("compute_hash", "compile_factors")  # of VllmConfig: a digest, or from 0.35 a mapping

_library = torch.library.Library("flagops_patched", "FRAGMENT")


def graph_op(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """`kernel` as one step of a graph. It can fall back, and it outlives `disable()`."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flagops_patched::{name}", fake, lib=_library)
    return getattr(torch.ops.flagops_patched, name).default


def mark_cache_key(describe: Callable[[], str], undo: ExitStack) -> None:
    """Or else vLLM could load a graph that was traced with other patches."""
    config = functions.value("vllm.config:VllmConfig")
    method = next((name for name in CACHE_KEYS if hasattr(config, name)), None)
    if method is None:
        raise Moved(f"not in this release: VllmConfig.{CACHE_KEYS[-1]}")

    def marked(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        key, token = original(*arguments, **keywords), describe()
        if isinstance(key, dict):
            return key | {f"flagops {token}": True}
        return hashlib.sha256((key + token).encode()).hexdigest()[: len(key)]

    functions.wrap(config, method, marked, undo)
