"""Carries out requests' timetables in another program's paged cache.

Survivors in the blocks that join a gap move into the window's holes. Keys are already rotated, so
their order in the blocks does not matter. An entry is a place in a table without its gap.

Every shape follows from counts that the host knows, so nothing here waits for a GPU.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops import ops
from flagops.eviction.selection import survivors
from flagops.eviction.settings import Eviction, leaving, policy_of
from flagops.eviction.tokens import TokenPages, Tokens, add_to_totals, uploaded
from flagops.kv import Rope
from flagops.runtime.plan import ceil_div
from flagops.vllm.eviction.timetable import RING, Timetable

_BATCH_BYTES = 128 << 20  # of scores and queries at once: the engine has set none aside for them


class Pool(NamedTuple):
    """All layers' pages, as one cache."""

    keys: Tensor  # [pages, block_size, kv_heads, head_size]
    values: Tensor
    firsts: Tensor  # [layers, 1]: each layer's page of block 0
    step: int  # pages from one block of a layer to the next
    parts: Sequence[range]  # the pages in use; a number between those may overlap a page
    scale: float
    soft_cap: float
    # The fields of `TokenPages` that have a row for each layer. A reload may change them.
    by_layer: Callable[[], dict[str, Tensor]] = dict
    is_dry: bool = False  # nothing is written

    def writable(self, *slots: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each part: its keys and values, and the slots by its own numbers, or -1."""
        block = self.keys.shape[1]
        if self.is_dry:
            slots = tuple(torch.full_like(x, -1) for x in slots)
        for part in self.parts:
            if len(part) == len(self.keys):
                yield self.keys, self.values, *slots
            else:
                own = slice(part.start, part.stop, part.step)
                yield self.keys[own], self.values[own], *(_within(part, block, x) for x in slots)


def _within(pages: range, block: int, slots: Tensor) -> Tensor:
    page = slots // block - pages.start
    is_inside = (page >= 0) & (page % pages.step == 0) & (page < pages.stop - pages.start)
    return torch.where(is_inside, page // pages.step * block + slots % block, -1)


@dataclass
class RequestState:
    """What a worker remembers of a request. Tensors are by token, as of its last pause."""

    timetable: Timetable
    row: int  # of the ring
    since: int  # the first query that has not scored yet
    pause: int
    dropped: int = 0
    order: Tensor | None = None  # [layers, tokens]: each token's entry
    origins: Tensor | None = None  # [layers, tokens]: and its position
    totals: Tensor | None = None  # [layers, tokens, 2], of this rank's heads
    start_keys: Tensor | None = None  # as first written, so that rounding does not add up


class Scheduled(NamedTuple):
    """A request in a batch."""

    held: RequestState
    place: int  # its row of the block table
    first: int  # and its first row of the queries
    t: int
    new: int


class _Job(NamedTuple):
    """Requests that agree in this, and in their settings, are one batch."""

    held: int
    drop: int
    waiting: int
    radius: int
    spared: int


def without_gaps(table: Tensor, heads: Tensor, gaps: Tensor, width: int) -> Tensor:
    """The first `width` blocks that each row holds. `heads` and `gaps` are [rows, 1], in blocks."""
    columns = torch.arange(width, device=table.device)
    return table.gather(1, (columns + (columns >= heads) * gaps).clamp(max=table.shape[1] - 1))


class Compactor:
    pool: Pool  # set once the engine has its cache

    def __init__(
        self,
        ring: Tensor,  # [layers, requests, RING, heads, head_size]: rotated queries
        rope: Rope | None,
        mean_over_ranks: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.ring, self._mean_over_ranks = ring, mean_over_ranks
        self._rope = rope and (rope.inv_freq.to(ring.device), rope.is_neox)
        self._rows = list(reversed(range(ring.shape[1])))
        self._early: list[tuple[slice, Tokens]] = []
        self.forgives = False  # a policy's failure; before the first request, it is to raise
        self.failures = 0
        self.calibration: Sequence[Any] = ()  # each layer's, once there is one

    def admit(self, timetable: Timetable, t: int) -> RequestState:
        """A request whose first `t` tokens are in the cache, with none dropped."""
        return RequestState(timetable, self._rows.pop(), t, timetable.next_pause(0))

    def release(self, held: RequestState) -> None:
        self._rows.append(held.row)

    def prepare(self, steps: Sequence[Scheduled], table: Tensor) -> dict[int, int]:
        """Evicts what is due. Returns the ring's slot for each query that is to be remembered."""
        batches: dict[tuple[Any, _Job], list[Scheduled]] = defaultdict(list)
        for step in steps:
            if job := self._job(step):
                eviction = step.held.timetable.eviction
                # A user's policy may look across rows, so it gets one request at a time.
                kind = eviction if isinstance(eviction.algorithm, str) else step.place
                batches[kind, job].append(step)
        layers, _, _, heads, head_size = self.ring.shape
        for (_, job), due in batches.items():
            size = _BATCH_BYTES // (4 * layers * heads * (job.held + job.waiting * head_size)) or 1
            for start in range(0, len(due), size):
                self._settle(job, due[start : start + size], table)
        self._early = []
        slots: dict[int, int] = {}
        for step in steps:
            slots |= self._expect(step, table)
        return slots

    @property
    def observes(self) -> bool:
        return bool(self._early)

    def observe(self, layer: int, query: Tensor) -> None:
        """After a layer's attention: scores the queries that count but do not fit the ring."""
        for rows, tokens in self._early:
            assert tokens.totals is not None
            one = tokens.of_layer(layer)
            one.queries, one.totals = query[None, rows], tokens.totals[layer : layer + 1]
            add_to_totals(one, 0)
            tokens.totals[layer : layer + 1] = one.totals

    def _job(self, step: Scheduled) -> _Job | None:
        held, _, _, t, new = step
        timetable, waiting = held.timetable, t - held.since
        sums = timetable.sums(held.since)
        if t < held.pause and not (sums and waiting and waiting + new > RING):
            return None
        drop, held.pause = timetable.dropped(t) - held.dropped, timetable.next_pause(t)
        if timetable.only_slides:
            held.dropped += drop
            return None
        waiting = waiting if sums else min(waiting, timetable.window or 0)
        radius = 0 if sums else policy_of(timetable.eviction).traits.prompt_radius
        return _Job(t - held.dropped, drop, waiting, radius, timetable.spared)

    def _expect(self, step: Scheduled, table: Tensor) -> dict[int, int]:
        held, _, first, t, new = step
        timetable, end = held.timetable, t + new
        if not timetable.sums(t):
            wanted = range(max(t, held.pause - (timetable.window or 0)), end)
        elif (wanted := range(max(t, end - RING), end)).start > t:
            tokens = self._tokens([step], table, wanted.start - held.dropped, 0)
            held.totals, held.since = tokens.totals, wanted.start
            self._early.append((slice(first, first + wanted.start - t), tokens))
        return {first + i - t: held.row * RING + i % RING for i in wanted}

    def _tokens(
        self, steps: Sequence[Scheduled], table: Tensor, count: int, waiting: int
    ) -> Tokens:
        """The requests' first `count` tokens. Each request has a row for each layer."""
        pool, timetable, device = self.pool, steps[0].held.timetable, self.ring.device
        layers, block = len(self.ring), timetable.block
        numbers = [(s.place, s.held.row, s.t, s.held.dropped) for s in steps]
        index, row, t, dropped = uploaded(numbers, device).split(1, 1)
        head, width = index.new_full((1, 1), timetable.head // block), ceil_div(count, block)
        blocks = without_gaps(table[index[:, 0]], head, dropped // block, width)
        blocks = (blocks[:, None] * pool.step + pool.firsts).int().flatten(0, 1)
        queries = self.ring[:, row, (t + torch.arange(-waiting, 0, device=device)) % RING]

        ranks = torch.arange(count, device=device)
        order = ranks.repeat(len(steps), layers, 1)
        state = {"order": order, "origins": order + dropped[..., None]}
        if timetable.totals:
            state["totals"] = self.ring.new_zeros((*order.shape, 2), dtype=torch.float32)
        for name, batch in state.items():
            for own, step in zip(batch, steps, strict=True):
                if (known := getattr(step.held, name)) is not None:
                    own[:, : known.shape[1]] = known
        state = {name: batch.flatten(0, 1) for name, batch in state.items()}
        order, origins, totals = state["order"], state["origins"], state.get("totals")
        current = ranks.expand_as(order) if timetable.eviction.rerotate else origins
        positions = blocks.new_full((len(order), width * block), -1)
        positions.scatter_(1, order, current.int())
        pages = TokenPages(
            pool.keys, blocks, positions, order, pool.scale, pool.soft_cap, values=pool.values
        )
        extras: dict[str, Any] = {
            k: torch.cat([x] * len(steps)) for k, x in pool.by_layer().items()
        }
        pages = pages._replace(**extras)
        rows, queries = tuple(range(layers)) * len(steps), queries.transpose(0, 1).flatten(0, 1)
        tokens = Tokens(rows, queries, pages, timetable.eviction, totals, origins, may_wait=False)
        tokens.mean_over_ranks = self._mean_over_ranks
        tokens.calibration = [*self.calibration] * len(steps)
        return tokens

    def _settle(self, job: _Job, steps: Sequence[Scheduled], table: Tensor) -> None:
        tokens = self._tokens(steps, table, job.held, job.waiting)
        timetable, eviction = steps[0].held.timetable, tokens.eviction
        if timetable.totals and job.waiting:
            add_to_totals(tokens, job.radius)
        state = {"order": tokens.pages.order, "origins": tokens.origins, "totals": tokens.totals}
        if job.drop:
            keep = self._survivors(leaving(eviction, job.held - job.drop - job.spared), tokens, job)
            entries = tokens.pages.order.gather(1, keep)
            if eviction.rerotate:
                self._turn([step.held for step in steps], tokens.pages, keep, job.drop)
            state["order"] = self._move(tokens.pages, entries, timetable.head, job)
            state["origins"] = None if tokens.origins is None else tokens.origins.gather(1, keep)
            if tokens.totals is not None:
                state["totals"] = tokens.totals.gather(1, keep[..., None].expand(-1, -1, 2))
        for i, (held, _, _, t, _) in enumerate(steps):
            held.since, held.dropped = t, held.dropped + job.drop
            for name, batch in state.items():
                if batch is not None:  # a copy, or one request would keep a whole batch's alive
                    setattr(held, name, batch.unflatten(0, (len(steps), -1))[i].clone())

    def _survivors(self, eviction: Eviction, tokens: Tokens, job: _Job) -> Tensor:
        try:
            return survivors(eviction, tokens, job.spared)
        except Exception:
            if isinstance(eviction.algorithm, str) or not self.forgives:
                raise
            if not self.failures:  # raising would end the engine, and every other request
                name = type(eviction.algorithm).__name__
                logging.getLogger("flagops").exception(
                    "flagops: the policy %s failed. Whenever it does, the newest tokens stay.", name
                )
            self.failures += 1
        newest = replace(eviction, algorithm="recent", window_size=None, refined_algorithm=None)
        return survivors(newest, tokens, job.spared)

    def _turn(
        self, requests: Sequence[RequestState], pages: TokenPages, keep: Tensor, drop: int
    ) -> None:
        """Older keys turn forward, up against the newest, so that no position has to fall."""
        assert self._rope
        timetable, keys = requests[0].timetable, pages.keys
        slots = pages.slots().gather(1, keep)
        deltas = torch.arange(keep.shape[1], device=keep.device) + drop - keep
        starts = (
            x[:, : timetable.start].unflatten(0, (len(requests), -1)) for x in (slots, deltas)
        )
        for held, own, turns in zip(requests, *starts, strict=True):
            places = own // timetable.block, own % timetable.block
            if held.start_keys is None:
                held.start_keys = keys[places]
            keys[places] = held.start_keys
            turns += held.dropped
        slots.masked_fill_(deltas == 0, -1)
        for part, _, inside in self.pool.writable(slots.flatten()):
            ops.rotary_shift(part, inside, deltas.flatten(), *self._rope)

    def _move(self, pages: TokenPages, entries: Tensor, head: int, job: _Job) -> Tensor:
        """Empties the blocks after the head. Returns the survivors' entries without those."""
        end, block = head + job.drop, pages.keys.shape[1]
        alive = torch.zeros_like(pages.order, dtype=torch.bool).scatter_(1, entries, True)
        moving, holes = alive[:, head:end], ~alive[:, end:]
        # A row has as many of the one as of the other. Its nth mover takes its nth hole.
        targets = end + torch.searchsorted(holes.cumsum(1), moving.cumsum(1))
        targets = targets.clamp(max=job.held - 1)
        sources = torch.arange(head, end, device=entries.device).expand_as(targets)
        source_slots, target_slots = (
            (pages.blocks.gather(1, x // block).long() * block + x % block).masked_fill(~moving, -1)
            for x in (sources, targets)
        )
        for part in self.pool.writable(source_slots.flatten(), target_slots.flatten()):
            ops.copy_slots(*part)
        moved = torch.arange(job.held, device=entries.device).repeat(len(entries), 1)
        moved[:, head:end] = targets
        moved[:, head:] -= job.drop
        return moved.gather(1, entries)
