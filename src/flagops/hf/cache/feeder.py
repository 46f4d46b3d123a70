"""Adding a model's input to the rows, a chunk at a time, as one step that can be taken back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from flagops.checks import expected
from flagops.errors import ArgumentError, CacheFullError, FlagopsError, UnsupportedError
from flagops.eviction import KVzip
from flagops.eviction.driver import EvictionDriver
from flagops.eviction.settings import policy_of
from flagops.hf import models
from flagops.hf.cache.calibrating import Run
from flagops.hf.cache.rows import BACKUP, SCRATCH, RowCounts, Rows
from flagops.hf.cache.turn import Turn
from flagops.hf.cache.zipping import Zipper
from flagops.hf.fingerprint.following import Fingerprinter
from flagops.hf.fingerprint.rows import check_rows, mark_rows
from flagops.hf.options import Options
from flagops.kv import BatchState, UBatch
from flagops.kv.tables.records import Asked

_T = TypeVar("_T")


@dataclass
class _Undo:
    """How to take back the step in progress."""

    state: BatchState | None = None  # its open micro-batch
    backed_up: bool = False  # it does more than one micro-batch can undo
    lasting: bool = False  # it began with a shift or a grouping, which no backup covers
    columns: int = 0
    rows: tuple[RowCounts, ...] = ()
    floors: dict[int, int] = field(default_factory=dict)  # of the rows about to be evicted from


class Feeder:
    def __init__(self, model: Any, options: Options) -> None:
        self.batch = batch = Rows(model, options)
        eviction = options.eviction
        self.policy = policy = policy_of(eviction) if eviction else None
        self.watcher: EvictionDriver | None = None
        self.zipper: Zipper | None = None
        if eviction and isinstance(policy, KVzip):
            self.zipper = Zipper(model, eviction, policy)
        elif eviction:
            reason = policy_of(eviction).why_rope_is_needed
            if reason and (odd := models.traits(model.base_model).unshiftable):
                raise UnsupportedError(f"{reason}, but this model has {odd}")
            self.watcher = EvictionDriver(batch.kv, eviction, batch.context)
        # What generate() feeds a finished row must not push out its tokens, or fill its context.
        # Nor could a recurrent state give it back.
        overflows = options.overflow != "error"
        bounded = eviction or options.context or overflows or batch.window
        self.skips_filler = bool(bounded) or batch.has_states
        self.own_eviction = False  # it was given to the cache, and not taken from the model
        self.is_private = False  # generate() made it, and will not return it
        self.turn = Turn()
        self.progress: Callable[[int, int], None] | None = None  # of a prompt: done, total
        self._undo: _Undo | None = None

    def fork(self) -> Feeder:
        if self._undo:
            raise UnsupportedError("fork: a call of the model is still using this cache")
        other, batch = copy.copy(self), self.batch.fork()
        other.batch, other.turn = batch, Turn()
        if self.watcher:
            other.watcher = EvictionDriver(batch.kv, self.watcher.eviction, batch.context)
        return other

    def begin_turn(self, config: Any, mask: torch.Tensor | None) -> None:
        """Called by generate(), with its generation config and its prompt's mask."""
        self.batch.guard.check("generate")
        self.turn, self.batch.drafting = Turn.of(config, mask, self.skips_filler), False
        with self.batch.layers.lock:
            self._leave_beams()
        if config.is_assistant:
            self.allow_drafts()

    def _leave_beams(self) -> None:
        """Goes back to before a search's reply, which generate() then feeds as it was given."""
        batch = self.batch
        if not (searched := batch.searched()):
            return
        columns, beams, rows = searched
        if not self.policy and rows == len(batch.rows) and not any(x.floor for x in batch.rows):
            with suppress(UnsupportedError):  # a window has passed it
                batch.crop(columns - 1)
                return batch.select(range(0, rows, beams))
        batch.clear()

    def allow_drafts(self) -> None:
        if self.batch.grouping:
            raise UnsupportedError(
                "assisted and prompt-lookup decoding are not supported with overflow "
                "'self-extend': a draft cannot be taken back once it is grouped"
            )
        if self.policy:
            raise UnsupportedError(
                "assisted and prompt-lookup decoding are not supported with eviction: a rejected "
                "draft would have scored and evicted tokens"
            )
        if self.batch.has_states:
            raise UnsupportedError(
                "assisted and prompt-lookup decoding are not supported with recurrent layers: "
                "their states cannot give a rejected draft back"
            )
        self.batch.drafting = True

    def step(self, work: Callable[[], _T]) -> _T:
        """All that `work` does, nested steps included, is kept or taken back as one.

        Where neither is finished, the cache is left torn.
        """
        with self.batch.layers.lock:
            if self._undo:
                return work()
            result = self._step(work)
            self.batch.trim()
            return result

    def _step(self, work: Callable[[], _T]) -> _T:
        batch = self.batch
        batch.guard.check("forward")
        batch.layers.check("forward")
        rows, undo = list(batch.rows), _Undo()
        try:
            try:
                self._undo = undo
                result = work()
            except BaseException as error:
                # An error may leave a shift behind, as documented. An interrupt must not.
                if isinstance(error, Exception) or not undo.lasting:
                    with suppress(FlagopsError):  # the `KVCache` is torn itself
                        self._take_back(undo, rows)
                raise
            self._commit()
            for row in range(len(undo.rows) if undo.backed_up else 0):
                batch.kv.seq_rm(BACKUP + row)
            self._undo = None
            return result
        finally:
            if self._undo:
                batch.guard.changing, self._undo = 1, None

    def _take_back(self, undo: _Undo, rows: list[RowCounts]) -> None:
        batch = self.batch
        if undo.state:
            undo.state.rollback()
        if undo.backed_up:
            batch.kv.seq_rm(SCRATCH)
            batch.replace(list(undo.rows), BACKUP)
        if undo.backed_up or undo.state:
            batch.columns, batch.rows = undo.columns, list(undo.rows)
        if not batch.columns:
            batch.rows = rows
        self._undo = None

    def _remember(self, back_up: bool) -> _Undo:
        """Marks the point that a failure returns to, unless there is a backup already."""
        batch = self.batch
        undo = self._undo
        assert undo
        if not undo.backed_up:
            undo.columns, undo.rows = batch.columns, tuple(batch.rows)
            if back_up:
                with batch.guard:
                    for row in range(len(batch.rows)):
                        batch.kv.seq_cp(row, BACKUP + row)
                    undo.backed_up = True
        return undo

    def _commit(self) -> None:
        batch = self.batch
        assert self._undo
        state, self._undo.state = self._undo.state, None
        if state:
            # A ledger frees what its window has passed as it commits. A crop may need that again,
            # and so may a mask that hides an end token.
            with batch.layers.windows_paused(batch.drafting or bool(self.turn.ending)):
                state.next()
            while self._undo.floors:
                batch.passed(*self._undo.floors.popitem())

    @contextmanager
    def _evicting(self, ubatch: UBatch, counts: dict[int, int], more: list[int]) -> Iterator[None]:
        """Scores the chunk that is computed inside. `_commit` then evicts."""
        batch = self.batch
        if not (watcher := self.watcher):
            yield
            return
        with watcher.deciding(ubatch, more) as decisions:
            yield
        batch.with_room(lambda: watcher.schedule(ubatch, decisions))
        assert self._undo
        for decision in decisions:
            row = decision.seq
            if (intact := decision.intact()) is not None:
                # Only the newest tokens that no layer or head has lost can still be cropped.
                floor = batch.rows[row].seen + counts[row] - intact
                self._undo.floors[row] = max(floor, self._undo.floors.get(row, 0))

    def check_model(self, decoder: Any, fingerprinter: Fingerprinter) -> None:
        rows = range(len(self.batch.rows))
        if self.turn.beams == 1 and self.batch.searched():
            raise UnsupportedError(
                "this PagedCache holds the last beams of a search, which need not be its answer;"
                " give it to generate() with the whole conversation, or reset() it"
            )
        if (layout := models.layout(decoder)) != self.batch.layout:
            raise ArgumentError(
                f"this PagedCache was made for another model: it has {self.batch.layout}, "
                f"and the model has {layout}"
            )
        check_rows(self.batch.layers, rows, fingerprinter)

    def mark(self, fingerprinter: Fingerprinter) -> None:
        """Notes which model has added to the rows."""
        if not self.is_private:
            mark_rows(self.batch.layers, range(len(self.batch.rows)), fingerprinter.fingerprint)

    def fit_rows(self, count: int) -> list[int]:
        """Gives the cache `count` rows. Rows known to have one history get the same label."""
        batch = self.batch
        held = len(batch.rows)
        if not batch.columns:
            batch.rows = [RowCounts()] * count
            return [row if batch.next_position(row) else -1 for row in range(count)]
        if count == held:
            return list(range(count))
        if not held or count % held:
            raise expected("input", f"the cache's {held} rows, or a multiple", f"{count} rows")
        self._remember(back_up=True)
        sources = [row // (count // held) for row in range(count)]
        batch.select(sources)
        return sources

    def drop_masked(self, past_mask: torch.Tensor) -> None:
        """Drops what a later turn calls padding, as it does what followed a row's end token."""
        batch = self.batch
        counts = past_mask.count_nonzero(1).tolist()
        if all(count >= row.seen for count, row in zip(counts, batch.rows, strict=True)):
            return
        paddings = []
        for index, (row, mask) in enumerate(zip(batch.rows, past_mask.tolist(), strict=True)):
            stored = sorted(set(range(batch.columns)).difference(row.padding))
            hidden = [column for column in stored if not mask[column]]
            if hidden != stored[len(stored) - len(hidden) :]:
                raise UnsupportedError(
                    f"attention_mask hides column {hidden[0]} of row {index}, but not the cached "
                    "tokens after it; only a row's last tokens can be hidden once they are cached"
                )
            paddings.append(tuple(sorted([*row.padding, *hidden])))
        self._remember(back_up=True)
        batch.shorten(paddings, batch.columns, "attention_mask")

    def extend(
        self,
        columns: list[Sequence[int]],
        width: int,
        twins: dict[int, int],
        compute: Callable[[UBatch, dict[int, slice]], None],
        *,
        ids: Any = None,  # [rows, width], and what reads them again: both for kvzip
        run: Any = None,
    ) -> None:
        """Adds `width` columns, of which `columns` are real. A twin shares another row's pages.

        Chunks count each row's own tokens, so that a row behaves as it would alone.
        """
        batch = self.batch
        left = {row: len(real) for row, real in enumerate(columns) if real and row not in twins}
        for row, count in left.items():
            batch.check_context(row, count)
        total = sum(left.values())
        goes_on = batch.columns + width < self.turn.prompt_columns
        due = self._due_to_zip(left, width, ids) if self.zipper else []
        assert self._undo
        self._undo.lasting = not self._undo.backed_up and any(map(batch.lacks_room, left))
        while left:
            self._commit()
            counts = {
                row: min(n, batch.chunk_size, batch.make_room(row)) for row, n in left.items()
            }
            undo = self._remember(back_up=bool(twins) or counts != left)
            ubatch = batch.place(counts, partial(setattr, undo, "state")).ubatch
            starts = {row: len(columns[row]) - n for row, n in left.items()}
            more = [row for row, n in left.items() if goes_on or n > counts[row]]
            more += self.turn.ending  # alone, a row gets its end token with the next turn's prompt
            with self._evicting(ubatch, counts, more):
                compute(ubatch, spans := {r: slice(s, s + counts[r]) for r, s in starts.items()})
            if self.zipper:
                read = {row: ids[row, list(columns[row][span])] for row, span in spans.items()}
                ubatch._record.on_keep = partial(self.zipper.note, batch, read)
            for row, count in counts.items():
                batch.rows[row] = batch.rows[row]._replace(seen=batch.rows[row].seen + count)
            left = {row: n - counts[row] for row, n in left.items() if n > counts[row]}
            if self.progress and total > batch.chunk_size:
                self.progress(total - sum(left.values()), total)
        for row in due:
            self._commit()
            assert self.zipper
            self.zipper.compress(batch, row, partial(self._try_out, run))
        if not total:
            self._remember(back_up=True)
        for row, real in enumerate(columns):
            if row in twins:
                self._commit()
                batch.kv.seq_rm(row)
                batch.kv.seq_cp(twins[row], row)
                batch.rows[row] = batch.rows[twins[row]]
            elif len(real) < width:
                added = (batch.columns + c for c in sorted(set(range(width)).difference(real)))
                padding = (*batch.rows[row].padding, *added)
                batch.rows[row] = batch.rows[row]._replace(padding=padding)
        batch.columns += width

    def _due_to_zip(self, added: dict[int, int], width: int, ids: torch.Tensor | None) -> list[int]:
        """The rows to compress once they have these tokens. No micro-batch can undo that."""
        batch, zipper = self.batch, self.zipper
        if ids is None:
            raise UnsupportedError("kvzip repeats a prompt's ids: pass those, not inputs_embeds")
        assert zipper
        self._commit()
        batch.layers.split_heads()
        beyond = batch.columns + width - self.turn.prompt_columns
        prompted = (
            row for row, count in added.items() if beyond == 0 or (beyond > 0 and count > 1)
        )
        if due := [row for row in prompted if zipper.is_due(batch, row, added[row])]:
            self._remember(back_up=True)
        return due

    def _try_out(
        self, run: Run, ids: list[int], watch: Callable[[UBatch, int, Asked], None]
    ) -> None:
        """Adds tokens to SCRATCH."""
        size = self.batch.chunk_size
        for start in range(0, len(ids), size):
            chunk, opening = ids[start : start + size], partial(setattr, self._undo, "state")
            try:
                ubatch = self.batch.place({SCRATCH: len(chunk)}, opening).ubatch
            except CacheFullError as error:
                raise CacheFullError(f"kvzip, repeating {len(ids):,} tokens: {error}") from None
            ubatch._record.on_attend = partial(watch, ubatch)
            run(ubatch, chunk)
            self._commit()
