"""Token eviction: a policy scores the cached tokens, and a fixed budget of them survives."""

from flagops.eviction._evictor import Evictor
from flagops.eviction._paged import CacheEvictor
from flagops.eviction._policies import Policy
from flagops.eviction._settings import Eviction
from flagops.eviction._tokens import Tokens

__all__ = ["CacheEvictor", "Eviction", "Evictor", "Policy", "Tokens"]
