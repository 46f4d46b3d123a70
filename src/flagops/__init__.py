"""Triton kernels for LLM serving. Importing patches nothing, starts no thread and uses no GPU."""

from flagops import ops
from flagops.patch import disable, enable, enabled, status

__all__ = ["disable", "enable", "enabled", "ops", "status"]
__version__ = "0.1.0"
