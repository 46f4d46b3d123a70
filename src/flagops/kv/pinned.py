"""Micro-batches' tables at fixed addresses, for a recorded step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from flagops import ops
from flagops.kv._cache import KVCache
from flagops.kv._store import Tables
from flagops.kv._ubatch import UBatch, store_and_attend
from flagops.runtime.plan import ceil_div, power_of_two

_FEWEST_SLOTS = 256


def _width(cache: KVCache, tables: list[Tables]) -> int:
    """Each width costs a capture."""
    used = max(own.block_tables.shape[1] for own in tables)
    return power_of_two(max(used, ceil_div(_FEWEST_SLOTS, cache.block_size)))


def form_of(cache: KVCache, ubatch: UBatch) -> Hashable:
    """Equal for micro-batches that one `Pinned` can serve, in the same memory."""
    tables = ubatch._record.tables
    kinds = [(own.key_positions is None, own.window) for own in tables]
    sizes = len(ubatch), tables[0].seq_lens.shape[0], _width(cache, tables)
    return sizes, tuple(cache._store.served), tuple(kinds)


class Pinned:
    @torch.inference_mode(False)  # it outlives the mode that it was made in
    def __init__(self, cache: KVCache, ubatch: UBatch) -> None:
        width, size = _width(cache, ubatch._record.tables), cache.block_size

        def room(x: Any, columns: int = 0) -> Any:
            if x is None:
                return None
            return x.new_full((len(x), columns), -1) if columns else torch.empty_like(x)

        self._tables = [
            Tables(
                room(x.slots), room(x.block_tables, width), room(x.seq_lens), room(x.query_starts),
                room(x.query_positions), room(x.key_positions, width * size), x.window,
            )
            for x in ubatch._record.tables
        ]  # fmt: skip
        self._rooms: list[Any] = [x for own in self._tables for x in own[:-1] if x is not None]
        self._queries: dict[int, tuple[torch.Tensor, float]] = {}

    def attend(
        self, cache: KVCache, layer: int, heads: Sequence[torch.Tensor], scale: float
    ) -> torch.Tensor:
        """`UBatch.attend`. Each layer's query needs memory of its own, for `finish`."""
        tables, out = self._tables[cache._store.served[layer]], heads[0].new_empty(heads[0].shape)
        store_and_attend(ops, cache._store.storage, layer, tables, out, heads, scale, 0.0)
        self._queries[layer] = heads[0], scale
        return out

    def fill(self, cache: KVCache, ubatch: UBatch) -> None:
        """Before a replay. What earlier ones left in wider tables lies beyond the lengths."""
        cache._store.storage.views()  # blanks what is due
        given = [x for own in ubatch._record.tables for x in own[:-1] if x is not None]
        rooms = zip(self._rooms, given, strict=True)
        fitted = [to if x.ndim == 1 else to.narrow(1, 0, x.shape[1]) for to, x in rooms]
        torch._foreach_copy_(fitted, given)  # layers may have a hundred tables

    def finish(self, ubatch: UBatch) -> None:
        """After a replay."""
        record = ubatch._record
        record.attended.update(self._queries)
        if record.on_attend:
            for layer, (query, scale) in self._queries.items():
                record.on_attend(layer, query, scale, 0.0)
