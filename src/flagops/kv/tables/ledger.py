"""Which sequence holds which page, for a set of layers that all hold the same tokens, or one head.

Invariants:

- A block's holders in the pool are the views that list it, a fork's included. An open placement
  keeps a block taken that it may have to give back.
- Each ledger has a pool of its own, except that the ledgers of single heads share theirs.
- All views that see a slot see the same token there, at the same position. So a slot is written or
  shifted only for all of its page's holders at once.
- `shifts[block][offset]` is how far the key in that slot has yet to turn. No token is placed or
  moved while a shift is pending.
- No token that a window has let go of lies within the window of a sequence's next position.
- A change is planned as an `Edit`, which writes only to slots that no view sees, and is entered
  once its data is in place. A failure before then changes nothing.
"""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kv.tables.layout import Layout
from flagops.kv.tables.pool import BlockPool, Promised
from flagops.kv.tables.spans import END, Span, end_of, including, mapped
from flagops.kv.tables.view import View


@dataclass
class Edit:
    ledger: Ledger
    views: dict[int, View] = field(default_factory=dict)
    copies: list[tuple[int, int]] = field(default_factory=list)  # of pages
    moves: list[tuple[int, int]] = field(default_factory=list)  # of slots
    shifts: dict[int, array[int]] = field(default_factory=dict)

    def enter(self) -> None:
        self.ledger.put(self.views)
        self.ledger.shifts.update(self.shifts)


