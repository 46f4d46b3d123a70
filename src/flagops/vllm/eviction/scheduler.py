"""The scheduler's part: steps end where the worker must act, and gaps return to the pool."""

from __future__ import annotations

from functools import partial
from typing import Any

from flagops.errors import UnsupportedError
from flagops.patch.functions import wrap
from flagops.runtime.plan import ceil_div
from flagops.vllm.eviction.calibration import is_calibration
from flagops.vllm.eviction.hooks import Method, place
from flagops.vllm.eviction.rules import Rules, refuse
from flagops.vllm.eviction.timetable import RING, Timetable

_BOUNDED = ("SlidingWindowManager", "MambaManager")


def _most_blocks(manager: Any, config: Any) -> int:
    """That one request's window or states hold, with the steps that are in flight."""
    depth = config.max_concurrent_batches
    if type(manager).__name__ == _BOUNDED[0]:
        window = config.model_config.get_sliding_window() or config.model_config.max_model_len
        tokens = window + depth * config.scheduler_config.max_num_batched_tokens
        return ceil_div(min(tokens, config.model_config.max_model_len), manager.block_size) + 1
    return 2 + depth + config.num_speculative_tokens


class Scheduling:
    def __init__(self, scheduler: Any, rules: Rules) -> None:
        cache, config = scheduler.kv_cache_manager, rules.config
        managers = cache.coordinator.single_type_managers
        full = [x for x in managers if type(x).__name__ == "FullAttentionManager"]
        others = [x for x in managers if x not in full]
        refuse(
            {
                f"the KV cache group {type(x).__name__}": type(x).__name__ not in _BOUNDED
                for x in others
            }
        )
        sizes = [manager.block_size for manager in full]
        refuse(
            {f"blocks of {x} tokens, no multiple of {rules.page}": x % rules.page for x in sizes}
        )
        blocks = (
            config.cache_config.num_gpu_blocks - 1 - sum(_most_blocks(x, config) for x in others)
        )
        rules.note_room(max(blocks // len(full), 0) * min(sizes), max(sizes))
        refuse({"a pool with no room beside one request's windows and states": not rules.pool})
        usual = rules.usual()
        if usual and min(rules.peak(usual), scheduler.max_model_len) > rules.pool:
            raise UnsupportedError(
                f"flagops: eviction: budget: expected one that fits the pool of {rules.pool:,} "
                f"tokens, got {usual.most:,}, which takes {rules.peak(usual):,}"
            )
        self._requests, self._rules = scheduler.requests, rules
        self._longest_hit: int | None = None
        self._all_in_graphs = rules.all_in_graphs  # then a step's queries must all fit the ring
        wrap(scheduler, place("chunk")[1], self._clip)
        for manager in full:
            wrap(manager, "remove_skipped_blocks", partial(self._free_gap, manager))
            wrap(manager, "get_num_blocks_to_allocate", self._count_blocks)
        wrap(cache.coordinator, "cache_blocks", self._publish)
        wrap(cache, "get_computed_blocks", self._look_up)
        wrap(cache.coordinator, "find_longest_cache_hit", self._limit_hit)
        if hasattr(cache, "get_num_common_prefix_blocks"):  # cascade attention knows of no gaps
            cache.get_num_common_prefix_blocks = lambda _: [0] * len(managers)

    def timetable(self, request: Any) -> Timetable | None:
        if not hasattr(request, "flagops_timetable"):
            params, prompt = request.sampling_params, request.num_prompt_tokens
            request.flagops_timetable = self._rules.admitted(params, prompt)
        return request.flagops_timetable

    def _clip(self, original: Method, request: Any, computed: int, new: int) -> int:
        new, table = original(request, computed, new), self.timetable(request)
        # A new request of one token is padded with dummy drafts, and the scheduler counts on that.
        if not table or (request.status.name != "RUNNING" and computed + new > request.num_tokens):
            return new
        return table.clip(computed, min(new, RING) if self._all_in_graphs and table.totals else new)

    def _free_gap(
        self, manager: Any, _: Method, request_id: str, processed: int, *more: Any, **named: Any
    ) -> None:
        if processed and (table := self.timetable(self._requests[request_id])):
            # Not `dropped(processed)`: those blocks' survivors have yet to move.
            end, size = table.head + table.dropped(processed - 1), manager.block_size
            manager._remove_blocks_in_range(request_id, ceil_div(table.head, size), end // size)  # noqa: SLF001

    def _count_blocks(
        self, original: Method, request_id: str, num_tokens: int, *more: Any, **named: Any
    ) -> int:
        """vLLM admits a request only if all its tokens fit, which may be never."""
        table = named.get("apply_admission_cap") and self.timetable(self._requests[request_id])
        if table:
            num_tokens = min(num_tokens, self._rules.peak(table))
        return original(request_id, num_tokens, *more, **named)

    def _publish(
        self, original: Method, request: Any, num_tokens: int, *more: Any, **named: Any
    ) -> None:
        """Windows and states that were computed after an eviction are not shared either."""
        if table := self.timetable(request):
            num_tokens = min(num_tokens, table.shareable)
        if not is_calibration(request.request_id):
            original(request, num_tokens, *more, **named)

    def _look_up(self, original: Method, request: Any, *more: Any, **named: Any) -> Any:
        if table := self.timetable(request):  # with two tokens left, it is not padded with drafts
            self._longest_hit = max(min(table.reusable, request.num_tokens - 2), 0)
        try:
            return original(request, *more, **named)
        finally:
            self._longest_hit = None

    def _limit_hit(self, original: Method, hashes: Any, most: int, *more: Any, **named: Any) -> Any:
        most = most if self._longest_hit is None else min(most, self._longest_hit)
        return original(hashes, most, *more, **named)
