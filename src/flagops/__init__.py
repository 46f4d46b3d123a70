"""Triton kernels for LLM serving. Importing patches nothing, starts no thread and uses no GPU."""

import importlib as _importlib
from contextlib import AbstractContextManager as _AbstractContextManager

from flagops import errors, ops
from flagops.patch import disable, enable, enabled, status
from flagops.registry import register
from flagops.vllm import host as _host

__all__ = [
    "Graph",
    "disable",
    "enable",
    "enabled",
    "errors",
    "graph",
    "on_cpu",
    "ops",
    "register",
    "status",
]
__version__ = "0.2.0"

_host.join()


def on_cpu(checked: bool = False) -> _AbstractContextManager[None]:
    """Inside, any Triton `kernel[grid](...)` runs natively on CPU tensors, in every thread.

    With `checked`, an access outside the tensors or a race between programs raises `KernelError`.
    """
    from flagops.runtime.cpu import triton_launch

    return triton_launch.on_cpu(checked)


def __getattr__(name: str) -> object:
    """Subpackages load on first use, since transformers is optional."""
    if name in ("kv", "eviction", "hf", "weights"):
        return _importlib.import_module(f"flagops.{name}")
    if name in ("Graph", "graph"):
        return getattr(_importlib.import_module("flagops.graphs"), name)
    raise AttributeError(f"module 'flagops' has no attribute {name!r}")
