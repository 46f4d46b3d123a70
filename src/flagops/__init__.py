"""Triton kernels for LLM serving. Importing patches nothing, starts no thread and uses no GPU."""

import importlib as _importlib

from flagops import errors, ops
from flagops.patch import disable, enable, enabled, status
from flagops.registry import register
from flagops.vllm import host as _host

__all__ = ["disable", "enable", "enabled", "errors", "ops", "register", "status"]
__version__ = "0.1.0"

_host.join()


def __getattr__(name: str) -> object:
    """Subpackages load on first use, since transformers is optional."""
    if name in ("kv", "eviction", "hf"):
        return _importlib.import_module(f"flagops.{name}")
    raise AttributeError(f"module 'flagops' has no attribute {name!r}")
