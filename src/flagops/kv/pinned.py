"""Micro-batches' tables at fixed addresses, for a recorded step."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from flagops import ops
from flagops.kv._cache import KVCache
from flagops.kv._ubatch import State, UBatch, state_of, store_and_attend
from flagops.kv.tables.layout import StateName
from flagops.kv.tables.records import Asked, StateTables, Tables
from flagops.runtime.plan import ceil_div, power_of_two

_FEWEST_SLOTS = 256


def _width(cache: KVCache, tables: dict[int, Tables]) -> int:
    """Each width costs a capture."""
    used = max((own.block_tables.shape[-1] for own in tables.values()), default=0)
    return power_of_two(max(used, ceil_div(_FEWEST_SLOTS, cache.block_size)))


def form_of(cache: KVCache, ubatch: UBatch) -> Hashable:
    """Equal for micro-batches that one `Pinned` can serve, in any cache of one model."""
    tables = ubatch._record.tables
    kinds = [(x.key_positions is None, x.window, x.seq_lens.ndim) for x in tables.values()]
    sizes = len(ubatch), len(ubatch._record.runs), _width(cache, tables)
    return sizes, tuple(cache._store.served), tuple(kinds), cache.dtype, cache.block_size


def memory_of(cache: KVCache) -> list[torch.Tensor]:
    """The cache's tensors as ops get them, in one order for all caches of a form."""
    storage = cache._store.storage
    pages = [x for own in storage.shapes for layer in own.views().layers.values() for x in layer]
    return pages + [x for pool in storage.states.values() for x in (pool, pool.mT)]


class Pinned:
    @torch.inference_mode(False)  # it outlives the mode that it was made in
    def __init__(self, cache: KVCache, ubatch: UBatch) -> None:
        width, size = _width(cache, ubatch._record.tables), cache.block_size

        def room(x: Any, columns: int = 0) -> Any:
            if x is None:
                return None
            return x.new_full((*x.shape[:-1], columns), -1) if columns else torch.empty_like(x)

        self._tables = {
            index: Tables(
                room(x.slots), room(x.block_tables, width), room(x.seq_lens), room(x.query_starts),
                room(x.query_positions), room(x.key_positions, width * size), x.window,
            )
            for index, x in ubatch._record.tables.items()
        }  # fmt: skip
        states = ubatch._record.state_tables
        self._state_tables = states and StateTables(*map(room, states))
        self._rooms = _tensors(self._tables, self._state_tables)
        self.queries: dict[int, Asked] = {}
        self._written: set[int | StateName] = set()
        self._blocks = 0  # in the pool of the last fill

    def attend(
        self,
        cache: KVCache,
        layer: int,
        heads: Sequence[Any],
        scale: float,
        soft_cap: float = 0.0,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`UBatch.attend`. Each layer's query needs memory of its own, for `finish`."""
        storage, tables = cache._store.storage, self._tables[cache._store.served[layer]]
        out = heads[0].new_empty(heads[0].shape)
        asked = self.queries[layer] = Asked(heads[0], scale, soft_cap, sinks)
        store_and_attend(ops, storage, layer, tables, out, heads[1:], asked)
        self._written.add(storage.layout.sources[layer])
        return out

    @contextmanager
    def state(self, cache: KVCache, layer: int, name: str) -> Iterator[State]:
        """`UBatch.state`."""
        yield state_of(cache._store.storage, layer, name, self._state_tables)
        self._written.add((layer, name))

    def fill(self, cache: KVCache, ubatch: UBatch) -> None:
        """Before a replay. What earlier ones left in wider tables lies beyond the lengths."""
        for pages in cache._store.storage.shapes:
            pages.views()  # blanks what is due
        if cache.num_blocks < self._blocks:  # but even there, a page past the pool's end raises
            for own in self._tables.values():
                own.block_tables.fill_(-1)
        self._blocks = cache.num_blocks
        given = _tensors(ubatch._record.tables, ubatch._record.state_tables)
        rooms = zip(self._rooms, given, strict=True)
        fitted = [to if x.ndim == 1 else to.narrow(-1, 0, x.shape[-1]) for to, x in rooms]
        torch._foreach_copy_(fitted, given)  # layers may have a hundred tables

    def finish(self, ubatch: UBatch, queries: dict[int, Asked]) -> None:
        """After a replay, with the `queries` that its capture left."""
        record = ubatch._record
        record.written.update(self._written)
        if record.on_attend:
            for layer, asked in queries.items():
                record.on_attend(layer, asked)


def _tensors(tables: dict[int, Tables], states: StateTables | None) -> list[Any]:
    return [x for own in tables.values() for x in own[:-1] if x is not None] + [*(states or ())]
