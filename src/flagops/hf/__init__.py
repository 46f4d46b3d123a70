"""Runs a transformers model's own `generate()` on the paged cache and the paged attention."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"{error}: install it with `pip install transformers`") from None

from flagops.hf._patch import disable, enable
from flagops.hf.cache.paged import PagedCache

__all__ = ["PagedCache", "disable", "enable"]
