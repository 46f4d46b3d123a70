"""KVzip in a `PagedCache`: a row repeats its new text, and every head keeps what that needed.

All that it remembers lies in the views: the ids that are yet to be scored, and the scores.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from flagops import ops
from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction import Eviction, KVzip
from flagops.eviction.budgets import budgets_of
from flagops.eviction.policies.kvzip import SINKS, losers
from flagops.hf import models
from flagops.hf.cache.rows import SCRATCH, Rows
from flagops.kv import UBatch
from flagops.kv.tables.records import Asked
from flagops.kv.tables.view import POSITIONS, View, matrix

Feed = Callable[
    [list[int], Callable[[UBatch, int, Asked], None]], None
]  # to SCRATCH, and a watcher
_IDS, _SCORES = "eviction.unscored", "eviction.repeated"  # a note, and a column
_LEAST_TEXT = 256  # new tokens for which a row is compressed again. A question has fewer.
_LEAST_CHUNK, _QUOTED = 32, 8
_FIRST = "\n\nRepeat the previous text exactly."
_LATER = "\n\nRepeat the part of the previous text exactly, starting with"


@functools.lru_cache(4)
def _tokenizer(name: str) -> Any:
    cure = "pass one, as in Eviction.preset('kvzip', tokenizer=tokenizer)"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False) if name else None
    except Exception as error:  # transformers raises many kinds
        raise UnsupportedError(f"kvzip found no tokenizer for {name!r} ({error}); {cure}") from None
    if not (tokenizer and tokenizer.encode(_FIRST, add_special_tokens=False)):
        raise UnsupportedError(f"kvzip found no tokenizer for the model {name!r}; {cure}")
    return tokenizer


def _turn_marker(tokenizer: Any) -> str:
    """What stands between a user's words and the reply."""
    if not tokenizer.chat_template:
        return "\n\n"
    asking = [{"role": "user", "content": _LATER.strip()}]
    text = tokenizer.apply_chat_template(
        asking, add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    return text.rpartition(_LATER.strip())[2]


class Zipper:
    """It holds no state, so forks share it."""

    def __init__(self, model: Any, eviction: Eviction, policy: KVzip) -> None:
        if rope := models.unshiftable(model.config):
            raise UnsupportedError(
                f"kvzip repeats the prompt at later positions, where the rope type {rope!r} has "
                "other frequencies"
            )
        tokenizer = policy.tokenizer or _tokenizer(model.name_or_path)
        self._first, self._later, self._marker = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (_FIRST, _LATER, _turn_marker(tokenizer))
        )
        known = model.get_input_embeddings().num_embeddings
        if (largest := max(self._first + self._later + self._marker, default=0)) >= known:
            wanted = f"the model's, whose ids are below {known:,}"
            raise ArgumentError(f"kvzip: tokenizer: expected {wanted}, got the id {largest:,}")
        self._eviction, self._chunk = eviction, policy.chunk
        self._positions = model.config.max_position_embeddings

    def note(self, batch: Rows, read: dict[int, Tensor]) -> None:
        """The ids of some rows' newest tokens."""
        for row, ids in read.items():
            known, places = _unscored(view := batch.layers.held(row, 0))
            added = torch.arange(view.next - len(ids), view.next)
            view.notes[_IDS] = torch.cat([known, ids.cpu().long()])[None]
            view.notes[_IDS + POSITIONS] = torch.cat([places, added])

    def is_due(self, batch: Rows, row: int, added: int) -> bool:
        """Before a prompt of `added` tokens. It raises if the repeat would have no room."""
        views = [x for i in batch.layers.unbounded for x in batch.layers.heads(row, i)]
        is_long = len(_unscored(batch.layers.held(row, 0))[0]) + added >= _LEAST_TEXT
        held = sum(view.count + added for view in views)
        if held <= self._budget(batch.rows[row].seen + added) * len(views):
            return False
        if not is_long and _SCORES in views[0].columns:
            return False
        if (room := self._room(end := batch.next_position(row) + added)) < _LEAST_CHUNK:
            raise ArgumentError(
                f"kvzip repeats the prompt after its end: expected at most "
                f"{end + room - _LEAST_CHUNK:,} tokens in row {row}, of the model's "
                f"{self._positions:,} positions, got {end:,}"
            )
        return True

    def _budget(self, seen: int) -> int:
        return budgets_of(self._eviction, seen, [0])[0]

    def _room(self, end: int) -> int:
        request = max(len(self._first), len(self._later) + _QUOTED) + len(self._marker)
        return self._positions - end - request

    def compress(self, batch: Rows, row: int, feed: Feed) -> None:
        layers, (ids, places) = batch.layers, _unscored(batch.layers.held(row, 0))
        end, device, text = batch.next_position(row), batch.kv.device, ids.tolist()
        # By position, with a last place for what is not being scored.
        found = {
            layer: torch.zeros(
                layers.layout.heads[layer].number, end + 1, dtype=torch.float32, device=device
            )
            for layer in layers.unbounded
        }
        count = -(-len(text) // min(self._chunk, self._room(end)))
        for part in range(count):
            first, last = len(text) * part // count, len(text) * (part + 1) // count
            request = self._later + text[max(first - _QUOTED, 0) : first] if first else self._first
            span = int(places[first]), int(places[last - 1]) + 1
            batch.kv.seq_cp(row, SCRATCH)
            feed(
                request + self._marker + text[first:last],
                functools.partial(_score, batch, found, span),
            )
            batch.kv.seq_rm(SCRATCH)

        heads, scores = [], []
        for layer, by_position in found.items():
            for head, view in enumerate(layers.heads(row, layer)):
                positions, order = layers.indices(view.positions), layers.indices(view.order())
                own = by_position[head, positions]
                own = view.columns[_SCORES] = (
                    own.maximum(view.column(_SCORES)) if _SCORES in view.columns else own
                )
                heads.append((layer, head, order, positions[order]))
                scores.append(own[order])
        for name in (_IDS, _IDS + POSITIONS):
            del layers.held(row, 0).notes[name]
        gone, newest = {}, -1
        chosen = losers(scores, self._budget(seen := batch.rows[row].seen))
        for (layer, head, order, positions), goes in zip(heads, chosen, strict=True):
            gone[layer, head] = order[goes].tolist()
            newest = max([newest, *positions[goes][-1:].tolist()])
        batch.with_room(lambda: layers.thin(row, gone, "kvzip"))
        if newest >= 0:
            batch.passed(row, seen - (end - 1 - newest))


def _unscored(view: View) -> Sequence[Tensor]:
    """Their ids and positions."""
    ids, places = view.notes.get(_IDS), view.notes.get(_IDS + POSITIONS)
    if ids is None or places is None:
        return torch.zeros(2, 0, dtype=torch.int64).unbind()
    return [x.cpu()[places.cpu() >= 0] for x in (ids[0], places)]


def _score(
    batch: Rows,
    found: dict[int, Tensor],
    span: tuple[int, int],
    ubatch: UBatch,
    layer: int,
    asked: Asked,
) -> None:
    """The softmax is over the first keys, those of the `span`, and the repeat's own."""
    store, source = batch.kv._store, batch.layers.layout.sources[layer]
    if source not in found:
        return
    tables, (heads, size) = ubatch._record.tables[store.served[layer]], found[source].shape
    keys, _, k_scale, _ = store.storage.pages[source].views().layers[source]
    width = tables.block_tables.shape[2] * batch.kv.block_size
    stored = matrix([x.positions for x in batch.layers.heads(SCRATCH, source)], width, keys.device)
    inside = (stored >= span[0]) & (stored < span[1])
    shown = stored.where(inside | (stored < SINKS) | (stored >= size - 1), -1)
    mass = found[source].new_zeros(1, asked.query.shape[1], width)
    ops.attention_mass(
        mass, asked.query, keys, tables.block_tables, tables.seq_lens, tables.query_starts,
        asked.scale, ubatch.positions, shown[None], 0, asked.soft_cap, k_scale, None, False,
        asked.sinks, True,
    )  # fmt: skip
    # Zero stands for no score.
    largest = mass.view(heads, -1, width).amax(1).nan_to_num(0).clamp(min=1e-30) * inside
    found[source].scatter_reduce_(1, stored.where(inside, size - 1).long(), largest, "amax")
