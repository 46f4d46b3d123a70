"""transformers' view of a `KVCache`: row `i` of the batch is sequence `i`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import Cache

from flagops.checks import expected
from flagops.errors import ArgumentError, FileFormatError, FlagopsError
from flagops.eviction.driver import kept_positions
from flagops.files import PathLike
from flagops.hf import _idle, models
from flagops.hf.cache import files
from flagops.hf.cache.feeder import Feeder
from flagops.hf.cache.rows import INCOMING, RowCounts, Rows
from flagops.hf.fingerprint.following import Source
from flagops.hf.fingerprint.rows import check_loaded
from flagops.hf.options import Options
from flagops.kv import KVCache
from flagops.kv.guard import finishing

OPTIONS_ATTRIBUTE = "_flagops_options"  # of an enabled model


class PagedCache(Cache):
    """Pass it as `past_key_values` to a model that `flagops.hf.enable` has switched.

    The options default to those given to `enable`: `num_blocks` (None grows the pool as needed),
    `block_size`, `dtype`, `chunk_size`, `context`, `overflow`, `keep`, `group_size` and
    `eviction`.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(layers=[])
        model = models.uncompiled(model)
        models.check_model(model)
        chosen = getattr(model, OPTIONS_ATTRIBUTE, Options()).updated(model.config, options)
        self._feeder = Feeder(model, chosen)
        self._feeder.own_eviction = "eviction" in options
        self._source = Source(model)
        self._present_ropes = models.ropes(model, present=True)

    @property
    def _batch(self) -> Rows:
        return self._feeder.batch

    def _whole(self, call: str) -> Rows:
        self._batch.guard.check(call)
        (layers := self._batch.layers).check(call)
        with layers.lock:
            if layers.has_lost_forks():
                self._batch.trim()
        return self._batch

    @contextmanager
    def _changing(self, call: str) -> Iterator[Rows]:
        with self._batch.layers.lock:
            yield self._whole(call)
            self._batch.trim()

    @property
    def kv(self) -> KVCache:
        self._batch.guard.check("kv")
        with suppress(FlagopsError):  # if it is torn, its own methods say so
            self._whole("kv")
        return self._batch.kv

    def fork(self) -> PagedCache:
        """A cache with the same rows and options, which goes its own way. No key is copied.

        The two draw on one pool, and share each page until one of them changes it.
        """
        with self._changing("fork"):
            other = copy.copy(self)
            other._feeder = self._feeder.fork()
        return other

    @property
    def peak_bytes(self) -> int:
        return self._batch.peak_bytes

    def seen_tokens(self, row: int = 0) -> int:
        """The tokens that a row has been given, without padding."""
        return (self._batch.rows or [RowCounts()])[self._seq("seen_tokens", row)].seen

    def cached_tokens(self, row: int = 0) -> int:
        """The tokens that a row still holds, in the layer that holds most."""
        return self._batch.layers.most_held(self._seq("cached_tokens", row))

    def kept_positions(self, row: int = 0, layer: int = 0) -> torch.Tensor:
        """Which of the row's tokens a layer holds, counted from 0 without padding.

        The shape is [tokens], or if heads differ [kv_heads, tokens], where -1 fills up a shorter
        head. After a shift or a grouping they are the present positions.
        """
        seq = self._seq("kept_positions", row)
        with (layers := self._batch.layers).lock:
            if watcher := self._feeder.watcher:
                return watcher.kept_positions(seq, layer)
            return kept_positions(layers, seq, layer)

    def save(self, path: PathLike) -> None:
        """Writes every row. The file appears whole or not at all."""
        with self._changing("save") as batch:
            for row in range(len(batch.rows)):
                _idle.record(batch.layers, row, batch.options.eviction)
            files.save(path, batch)

    def load(self, path: PathLike) -> None:
        """Replaces every row with the saved ones. On any error nothing changes."""
        ropes = self._whole("load").layers.ropes
        own = list(ropes)

        def load_as_present() -> None:
            ropes[:] = self._present_ropes
            self._load(path)

        try:
            self._load(path)
        except FileFormatError:
            # The first files recorded the frequencies that the model's last call had left.
            if self._present_ropes == own:
                raise
            finishing(load_as_present, lambda: ropes.__setitem__(slice(None), own))

    def _load(self, path: PathLike) -> None:
        batch, loaded, ours = self._batch, [], self._source.fingerprint()

        def load_row(row: int, file: Path) -> None:
            loaded.append(INCOMING + row)
            batch.with_room(lambda: batch.kv.load(INCOMING + row, file))

        def load() -> None:
            columns, rows = files.load(path, batch, load_row)
            seqs = range(INCOMING, INCOMING + len(rows))
            check_loaded(batch.layers, seqs, ours, path)
            _idle.check_loaded(batch.layers, seqs, batch.options.eviction, path)
            with batch.guard:
                batch.replace(rows, INCOMING)
                batch.columns = columns

        def discard() -> None:
            for seq in loaded:
                batch.kv.seq_rm(seq)

        with self._changing("load"):
            finishing(load, discard)
        batch.peak_bytes = max(batch.peak_bytes, batch.kv.bytes_in_use)

    def _seq(self, call: str, row: int) -> int:
        count = len(self._whole(call).rows) or 1
        if not -count <= row < count:
            raise IndexError(f"{call}: row: expected one of the cache's {count} rows, got {row}")
        return row % count

    # transformers' interface.

    def __len__(self) -> int:
        return self._batch.kv.num_layers

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self._batch.rows)}, columns={self._batch.columns})"

    @property
    def batch_size(self) -> int:
        return len(self._whole("batch_size").rows) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._whole("get_seq_length").columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        # An enabled model stores keys in its attention function, and builds no mask.
        raise ArgumentError("a PagedCache needs an enabled model: call flagops.hf.enable(model)")

    get_mask_sizes = update

    def reset(self) -> None:
        with self._batch.layers.lock:
            self._batch.clear()
            self._batch.trim()

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        with self._changing("batch_select_indices") as batch:
            if count := len(batch.rows):
                batch.select(torch.arange(count)[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if (beams := self._feeder.turn.beams) > 1:
            with self._changing("reorder_cache") as batch:
                batch.note_beams(beams)
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def activate_past_recording(self, **_: Any) -> None:
        self._feeder.allow_drafts()

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` columns."""
        if tokens_to_remove > 0:
            raise expected("crop", "minus the number of tokens to remove", tokens_to_remove)
        with self._changing("crop") as batch:
            batch.crop(max(batch.columns + int(tokens_to_remove), 0))
