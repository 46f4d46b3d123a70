"""The worker's part: it remembers queries, evicts before a step, and hides gaps from attention.

Positions, slots and vLLM's own counters stay as they were. Only the block table and the lengths
that attention gets are rewritten, so any back end serves.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.eviction.tokens import uploaded
from flagops.patch.functions import wrap
from flagops.runtime.plan import ceil_div
from flagops.vllm import installed
from flagops.vllm.eviction import models, pages, settings
from flagops.vllm.eviction.compaction import Compactor, RequestState, Scheduled, without_gaps
from flagops.vllm.eviction.hooks import Method
from flagops.vllm.eviction.rules import Rules, refuse
from flagops.vllm.eviction.timetable import RING, Timetable


def _mean_over_ranks(ranks: int, values: Tensor) -> Tensor:
    from vllm.distributed import tensor_model_parallel_all_reduce

    return tensor_model_parallel_all_reduce(values.clone()) / ranks


class Evicting:
    """Build it before vLLM measures the free memory, so that its buffers are counted."""

    def __init__(self, runner: Any, rules: Rules) -> None:
        config, device = rules.config, runner.device
        self._runner, self._rules, self.layers = runner, rules, installed.attention_layers(config)
        pages.drop_idle_windows(self.layers, models.trained_length(config.model_config))
        pages.check(self.layers)
        requests, layer = config.scheduler_config.max_num_seqs, self.layers[0]
        # A captured graph reads these, so they keep their addresses.
        shape = len(self.layers), requests, RING, layer.num_heads, layer.head_size
        ring = torch.empty(shape, dtype=config.model_config.dtype, device=device)
        tokens = config.scheduler_config.max_num_batched_tokens
        self.slots = torch.full((tokens,), -1, device=device)
        self.lengths = torch.zeros(requests, dtype=torch.int32, device=device)
        self.table: Tensor | None = None  # its width comes with the first batch
        self.for_graphs = device.type != "cpu"  # every step must then make the same calls
        self._records, self._one = self.for_graphs, torch.ones(1, device=device)

        try:
            rope = models.rope_of(config.model_config.hf_text_config)
        except UnsupportedError:  # the rules then let no request rerotate
            rope = None
        ranks = config.parallel_config.tensor_parallel_size
        reduce = functools.partial(_mean_over_ranks, ranks) if ranks > 1 else None
        self.compactor = Compactor(ring, rope, reduce)
        self.held: dict[str, RequestState] = {}
        self._dropped_earlier = 0  # by requests that have left
        self._timetables: dict[str, Timetable | None] = {}
        self._computed: dict[str, int] = {}  # of the requests in the step that is running
        self._order: Sequence[str] | None = None
        for number, layer in enumerate(self.layers):
            halves = ring[number].chunk(2, -1)
            wrap(layer.impl, "forward", functools.partial(self._attend, number, halves))
        wrap(runner, "initialize_kv_cache", self._initialize)
        wrap(runner, "execute_model", self._execute)
        if hasattr(runner, "prepare_attn"):
            wrap(runner, "prepare_attn", self._note_order)
        elif device.type == "cpu":
            wrap(runner, "sample_tokens", self._sample)

    def _initialize(self, original: Method, *arguments: Any, **keywords: Any) -> Any:
        """A GPU gets here twice: to profile, and then for good."""
        result, evicting = original(*arguments, **keywords), self
        groups = [group for groups in self._runner.attn_groups for group in groups]
        refuse({"more than one attention group": len(groups) != 1})
        self.compactor.pool = pages.pool(self.layers, self._rules.config.cache_config.block_size)

        class Group(type(groups[0])):  # type: ignore[misc]
            __slots__ = ()  # it has slots, so its instances take no methods

            def build_metadata(self, batch: Any, *more: Any, **named: Any) -> Any:
                return super().build_metadata(evicting.prepare(batch), *more, **named)

            def build_metadata_for_cudagraph_capture(self, batch: Any, *more: Any) -> Any:
                return super().build_metadata_for_cudagraph_capture(evicting.prepare(batch), *more)

        groups[0].__class__ = Group
        self._warm_up()
        return result

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """One eviction in vLLM's null block compiles the kernels, and tries a user's policy."""
        compactor, block = self.compactor, self._rules.config.cache_config.block_size
        stand_in = {"policy": "adaptive-rkv"}  # where only requests ask for eviction
        timetable = self._rules.usual() or settings.timetable(stand_in, 1, block, 0)
        assert timetable
        held, t = compactor.admit(timetable, 0), timetable.next_eviction(0)
        held.since, compactor.forgives = max(t - RING, 1), False
        compactor.ring[:, held.row] = 0
        table = self.lengths.new_zeros(1, ceil_div(t + 1, block))
        compactor.prepare([Scheduled(held, 0, 0, t, 1)], table)
        compactor.release(held)
        compactor.forgives = True
        for tokens in (1, 2):
            query = torch.zeros_like(compactor.ring[0, 0, :tokens])
            self._record(compactor.ring[0].chunk(2, -1), query)

    def _forget(self, request_id: str) -> None:
        if held := self.held.pop(request_id, None):
            self.compactor.release(held)
            self._dropped_earlier += held.dropped

    def totals(self) -> tuple[int, int, int]:
        """The tokens and blocks that have been dropped so far, and the failures of a policy."""
        tokens = self._dropped_earlier + sum(held.dropped for held in self.held.values())
        return tokens, tokens // self._rules.config.cache_config.block_size, self.compactor.failures

    def _execute(self, original: Method, output: Any, *more: Any, **named: Any) -> Any:
        if not named.get("dummy_run"):
            cached = output.scheduled_cached_reqs
            self._computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
            for request_id in output.finished_req_ids:
                self._forget(request_id)
                self._timetables.pop(request_id, None)
            resumed = getattr(cached, "resumed_req_ids", ())
            for request_id in (*(output.preempted_req_ids or ()), *resumed):
                self._forget(request_id)
            for new in output.scheduled_new_reqs:  # from 0.35, resumed ones come as new too
                self._forget(new.req_id)
                timetable = self._rules.admitted(new.sampling_params, new.prompt_len)
                self._timetables[new.req_id] = timetable
                self._computed[new.req_id] = new.num_computed_tokens
        try:
            return original(output, *more, **named)
        finally:
            self._computed = {}

    def _note_order(self, original: Method, batch: Any, *more: Any, **named: Any) -> Any:
        self._order = batch.req_ids
        return original(batch, *more, **named)

    def _sample(self, original: Method, *more: Any, **named: Any) -> Any:
        """0.32 on a CPU dies on a seeded request's partial chunk, and clipping makes those."""
        generators, partial = self._runner.input_batch.generators, self._runner.discard_request_mask
        hidden = {row: generators.pop(row) for row in list(generators) if partial.np[row]}
        try:
            return original(*more, **named)
        finally:
            generators.update(hidden)

    def _steps(self, batch: Any) -> list[Scheduled]:
        order = (self._order or self._runner.input_batch.req_ids) if self._computed else ()
        starts, steps = batch.query_start_loc_cpu.tolist(), []
        for place, request_id in enumerate(order):
            if timetable := self._timetables[request_id]:
                t, (first, end) = self._computed[request_id], starts[place : place + 2]
                if request_id not in self.held:
                    self.held[request_id] = self.compactor.admit(timetable, t)
                steps.append(Scheduled(self.held[request_id], place, first, t, end - first))
        return steps

    def prepare(self, batch: Any) -> Any:
        """Evicts what is due, and returns vLLM's description of the batch without the gaps."""
        logical, steps, device = batch.block_table_tensor, self._steps(batch), self.slots.device
        wanted = self.compactor.prepare(steps, logical)
        self._records = self.for_graphs or bool(wanted)
        if self._records:
            self.slots.fill_(-1)
        if wanted:
            rows, slots = uploaded([list(wanted), list(wanted.values())], device)
            self.slots[rows] = slots
        if not self.for_graphs and not any(step.held.dropped for step in steps):
            return batch

        count, block = len(batch.seq_lens), self._rules.config.cache_config.block_size
        spans = [(0, 0)] * count
        for held, place, *_ in steps:
            spans[place] = held.timetable.head, held.dropped
        on_host = torch.tensor(spans)
        heads, gaps = uploaded(on_host, device).split(1, 1)
        lengths, longest = batch.seq_lens_cpu_upper_bound, batch.max_seq_len
        if steps:
            lengths = (lengths - on_host[:, 1]).to(lengths.dtype)
            longest = int(lengths.max())
        if self.table is None:
            self.table = logical.new_zeros(len(self.lengths), logical.shape[1])
        width = min(ceil_div(longest, block), logical.shape[1])
        packed = without_gaps(logical[:count], heads // block, gaps // block, width)
        self.table[:count, :width] = packed
        # The runner's own lengths stay, since its sampler tells unfinished prompts by them.
        self.lengths[:count] = batch.seq_lens - gaps[:, 0]
        return batch.replace(
            block_table_tensor=self.table[:count],
            seq_lens=self.lengths[:count],
            seq_lens_cpu_upper_bound=lengths,
            max_seq_len=longest,
            _num_computed_tokens_cache=None,
        )

    def form(self) -> bool:
        """Equal for steps in which the layers make the same calls."""
        if self.compactor.observes:
            raise UnsupportedError("more new tokens than eviction has room for")
        return self._records

    def _record(self, ring: Sequence[Tensor], query: Tensor) -> None:
        """The ring has a paged cache's shape, so a query's halves go in as a key and a value."""
        slots, scales = self.slots[: len(query)], (self._one, self._one)
        ops.reshape_and_cache_flash(*query.chunk(2, -1), *ring, slots, "auto", *scales)

    def _attend(
        self,
        number: int,
        ring: Sequence[Tensor],
        original: Method,
        layer: Any,
        query: Tensor,
        *more: Any,
        **named: Any,
    ) -> Any:
        result = original(layer, query, *more, **named)
        if self._records:
            self._record(ring, query)
            if self._computed:
                self.compactor.observe(number, query)
        return result
