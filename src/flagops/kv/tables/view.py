"""One sequence's view of its pages, in one set of layers.

Entry `i` of a view is offset `i % size` of page `blocks[i // size]`. Invariants:

- `positions` and `ages` have one item per entry. A position of -1 is a hole.
- Every page holds a token and is listed once. The last entry is a token.
- `count`, `top`, `ordered` and `dense` summarise `positions`, so a decode step need not scan it.
  The two flags may be false without cause, and are never true without it.
- Only placement changes a view that a ledger holds. Everything else builds a new one.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from flagops.kv.tables.spans import (
    Ranges,
    Span,
    excluding,
    joined,
    mapped,
    mapped_end,
    mapped_ranges,
)

HOLE = array("i", [-1])
# With a note of NAME + POSITIONS, a token that is removed has NAME[:, its row] zeroed.
POSITIONS = ".positions"


def upload(numbers: array[int], device: torch.device) -> torch.Tensor:
    """On a CPU the tensor shares the array's memory, so the array must be left alone."""
    dtype = torch.int32 if numbers.typecode == "i" else torch.int64
    tensor = torch.frombuffer(numbers, dtype=dtype) if numbers else torch.empty(0, dtype=dtype)
    return tensor if tensor.device == device else tensor.to(device)


def matrix(
    rows: Sequence[array[int]], width: int, device: torch.device, shape: Sequence[int] = ()
) -> torch.Tensor:
    """The rows have one axis, or those of `shape`."""
    flat = array("i")
    for row in rows:
        flat += row
        flat += HOLE * (width - len(row))
    return upload(flat, device).view(*shape or [len(rows)], width)


