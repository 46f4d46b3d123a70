"""A `KVCache` layer by layer: what `eviction` and `hf` do to it beyond its public methods."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch

from flagops.kv._cache import KVCache
from flagops.kv._evicting import evict, thin
from flagops.kv.tables.spans import Span
from flagops.kv.tables.view import View


def fork(cache: KVCache) -> KVCache:
    """A cache with the same sequences. The two share their pool, and pages until one changes."""
    other = copy.copy(cache)
    other._store = cache._store.usable("fork").fork()
    return other


class Layers:
    def __init__(self, cache: KVCache) -> None:
        self._store = store = cache._store
        self.windows, self.ropes = store.windows, store.ropes
        self.knows_ropes = store.knows_ropes
        self.layout = store.layout
        # The layers that have pages of their own and no window: eviction leaves the rest alone.
        self.unbounded = [layer for layer in store.layout.heads if not store.windows[layer]]

    def check(self, call: str) -> None:
        """Refuses a cache whose change was interrupted. Not for use in a record's `on_keep`."""
        self._store.usable(call)

    # Looking.

    def next_position(self, seq: int) -> int:
        return self._store.usable("KVCache").next_position(seq)

    def held(self, seq: int, layer: int, call: str = "KVCache") -> View:
        return self._store.ledger(layer, call).view(seq)

    def most_held(self, seq: int) -> int:
        """The tokens of the layer that has most."""
        return max((x.view(seq).count for x in self._store.usable("KVCache").paged), default=0)

    def lowest(self, seq: int) -> int:
        """`seq_pos_min` of the pages alone."""
        return max((x.view(seq).lowest() for x in self._store.usable("KVCache").paged), default=-1)

    def states_follow_cut(self, seq: int, end: int) -> bool:
        """Whether the recurrent states, if any, can do without the positions from `end` on."""
        states = self._store.usable("KVCache").states
        return not states or states.followed(seq, [Span(0, end)]) is not None

    def indices(self, numbers: Iterable[int]) -> torch.Tensor:
        """As int64 on the cache's device."""
        return self._store.storage.indices(numbers)

    # Room.

    def grow(self, added: int, states: bool = False) -> None:
        """Enlarge the pool, or the states'. What is in use is copied; a micro-batch stays open."""
        store = self._store.usable("KVCache")
        store.forks.take_turn(store)
        store.forks.grow(store, added, states)

    def shrink(self, size: int, states: bool = False) -> None:
        """Move the pages in use to a smaller pool, unless a micro-batch is open."""
        store = self._store.usable("KVCache")
        if not any(member.placements for member in (store, *store.forks.others(store))):
            store.forks.shrink(store, size, states)

    # Forks.

    @property
    def lock(self) -> AbstractContextManager[object]:
        """One for a cache and its forks."""
        return self._store.forks.lock

    def has_lost_forks(self) -> bool:
        """Whether pages were freed that way since this was last asked."""
        forks = self._store.usable("KVCache").forks
        lost, forks.has_freed = forks.has_freed, False
        return lost

    # Sliding windows.

    @contextmanager
    def windows_paused(self, paused: bool) -> Iterator[None]:
        """While paused, no token expires, nor the last state: the newest can be taken back."""
        try:
            self._store.paused = paused
            yield
        finally:
            self._store.paused = False

    def expire(self, seq: int) -> None:
        """Make up for a pause."""
        self._store.usable("KVCache").settle()
        with self._store.guard:
            for ledger in self._store.ledgers:
                if ledger.window and seq in ledger.views:
                    ledger.expire(seq)

    # Changing single layers. Each call closes the open micro-batch.

    def split(self) -> None:
        """Give each layer state of its own."""
        self._store.split()

    def evict(self, seq: int, entries: Mapping[int, list[int]]) -> None:
        """Evict these entries from these layers, and pack the rest."""
        self._store.split()
        evict(self._store, seq, {self._store.ledger(layer): x for layer, x in entries.items()})

    def heads(self, seq: int, layer: int) -> list[View]:
        """A layer's one view, or that of each head."""
        return [ledger.view(seq) for ledger in self._store.ledgers_of(layer)]

    @property
    def by_head(self) -> bool:
        return self._store.storage.by_head

    def split_heads(self) -> None:
        self._store.split_heads()

    def thin(self, seq: int, gone: Mapping[tuple[int, int], list[int]], call: str) -> None:
        """Evict entries by layer and head."""
        thin(self._store, seq, gone, call)

    def keep_per_head(self, seq: int, layer: int, entries: torch.Tensor) -> View:
        """Keep [tokens, heads] entries, oldest first. A slot takes its first head's position."""
        store, storage = self._store, self._store.storage
        store.split()
        store.shift()
        ledger, size = store.ledger(layer), storage.size
        view, pages = ledger.view(seq).copy(), -(-len(entries) // size)
        blocks = [block for block in view.blocks if not ledger.pool.is_shared(block)][:pages]
        blocks += ledger.pool.spare(pages - len(blocks), "evict")
        slots = storage.indices(view.blocks)[entries // size] * size + entries % size
        view.evicted, first = True, entries[:, 0].tolist()
        view = view.edited([view.positions[entry] for entry in first], blocks, first)
        data = storage.pages[layer].gather([layer], slots)
        with store.guard:
            storage.pages[layer].scatter([layer], view.slots(range(view.count)), data)
            ledger.put({seq: view})
        return view

    def renumber(self, seq: int, layer: int) -> None:
        """Move one layer's tokens to positions 0, 1, 2 and so on. Their keys turn lazily."""
        self._store.split()
        ledger = self._store.ledger(layer, "renumber")
        view = ledger.view(seq)
        positions = [-1] * len(view.positions)
        for position, entry in enumerate(view.order()):
            positions[entry] = position
        edit = ledger.repositioned(seq, positions, "renumber", {})
        edit.views[seq].next, edit.views[seq].grouped = view.count, 0
        self._store.enter([edit], "renumber")
