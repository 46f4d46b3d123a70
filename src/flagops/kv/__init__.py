"""A paged, copy-on-write KV cache whose sequences can be forked, cut, shifted and saved."""

from flagops.errors import CacheFullError
from flagops.kv._batch import Batch
from flagops.kv._cache import KVCache
from flagops.kv._recipes import SelfExtend, context_shift, reuse_chunks
from flagops.kv._rope import Rope
from flagops.kv._state import AbortedError, BatchState, Status
from flagops.kv._ubatch import State, UBatch

__all__ = [
    "AbortedError",
    "Batch",
    "BatchState",
    "CacheFullError",
    "KVCache",
    "Rope",
    "SelfExtend",
    "State",
    "Status",
    "UBatch",
    "context_shift",
    "reuse_chunks",
]
