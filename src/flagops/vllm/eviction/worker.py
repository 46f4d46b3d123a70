"""The worker's part: it follows the requests, and gives each attention group its `Group`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.eviction.settings import policy_of
from flagops.patch.functions import wrap
from flagops.vllm import installed
from flagops.vllm.eviction import models, pages, settings
from flagops.vllm.eviction.calibration import is_calibration
from flagops.vllm.eviction.compaction import Compactor
from flagops.vllm.eviction.group import Group, Running
from flagops.vllm.eviction.hooks import Method, place
from flagops.vllm.eviction.rules import Rules, refuse
from flagops.vllm.eviction.timetable import RING, Timetable


def _mean_over_ranks(ranks: int, values: Tensor) -> Tensor:
    from vllm.distributed import tensor_model_parallel_all_reduce

    return tensor_model_parallel_all_reduce(values.clone()) / ranks


class Evicting:
    """Build it before vLLM measures the free memory, so that its buffers are counted."""

    def __init__(self, runner: Any, rules: Rules) -> None:
        self._runner, self._rules, config = runner, rules, rules.config
        every = installed.attention_layers(config)
        pages.drop_idle_windows(every, models.trained_length(config.model_config))
        self.layers = pages.evictable(every)
        self.groups: list[Group] = []  # vLLM forms them with its cache
        self._places: dict[str, tuple[Group, int]] = {}  # by layer
        self._stand_ins = [self._ring([layer]) for layer in self.layers]
        self._timetables: dict[str, Timetable | None] = {}
        self._calibration: dict[str, int] = {}  # its length
        self._computed: dict[str, int] = {}  # of the requests in the step that is running
        self._order: Sequence[str] | None = None
        for layer in self.layers:
            wrap(layer.impl, "forward", self._attend)
        wrap(runner, "initialize_kv_cache", self._initialize)
        wrap(runner, "execute_model", self._execute)
        if hasattr(runner, "prepare_attn"):
            wrap(runner, "prepare_attn", self._note_order)
        elif runner.device.type == "cpu":
            wrap(runner, "sample_tokens", self._sample)

    def _ring(self, layers: Sequence[Any]) -> Tensor:
        config, heads = self._rules.config, (layers[0].num_heads, layers[0].head_size)
        shape = len(layers), config.scheduler_config.max_num_seqs, RING, *heads
        return torch.empty(shape, dtype=config.model_config.dtype, device=self._runner.device)

    def _initialize(self, original: Method, *arguments: Any, **keywords: Any) -> Any:
        """A GPU gets here twice: to profile, and then for good."""
        page = self._rules.page

        def split(select: Method, size: int, *more: Any, **named: Any) -> int:
            """Attention takes an enlarged block as several pages, so a gap can end inside it."""
            return select(math.gcd(size, page), *more, **named)

        self._stand_ins, self.groups, self._places = [], [], {}
        with ExitStack() as undo:
            wrap(*place("kernel blocks"), split, undo)
            result = original(*arguments, **keywords)
        ours = {layer.layer_name: layer for layer in self.layers}
        for sharing in self._runner.attn_groups:  # one block table
            kinds = {name in ours for group in sharing for name in group.layer_names}
            cure = "in one KV cache group; leave the hybrid KV cache manager on"
            refuse({f"layers with and without a sliding window {cure}": len(kinds) > 1})
            for stock in sharing if True in kinds else ():
                self._adopt(stock, [ours[name] for name in stock.layer_names])
        return result

    def _adopt(self, stock: Any, layers: Sequence[Any]) -> None:
        config, page, rope = self._rules.config, self._rules.page, None
        with suppress(UnsupportedError):  # the rules then let no request turn keys or queries
            rope = models.rope_of(config.model_config.hf_text_config)
        ranks = config.parallel_config.tensor_parallel_size
        reduce = functools.partial(_mean_over_ranks, ranks) if ranks > 1 else None
        compactor = Compactor(self._ring(layers), rope, reduce)
        compactor.pool = pages.pool(layers, page)
        group = Group(layers, compactor, config.scheduler_config.max_num_batched_tokens, rope)
        self.groups.append(group)
        self._places |= {layer.layer_name: (group, i) for i, layer in enumerate(layers)}
        running = self._running

        class Adopted(type(stock)):  # type: ignore[misc]
            __slots__ = ()  # it has slots, so its instances take no methods

            def _with_kernel_block_table(self, *more: Any, **named: Any) -> Any:
                return group.prepare(super()._with_kernel_block_table(*more, **named), running())

        stock.__class__ = Adopted
        for builder in stock.metadata_builders:  # or it might copy another group's lengths
            builder.supports_update_block_table = False
        timetable = self._rules.usual()
        if not timetable or policy_of(timetable.eviction).calibrates:
            timetable = settings.timetable({"policy": "adaptive-rkv"}, 1, page, 0)
        assert timetable
        group.warm_up(timetable)

    def _forget(self, request_id: str) -> None:
        for group in self.groups:
            group.forget(request_id)

    def totals(self) -> tuple[int, int, int]:
        """The tokens and pages that have been dropped so far, and the failures of a policy."""
        tokens = max((group.dropped for group in self.groups), default=0)
        return tokens, tokens // self._rules.page, sum(x.compactor.failures for x in self.groups)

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
                if is_calibration(new.req_id):
                    self._calibration = {new.req_id: new.prompt_len}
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

    def _running(self) -> list[Running]:
        order = (self._order or self._runner.input_batch.req_ids) if self._computed else ()
        return [
            Running(x, self._computed[x], self._timetables[x], self._calibration.get(x, 0))
            for x in order
        ]

    def form(self) -> tuple[bool, ...]:
        """Equal for steps in which the layers make the same calls."""
        if any(group.observes for group in self.groups):
            raise UnsupportedError("more new tokens than eviction has room for")
        return tuple(group.records for group in self.groups)

    def _attend(self, original: Method, layer: Any, query: Tensor, *more: Any, **named: Any) -> Any:
        result = original(layer, query, *more, **named)
        if found := self._places.get(layer.layer_name):
            found[0].attended(found[1], query, bool(self._computed))
        return result
