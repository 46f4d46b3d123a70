"""The worker's part in one of vLLM's attention groups, whose layers have no window.

Positions, slots and vLLM's own counters stay as they were. Only the block table and the lengths
that attention gets are rewritten, so any back end serves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops import ops
from flagops.eviction.policies.triattention import Calibration
from flagops.eviction.tokens import uploaded
from flagops.kv import Rope
from flagops.runtime.plan import ceil_div
from flagops.vllm.eviction.compaction import Compactor, RequestState, Scheduled, without_gaps
from flagops.vllm.eviction.timetable import RING, Timetable


class Running(NamedTuple):
    """A request of the step that is running."""

    name: str
    t: int
    timetable: Timetable | None
    calibration: int  # its length, if it is the engine's own request for that


class Group:
    def __init__(
        self, layers: Sequence[Any], compactor: Compactor, tokens: int, rope: Rope | None
    ) -> None:
        """`tokens` is the most in a step."""
        self.layers, self.compactor, self._rope, ring = layers, compactor, rope, compactor.ring
        # A captured graph reads these, so they keep their addresses.
        self.slots = torch.full((tokens,), -1, device=ring.device)
        self.lengths = torch.zeros(ring.shape[1], dtype=torch.int32, device=ring.device)
        self.table: Tensor | None = None  # its width comes with the first batch
        self.for_graphs = not ring.is_cpu  # every step must then make the same calls
        self.records, self._one = self.for_graphs, torch.ones(1, device=ring.device)
        self._halves = [own.chunk(2, -1) for own in ring]
        self.held: dict[str, RequestState] = {}
        self._dropped_earlier = 0  # by requests that have left
        self._calibrating: tuple[slice, int] | None = None  # this step's rows, and the whole length
        self._calibration: list[Calibration] = []

    @property
    def dropped(self) -> int:
        return self._dropped_earlier + sum(held.dropped for held in self.held.values())

    @property
    def observes(self) -> bool:
        """Whether Python has to see this step's queries."""
        return self.compactor.observes or bool(self._calibrating)

    def forget(self, name: str) -> None:
        if held := self.held.pop(name, None):
            self.compactor.release(held)
            self._dropped_earlier += held.dropped

    @torch.inference_mode()
    def warm_up(self, timetable: Timetable) -> None:
        """One eviction that writes nothing compiles the kernels, and tries a user's policy."""
        compactor, pool = self.compactor, self.compactor.pool
        held, t = compactor.admit(timetable, 0), timetable.next_eviction(0)
        held.since, compactor.pool = max(t - RING, 1), pool._replace(is_dry=True)
        compactor.ring[:, held.row] = 0
        table = self.lengths.new_zeros(1, ceil_div(t + 1, timetable.block))
        compactor.prepare([Scheduled(held, 0, 0, t, 1)], table)
        compactor.release(held)
        compactor.pool, compactor.forgives = pool, True
        for tokens in (1, 2):
            self._record(0, torch.zeros_like(compactor.ring[0, 0, :tokens]))

    def _steps(self, batch: Any, running: Sequence[Running]) -> list[Scheduled]:
        starts, steps, self._calibrating = batch.query_start_loc_cpu.tolist(), [], None
        for place, (name, t, timetable, calibration) in enumerate(running):
            first, end = starts[place : place + 2]
            if calibration:
                self._calibrating = slice(first, end), calibration
                if not t:
                    self._calibration = [Calibration(self._rope) for _ in self.layers]
            if timetable:
                if name not in self.held:
                    self.held[name] = self.compactor.admit(timetable, t)
                steps.append(Scheduled(self.held[name], place, first, t, end - first))
        return steps

    def prepare(self, batch: Any, running: Sequence[Running]) -> Any:
        """Evicts what is due, and returns vLLM's description of the batch without the gaps."""
        logical, steps = batch.block_table_tensor, self._steps(batch, running)
        wanted, device = self.compactor.prepare(steps, logical), self.slots.device
        self.records = self.for_graphs or bool(wanted)
        if self.records:
            self.slots.fill_(-1)
        if wanted:
            rows, slots = uploaded([list(wanted), list(wanted.values())], device)
            self.slots[rows] = slots
        if not self.for_graphs and not any(step.held.dropped for step in steps):
            return batch

        count, block = len(batch.seq_lens), self.compactor.pool.keys.shape[1]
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

    def _record(self, number: int, query: Tensor) -> None:
        """The ring has a paged cache's shape, so a query's halves go in as a key and a value."""
        slots, scales = self.slots[: len(query)], (self._one, self._one)
        ops.reshape_and_cache_flash(
            *query.chunk(2, -1), *self._halves[number], slots, "auto", *scales
        )

    def attended(self, number: int, query: Tensor, is_real: bool) -> None:
        """After that layer's attention. A dummy run is not real."""
        if query.itemsize == 1:  # as a GPU's back ends take it beside an fp8 cache
            query = query.to(self.compactor.ring.dtype) * self.layers[number]._q_scale  # noqa: SLF001
        if self.records:
            self._record(number, query)
            if is_real:
                self.compactor.observe(number, query)
        if is_real and self._calibrating:
            rows, length = self._calibrating
            self._calibration[number].add(query[rows])
            if all(own.count == length for own in self._calibration):
                self.compactor.calibration = self._calibration
