"""transformers' view of a `KVCache`: row `i` of the batch is sequence `i`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from transformers import Cache

from flagops._errors import ArgumentError, UnsupportedError, expected
from flagops._files import PathLike
from flagops.eviction import CacheEvictor
from flagops.eviction._paged import kept_positions
from flagops.hf import _models, _rows
from flagops.hf._options import Options, self_extend_window
from flagops.hf._rows import Row
from flagops.kv import Batch, BatchState, CacheFullError, SelfExtend, Status, UBatch, context_shift

OPTIONS_ATTRIBUTE = "_flagops_options"  # of an enabled model
_FIRST_BLOCKS = 16
# Sequence ids, far from the rows', where rows wait to be rearranged and to be restored.
_INCOMING, _BACKUP = 2**29, 2**30
_T = TypeVar("_T")


@dataclass
class _Undo:
    """How to take back the step in progress."""

    state: BatchState | None = None  # its open micro-batch
    backed_up: bool = False  # it does more than one micro-batch can undo
    columns: int = 0
    rows: tuple[Row, ...] = ()
    floors: dict[int, int] = field(default_factory=dict)  # of the rows about to be evicted from


class PagedCache(Cache):
    """Pass it as `past_key_values` to a model that `flagops.hf.enable` has switched.

    The options default to those given to `enable`: `num_blocks` (None grows the pool as needed),
    `block_size`, `dtype`, `chunk_size`, `context`, `overflow`, `keep`, `group_size` and
    `eviction`.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(layers=[])
        _models.check_model(model)
        config = model.config
        self._options = chosen = getattr(model, OPTIONS_ATTRIBUTE, Options()).updated(
            config, options
        )
        blocks = chosen.num_blocks or _FIRST_BLOCKS
        self.kv = _models.new_kv_cache(model, blocks, chosen.page_size, chosen.dtype)
        self.peak_bytes = 0
        self._layout = _models.layout(model.base_model)
        self._window = max(window or 0 for window in _models.windows(config))
        self._chunk_size = chosen.chunk_size or _models.chunk_size(config, self.kv.device)
        self._context = chosen.context or config.max_position_embeddings
        self._grouping = None
        if chosen.overflow == "self-extend":
            window = self_extend_window(self._context, chosen.group_size)
            self._grouping = SelfExtend(chosen.group_size, window)
        self._evictor = CacheEvictor(self.kv, chosen.eviction) if chosen.eviction else None
        # What generate() feeds a finished row must not push out its tokens, or fill its context.
        self._skips_filler = bool(
            chosen.eviction or chosen.context or chosen.overflow != "error" or self._window
        )
        self._prompt_columns = 0  # set if generate() feeds its prompt in several calls
        self._ends: tuple[list[int], int] | None = None  # generate()'s end tokens, and its filler
        self._ended: set[int] = set()  # rows
        self._ending: set[int] = set()  # those of them whose end token this step stores
        self._columns = 0
        self._rows: list[Row] = []
        self._drafting = False  # the newest tokens may be cropped, so windows must not move on
        self._undo: _Undo | None = None
        self._progress: Callable[[int, int], None] | None = None

    def seen_tokens(self, row: int = 0) -> int:
        """The tokens that a row has been given, without padding."""
        return (self._rows or [Row()])[self._seq("seen_tokens", row)].seen

    def cached_tokens(self, row: int = 0) -> int:
        """The tokens that a row still holds, in the layer that holds most."""
        seq = self._seq("cached_tokens", row)
        return max(ledger.view(seq).count for ledger in self.kv._ledgers)

    def kept_positions(self, row: int = 0, layer: int = 0) -> torch.Tensor:
        """Which of the row's tokens a layer holds, counted from 0 without padding.

        The shape is [tokens], or with rkv_paper [kv_heads, tokens]. After a shift or a grouping
        they are the present positions.
        """
        seq = self._seq("kept_positions", row)
        if self._evictor:
            return self._evictor.kept_positions(seq, layer)
        return kept_positions(self.kv, seq, layer)

    def save(self, path: PathLike) -> None:
        """Writes every row. The file appears whole or not at all."""
        _rows.save(path, self.kv, self._columns, self._rows, self._grouping_key())

    def load(self, path: PathLike) -> None:
        """Replaces every row with the saved ones. On any error nothing changes."""
        loaded = []

        def load_row(row: int, file: Path) -> None:
            loaded.append(_INCOMING + row)
            self._with_room(lambda: self.kv.load(_INCOMING + row, file))

        try:
            columns, rows = _rows.load(path, self._grouping_key(), load_row)
            self._replace_rows(rows, _INCOMING)
        finally:
            for seq in loaded:
                self.kv.seq_rm(seq)
        self._columns = columns
        self.peak_bytes = max(self.peak_bytes, self.kv.bytes_in_use)

    def _seq(self, call: str, row: int) -> int:
        count = len(self._rows) or 1
        if not -count <= row < count:
            raise IndexError(f"{call}: row: expected one of the cache's {count} rows, got {row}")
        return row % count

    # transformers' interface.

    def __len__(self) -> int:
        return self.kv.num_layers

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self._rows)}, columns={self._columns})"

    @property
    def batch_size(self) -> int:
        return len(self._rows) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        # An enabled model stores keys in its attention function, and builds no mask.
        raise ArgumentError("a PagedCache needs an enabled model: call flagops.hf.enable(model)")

    get_mask_sizes = update

    def reset(self) -> None:
        self.kv.clear()
        self._columns, self._rows, self._drafting = 0, [], False

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        if not self._rows:
            return
        sources = torch.arange(len(self._rows))[torch.as_tensor(indices).cpu()].tolist()
        if sources != list(range(len(self._rows))):
            for row, source in enumerate(sources):
                self.kv.seq_cp(source, _INCOMING + row)
            self._replace_rows([self._rows[source] for source in sources], _INCOMING)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._rows)).repeat_interleave(repeats))

    def activate_past_recording(self, **_: Any) -> None:
        if self._grouping:
            raise UnsupportedError(
                "assisted and prompt-lookup decoding are not supported with overflow "
                "'self-extend': a draft cannot be taken back once it is grouped"
            )
        if self._evictor:
            raise UnsupportedError(
                "assisted and prompt-lookup decoding are not supported with eviction: a rejected "
                "draft would have scored and evicted tokens"
            )
        self._drafting = True

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` columns."""
        if tokens_to_remove > 0:
            raise expected("crop", "minus the number of tokens to remove", tokens_to_remove)
        columns = max(self._columns + int(tokens_to_remove), 0)
        paddings = [tuple(c for c in row.padding if c < columns) for row in self._rows]
        self._shorten(paddings, columns, "crop")

    # One step, as `_decoder` drives it.

    def _begin_turn(self, config: Any, mask: torch.Tensor | None) -> None:
        """Called by generate(), with its generation config and its prompt's mask."""
        self._end_turn()
        self._drafting = False
        if self._skips_filler and config.eos_token_id is not None and (config.num_beams or 1) == 1:
            if ends := torch.as_tensor(config.eos_token_id).flatten().tolist():
                self._ends = (ends, ends[0] if config.pad_token_id is None else config.pad_token_id)
        if config.is_assistant:
            self.activate_past_recording()
        if config.prefill_chunk_size and mask is not None:
            self._prompt_columns = mask.shape[-1]
        elif config.prefill_chunk_size and config.max_new_tokens:
            self._prompt_columns = config.max_length - config.max_new_tokens

    def _end_turn(self) -> None:
        """In a direct call of the model, every token is real and every prompt is whole."""
        self._ends, self._ended, self._prompt_columns = None, set(), 0

    @contextmanager
    def _step(self) -> Iterator[None]:
        """Everything inside, nested steps included, is kept or taken back as one."""
        if self._undo:
            yield
            return
        self._undo = undo = _Undo()
        try:
            yield
        except BaseException:
            if undo.state:
                undo.state.rollback()
            if undo.backed_up:
                self._replace_rows(list(undo.rows), _BACKUP)
            if undo.backed_up or undo.state:
                self._columns, self._rows = undo.columns, list(undo.rows)
            elif not self._columns:
                self._rows = []
            raise
        else:
            self._commit()
            for row in range(len(undo.rows) if undo.backed_up else 0):
                self.kv.seq_rm(_BACKUP + row)
        finally:
            self._undo = None

    def _remember(self, back_up: bool) -> _Undo:
        """Marks the point that a failure returns to, unless there is a backup already."""
        undo = self._undo
        assert undo
        if not undo.backed_up:
            undo.columns, undo.rows, undo.backed_up = self._columns, tuple(self._rows), back_up
            for row in range(len(self._rows) if back_up else 0):
                self.kv.seq_cp(row, _BACKUP + row)
        return undo

    def _commit(self) -> None:
        assert self._undo
        state, self._undo.state = self._undo.state, None
        if state:
            # A ledger frees what its window has passed as it commits. A crop may need that again,
            # and so may a mask that hides an end token.
            self.kv._pause_windows(self._drafting or bool(self._ending))
            try:
                state.next()
            finally:
                self.kv._pause_windows(False)
            while self._undo.floors:
                row, floor = self._undo.floors.popitem()
                self._rows[row] = self._rows[row]._replace(floor=max(floor, self._rows[row].floor))

    @contextmanager
    def _evicting(self, ubatch: UBatch, counts: dict[int, int], more: list[int]) -> Iterator[None]:
        """Scores the chunk that is computed inside. `_commit` then evicts."""
        if not (evictor := self._evictor):
            yield
            return
        with evictor._deciding(ubatch, more) as decisions:
            yield
        self._with_room(lambda: evictor._schedule(ubatch, decisions))
        assert self._undo
        for row, _, (_, tokens, keep) in decisions:
            if tokens is not None and keep is not None:
                # Only the newest tokens that no layer or head has lost can still be cropped.
                newest = torch.arange(len(tokens) - keep.shape[-1], len(tokens), device=keep.device)
                intact = int((keep == newest).flatten(0, -2).all(0).sum())
                floor = self._rows[row].seen + counts[row] - intact
                self._undo.floors[row] = max(floor, self._undo.floors.get(row, 0))

    def _check_model(self, decoder: Any) -> None:
        if (layout := _models.layout(decoder)) != self._layout:
            raise ArgumentError(
                f"this PagedCache was made for another model: it has {self._layout}, "
                f"and the model has {layout}"
            )

    def _next_position(self, row: int) -> int:
        return self.kv._next_position(row)

    def _fit_rows(self, count: int) -> list[int]:
        """Gives the cache `count` rows. Rows known to have one history get the same label."""
        held = len(self._rows)
        if not self._columns:
            self._rows = [Row()] * count
            return [row if self._next_position(row) else -1 for row in range(count)]
        if count == held:
            return list(range(count))
        if not held or count % held:
            raise expected("input", f"the cache's {held} rows, or a multiple", f"{count} rows")
        self._remember(back_up=True)
        self.batch_repeat_interleave(count // held)
        return [row // (count // held) for row in range(count)]

    def _skip_ended(self, input_ids: torch.Tensor | None, columns: list[Sequence[int]]) -> None:
        """Makes padding of what generate() feeds a row after its end token."""
        ended, self._ended = self._ended, set()
        if self._ends and input_ids is not None and input_ids.shape[1] == 1 < len(columns):
            for row, (token,) in enumerate(input_ids.tolist()):
                if row in ended and token == self._ends[1]:
                    columns[row] = ()
                elif token not in self._ends[0] or self._columns < self._prompt_columns:
                    continue
                self._ended.add(row)
        self._ending = {row for row in self._ended if columns[row]}

    def _drop_masked(self, past_mask: torch.Tensor) -> None:
        """Drops what a later turn calls padding, as it does what followed a row's end token."""
        counts = past_mask.count_nonzero(1).tolist()
        if all(count >= row.seen for count, row in zip(counts, self._rows, strict=True)):
            return
        paddings = []
        for index, (row, mask) in enumerate(zip(self._rows, past_mask.tolist(), strict=True)):
            stored = sorted(set(range(self._columns)).difference(row.padding))
            hidden = [column for column in stored if not mask[column]]
            if hidden != stored[len(stored) - len(hidden) :]:
                raise UnsupportedError(
                    f"attention_mask hides column {hidden[0]} of row {index}, but not the cached "
                    "tokens after it; only a row's last tokens can be hidden once they are cached"
                )
            paddings.append(tuple(sorted([*row.padding, *hidden])))
        self._remember(back_up=True)
        self._shorten(paddings, self._columns, "attention_mask")

    def _extend(
        self,
        columns: list[Sequence[int]],
        width: int,
        twins: dict[int, int],
        compute: Callable[[UBatch, dict[int, slice]], None],
    ) -> None:
        """Adds `width` columns, of which `columns` are real. A twin shares another row's pages.

        Chunks count each row's own tokens, so that a row behaves as it would alone.
        """
        left = {row: len(real) for row, real in enumerate(columns) if real and row not in twins}
        for row, count in left.items():
            self._check_context(row, count)
        total = sum(left.values())
        while left:
            self._commit()
            counts = {
                row: min(n, self._chunk_size, self._make_room(row)) for row, n in left.items()
            }
            undo = self._remember(back_up=bool(twins) or counts != left)
            undo.state = self._place(counts)
            starts = {row: len(columns[row]) - n for row, n in left.items()}
            goes_on = self._columns + width < self._prompt_columns
            more = [row for row, n in left.items() if goes_on or n > counts[row]]
            more += self._ending  # alone, a row gets its end token with the next turn's prompt
            with self._evicting(undo.state.ubatch, counts, more):
                compute(undo.state.ubatch, {r: slice(s, s + counts[r]) for r, s in starts.items()})
            for row, count in counts.items():
                self._rows[row] = self._rows[row]._replace(seen=self._rows[row].seen + count)
            left = {row: n - counts[row] for row, n in left.items() if n > counts[row]}
            if self._progress and total > self._chunk_size:
                self._progress(total - sum(left.values()), total)
        if not total:
            self._remember(back_up=True)
        for row, real in enumerate(columns):
            if row in twins:
                self._commit()
                self.kv.seq_rm(row)
                self.kv.seq_cp(twins[row], row)
                self._rows[row] = self._rows[twins[row]]
            elif len(real) < width:
                added = (self._columns + c for c in sorted(set(range(width)).difference(real)))
                self._rows[row] = self._rows[row]._replace(
                    padding=(*self._rows[row].padding, *added)
                )
        self._columns += width

    def _check_context(self, row: int, count: int) -> None:
        if self._grouping:
            size, window = self._grouping.group_size, self._grouping.window
            whole, rest = divmod(self._rows[row].seen + count, window)
            needed = max(whole * window // size + rest, (whole - 1) * window // size + window)
            advice = "use a larger group_size"
        elif self._options.overflow == "error" and self._options.context:
            needed = self._next_position(row) + count
            advice = "use overflow='shift' or overflow='self-extend', or a larger context"
            if eviction := self._options.eviction:
                advice = "use a larger context, or eviction with rerotate and during_prefill"
                if eviction.rerotate and eviction.during_prefill:
                    start = max(self._next_position(row), eviction.max_tokens)
                    needed = min(needed, start + self._chunk_size)
                    advice = "use a smaller budget or chunk_size"
        else:
            return
        if needed > self._context:
            raise ArgumentError(
                f"row {row} needs {needed:,} positions, but the context holds "
                f"{self._context:,}; {advice}"
            )

    def _make_room(self, row: int) -> int:
        """Shifts or groups a row if that is due. Returns how many tokens it can take next."""
        seen, keep = self._rows[row].seen, self._options.keep
        if grouping := self._grouping:
            if seen - self._rows[row].floor >= grouping.window:
                self._with_room(lambda: grouping.apply(self.kv, row))
                self._rows[row] = self._rows[row]._replace(floor=seen - seen % grouping.window)
            return grouping.window - seen % grouping.window
        if self._options.overflow != "shift":
            return self._chunk_size
        while (position := self._next_position(row)) >= self._context:
            dropped = self._with_room(lambda: context_shift(self.kv, row, keep))
            floor = max(seen - (position - dropped - keep), self._rows[row].floor)
            self._rows[row] = self._rows[row]._replace(floor=floor)
        return self._context - position

    def _place(self, counts: dict[int, int]) -> BatchState:
        batch = Batch([row for row, count in counts.items() for _ in range(count)])

        def place() -> BatchState:
            state = self.kv.init_batch(batch, len(batch))
            if state.status == Status.FAILED_PREPARE and self._options.num_blocks:
                self.kv.defrag()
                state = self.kv.init_batch(batch, len(batch))
                if state.status == Status.FAILED_PREPARE:
                    raise CacheFullError(
                        f"the KV cache is full: its {self.kv.num_blocks} blocks have no room for "
                        f"{len(batch)} more tokens; raise num_blocks, or leave it out"
                    )
            state.apply()
            return state

        state = self._with_room(place, len(batch) // self.kv.block_size + len(counts))
        self.peak_bytes = max(self.peak_bytes, self.kv.bytes_in_use)
        return state

    def _with_room(self, change: Callable[[], _T], blocks: int = 1) -> _T:
        """Grows the pool until `change`, which may need about so many `blocks`, succeeds."""
        while True:
            try:
                return change()
            except CacheFullError:
                if self._options.num_blocks:
                    raise
            self.kv._grow(self.kv.num_blocks + max(self.kv.num_blocks // 2, blocks))

    def _replace_rows(self, rows: list[Row], first_seq: int) -> None:
        """Makes the sequences from `first_seq` on the rows."""
        for row in range(max(len(rows), len(self._rows))):
            self.kv.seq_rm(row)
        for row in range(len(rows)):
            self.kv.seq_cp(first_seq + row, row)
            self.kv.seq_rm(first_seq + row)
        self._rows = rows

    def _shorten(self, paddings: list[tuple[int, ...]], columns: int, call: str) -> None:
        """Removes each row's last tokens, so that it has these columns and this padding."""
        rows, ends = [], []
        for index, (row, padding) in enumerate(zip(self._rows, paddings, strict=True)):
            seen = columns - len(padding)
            end = max(self._next_position(index) - (row.seen - seen), 0) if seen else 0
            passed = self._window and self.kv.seq_pos_min(index) > max(end - self._window + 1, 0)
            if 0 < seen < row.seen and (seen < row.floor or passed):
                raise UnsupportedError(
                    f"{call}: the last {row.seen - seen} tokens of row {index} cannot be taken "
                    "back: an eviction, a shift, a grouping or a sliding window has passed them"
                )
            rows.append(Row(seen, padding, min(row.floor, seen)))
            ends.append(end)
        for index, end in enumerate(ends):
            if rows[index].seen < self._rows[index].seen:
                self.kv.seq_rm(index, end)
            for ledger in self.kv._ledgers if self._drafting else ():
                if ledger.window and index in ledger.views:
                    ledger.expire(index)
        self._columns, self._rows = columns, rows

    def _grouping_key(self) -> list[int] | None:
        return [self._grouping.group_size, self._grouping.window] if self._grouping else None