class Ledger:
    def __init__(
        self, layers: list[int], pool: BlockPool, size: int, window: int, head: int | None = None
    ) -> None:
        self.layers, self.head = layers, head  # None is all
        self.size = size
        self.window = window  # 0 for none
        self.views: dict[int, View] = {}
        self.pool = pool
        self.shifts: dict[int, array[int]] = {}
        self.disturbed = False  # holes may have appeared since fragmentation was last measured

    def copy(self, pool: BlockPool, seqs: Iterable[int] | None = None) -> Ledger:
        """With views of its own. Given `seqs`, it may be used on those sequences only."""
        ledger = copy.copy(self)
        ledger.pool, ledger.shifts = pool, dict(self.shifts)
        seqs = self.views if seqs is None else seqs
        ledger.views = {seq: self.views[seq].copy() for seq in seqs if seq in self.views}
        return ledger

    def split(self) -> list[Ledger]:
        """One ledger for each layer."""
        if len(self.layers) == 1:
            return [self]
        ledgers = [self.copy(self.pool.copy()) for _ in self.layers]
        for ledger, layer in zip(ledgers, self.layers, strict=True):
            ledger.layers = [layer]
        return ledgers

    def of_head(self, layer: int, head: int, pool: BlockPool, first: int, step: int) -> Ledger:
        """One head's, whose page of block `b` is `first + b * step`. The first keeps the notes."""
        ledger = self.copy(pool)
        ledger.layers, ledger.head = [layer], head
        ledger.shifts = {first + block * step: x for block, x in self.shifts.items()}
        for view in ledger.views.values():
            view.blocks = array("i", [first + block * step for block in view.blocks])
            view.notes = {} if head else view.notes
            pool.hold(view.blocks)
        return ledger

    def view(self, seq: int) -> View:
        return self.views.get(seq) or View(self.size)

    def release(self, blocks: Iterable[int]) -> None:
        for block in self.pool.release(blocks):
            self.shifts.pop(block, None)

    def put(self, views: dict[int, View]) -> None:
        for view in views.values():
            self.pool.hold(view.blocks)
        for seq, view in views.items():
            if old := self.views.pop(seq, None):
                self.release(old.blocks)
            if view.next:
                self.views[seq] = view
        self.disturbed |= bool(views)

    def part(self, seq: int, spans: Sequence[Span], call: str) -> View:
        """The sequence's tokens in `spans`, which move nothing."""
        return self.view(seq).part(spans)

    def merged(self, seq: int, part: View, call: str) -> View:
        """The sequence, with the tokens of `part` besides."""
        held = self.views.get(seq)
        return held.merged(part) if held else part

    def remapped(self, seq: int, spans: Sequence[Span], call: str, promised: Promised) -> Edit:
        view = self.view(seq)
        edit = self.repositioned(seq, mapped(spans, view.positions), call, promised)
        edit.views[seq].follow(view, spans)
        return edit

    def repositioned(self, seq: int, positions: list[int], call: str, promised: Promised) -> Edit:
        """Give each entry a new position, or -1. Shared pages are copied if their keys turn."""
        view, size = self.view(seq), self.size
        if max(positions, default=0) >= END:
            raise expected(call, f"positions below {END}", max(positions))
        deltas = [
            new - old if new >= 0 else 0 for new, old in zip(positions, view.positions, strict=True)
        ]
        deltas += [0] * (-len(deltas) % size)
        turns = {
            page: part
            for page in range(len(view.blocks))
            if any(part := deltas[page * size : (page + 1) * size])
        }
        edit, blocks = Edit(self), view.blocks[:]
        shared = [page for page in turns if self.pool.is_shared(blocks[page])]
        for page, block in zip(shared, self.pool.spare(len(shared), call, promised), strict=True):
            edit.copies.append((blocks[page], block))
            blocks[page] = block
        for page, part in turns.items():
            if pending := self.shifts.get(view.blocks[page]):
                part = [a + b for a, b in zip(part, pending, strict=True)]
            edit.shifts[blocks[page]] = array("i", part)
        edit.views[seq] = view.edited(positions, blocks)
        return edit

    def check_window(self, seq: int, view: View, call: str) -> None:
        """Refuses a view whose next token would attend to one that has expired."""
        end = end_of(view.expired)
        if view.expired and end > (following := max(view.next, end)) - self.window + 1:
            raise UnsupportedError(
                f"{call}: sequence {seq} would go on at position {following}, where the window of"
                f" {self.window} in layer {self.layers[0]} needs tokens that it has let go of, up"
                f" to position {end - 1}; remove the whole sequence and decode it again, or fork"
                " it before it grows past the place to return to"
            )

    def expire(self, seq: int, repeats: bool = False) -> None:
        """Let go of what the window has left behind, a page or so at a time.

        With `repeats`, the next token may have the position of the last.
        """
        view, size = self.views[seq], self.size
        start = min(view.next - repeats - self.window + 1, view.top)
        if view.ordered and not view.columns:
            pages = 0
            while max(view.positions[pages * size : (pages + 1) * size]) < start:
                pages += 1
            if pages:
                # Tokens that share a position go together, even across a page's end.
                last = max(view.positions[: pages * size])
                gone = []
                for entry, position in enumerate(view.positions):
                    if position > last:
                        break
                    if position >= 0:
                        view.positions[entry] = -1
                        gone.append(position)
                view.count -= len(gone)
                view.expired = including(view.expired, gone)
                self.release(view.blocks[:pages])
                del view.blocks[:pages], view.positions[: pages * size], view.ages[: pages * size]
        elif start - view.swept >= size:
            expired = including(view.expired, (p for p in view.positions if p < start))
            view = view.edited([p if p >= start else -1 for p in view.positions])
            view.swept, view.expired = start, expired
            self.put({seq: view})


def copies(ledgers: list[Ledger], seqs: Iterable[int] | None = None) -> list[Ledger]:
    """Independent ones, for a rehearsal."""
    pools = {pool: pool.copy() for pool in {ledger.pool for ledger in ledgers}}
    return [ledger.copy(pools[ledger.pool], seqs) for ledger in ledgers]


def serving(ledgers: list[Ledger], layout: Layout) -> list[int]:
    """The index of each layer's ledger, or of its first head's, which the others follow.

    For a layer that attends to no pages it is the first.
    """
    indices = {layer: i for i, x in enumerate(ledgers) if not x.head for layer in x.layers}
    return [indices.get(layout.sources.get(i, -1), 0) for i in range(layout.num_layers)]


def next_position(ledgers: list[Ledger], seq: int) -> int:
    position = 0
    for ledger in ledgers:
        if (view := ledger.views.get(seq)) and view.next > position:
            position = view.next
    return position
