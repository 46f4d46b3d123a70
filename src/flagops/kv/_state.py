"""The plans that `init_batch`, `init_update` and `init_full` return, and the decode loop."""

from __future__ import annotations

import enum
import functools
import math
from array import array
from collections.abc import Callable

import torch

from flagops.checks import expected
from flagops.errors import CacheFullError, FlagopsError
from flagops.kv._batch import Batch, fits, rehearse, runs_of
from flagops.kv._storage import state_rows
from flagops.kv._store import Store
from flagops.kv._ubatch import UBatch, make_tables, positions_of
from flagops.kv.tables.ledger import copies
from flagops.kv.tables.packing import defragmented
from flagops.kv.tables.placement import TokenRun
from flagops.kv.tables.records import StateTables, Tables, UBatchRecord
from flagops.kv.tables.view import upload


class Status(enum.IntEnum):
    SUCCESS = 0
    NO_UPDATE = 1
    FAILED_PREPARE = 2
    FAILED_COMPUTE = 3


class AbortedError(FlagopsError, RuntimeError):
    """`decode` was told to stop. The micro-batches that had finished stay in the cache."""


class BatchState:
    """A plan. Nothing changes until `apply`."""

    status: Status

    @property
    def ubatch(self) -> UBatch:
        """The current micro-batch."""
        raise RuntimeError(f"ubatch: this state has none; its status is {self.status.name}")

    def apply(self) -> None:
        """Give the current micro-batch its slots, or run the update."""

    def next(self) -> bool:
        """Keep the current micro-batch and move on. False if it was the last."""
        return False

    def rollback(self) -> None:
        """Take the current micro-batch back out of the cache."""


class UpdateState(BatchState):
    def __init__(self, store: Store, optimize: bool) -> None:
        self._store, self._optimize = store, optimize
        due = any(
            ledger.shifts or (defragmented(ledger)[1] if optimize else store.is_due(ledger))
            for ledger in store.paged
        )
        self.status = Status.SUCCESS if due else Status.NO_UPDATE

    def apply(self) -> None:
        self._store.guard.check("apply")
        if self.status != Status.NO_UPDATE:
            self.status = Status.FAILED_COMPUTE
            self._store.tidy(always=self._optimize)
            self.status = Status.SUCCESS


