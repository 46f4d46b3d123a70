"""The rows of a `PagedCache`, and room for them in the pool and in the context.

Three counts differ. *Columns* are the width of the batch so far, padding included: transformers
slices its inputs by it. A row has *seen* its columns less its padding. What it still holds, and its
next position, are the `KVCache`'s to say: a shift lowers both, and grouping lowers the position.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch

from flagops.errors import ArgumentError, CacheFullError, UnsupportedError
from flagops.eviction.budgets import most_kept
from flagops.hf import models
from flagops.hf.options import Options, self_extend_window
from flagops.kv import Batch, BatchState, KVCache, SelfExtend, Status, context_shift
from flagops.kv.guard import Guard
from flagops.kv.layers import Layers, fork
from flagops.kv.tables.states import StatesFullError

# Sequence ids, far from the rows': where a row is tried out, and where rows wait to be rearranged
# and to be restored.
SCRATCH, INCOMING, BACKUP = 2**28, 2**29, 2**30
_FIRST_BLOCKS, _FIRST_STATES = 16, 3
# A pool that has just grown is two thirds full, so it does not shrink at once.
_SHRINK_BELOW, _SHRINK_TO = 0.6, 1.25  # pages in use by pool size, and its inverse
_LOST_AT = "hf.lost_at"  # a note: how many tokens the row had seen when it last dropped or grouped
_BEAMS = "hf.beams"  # a note of a beam search: its prompt's columns, its beams and its rows
_T = TypeVar("_T")


class RowCounts(NamedTuple):
    seen: int = 0
    padding: tuple[int, ...] = ()  # its columns, in order
    floor: int = 0  # tokens seen since this many are at consecutive positions, so can be cropped


class Rows:
    """Row `i` of the batch is sequence `i` of `kv`."""

    def __init__(self, model: Any, options: Options) -> None:
        config, found = model.config, models.traits(model.base_model)
        if options.overflow != "error" or (options.eviction and options.eviction.rerotate):
            use = "eviction with rerotate" if options.eviction else f"overflow {options.overflow!r}"
            models.check_shiftable(config, use, found)
        self.options, self.layout = options, models.layout(model.base_model)
        self._ropes, self._windows = models.ropes(model), found.windows
        dtype = options.dtype or self.layout.dtype
        self.kv = self.empty_cache(options.num_blocks or _FIRST_BLOCKS, options.page_size, dtype)
        self.layers = Layers(self.kv)
        self.has_states = bool(self.layers.layout.states)
        if self.has_states and options.overflow != "error":
            raise UnsupportedError(
                f"overflow {options.overflow!r} is not supported with recurrent layers: their"
                " states cannot follow a shift"
            )
        self.window = max(self.layers.windows)
        usual = 512 if self.kv.device.type == "cpu" else 4096
        # Frequencies that follow the length must see the whole prompt's.
        default = sys.maxsize if models.unshiftable(config) else usual
        self.chunk_size = options.chunk_size or default
        self.context = options.context or config.max_position_embeddings
        self.grouping = None
        if options.overflow == "self-extend":
            window = self_extend_window(self.context, options.group_size)
            self.grouping = SelfExtend(options.group_size, window)
        self.columns = 0
        self.rows: list[RowCounts] = []
        self.drafting = False  # the newest tokens may be cropped, so windows must not move on
        self.peak_bytes = 0
        self.guard = Guard()  # for a change that takes several calls of `kv`

    def empty_cache(self, num_blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        return KVCache(
            num_layers=self.layout.layers,
            num_kv_heads=self.layout.kv_heads,
            head_size=self.layout.head_size,
            num_blocks=num_blocks,
            block_size=block_size,
            dtype=dtype,
            rope=self._ropes,
            device=self.layout.device,
            window=self._windows,
            reads=self.layout.reads,
            states=self.layout.states,
            num_states=_FIRST_STATES,
        )

    def fork(self) -> Rows:
        other = copy.copy(self)
        other.kv, other.rows, other.guard = fork(self.kv), list(self.rows), Guard()
        other.layers, other.peak_bytes = Layers(other.kv), other.kv.bytes_in_use
        return other

    def next_position(self, row: int) -> int:
        return self.layers.next_position(row)

    def select(self, sources: Sequence[int]) -> None:
        """Makes row `i` a fork of row `sources[i]`."""
        if list(sources) != list(range(len(self.rows))):
            with self.guard:
                for row, source in enumerate(sources):
                    self.kv.seq_rm(INCOMING + row)
                    self.kv.seq_cp(source, INCOMING + row)
                self.replace([self.rows[source] for source in sources], INCOMING)

    def check_context(self, row: int, count: int) -> None:
        if self.grouping:
            size, window = self.grouping.group_size, self.grouping.window
            whole, rest = divmod(self.rows[row].seen + count, window)
            needed = max(whole * window // size + rest, (whole - 1) * window // size + window)
            advice = "use a larger group_size"
        elif self.options.overflow == "error" and self.options.context:
            needed = self.next_position(row) + count
            advice = "use overflow='shift' or overflow='self-extend', or a larger context"
            if eviction := self.options.eviction:
                advice = "use a larger context, or eviction with rerotate and during_prefill"
                if eviction.keep_prompt:  # no prompt is evicted from, however it is chunked
                    advice = (
                        "keep_prompt needs a context that holds the prompts and the reply, or with "
                        "rerotate more than the prompts and the budget"
                    )
                elif eviction.rerotate and eviction.during_prefill:
                    most = most_kept(eviction, self.rows[row].seen + count, self.kv.num_layers)
                    start = max(self.next_position(row), most)
                    needed = min(needed, start + self.chunk_size)
                    advice = "use a smaller budget or chunk_size"
        else:
            return
        if needed > self.context:
            raise ArgumentError(
                f"row {row} needs {needed:,} positions, but the context holds "
                f"{self.context:,}; {advice}"
            )

    def lacks_room(self, row: int) -> bool:
        """Whether a shift or a grouping is due."""
        if self.grouping:
            return self.rows[row].seen - self.rows[row].floor >= self.grouping.window
        return self.options.overflow == "shift" and self.next_position(row) >= self.context

    def make_room(self, row: int) -> int:
        """Shifts or groups a row if that is due. Returns how many tokens it can take next."""
        seen, keep = self.rows[row].seen, self.options.keep
        if grouping := self.grouping:
            if self.lacks_room(row):
                self.with_room(lambda: grouping.apply(self.kv, row))
                self.passed(row, seen - seen % grouping.window)
            return grouping.window - seen % grouping.window
        if self.options.overflow != "shift":
            return self.chunk_size
        while self.lacks_room(row):
            self.with_room(lambda: context_shift(self.kv, row, keep))
            self.passed(row, seen - (self.next_position(row) - keep))
        return self.context - self.next_position(row)

    def passed(self, row: int, floor: int) -> None:
        """An eviction, a shift or a grouping has just touched the row's first `floor` tokens."""
        self.rows[row] = self.rows[row]._replace(floor=max(floor, self.rows[row].floor))
        self._note_loss(row)

    def _note_loss(self, row: int) -> None:
        if (held := self.layers.held(row, 0)).next:
            held.notes[_LOST_AT] = torch.tensor(self.rows[row].seen)

    def _lost_at(self, row: int) -> int:
        return int(self.layers.held(row, 0).notes.get(_LOST_AT, 0))

    def place(self, counts: dict[int, int], opening: Callable[[BatchState], None]) -> BatchState:
        """`opening` gets the state before it is applied, so that no interrupt can lose it."""
        batch = Batch([row for row, count in counts.items() for _ in range(count)])

        def place() -> BatchState:
            state = self.kv.init_batch(batch, len(batch))
            if state.status == Status.FAILED_PREPARE and self.options.num_blocks:
                self.kv.defrag()
                state = self.kv.init_batch(batch, len(batch))
                if state.status == Status.FAILED_PREPARE:
                    raise CacheFullError(
                        f"the KV cache is full: its {self.kv.num_blocks} blocks have no room for "
                        f"{len(batch)} more tokens; raise num_blocks, or leave it out"
                    )
            opening(state)
            state.apply()
            return state

        if self.has_states and (lacking := len(counts) - self.kv.free_states) > 0:
            self._add_states(lacking)
        state = self.with_room(place, len(batch) // self.kv.block_size + len(counts))
        self.peak_bytes = max(self.peak_bytes, self.kv.bytes_in_use)
        return state

    def with_room(self, change: Callable[[], _T], blocks: int = 1) -> _T:
        """Grows the pool until `change`, which may need about so many `blocks`, succeeds."""
        while True:
            try:
                return change()
            except StatesFullError:
                self._add_states(1)
                continue
            except CacheFullError:
                if self.options.num_blocks:
                    raise
            self.layers.grow(max(self.kv.num_blocks // 2, blocks))

    def _add_states(self, least: int) -> None:
        """`num_blocks` limits only the pages."""
        self.layers.grow(max(self.kv.num_states // 2, least), states=True)

    def trim(self) -> None:
        """Gives back the memory of a pool that has grown, and is now largely free."""
        if self.kv.num_states > 2 * _FIRST_STATES:
            # A step needs a second state for each row, and a third where it keeps a backup.
            wanted = max(
                self.kv.num_states - self.kv.free_states + 2 * len(self.rows), _FIRST_STATES
            )
            if 2 * wanted < self.kv.num_states:
                with suppress(torch.OutOfMemoryError):
                    self.layers.shrink(wanted, states=True)
        total = self.kv.num_blocks
        if self.options.num_blocks or total < 2 * _FIRST_BLOCKS:
            return
        used = total - self.kv.free_blocks
        if self.options.overflow == "shift":  # what a shift frees is about to fill again
            used = max(used, len(self.rows) * -(-self.context // self.kv.block_size))
        wanted = max(int(used * _SHRINK_TO) + len(self.rows), _FIRST_BLOCKS)
        if used < total * _SHRINK_BELOW and wanted + _FIRST_BLOCKS <= total:
            with suppress(torch.OutOfMemoryError):  # both pools exist for a moment
                self.layers.shrink(wanted)

    def replace(self, rows: list[RowCounts], first_seq: int) -> None:
        """Makes the sequences from `first_seq` on the rows."""
        for row in range(max(len(rows), len(self.rows))):
            self.kv.seq_rm(row)
        for row in range(len(rows)):
            self.kv.seq_cp(first_seq + row, row)
            self.kv.seq_rm(first_seq + row)
        self.rows = rows

    def clear(self) -> None:
        self.guard.changing = 1  # whatever an interrupted change has left
        self.kv.clear()
        self.columns, self.rows, self.drafting = 0, [], False
        self.guard.changing = 0

    def crop(self, columns: int) -> None:
        paddings = [tuple(c for c in row.padding if c < columns) for row in self.rows]
        self.shorten(paddings, columns, "crop")

    def shorten(self, paddings: list[tuple[int, ...]], columns: int, call: str) -> None:
        """Removes each row's last tokens, so that it has these columns and this padding."""
        rows, ends, searched = [], [], self.searched()
        for index, (row, padding) in enumerate(zip(self.rows, paddings, strict=True)):
            seen = columns - len(padding)
            end = max(self.next_position(index) - (row.seen - seen), 0) if seen else 0
            passed = self.window and self.layers.lowest(index) > max(end - self.window + 1, 0)
            if 0 < seen < row.seen and (seen < row.floor or passed):
                raise UnsupportedError(
                    f"{call}: the last {row.seen - seen} tokens of row {index} cannot be taken "
                    "back: an eviction, a shift, a grouping or a sliding window has passed them"
                )
            if seen < row.seen and not self.layers.states_follow_cut(index, end):
                raise UnsupportedError(
                    f"{call}: the last {row.seen - seen} tokens of row {index} cannot be taken "
                    "back: the states of the model's recurrent layers have taken them in; fork() "
                    "the cache at the place to return to, or reset() it"
                )
            rows.append(RowCounts(seen, padding, min(row.floor, seen)))
            ends.append(end)
        cut = [index for index, row in enumerate(rows) if row.seen < self.rows[index].seen]
        lossy = [index for index in cut if 0 < rows[index].seen < self._lost_at(index)]
        if lossy and not self.drafting:
            warnings.warn(
                f"{call}: the tokens taken back from row {lossy[0]} had caused an eviction or a "
                "shift, and what that evicted cannot be brought back; the row holds less than if "
                "it had never had them",
                stacklevel=3,
            )
        with self.guard:
            for index in cut:
                self.kv.seq_rm(index, ends[index])
            for index in range(len(rows) if self.drafting else 0):
                self.layers.expire(index)
            self.columns, self.rows = columns, rows
            for index in lossy:
                self._note_loss(index)
            for index in range(len(rows) if searched and columns <= searched[0] else 0):
                self.layers.held(index, 0).notes.pop(_BEAMS, None)

    def note_beams(self, beams: int) -> None:
        """The rows are about to part from their prompts, in a search."""
        if self.searched() is None:
            for row in range(len(self.rows)):
                if (held := self.layers.held(row, 0)).next:
                    held.notes[_BEAMS] = torch.tensor([self.columns, beams, len(self.rows)])

    def searched(self) -> list[int] | None:
        """The note of a search whose last beams the rows hold. Its answer need not be one."""
        note = self.layers.held(0, 0).notes.get(_BEAMS)
        return None if note is None or note.shape != (3,) else note.tolist()
