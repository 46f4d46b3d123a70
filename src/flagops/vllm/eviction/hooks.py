"""The names in vLLM that eviction needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flagops.patch import functions
from flagops.patch.calls import Moved
from flagops.vllm.requests import FRONT_END

Method = Callable[..., Any]  # of vLLM's, as its wrapper gets it
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_MANAGER = "vllm.v1.core.single_type_kv_cache_manager:FullAttentionManager"
# Each hook's name in the newest release, and then in older ones.
_NAMES = {
    "config": ["vllm.engine.arg_utils:EngineArgs.create_engine_config"],
    "length": ["vllm.config.model:ModelConfig.get_and_verify_max_len"],
    "pool check": [
        f"vllm.v1.core.{module}:_check_enough_kv_cache_memory"
        for module in ("kv_cache_planning", "kv_cache_utils")
    ],
    "front end": [f"{FRONT_END}.__init__"],
    "request": [f"{FRONT_END}.process_inputs"],
    "engine ready": ["vllm.v1.engine.core_client:MPClient._apply_ready_response"],
    "core": ["vllm.v1.engine.core:EngineCore._initialize_kv_caches"],
    "admission": ["vllm.v1.engine.core:EngineCore.preprocess_add_request"],
    "scheduler": [f"{SCHEDULER}.__init__"],
    "chunk": [f"{SCHEDULER}._clip_prefill_chunk_end", f"{SCHEDULER}._reserve_prefill_lookahead"],
    "skipped blocks": [f"{_MANAGER}.remove_skipped_blocks"],
    "freeing": [f"{_MANAGER}._remove_blocks_in_range"],
    "block count": [f"{_MANAGER}.get_num_blocks_to_allocate"],
    "publishing": ["vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.cache_blocks"],
    "look-up": ["vllm.v1.core.kv_cache_manager:KVCacheManager.get_computed_blocks"],
    "hit": ["vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.find_longest_cache_hit"],
    "metadata": ["vllm.v1.worker.utils:AttentionGroup._with_kernel_block_table"],
    "kernel blocks": ["vllm.v1.worker.utils:select_common_block_size"],
    "started": ["vllm.v1.engine.core:EngineCore.__init__"],
    "own request": ["vllm.v1.request:Request"],
}


def place(hook: str) -> tuple[Any, str]:
    reasons = []
    for name in _NAMES[hook]:
        try:
            return functions.find(name)
        except Moved as reason:
            reasons.append(reason)
    raise reasons[0]


def check() -> None:
    """With only some of its hooks, eviction would give wrong results."""
    for hook in _NAMES:
        place(hook)
