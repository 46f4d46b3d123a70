"""A micro-batch: its tables for the ops, and attention through them."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from flagops import ops
from flagops.checks import expected
from flagops.errors import ArgumentError
from flagops.kv._storage import Storage
from flagops.kv._store import Store, Tables, UBatchRecord
from flagops.kv.tables.placement import Placement, TokenRun
from flagops.kv.tables.view import matrix, upload


def positions_of(runs: list[TokenRun], device: torch.device) -> torch.Tensor:
    return upload(array("q", itertools.chain.from_iterable(run.positions for run in runs)), device)


def tables_for(
    runs: list[TokenRun], positions: torch.Tensor, placements: list[Placement]
) -> list[Tables]:
    device, tables = positions.device, []
    counts = (len(run.positions) for run in runs)
    starts = upload(array("i", itertools.accumulate(counts, initial=0)), device)
    rising = all(type(run.positions) is range for run in runs)
    seqs = [run.owners[0] for run in runs]
    uploaded: dict[tuple[int, ...], torch.Tensor] = {}  # layers mostly agree in their lengths
    for placement in placements:
        ledger = placement.ledger
        views = [ledger.views[seq] for seq in seqs]
        # Attention only compares positions, so entries' numbers do if they compare alike: in
        # dense views, and without a window wherever there are no holes, as after an eviction.
        width, numbered, causal = 0, True, rising and not ledger.window
        for view in views:
            width = max(width, len(view.blocks))
            numbered &= view.dense or (causal and view.count == len(view.positions))
        lengths, asking, stored = tuple(placement.lengths), None, None
        if not numbered:
            lengths, asking = tuple(len(view.positions) for view in views), positions
            stored = matrix([view.positions for view in views], width * ledger.size, device)
        if lengths not in uploaded:
            uploaded[lengths] = upload(array("i", lengths), device)
        tables.append(
            Tables(
                upload(array("q", placement.slots), device),
                matrix([view.blocks for view in views], width, device),
                uploaded[lengths],
                starts,
                asking,
                stored,
                ledger.window,
            )
        )
    return tables


def store_and_attend(
    calls: Any,  # `flagops.ops`, or what records them
    storage: Storage,
    layer: int,
    tables: Tables,
    out: torch.Tensor,
    heads: Sequence[torch.Tensor],
    scale: float,
    soft_cap: float,
) -> None:
    query, key, value = heads
    slots, blocks, lengths, starts, asking, stored, window = tables
    keys, values, k_scale, v_scale = storage.views().layers[layer]
    calls.reshape_and_cache_flash(key, value, keys, values, slots, storage.format, k_scale, v_scale)
    calls.paged_attention(
        out, query, keys, values, blocks, lengths, starts, scale,
        asking, stored, window, soft_cap, k_scale, v_scale,
    )  # fmt: skip


class UBatch:
    """A micro-batch. `indices` are its tokens' places in the batch."""

    def __init__(self, store: Store, indices: list[int], record: UBatchRecord) -> None:
        self.indices = indices
        self.positions = positions_of(record.runs, store.storage.device)
        self._record = record
        self._store = store

    def __len__(self) -> int:
        return len(self.indices)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None = None,
        soft_cap: float = 0.0,
    ) -> torch.Tensor:
        """Store a layer's keys and values, and attend. All are [tokens, heads, head_size]."""
        record, storage, shape = self._record, self._store.storage, query.shape
        self._store.guard.check("attend")
        if not record.tables:
            raise RuntimeError(
                "attend: this micro-batch is not open: attend after apply(), and before next(),"
                " rollback() or any other change to the cache"
            )
        if record.refusal:
            raise ArgumentError(record.refusal)
        if not 0 <= layer < storage.num_layers:
            raise expected("attend: layer", f"a layer in [0, {storage.num_layers})", layer)
        if len(shape) != 3 or not shape[0] == key.shape[0] == len(self.indices):
            wanted = f"shapes ({len(self.indices)}, heads, {storage.head_size})"
            raise expected("attend: query and key", wanted, (tuple(shape), tuple(key.shape)))
        tables = record.tables[self._store.served[layer]]
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        scale = shape[2] ** -0.5 if scale is None else scale
        calls = record.calls or ops
        store_and_attend(calls, storage, layer, tables, out, (query, key, value), scale, soft_cap)
        record.attended.add(layer)
        if record.on_attend:
            record.on_attend(layer, query, scale, soft_cap)
        return out
