"""Eviction in a `KVCache`.

A step is decided while its micro-batch is open, and carried out when that becomes final. All
state lies in the cache's views, so it follows forks and files; docs/eviction.md lists it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from flagops._errors import UnsupportedError, expected
from flagops._files import Field
from flagops.eviction._schedule import History, Outcome, advance
from flagops.eviction._settings import Eviction, check_eviction
from flagops.eviction._tokens import Pages, Tokens
from flagops.kv import KVCache, UBatch
from flagops.kv._checks import listed, whole
from flagops.kv._ledger import no_room
from flagops.kv._state import matrix
from flagops.kv._view import View

_VERSION = 1
_MARKS, _QUERIES, _SKIPPED = "eviction.marks", "eviction.queries", "eviction.skipped"
_TOTALS, _ORIGINS = "eviction.totals", "eviction.origins"


class _Kind(NamedTuple):
    """Layers that agree in this are scored together."""

    heads: int
    scale: float
    soft_cap: float
    k_scale: float


class _Decision(NamedTuple):
    seq: int
    layers: list[int]
    outcome: Outcome


class CacheEvictor:
    """Keeps each sequence of a `KVCache` within a budget. Layers with a window are left alone."""

    def __init__(self, cache: KVCache, eviction: Eviction) -> None:
        if not isinstance(cache, KVCache):
            raise expected("CacheEvictor: cache", "a flagops.kv.KVCache", type(cache).__name__)
        self.cache, self.eviction = cache, check_eviction("CacheEvictor", eviction)
        self._layers = [layer for layer, window in enumerate(cache._windows) if not window]
        if eviction.rerotate:
            if any(cache._windows):
                raise UnsupportedError("rerotate is not supported with a sliding window")
            for rope in cache._ropes:
                if rope is None or rope.unshiftable:
                    got = "no rope" if rope is None else f"the rope type {rope.unshiftable!r}"
                    raise UnsupportedError(f"rerotate cannot turn the keys of a cache with {got}")

    @contextlib.contextmanager
    def watch(self, ubatch: UBatch, more: Iterable[int] = ()) -> Iterator[None]:
        """Attend in every layer inside this. Tokens go when the micro-batch becomes final.

        `more` lists the sequences whose prompts go on in a later batch.
        """
        with self._deciding(ubatch, more) as decisions:
            yield
        self._schedule(ubatch, decisions)

    def kept_positions(self, seq: int, layer: int) -> torch.Tensor:
        """Where the layer's tokens first stood: [tokens], or for rkv_paper [kv_heads, tokens]."""
        kept = kept_positions(self.cache, seq, layer)
        return kept.expand(self.cache.num_kv_heads, -1) if self.eviction._per_head else kept

    @contextlib.contextmanager
    def _deciding(self, ubatch: UBatch, more: Iterable[int]) -> Iterator[list[_Decision]]:
        """The list is filled on leaving."""
        if ubatch is not self.cache._ubatch or ubatch._on_attend or ubatch._on_keep:
            raise RuntimeError("watch: expected this cache's open micro-batch, and only once")
        unfinished = ubatch._unfinished() | {whole("watch: more", x) for x in listed("more", more)}
        rows, window = _rows(ubatch), self.eviction._window
        needed = {
            seq: own if window is None else own[max(len(own) - window, 0) :]
            for seq, own in rows.items()
        }
        wanted = [row for own in needed.values() for row in own]
        index = None if wanted == list(range(len(ubatch))) else self.cache._storage.indices(wanted)
        seen: dict[int, tuple[torch.Tensor, float, float]] = {}

        def record(layer: int, query: torch.Tensor, scale: float, soft_cap: float) -> None:
            seen[layer] = (query.clone() if index is None else query[index], scale, soft_cap)

        decisions: list[_Decision] = []
        ubatch._on_attend = record
        try:
            yield decisions
        finally:
            ubatch._on_attend = None
        if ubatch is not self.cache._ubatch:
            raise RuntimeError("watch: the cache was changed before the block ended")
        kinds: dict[tuple[int, float, float, float], list[int]] = {}
        for layer in self._layers:
            if layer not in seen:
                raise RuntimeError(f"watch: attend was not called for layer {layer}")
            query, scale, soft_cap = seen[layer]
            kind = (query.shape[1], scale, soft_cap, self.cache._storage.scales[layer][0])
            kinds.setdefault(kind, []).append(layer)
        for kind, layers in kinds.items():
            stacked = torch.stack([seen.pop(layer)[0] for layer in layers]).detach()
            parts = stacked.split([len(own) for own in needed.values()], 1)
            for (seq, own), queries in zip(rows.items(), parts, strict=True):
                outcome = self._decide(
                    seq, layers, _Kind(*kind), queries, len(own), seq in unfinished
                )
                decisions.append(_Decision(seq, layers, outcome))

    def _views(self, seq: int, layers: list[int]) -> list[View]:
        return [self.cache._ledgers[self.cache._served[layer]].views[seq] for layer in layers]

    def _decide(
        self,
        seq: int,
        layers: list[int],
        kind: _Kind,
        queries: torch.Tensor,
        added: int,
        more: bool,
    ) -> Outcome:
        (view,) = self._views(seq, layers[:1])
        history = _history(view, queries, added)
        return advance(
            self.eviction, history, queries, added, view.count, more,
            lambda window: self._look(seq, layers, kind, window),
        )  # fmt: skip

    def _look(self, seq: int, layers: list[int], kind: _Kind, queries: torch.Tensor) -> Tokens:
        cache, views = self.cache, self._views(seq, layers)
        storage, count, width = cache._storage, views[0].count, max(len(v.blocks) for v in views)
        if any(view.count != count for view in views):
            raise UnsupportedError(
                f"the layers of sequence {seq} hold unequal numbers of tokens, as after removing or"
                " copying a range that eviction had thinned; it cannot be evicted from again"
            )
        blocks = matrix([view.blocks for view in views], width, cache.device)
        first = storage.indices(layers).int()[:, None] * cache.num_blocks
        positions = matrix([v.positions for v in views], width * cache.block_size, cache.device)
        if all(view.ordered and len(view.positions) == count for view in views):
            order = torch.arange(count, device=cache.device).repeat(len(views), 1)
        else:
            order = positions.argsort(dim=1, stable=True)[:, -count:].contiguous()  # holes first
        pages = Pages(
            storage.pages[0], torch.where(blocks < 0, blocks, blocks + first), positions, order,
            kind.scale, kind.soft_cap, storage.layers[layers[0]][2],
        )  # fmt: skip
        tokens = Tokens(tuple(layers), queries, pages)
        if all(_TOTALS in view.columns for view in views):
            totals = tokens._floats(positions.shape[1], 2).zero_()
            for row, view in zip(totals, views, strict=True):
                row[: len(view.columns[_TOTALS])] = view.columns[_TOTALS]
            tokens._totals = totals.gather(1, order[..., None].expand(-1, -1, 2))
        return tokens

    def _schedule(self, ubatch: UBatch, decisions: list[_Decision]) -> None:
        """Checks for room now, since a micro-batch that is final cannot fail any more."""
        cache, needs = self.cache, dict.fromkeys(self._layers, 0)
        for seq, layers, outcome in decisions:
            if outcome.keep is not None and (self.eviction.rerotate or self.eviction._per_head):
                pages = -(-outcome.keep.shape[-1] // cache.block_size)
                for layer, view in zip(layers, self._views(seq, layers), strict=True):
                    ledger = cache._ledger(layer)
                    needs[layer] += min(sum(ledger.refs[b] > 1 for b in view.blocks), pages)
                    if needs[layer] > ledger.free:  # survivors in shared pages are rewritten
                        raise no_room("eviction", needs[layer], ledger.free, cache.num_blocks)

        def carry_out() -> None:
            for decision in decisions:
                self._carry_out(*decision)

        ubatch._on_keep = carry_out

    def _carry_out(self, seq: int, layers: list[int], outcome: Outcome) -> None:
        self.cache._split()
        history, tokens, keep = outcome
        if tokens is not None and tokens._totals is not None:
            by_entry = tokens._floats(tokens._pages.positions.shape[1], 2).zero_()
            by_entry.scatter_(1, tokens._pages.order[..., None].expand(-1, -1, 2), tokens._totals)
            for view, totals in zip(self._views(seq, layers), by_entry, strict=True):
                view.columns[_TOTALS] = totals[: len(view.positions)]
        if tokens is not None and keep is not None:
            evict = self._evict_per_head if self.eviction._per_head else self._evict
            evict(seq, layers, tokens._pages.order, keep)
        (view,) = self._views(seq, layers[:1])
        view.notes[_MARKS] = torch.tensor([_VERSION, view.next, history.in_prompt, history.steps])
        if history.queries is None:
            view.notes.pop(_QUERIES, None)
        else:
            view.notes[_QUERIES] = history.queries

    def _evict(self, seq: int, layers: list[int], order: torch.Tensor, keep: torch.Tensor) -> None:
        gone = order[torch.ones_like(order, dtype=torch.bool).scatter_(1, keep, False)]
        self.cache._evict(seq, dict(zip(layers, gone.view(len(layers), -1).tolist(), strict=True)))
        if self.eviction.rerotate:
            for layer, view in zip(layers, self._views(seq, layers), strict=True):
                view.columns[_ORIGINS] = _origins(view, self.cache.device) + 1
                view.notes[_SKIPPED] = torch.tensor([_skipped(view) + view.next - view.count])
                self.cache._renumber(seq, layer)

    def _evict_per_head(
        self, seq: int, layers: list[int], order: torch.Tensor, keep: torch.Tensor
    ) -> None:
        entries = order[:, None].expand(-1, keep.shape[1], -1).gather(2, keep).transpose(1, 2)
        for layer, view, own in zip(layers, self._views(seq, layers), entries, strict=True):
            origins = _origins(view, own.device).expand(-1, own.shape[1]).gather(0, own)
            self.cache._keep_per_head(seq, layer, own).columns[_ORIGINS] = origins + 1


def _rows(ubatch: UBatch) -> dict[int, list[int]]:
    """Each sequence's tokens in the micro-batch."""
    rows: dict[int, list[int]] = {}
    start = 0
    for owners, positions in ubatch._runs:
        for seq in owners:
            rows.setdefault(seq, []).extend(range(start, start + len(positions)))
        start += len(positions)
    return rows


def _history(view: View, like: torch.Tensor, added: int) -> History:
    if _MARKS not in view.notes:
        return History()
    version, *marks = view.notes[_MARKS].tolist()
    if version != _VERSION:
        Field(version, "the loaded eviction state: version").version(_VERSION)
    following, in_prompt, steps = marks
    queries, removed = view.notes.get(_QUERIES), following - (view.next - added)
    if queries is not None:
        # Queries go with their tokens, and are stale once those have moved.
        end, older = queries.shape[1] - removed, view.count - added
        alike = (len(queries), queries.shape[2:]) == (len(like), like.shape[2:])
        if removed < 0 or min(end, older) <= 0 or not alike or queries.dtype != like.dtype:
            queries = None
        elif removed or end > older:
            queries = queries[:, max(end - older, 0) : end]
    return History(queries, bool(in_prompt), steps)


def _skipped(view: View) -> int:
    """How far re-rotation has lowered the sequence's next position."""
    return int(view.notes[_SKIPPED]) if _SKIPPED in view.notes else 0


def _origins(view: View, device: torch.device) -> torch.Tensor:
    """[entries, 1 or kv_heads]. The column holds each origin plus one, and 0 for newer tokens."""
    origins = matrix([view.positions], len(view.positions), device).T.long() + _skipped(view)
    if _ORIGINS not in view.columns:
        return origins
    stored = view.column(_ORIGINS)
    return torch.where(stored > 0, stored - 1, origins)


def kept_positions(cache: KVCache, seq: int, layer: int) -> torch.Tensor:
    view = cache._ledger(layer, "kept_positions").view(whole("kept_positions: seq", seq))
    return _origins(view, cache.device)[cache._storage.indices(view.order())].T.squeeze(0)
