"""A micro-batch: its tables for the ops, and through them attention and the states."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from flagops import ops
from flagops.checks import expected
from flagops.errors import ArgumentError
from flagops.kv._storage import Storage, state_rows
from flagops.kv._store import Store
from flagops.kv.tables.placement import Placement, TokenRun
from flagops.kv.tables.records import Asked, StateTables, Tables, UBatchRecord
from flagops.kv.tables.states import StatePlacement
from flagops.kv.tables.view import matrix, upload


class State(NamedTuple):
    """One of a layer's states, as the `recurrent` ops take it: their arguments, in their order.

    Each run of a sequence's tokens reads one row of `states`, and must write all of another.
    """

    states: torch.Tensor  # [rows, *shape]
    state_indices: torch.Tensor  # [runs] int32: the row to read, which is zeros for a new sequence
    query_starts: torch.Tensor  # [runs + 1] int32: where each run's tokens begin
    has_initial_state: torch.Tensor  # [runs] bool: false for a new sequence
    dst_indices: torch.Tensor  # [runs] int32: the row to write


def positions_of(runs: list[TokenRun], device: torch.device) -> torch.Tensor:
    return upload(array("q", itertools.chain.from_iterable(run.positions for run in runs)), device)


def make_tables(
    record: UBatchRecord, positions: torch.Tensor, storage: Storage, placements: list[Placement]
) -> None:
    runs, device, tables = record.runs, positions.device, {}
    counts = (len(run.positions) for run in runs)
    starts = upload(array("i", itertools.accumulate(counts, initial=0)), device)
    rising = all(type(run.positions) is range for run in runs)
    seqs = [run.owners[0] for run in runs]
    uploaded: dict[tuple[int, ...], torch.Tensor] = {}  # layers mostly agree in their lengths
    for index, placement in enumerate(placements):
        if type(placement) is StatePlacement:
            record.state_tables = _state_tables(placement, starts, storage)
            continue
        if (ledger := placement.ledger).head:
            continue
        own, shape, slots, lengths = [placement], [len(seqs)], placement.slots, placement.lengths
        if storage.by_head:
            shape.append(storage.layout.heads[ledger.layers[0]].number)
            own = placements[index : index + shape[1]]
            slots, lengths = by_token(x.slots for x in own), by_token(x.lengths for x in own)
        views = [x.ledger.views[seq] for seq in seqs for x in own]
        # Attention only compares positions, so entries' numbers do if they compare alike: in
        # dense views, and without a window wherever there are no holes, as after an eviction.
        width, numbered, causal = 0, True, rising and not ledger.window
        for view in views:
            width = max(width, len(view.blocks))
            numbered &= view.dense or (causal and view.count == len(view.positions))
        asking, stored = None, None
        if not numbered:
            lengths, asking = [len(view.positions) for view in views], positions
            stored = matrix([x.positions for x in views], width * ledger.size, device, shape)
        if (key := tuple(lengths)) not in uploaded:
            uploaded[key] = upload(array("i", lengths), device).view(shape)
        tables[index] = Tables(
            upload(array("q", slots), device),
            matrix([view.blocks for view in views], width, device, shape),
            uploaded[key],
            starts,
            asking,
            stored,
            ledger.window,
        )
    record.tables = tables


def by_token(by_head: Iterable[list[int]]) -> list[int]:
    return [number for numbers in zip(*by_head, strict=True) for number in numbers]


def _state_tables(placement: StatePlacement, starts: torch.Tensor, storage: Storage) -> StateTables:
    both = placement.sources, placement.slots
    storage.zero_states(slot for source, slot in zip(*both, strict=True) if source < 0)
    sources, indices = (upload(array("i", state_rows(slots)), storage.device) for slots in both)
    return StateTables(sources, starts, sources.bool(), indices)


def state_of(storage: Storage, layer: int, name: str, tables: StateTables | None) -> State:
    if tables is None or (pool := storage.states.get((layer, name))) is None:
        own = [other for number, other in storage.states if number == layer]
        raise expected("state: name", f"one of the states of layer {layer}, {own}", repr(name))
    return State(pool, *tables)


def store_and_attend(
    calls: Any,  # `flagops.ops`, or what records them
    storage: Storage,
    layer: int,
    tables: Tables,
    out: torch.Tensor,
    new: Sequence[Any],  # keys and values
    asked: Asked,
) -> None:
    (key, value), (query, scale, soft_cap, sinks) = new, asked
    slots, blocks, lengths, starts, asking, stored, window = tables
    source, form = storage.layout.sources[layer], storage.format
    keys, values, k_scale, v_scale = storage.pages[source].views().layers[source]
    if source == layer:
        if storage.by_head:  # each head of each token has a slot
            key, value = (x.reshape(len(slots), 1, -1) for x in new)
        calls.reshape_and_cache_flash(key, value, keys, values, slots, form, k_scale, v_scale)
    calls.paged_attention(
        out, query, keys, values, blocks, lengths, starts, scale,
        asking, stored, window, soft_cap, k_scale, v_scale, None, sinks,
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

    def _check_open(self, call: str) -> None:
        self._store.guard.check(call)
        if not (self._record.tables or self._record.state_tables):
            raise RuntimeError(
                f"{call}: this micro-batch is not open: {call} after apply(), and before next(),"
                " rollback() or any other change to the cache"
            )

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor | None = None,
        value: torch.Tensor | None = None,
        scale: float | None = None,
        soft_cap: float = 0.0,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store a layer's keys and values, and attend. All are [tokens, heads, head_size].

        A layer that reads another's pages stores nothing, so it needs neither. `sinks` has a logit
        for each query head, which joins the softmax and has no value.
        """
        record, storage, shape = self._record, self._store.storage, query.shape
        if self._store.guard.changing or not record.tables:  # a call for each layer adds up
            self._check_open("attend")
        if record.refusal:
            raise ArgumentError(record.refusal)
        if (source := storage.layout.sources.get(layer)) is None:
            count = storage.layout.num_layers
            raise expected("attend: layer", f"a layer in [0, {count}) that has pages", layer)
        tables = record.tables[self._store.served[layer]]
        if source != layer:
            key = query
            if source not in record.written and self._store.open_ubatch is record:
                raise ArgumentError(
                    f"attend: layer {layer} reads layer {source}, which must attend before it"
                )
        elif key is None or value is None:
            raise expected("attend: key and value", f"tensors, as layer {layer} stores them", None)
        if len(shape) != 3 or not shape[0] == key.shape[0] == len(self.indices):
            wanted = f"shapes ({len(self.indices)}, heads, {storage.pages[source].head_size})"
            raise expected("attend: query and key", wanted, (tuple(shape), tuple(key.shape)))
        if storage.by_head and source == layer:  # where the op could not tell
            own = len(key), *storage.layout.heads[layer]
            if (got := (tuple(key.shape), tuple(getattr(value, "shape", ())))) != (own, own):
                raise expected("attend: key and value", f"shape {own}", got)
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        asked = Asked(query, shape[2] ** -0.5 if scale is None else scale, soft_cap, sinks)
        store_and_attend(record.calls or ops, storage, layer, tables, out, (key, value), asked)
        record.written.add(source)
        if record.on_attend:
            record.on_attend(layer, asked)
        return out

    @contextmanager
    def state(self, layer: int, name: str) -> Iterator[State]:
        """Inside this, take one of a layer's states through the micro-batch's tokens."""
        self._check_open("state")
        record = self._record
        state = state_of(self._store.storage, layer, name, record.state_tables)
        record.written.discard((layer, name))
        yield state
        self._check_open("state")
        record.written.add((layer, name))
