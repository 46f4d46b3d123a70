"""The scheduler's part: steps end where the worker must act, and gaps return to the pool."""

from __future__ import annotations

from typing import Any

from flagops.errors import UnsupportedError
from flagops.patch.functions import wrap
from flagops.vllm.eviction.hooks import Method, place
from flagops.vllm.eviction.rules import Rules, refuse
from flagops.vllm.eviction.timetable import RING, Timetable


class Scheduling:
    def __init__(self, scheduler: Any, rules: Rules) -> None:
        cache, config = scheduler.kv_cache_manager, rules.config
        managers = cache.coordinator.single_type_managers
        kinds = [type(manager).__name__ for manager in managers]
        refuse({f"the KV cache groups {', '.join(kinds)}": kinds != ["FullAttentionManager"]})
        usual = rules.usual()
        if usual and min(rules.peak(usual), scheduler.max_model_len) > rules.pool:
            raise UnsupportedError(
                f"flagops: eviction: budget: expected one that fits the pool of {rules.pool:,} "
                f"tokens, got {usual.most:,}, which takes {rules.peak(usual):,}"
            )
        self._requests, self._rules, self._manager = scheduler.requests, rules, managers[0]
        self._longest_hit: int | None = None
        # No Python runs in a full graph, so there a step's queries must all fit the ring.
        self._all_in_graphs = config.compilation_config.cudagraph_mode.mixed_mode().name == "FULL"
        wrap(scheduler, place("chunk")[1], self._clip)
        wrap(self._manager, "remove_skipped_blocks", self._free_gap)
        wrap(self._manager, "get_num_blocks_to_allocate", self._count_blocks)
        wrap(self._manager, "cache_blocks", self._publish)
        wrap(cache, "get_computed_blocks", self._look_up)
        wrap(cache.coordinator, "find_longest_cache_hit", self._limit_hit)
        if hasattr(cache, "get_num_common_prefix_blocks"):  # cascade attention knows of no gaps
            cache.get_num_common_prefix_blocks = lambda _: [0]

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
        self, _: Method, request_id: str, processed: int, *more: Any, **named: Any
    ) -> None:
        if processed and (table := self.timetable(self._requests[request_id])):
            # Not `dropped(processed)`: those blocks' survivors have yet to move.
            head, gap = table.head // table.block, table.dropped(processed - 1) // table.block
            self._manager._remove_blocks_in_range(request_id, head, head + gap)  # noqa: SLF001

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
        table = self.timetable(request)
        original(request, min(num_tokens, table.shareable) if table else num_tokens, *more, **named)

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
