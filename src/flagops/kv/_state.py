"""The plans that `init_batch`, `init_update` and `init_full` return, and the decode loop."""

from __future__ import annotations

import enum
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from flagops import ops
from flagops._errors import expected
from flagops.kv._batch import Batch, fits, rehearse, runs_of, split_batch
from flagops.kv._ledger import CacheFullError
from flagops.kv._packing import defragmented
from flagops.kv._placement import Placement, Run
from flagops.kv._storage import upload
from flagops.kv._view import HOLE

if TYPE_CHECKING:
    from flagops.kv._cache import KVCache


class Status(enum.IntEnum):
    SUCCESS = 0
    NO_UPDATE = 1
    FAILED_PREPARE = 2
    FAILED_COMPUTE = 3


class AbortedError(RuntimeError):
    """`decode` was told to stop. The micro-batches that had finished stay in the cache."""


class Tables(NamedTuple):
    """One ledger's arguments for the ops. Each run of the micro-batch is one sequence there."""

    slots: torch.Tensor
    block_tables: torch.Tensor
    seq_lens: torch.Tensor
    query_starts: torch.Tensor
    query_positions: torch.Tensor | None
    key_positions: torch.Tensor | None
    window: int


def matrix(rows: Sequence[array[int]], width: int, device: torch.device) -> torch.Tensor:
    flat = array("i")
    for row in rows:
        flat += row
        flat += HOLE * (width - len(row))
    return upload(flat, device).view(len(rows), width)


class UBatch:
    """A micro-batch. `indices` are its tokens' places in the batch."""

    def __init__(self, cache: KVCache, indices: list[int], runs: list[Run]) -> None:
        self.indices = indices
        self._cache = cache
        self._tables: list[Tables] = []  # one for each ledger, while the micro-batch is open
        self._attended: set[int] = set()  # layers
        # For eviction: it sees each layer's queries, and acts once the micro-batch is final.
        self._on_attend: Callable[[int, torch.Tensor, float, float], None] | None = None
        self._on_keep: Callable[[], None] | None = None
        self._unfinished: Callable[[], set[int]] = set  # sequences with later tokens in the batch
        self._take(runs)

    def _take(self, runs: list[Run]) -> None:
        self._runs = runs
        positions = array("q", itertools.chain.from_iterable(run.positions for run in runs))
        self.positions = upload(positions, self._cache.device)

    def __len__(self) -> int:
        return len(self.indices)

    def _upload(self, placements: list[Placement]) -> None:
        device, tables = self._cache.device, []
        counts = (len(run.positions) for run in self._runs)
        starts = upload(array("i", itertools.accumulate(counts, initial=0)), device)
        rising = all(type(run.positions) is range for run in self._runs)
        seqs = [run.owners[0] for run in self._runs]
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
                lengths, asking = tuple(len(view.positions) for view in views), self.positions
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
        self._tables = tables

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
        cache, shape = self._cache, query.shape
        if not self._tables:
            raise RuntimeError(
                "attend: this micro-batch is not open: attend after apply(), and before next(),"
                " rollback() or any other change to the cache"
            )
        if not 0 <= layer < cache.num_layers:
            raise expected("attend: layer", f"a layer in [0, {cache.num_layers})", layer)
        if len(shape) != 3 or not shape[0] == key.shape[0] == len(self.indices):
            wanted = f"shapes ({len(self.indices)}, heads, {cache.head_size})"
            raise expected("attend: query and key", wanted, (tuple(shape), tuple(key.shape)))
        slots, blocks, lengths, starts, asking, stored, window = self._tables[cache._served[layer]]
        storage = cache._storage
        keys, values, k_scale, v_scale = storage.layers[layer]
        ops.reshape_and_cache_flash(
            key, value, keys, values, slots, storage.format, k_scale, v_scale
        )
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        scale = shape[2] ** -0.5 if scale is None else scale
        ops.paged_attention(
            out, query, keys, values, blocks, lengths, starts, scale,
            asking, stored, window, soft_cap, k_scale, v_scale,
        )  # fmt: skip
        self._attended.add(layer)
        if self._on_attend:
            self._on_attend(layer, query, scale, soft_cap)
        return out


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
    def __init__(self, cache: KVCache, optimize: bool) -> None:
        self._cache, self._optimize = cache, optimize
        due = any(
            ledger.shifts or (defragmented(ledger)[1] if optimize else cache._is_due(ledger))
            for ledger in cache._ledgers
        )
        self.status = Status.SUCCESS if due else Status.NO_UPDATE

    def apply(self) -> None:
        if self.status != Status.NO_UPDATE:
            self.status = Status.FAILED_COMPUTE
            self._cache.defrag() if self._optimize else self._cache.update()
            self.status = Status.SUCCESS


class FullState(BatchState):
    """The largest tables there can be, all holes: attention stores nothing and returns zeros."""

    status = Status.SUCCESS

    def __init__(self, cache: KVCache, n_ubatch: int) -> None:
        capacity, device = cache.num_blocks * cache.block_size, cache.device
        tokens = min(n_ubatch, capacity)
        runs = [Run((0,), range(capacity - tokens, capacity))]
        self._ubatch = UBatch(cache, list(range(tokens)), runs)
        tables = Tables(
            upload(array("q", [-1] * tokens), device),
            matrix([HOLE], cache.num_blocks, device),
            upload(array("i", [capacity]), device),
            upload(array("i", [0, tokens]), device),
            self._ubatch.positions,
            matrix([HOLE], capacity, device),
            0,
        )
        self._ubatch._tables = [tables] * cache.num_layers

    @property
    def ubatch(self) -> UBatch:
        return self._ubatch


