"""Eviction in a `KVCache`, for `CacheEvictor` and `hf`.

A step is decided while its micro-batch is open, and carried out when that becomes final. All
state lies in the cache's views, so it follows forks and files; docs/kv-cache.md lists it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flagops.checks import listed, whole
from flagops.errors import UnsupportedError
from flagops.eviction import _memory
from flagops.eviction._schedule import Counts, History, Verdict, advance, queries_needed
from flagops.eviction.budgets import budgets_at, check_layers, follows_prompt
from flagops.eviction.policies.base import check_rope_known
from flagops.eviction.settings import Eviction, by_layer, policy_of
from flagops.eviction.tokens import TokenPages, Tokens
from flagops.files import Field
from flagops.kv import KVCache, UBatch
from flagops.kv.layers import Layers
from flagops.kv.tables.records import Asked
from flagops.kv.tables.view import POSITIONS, View, matrix

_VERSION = 1
_MARKS, _QUERIES, _SKIPPED = "eviction.marks", "eviction.queries", "eviction.skipped"
_TOTALS, _ORIGINS, _PROMPT = "eviction.totals", "eviction.origins", "eviction.prompt"
_LENGTH, _UNOBSERVED = "eviction.length", "eviction.unobserved"


class _Kind(NamedTuple):
    """Layers that agree in this are scored together."""

    heads: int
    stored: tuple[int, int]  # the KV heads, and their size
    has_sinks: bool
    scale: float
    soft_cap: float
    cache_scales: tuple[float, ...]
    budget: float  # or anything that tells apart layers whose budgets may differ


class Decision(NamedTuple):
    seq: int
    layers: list[int]
    verdict: Verdict

    def intact(self) -> int | None:
        """How many of the newest tokens no layer or head loses. None if nothing is evicted."""
        _, tokens, keep = self.verdict
        if tokens is None or keep is None:
            return None
        newest = torch.arange(len(tokens) - keep.shape[-1], len(tokens), device=keep.device)
        return int((keep == newest).flatten(0, -2).all(0).sum())


class EvictionDriver:
    """`CacheEvictor` in its two halves, between which `hf` may grow the pool."""

    def __init__(self, cache: KVCache, eviction: Eviction, context: int | None = None) -> None:
        self.context = context  # the positions that a sequence may use, if that is known
        self.cache, self.eviction, self._kv = cache, eviction, Layers(cache)
        self._layers = self._kv.unbounded
        self.calibration: dict[int, Any] = {}  # by layer, for a policy that needs one
        self._sinks: dict[int, Any] = {}  # of each layer's last attention
        _check_layout(self._kv, eviction)
        check_layers("CacheEvictor", eviction, cache.num_layers)
        if not self._kv.knows_ropes:
            check_rope_known(policy_of(eviction), "CacheEvictor: the KVCache's rope")
        if eviction.rerotate:
            if any(self._kv.windows):
                raise UnsupportedError("rerotate is not supported with a sliding window")
            for rope in (self._kv.ropes[layer] for layer in self._layers):
                if rope is None or rope.unshiftable:
                    got = "no rope" if rope is None else f"the rope type {rope.unshiftable!r}"
                    raise UnsupportedError(f"rerotate cannot turn the keys of a cache with {got}")

    def kept_positions(self, seq: int, layer: int) -> Tensor:
        kept = kept_positions(self._kv, seq, layer)
        if not (self.eviction.per_head and (own := self._kv.layout.heads)):
            return kept
        source = self._kv.layout.sources.get(layer, next(iter(own)))
        return kept.expand(own[source].number, -1)

    @contextlib.contextmanager
    def deciding(self, ubatch: UBatch, more: Iterable[int]) -> Iterator[list[Decision]]:
        """The list is filled on leaving."""
        store = self.cache._store.usable("watch")
        record = ubatch._record if isinstance(ubatch, UBatch) else None
        if not record or record is not store.open_ubatch or record.on_attend or record.on_keep:
            raise RuntimeError("watch: expected this cache's open micro-batch, and only once")
        check_even(self._kv, self.eviction)
        unfinished = record.unfinished() | {whole("watch: more", x) for x in listed("more", more)}
        rows, window = record.rows(), queries_needed(self.eviction)
        needed = {
            seq: own if window is None else own[max(len(own) - window, 0) :]
            for seq, own in rows.items()
        }
        wanted = [row for own in needed.values() for row in own]
        index = None if wanted == list(range(len(ubatch))) else store.storage.indices(wanted)
        seen: dict[int, Asked] = {}

        def observe(layer: int, asked: Asked) -> None:
            query, self._sinks[layer] = asked.query, asked.sinks
            seen[layer] = asked._replace(query=query.clone() if index is None else query[index])

        decisions: list[Decision] = []
        record.on_attend = observe
        try:
            yield decisions
        finally:
            record.on_attend = None
        if record is not store.open_ubatch:
            raise RuntimeError("watch: the cache was changed before the block ended")
        kinds: dict[_Kind, list[int]] = {}
        labels, scales = self._budget_labels(), store.storage.scales
        for layer in self._layers:
            if layer not in seen:
                raise RuntimeError(f"watch: attend was not called for layer {layer}")
            query, scale, soft_cap, sinks = seen[layer]
            shape = query.shape[1], store.layout.heads[layer], sinks is not None
            kind = _Kind(*shape, scale, soft_cap, scales[layer], labels[layer])
            kinds.setdefault(kind, []).append(layer)
        for kind, layers in kinds.items():
            stacked = torch.stack([seen.pop(layer)[0] for layer in layers]).detach()
            parts = stacked.split([len(own) for own in needed.values()], 1)
            for (seq, own), queries in zip(rows.items(), parts, strict=True):
                verdict = self._decide(seq, layers, kind, queries, len(own), seq in unfinished)
                decisions.append(Decision(seq, layers, verdict))

    def _budget_labels(self) -> Sequence[float]:
        eviction, count = self.eviction, self.cache.num_layers
        if not by_layer(eviction):
            return [0] * count
        given = eviction.ratio or eviction.budget
        return given if isinstance(given, tuple) else range(count)

    def _views(self, seq: int, layers: list[int]) -> list[View]:
        return [self._kv.held(seq, layer) for layer in layers]

    def _decide(
        self, seq: int, layers: list[int], kind: _Kind, queries: Tensor, added: int, more: bool
    ) -> Verdict:
        (view,) = self._views(seq, layers[:1])
        history, place = _history(view, queries, added), self._layers.index(layers[0])
        counts = Counts(added, view.count, view.next + _skipped(view), more)
        return advance(
            self.eviction, history, queries, counts,
            lambda due: budgets_at(self.eviction, due, self._layers, self.context)[place],
            lambda window: self._tokens(seq, layers, kind, window),
        )  # fmt: skip

    def _pages(self, views: list[View], layers: list[int], kind: _Kind) -> TokenPages:
        """With blocks numbered across all layers."""
        storage = self.cache._store.storage.pages[layers[0]]
        count, width = views[0].count, max(len(view.blocks) for view in views)
        blocks = matrix([view.blocks for view in views], width, storage.device)
        first = (
            storage.indices(map(storage.index.__getitem__, layers)).int()[:, None]
            * storage.num_blocks
        )
        blocks = torch.where(blocks < 0, blocks, blocks + first)
        positions = matrix([view.positions for view in views], width * storage.size, storage.device)
        if all(view.ordered and len(view.positions) == count for view in views):
            order = torch.arange(count, device=storage.device).repeat(len(views), 1)
        else:
            order = positions.argsort(dim=1, stable=True)[:, -count:].contiguous()  # holes first
        data = storage.views()
        (keys, values), (*_, k_scale, v_scale) = data.pages, data.layers[layers[0]]
        sinks = torch.stack([self._sinks[i] for i in layers]).detach() if kind.has_sinks else None
        return TokenPages(
            keys,
            blocks,
            positions,
            order,
            kind.scale,
            kind.soft_cap,
            k_scale,
            values,
            v_scale,
            sinks,
        )

    def _tokens(self, seq: int, layers: list[int], kind: _Kind, queries: Tensor) -> Tokens:
        views = self._views(seq, layers)
        if any(view.count != views[0].count for view in views):
            raise UnsupportedError(
                f"the layers of sequence {seq} hold unequal numbers of tokens, as after removing or"
                " copying a range that eviction had thinned; it cannot be evicted from again"
            )
        pages = self._pages(views, layers, kind)
        order = pages.order
        tokens = Tokens(tuple(layers), queries, pages, self.eviction)
        tokens.memory = _memory.recall(views, order, self.eviction.per_head)
        tokens.rotations = tuple(self._kv.ropes[layer] for layer in layers)
        tokens.calibration = [self.calibration.get(layer) for layer in layers]
        if all(_TOTALS in view.columns for view in views):
            totals = pages.floats(pages.positions.shape[1], 2).zero_()
            for row, view in zip(totals, views, strict=True):
                row[: len(view.columns[_TOTALS])] = view.columns[_TOTALS]
            tokens.totals = pages.by_token(totals)
        if self.eviction.rerotate:
            origins = [_origins(self._kv, view)[:, 0] for view in views]
            tokens.origins = torch.stack([own[i] for own, i in zip(origins, order, strict=True)])
        return tokens

    def schedule(self, ubatch: UBatch, decisions: list[Decision]) -> None:
        """Checks for room now, since a micro-batch that is final cannot fail any more."""
        needs = dict.fromkeys(self._layers, 0)
        for seq, layers, verdict in decisions:
            if verdict.keep is not None and (self.eviction.rerotate or self.eviction.per_head):
                pages = -(-verdict.keep.shape[-1] // self.cache.block_size)
                for layer in layers:  # survivors in shared pages are rewritten
                    pool, view = self.cache._store.ledger(layer).pool, self._kv.held(seq, layer)
                    needs[layer] += min(sum(map(pool.is_shared, view.blocks)), pages)
                    pool.require(needs[layer], "eviction")

        def carry_out() -> None:
            for decision in decisions:
                self._carry_out(*decision)

        ubatch._record.on_keep = carry_out

    def _carry_out(self, seq: int, layers: list[int], verdict: Verdict) -> None:
        self._kv.split()
        history, tokens, keep = verdict
        if tokens is not None and tokens.totals is not None:
            by_entry = tokens.pages.by_entry(tokens.totals)
            for view, totals in zip(self._views(seq, layers), by_entry, strict=True):
                view.columns[_TOTALS] = totals[: len(view.positions)]
        if tokens is not None and (memory := tokens.memory) is not None:
            order, per_head = tokens.pages.order, self.eviction.per_head
            if keep is not None and per_head:  # a slot's heads no longer belong to one token
                self._evict_per_head(seq, layers, order, keep)
                memory = _memory.keeping(memory, keep)
                order = torch.arange(keep.shape[2], device=keep.device).expand(len(layers), -1)
            _memory.store(self._views(seq, layers), order, per_head, memory)
            if keep is not None and not per_head:
                self._evict(seq, layers, order, keep)
        (view,) = self._views(seq, layers[:1])
        view.notes[_MARKS] = torch.tensor([_VERSION, view.next, history.in_prompt, history.steps])
        notes = {
            _PROMPT: torch.tensor([history.prompt]) if self.eviction.keep_prompt else None,
            _LENGTH: torch.tensor([history.length]) if follows_prompt(self.eviction) else None,
            _QUERIES: history.queries,
            _UNOBSERVED: history.unobserved,
        }
        for name in (_QUERIES, _UNOBSERVED):
            count = 0 if (queries := notes[name]) is None else queries.shape[1]
            notes[name + POSITIONS] = torch.arange(view.next - count, view.next) if count else None
        for name, note in notes.items():
            if note is None:
                view.notes.pop(name, None)
            else:
                view.notes[name] = note

    def _evict(self, seq: int, layers: list[int], order: Tensor, keep: Tensor) -> None:
        gone = order[torch.ones_like(order, dtype=torch.bool).scatter_(1, keep, False)]
        self._kv.evict(seq, dict(zip(layers, gone.view(len(layers), -1).tolist(), strict=True)))
        if self.eviction.rerotate:
            for layer, view in zip(layers, self._views(seq, layers), strict=True):
                view.columns[_ORIGINS] = _origins(self._kv, view) + 1
                view.notes[_SKIPPED] = torch.tensor([_skipped(view) + view.next - view.count])
                self._kv.renumber(seq, layer)

    def _evict_per_head(self, seq: int, layers: list[int], order: Tensor, keep: Tensor) -> None:
        entries = order[:, None].expand(-1, keep.shape[1], -1).gather(2, keep).transpose(1, 2)
        for layer, view, own in zip(layers, self._views(seq, layers), entries, strict=True):
            origins = _origins(self._kv, view).expand(-1, own.shape[1]).gather(0, own)
            self._kv.keep_per_head(seq, layer, own).columns[_ORIGINS] = origins + 1


def check_even(kv: Layers, eviction: Eviction) -> None:
    if kv.by_head:
        raise UnsupportedError(
            f"{type(policy_of(eviction)).__name__} cannot evict from a cache whose heads have been"
            " thinned one by one, as by kvzip; use kvzip or no eviction, or empty the cache"
        )


def _check_layout(kv: Layers, eviction: Eviction) -> None:
    layout = kv.layout
    if eviction.rerotate and layout.states:
        raise UnsupportedError(
            "rerotate is not supported with recurrent states, which cannot follow a shift"
        )
    for layer, source in layout.sources.items():
        if layer != source and source in kv.unbounded:
            raise UnsupportedError(
                f"eviction is not supported where layers share keys: layer {layer} reads those of"
                f" layer {source}, and would have no say in which are kept"
            )


def _history(view: View, like: Tensor, added: int) -> History:
    if _MARKS not in view.notes:
        return History()
    version, *marks = view.notes[_MARKS].tolist()
    if version != _VERSION:
        Field(version, "the loaded eviction state: version").version(_VERSION)
    following, in_prompt, steps = marks
    removed, older = following - (view.next - added), view.count - added

    def still_valid(queries: Tensor | None) -> Tensor | None:
        """Queries go with their tokens, and are stale once those have moved."""
        if queries is None:
            return None
        end = queries.shape[1] - removed
        alike = (len(queries), queries.shape[2:]) == (len(like), like.shape[2:])
        if removed < 0 or min(end, older) <= 0 or not alike or queries.dtype != like.dtype:
            return None
        return queries[:, max(end - older, 0) : end] if removed or end > older else queries

    queries, unobserved = (still_valid(view.notes.get(name)) for name in (_QUERIES, _UNOBSERVED))
    # Where no prompt's end was noted, all that came before counts as one.
    prompt = int(view.notes.get(_PROMPT, older))
    length = int(view.notes.get(_LENGTH, view.next + _skipped(view) - added))
    return History(queries, bool(in_prompt), steps, prompt, length, unobserved)


def _skipped(view: View) -> int:
    """How far re-rotation has lowered the sequence's next position."""
    return int(view.notes[_SKIPPED]) if _SKIPPED in view.notes else 0


def _origins(kv: Layers, view: View) -> Tensor:
    """[entries, 1 or kv_heads]. The column holds each origin plus one, and 0 for newer tokens."""
    origins = kv.indices(view.positions)[:, None] + _skipped(view)
    if _ORIGINS not in view.columns:
        return origins
    stored = view.column(_ORIGINS)
    return torch.where(stored > 0, stored - 1, origins)


def kept_positions(kv: Layers, seq: int, layer: int) -> Tensor:
    kv.check("kept_positions")
    views = [kv.held(seq := whole("kept_positions: seq", seq), layer, "kept_positions")]
    if not kv.by_head or layer not in kv.layout.sources:
        return _origins(kv, views[0])[kv.indices(views[0].order())].T.squeeze(0)
    heads = [_origins(kv, view)[kv.indices(view.order())] for view in kv.heads(seq, layer)]
    return pad_sequence([x[:, i % x.shape[1]] for i, x in enumerate(heads)], True, -1)