def _padded(column: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([column, column.new_zeros(length - len(column), *column.shape[1:])])


class View:
    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks = array("i")
        self.positions = array("i")
        self.ages = array("q")  # the order of arrival, which a copy of a token keeps
        self.count = 0
        self.first = 0  # the lowest position that a recurrent state has taken in
        self.top = -1  # the highest position
        self.next = 0  # top + 1, or more if `evicted`
        self.ordered = True  # positions never fall
        self.dense = True  # no holes, and positions rise by one
        self.evicted = False  # tokens are missing that the sequence still counts
        self.grouped = 0  # Self-Extend is done with the positions below this
        self.swept = 0  # where the window began at the last scan for expired tokens
        self.expired: Ranges = ()  # tokens of the sequence that the window has let go of
        self.unwritten: Ranges = ()  # tokens whose micro-batch was closed before it had attended
        # Both follow forks and files. Never write into a tensor: `Layers.split`, then replace it.
        self.columns: dict[str, torch.Tensor] = {}  # a row per entry; missing last rows are zeros
        self.notes: dict[str, torch.Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Without what removed tokens left, or the rest of a tensor of which it has a part."""
        holes = [entry for entry, position in enumerate(self.positions) if position < 0]
        columns = {name: self.column(name) for name in self.columns}
        for column in columns.values():
            column[holes] = 0
        notes = {name: note.clone() for name, note in self.notes.items()}
        return vars(self) | {"columns": columns, "notes": notes}

    def copy(self) -> View:
        view = View.__new__(View)
        vars(view).update(vars(self))
        view.blocks, view.positions, view.ages = self.blocks[:], self.positions[:], self.ages[:]
        view.columns, view.notes = dict(self.columns), dict(self.notes)
        return view

    def order(self) -> Sequence[int]:
        """The tokens' entries, oldest first: by position, then by age."""
        if self.dense:
            return range(self.count)
        entries = [entry for entry, position in enumerate(self.positions) if position >= 0]
        entries.sort(key=self.ages.__getitem__)
        entries.sort(key=self.positions.__getitem__)
        return entries

    def slots(self, entries: Sequence[int]) -> list[int]:
        blocks, size = self.blocks, self.size
        return [blocks[entry // size] * size + entry % size for entry in entries]

    def column(self, name: str) -> torch.Tensor:
        return _padded(self.columns[name], len(self.positions))

    def lowest(self) -> int:
        live = (position for position in self.positions if position >= 0)
        return next(live, -1) if self.ordered else min(live, default=-1)

    def pad(self) -> None:
        """Fill the last page with holes. The caller goes on to restore the invariants."""
        missing = len(self.blocks) * self.size - len(self.positions)
        self.positions.extend(HOLE * missing)
        self.ages.extend([0] * missing)

    def edited(
        self,
        positions: list[int],
        blocks: Sequence[int] | None = None,
        sources: Sequence[int] | None = None,
    ) -> View:
        """A view with these entries, less its empty pages. Entry i was entry `sources[i]` here."""
        size, view = self.size, View(self.size)
        ages = self.ages if sources is None else array("q", [self.ages[i] for i in sources])
        origins: list[int] = []
        for page, block in enumerate(self.blocks if blocks is None else blocks):
            part = slice(page * size, (page + 1) * size)
            if max(entries := positions[part], default=-1) >= 0:
                view.blocks.append(block)
                view.positions.fromlist(entries)
                view.ages.extend(ages[part])
                if self.columns:
                    origins += (sources or range(len(positions)))[part]
        while view.positions and view.positions[-1] < 0:
            view.positions.pop()
            view.ages.pop()
        live = [position for position in view.positions if position >= 0]
        view.count, view.top = len(live), max(live, default=-1)
        view.ordered = live == sorted(live)
        rising = range(view.top + 1 - len(live), view.top + 1)
        view.dense = len(live) == len(view.positions) and live == list(rising)
        view.evicted, view.notes = self.evicted, dict(self.notes)
        view.expired, view.unwritten = self.expired, self.unwritten
        view.next = max(view.top + 1, self.next if self.evicted else 0)
        view.grouped = min(self.grouped, view.next)
        view.columns = {name: self.column(name)[origins[: len(view.ages)]] for name in self.columns}
        return view

    def follow(self, before: View, spans: Sequence[Span]) -> View:
        """Move the marks that `before` kept between its positions, as `spans` moved those."""
        self.next = max(self.top + 1, mapped_end(spans, before.next) if self.evicted else 0)
        self.grouped = min(mapped_end(spans, before.grouped), self.next)
        self.expired = mapped_ranges(spans, before.expired)
        self.unwritten = mapped_ranges(spans, before.unwritten)
        for name, positions in before.notes.items():
            if (rows := before.notes.get(owner := name.removesuffix(POSITIONS))) is None:
                continue
            if positions.shape == rows.shape[1:2] and owner != name:
                moved = self.notes[name] = positions.new_tensor(mapped(spans, positions.tolist()))
                gone = (moved < 0).nonzero()[:, 0]
                self.notes[owner] = rows.index_fill(1, gone.to(rows.device), 0)
        return self

    def part(self, spans: Sequence[Span]) -> View:
        """A view of the tokens in `spans`, which move nothing."""
        if any(span.start == 0 and span.end >= self.next for span in spans):
            return self.copy()
        if all(span.start >= min(span.end, self.next) for span in spans):
            return View(self.size)
        return self.edited(mapped(spans, self.positions)).follow(self, spans)

    def merged(self, other: View) -> View:
        """This view and those tokens of `other` that it lacks."""
        size, both = self.size, self.copy()
        both.pad()
        first = len(both.positions)
        both.blocks += other.blocks
        both.positions += other.positions
        both.ages += other.ages
        both.next, both.evicted = max(self.next, other.next), self.evicted or other.evicted
        both.expired = excluding(joined(self.expired + other.expired), both.positions)
        both.unwritten = joined(self.unwritten + other.unwritten)
        for name, like in (other.columns | self.columns).items():
            own, added = (view.columns.get(name, like[:0]) for view in (self, other))
            both.columns[name] = torch.cat([_padded(own, first), added])
        held = set(zip(self.ages, self.positions, strict=True))
        pages = {block: page for page, block in enumerate(self.blocks)}
        positions, sources = both.positions.tolist(), list(range(len(both.positions)))
        for entry in range(first, len(positions)):
            position, page = positions[entry], pages.get(both.blocks[entry // size])
            if position < 0 or (both.ages[entry], position) in held:
                positions[entry] = -1
            elif page is not None:
                to = page * size + entry % size
                positions[to], sources[to], positions[entry] = position, entry, -1
        return both.edited(positions, sources=sources)