class TokensState(BatchState):
    def __init__(self, cache: KVCache, batch: Batch, ubatches: list[list[int]], room: bool) -> None:
        self.status = Status.SUCCESS if room else Status.FAILED_PREPARE
        self._cache, self._batch, self._ubatches = cache, batch, ubatches
        self._done = 0
        self._ubatch: UBatch | None = None
        self._applied = False

    def _runs(self) -> list[Run]:
        # Found anew for each micro-batch, since its sequences may be shifted between two of them.
        indices = self._ubatches[self._done]
        return runs_of(self._batch, indices, self._cache._ledgers, "apply", self._done > 0)

    @property
    def ubatch(self) -> UBatch:
        if self.status == Status.FAILED_PREPARE or self._done == len(self._ubatches):
            return super().ubatch
        if self._ubatch is None:
            self._ubatch = UBatch(self._cache, self._ubatches[self._done], self._runs())
            owners, later = self._batch._owners, self._ubatches[self._done + 1 :]
            self._ubatch._unfinished = lambda: {s for x in later for i in x for s in owners[i]}
        return self._ubatch

    def apply(self) -> None:
        cache = self._cache
        if self.status == Status.FAILED_PREPARE:
            raise CacheFullError(
                f"apply: the KV cache is full: {cache.free_blocks} of {cache.num_blocks} blocks are"
                f" free, too few for {len(self._batch)} tokens; see the state's status first"
            )
        if self._applied or self._done == len(self._ubatches):
            raise RuntimeError("apply: this micro-batch has been applied already")
        cache._settle()
        if self._ubatch is not None:
            self._ubatch._take(self._runs())
        ubatch = self.ubatch
        self.status = Status.FAILED_COMPUTE
        cache._open(ubatch._runs, "apply", ubatch._upload)
        cache._ubatch, self._applied, self.status = ubatch, True, Status.SUCCESS

    def next(self) -> bool:
        if self.status == Status.FAILED_PREPARE or self._done == len(self._ubatches):
            return False
        if not self._applied:
            raise RuntimeError("next: the current micro-batch is not applied; call apply() first")
        if self._cache._ubatch is self._ubatch:
            self._cache._settle()
        self._done, self._ubatch, self._applied = self._done + 1, None, False
        return self._done < len(self._ubatches)

    def rollback(self) -> None:
        if self._applied:
            if self._cache._ubatch is not self._ubatch:
                raise RuntimeError("rollback: the cache has been changed since apply()")
            self._cache._settle(keep=False)
            self._applied, self.status = False, Status.FAILED_COMPUTE


def _make_room(cache: KVCache, batch: Batch, ubatches: list[list[int]]) -> list[list[int]]:
    """Defragment and halve on paper first, so that a batch which cannot fit changes nothing."""
    ledgers = cache._ledgers
    roomy = fits(batch, ubatches, ledgers, "decode")
    if roomy and not any(map(cache._is_due, ledgers)):
        return ubatches
    scratch = [ledger.copy() for ledger in ledgers]
    for ledger in scratch:
        defragmented(ledger)[0].enter()
    try:
        fitted = rehearse(batch, ubatches, scratch, "decode", halve=True)
    except CacheFullError:
        if roomy:
            return ubatches
        raise
    cache.defrag()
    return fitted


def decode(
    cache: KVCache,
    batch: Batch,
    compute: Callable[[UBatch], torch.Tensor | None],
    n_ubatch: int,
    split: str,
    abort: Callable[[], bool] | None,
) -> torch.Tensor | None:
    ubatches = _make_room(cache, batch, split_batch(batch, n_ubatch, split, "decode"))
    state = TokensState(cache, batch, ubatches, room=True)
    outputs: list[torch.Tensor] = []
    for number, indices in enumerate(ubatches):
        try:
            state.apply()
            output = compute(state.ubatch)
            if abort and abort():
                raise AbortedError(f"decode: aborted after {number} whole micro-batches")
            if 0 < len(attended := state.ubatch._attended) < cache.num_layers:
                wanted = f"attend in all {cache.num_layers} layers"
                raise expected("decode: compute", wanted, f"only {sorted(attended)}")
            if output is not None:
                if not isinstance(output, torch.Tensor) or output.shape[:1] != (len(indices),):
                    got = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output)
                    raise expected("decode: compute", f"None or {len(indices)} rows", got)
                outputs.append(output)
            if len(outputs) not in (0, number + 1):
                raise expected("decode: compute", "a tensor each time, or never", "both")
        except BaseException:
            if cache._ubatch is state._ubatch:
                state.rollback()
            raise
        state.next()
    if not outputs:
        return None
    result = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    if split == "simple":
        return result
    order = torch.tensor([index for indices in ubatches for index in indices])
    return result[order.argsort().to(result.device)]