class FullState(BatchState):
    """The largest tables there can be, all holes: attention stores nothing and returns zeros.

    States start from zeros, and go to a row that no sequence has.
    """

    status = Status.SUCCESS

    def __init__(self, store: Store, n_ubatch: int) -> None:
        storage = store.storage
        capacity, device = storage.num_blocks * storage.size, storage.device
        tokens = min(n_ubatch, capacity)
        runs = [TokenRun((0,), range(capacity - tokens, capacity))]
        self._ubatch = UBatch(store, list(range(tokens)), UBatchRecord(runs))
        starts = upload(array("i", [0, tokens]), device)

        def tables(*heads: int) -> Tables:
            def full(value: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
                return torch.full(shape, value, dtype=dtype, device=device)

            slots = full(-1, tokens * math.prod(heads), dtype=torch.int64)
            blocks, stored = (full(-1, 1, *heads, x) for x in (storage.num_blocks, capacity))
            return Tables(slots, blocks, full(capacity, 1, *heads), starts, positions, stored, 0)

        positions, made = self._ubatch.positions, functools.cache(tables)
        self._ubatch._record.tables = {
            store.served[layer]: made(heads.number) if storage.by_head else made()
            for layer, heads in store.layout.heads.items()
        }
        zeros, spare = upload(array("i", state_rows([-1, storage.num_states])), device).split(1)
        states = StateTables(zeros, starts, zeros.bool(), spare)
        self._ubatch._record.state_tables = states

    @property
    def ubatch(self) -> UBatch:
        return self._ubatch


def _owners(batch: Batch, ubatches: list[list[int]]) -> set[int]:
    return {seq for indices in ubatches for index in indices for seq in batch.owners[index]}


class TokensState(BatchState):
    def __init__(self, store: Store, batch: Batch, ubatches: list[list[int]], room: bool) -> None:
        self.status = Status.SUCCESS if room else Status.FAILED_PREPARE
        self._store, self._batch, self._ubatches = store, batch, ubatches
        self._done = 0
        self._ubatch: UBatch | None = None

    @property
    def _applied(self) -> bool:
        return self._ubatch is not None and self._ubatch._record.applied

    def _runs(self) -> list[TokenRun]:
        # Found anew for each micro-batch, since its sequences may be shifted between two of them.
        indices = self._ubatches[self._done]
        ledgers = self._store.usable("ubatch").ledgers
        return runs_of(self._batch, indices, ledgers, "apply", self._done > 0)

    @property
    def ubatch(self) -> UBatch:
        if self.status == Status.FAILED_PREPARE or self._done == len(self._ubatches):
            return super().ubatch
        if self._ubatch is None:
            later = functools.partial(_owners, self._batch, self._ubatches[self._done + 1 :])
            record = UBatchRecord(self._runs(), later)
            self._ubatch = UBatch(self._store, self._ubatches[self._done], record)
        return self._ubatch

    def apply(self) -> None:
        store = self._store.usable("apply")
        if self.status == Status.FAILED_PREPARE:
            free = f"{store.free_blocks} of {store.storage.num_blocks} blocks"
            if states := store.states:
                free += f" and {states.pool.free} of {len(states.pool)} states"
            raise CacheFullError(
                f"apply: the KV cache is full: {free} are free, too few for"
                f" {len(self._batch.owners)} tokens; see the state's status first"
            )
        if self._applied or self._done == len(self._ubatches):
            raise RuntimeError("apply: this micro-batch has been applied already")
        store.settle()
        if self._ubatch is not None:
            runs = self._ubatch._record.runs = self._runs()
            self._ubatch.positions = positions_of(runs, store.storage.device)
        record, positions = self.ubatch._record, self.ubatch.positions
        self.status = Status.FAILED_COMPUTE
        try:
            store.open(
                record, "apply", functools.partial(make_tables, record, positions, store.storage)
            )
            self.status = Status.SUCCESS
        except BaseException:
            store.take_back(record)
            raise

    @property
    def is_open(self) -> bool:
        return self._ubatch is not None and self._store.open_ubatch is self._ubatch._record

    def check_attended(self, name: str) -> None:
        """A micro-batch that attends in no layer only takes its slots."""
        layout, written = self._store.layout, self.ubatch._record.written
        if 0 < len(written) < len(layout.parts):
            wanted = f"attend in all {len(layout.heads)} layers"
            if layout.states:
                missing = [part for part in layout.parts if part not in written]
                raise expected(name, f"{wanted} with pages, and all states", f"none for {missing}")
            raise expected(name, wanted, f"only {[i for i in layout.heads if i in written]}")

    def next(self) -> bool:
        self._store.guard.check("next")
        if self.status == Status.FAILED_PREPARE or self._done == len(self._ubatches):
            return False
        if not self._applied:
            raise RuntimeError("next: the current micro-batch is not applied; call apply() first")
        if self.is_open:
            self.check_attended("next: the micro-batch")
            self._store.settle(meant=True)
        self._done, self._ubatch = self._done + 1, None
        return self._done < len(self._ubatches)

    def rollback(self) -> None:
        # Handlers call this, so for an interrupted cache it must not hide their exception.
        if self._applied and not self._store.guard.changing:
            if not self.is_open:
                raise RuntimeError("rollback: the cache has been changed since apply()")
            self.status = Status.FAILED_COMPUTE
            self._store.settle(keep=False)


def _make_room(store: Store, batch: Batch, ubatches: list[list[int]]) -> list[list[int]]:
    """Defragment and halve on paper first, so that a batch which cannot fit changes nothing."""
    ledgers = store.ledgers
    roomy = fits(batch, ubatches, ledgers, "decode")
    if roomy and not any(map(store.is_due, ledgers)):
        return ubatches
    scratch = copies(ledgers)
    for ledger in scratch:
        defragmented(ledger)[0].enter()
    try:
        fitted = rehearse(batch, ubatches, scratch, "decode", halve=True)
    except CacheFullError:
        if roomy:
            return ubatches
        raise
    store.tidy(always=True)
    return fitted


def decode(
    store: Store,
    batch: Batch,
    ubatches: list[list[int]],
    compute: Callable[[UBatch], torch.Tensor | None],
    abort: Callable[[], bool] | None,
) -> torch.Tensor | None:
    """The rows come in the order of `ubatches`, which halving keeps."""
    ubatches = _make_room(store, batch, ubatches)
    state = TokensState(store, batch, ubatches, room=True)
    outputs: list[torch.Tensor] = []
    for number, indices in enumerate(ubatches):
        try:
            state.apply()
            output = compute(state.ubatch)
            if abort and abort():
                raise AbortedError(f"decode: aborted after {number} whole micro-batches")
            state.check_attended("decode: compute")
            if output is not None:
                if not isinstance(output, torch.Tensor) or output.shape[:1] != (len(indices),):
                    got = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output)
                    raise expected("decode: compute", f"None or {len(indices)} rows", got)
                outputs.append(output)
            if len(outputs) not in (0, number + 1):
                raise expected("decode: compute", "a tensor each time, or never", "both")
            state.next()
        except BaseException:
            if state.is_open:
                state.rollback()
            raise
    if not outputs:
        return None
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
