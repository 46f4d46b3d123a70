"""Which sequence holds which recurrent state: a ledger whose pages are the states' slots.

A view's last entry is the state after the token at that position, having taken in all from
`view.first` on. An entry before it is a state to which the sequence can be cut back.

A slot that a view sees is never written. A micro-batch reads one slot and writes another, so forks
share a state and a rollback copies nothing.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

from flagops.checks import expected
from flagops.errors import CacheFullError, UnsupportedError
from flagops.kv.tables.ledger import Edit, Ledger
from flagops.kv.tables.placement import Placement, TokenRun
from flagops.kv.tables.pool import BlockPool, Promised
from flagops.kv.tables.spans import END, Span, joined
from flagops.kv.tables.view import View

MOST_STATES = 2  # of one sequence


class StatesFullError(CacheFullError):
    """It is the states' slots that have run out, and not the pages."""


def view_of(
    first: int, positions: Sequence[int], slots: Iterable[int], like: View | None = None
) -> View:
    view = View(1)
    view.blocks, view.positions = array("i", slots), array("i", positions)
    view.first, view.count, view.ages = first, len(positions), array("q", [0] * len(positions))
    view.top, view.next, view.dense = positions[-1], positions[-1] + 1, len(positions) == 1
    view.notes = dict(like.notes) if like else {}
    return view


class StateLedger(Ledger):
    def __init__(self, pool: BlockPool) -> None:
        super().__init__([], pool, 1, 0)

    def split(self) -> list[Ledger]:
        return [self]

    def spare(self, count: int, call: str) -> list[int]:
        if count > self.pool.free:
            raise StatesFullError(
                f"{call}: the KV cache is full: {self.pool.free} of its {len(self.pool)} states are"
                " free, and a sequence that is decoded or loaded needs one besides its own; remove"
                " sequences or raise num_states"
            )
        return self.pool.spare(count, call)

    def followed(self, seq: int, spans: Sequence[Span]) -> View | None:
        """The sequence after `spans`, or None if its state cannot follow them."""
        view, kept, deltas = self.view(seq), [], set()
        for start, end, add, divisor in spans:
            if (low := max(view.first, start, -add)) < (high := min(view.next, end)):
                kept.append((low, high))
                deltas |= {(p + add) // divisor - p for p in (low, high - 1)}
        if not kept:
            return View(1)
        (start, end), *rest = joined(kept)
        if rest or len(deltas) > 1 or start > view.first or end - 1 not in view.positions:
            return None
        count, delta = view.positions.index(end - 1) + 1, deltas.pop()
        if end + delta > END:
            raise expected("seq_add", f"positions below {END}", end + delta - 1)
        positions = [position + delta for position in view.positions[:count]]
        return view_of(start + delta, positions, view.blocks[:count], view)

    def part(self, seq: int, spans: Sequence[Span], call: str) -> View:
        if (view := self.followed(seq, spans)) is None:
            held = self.view(seq)
            raise UnsupportedError(
                f"{call}: the recurrent state of sequence {seq} has taken in positions"
                f" [{held.first}, {held.next}), and can be removed, copied or moved only with all"
                " of them; remove the whole sequence and decode it again, or fork it while it"
                " stands at the place to return to"
            )
        return view

    def remapped(self, seq: int, spans: Sequence[Span], call: str, promised: Promised) -> Edit:
        return Edit(self, {seq: self.part(seq, spans, call)})

    def merged(self, seq: int, part: View, call: str) -> View:
        held = self.view(seq)
        if held.next and part.next and _identity(held) != _identity(part):
            raise UnsupportedError(
                f"{call}: sequence {seq} has a recurrent state of its own, and two cannot be"
                f" merged; empty it first with seq_rm({seq})"
            )
        return held if held.next else part

    def check_shared(self, runs: Sequence[TokenRun], call: str) -> None:
        """A token is computed once, so all its owners must come to it with one state."""
        states: dict[int, object] = {}
        for number, (owners, positions) in enumerate(runs):
            if len(owners) > 1:
                if len({states.get(seq, _identity(self.view(seq))) for seq in owners}) > 1:
                    raise UnsupportedError(
                        f"{call}: sequences {list(owners)} cannot share the token at position"
                        f" {positions[0]}, as their recurrent states differ; give each its own"
                    )
            states |= dict.fromkeys(owners, number)


def _identity(view: View) -> tuple[int, ...]:
    return view.next, *view.blocks[-1:]


class StatePlacement(Placement):
    """`slots` has one for each run. No sequence may have two runs."""

    ledger: StateLedger

    def __init__(self, ledger: StateLedger) -> None:
        super().__init__(ledger)
        self.sources: list[int] = []  # of each run; -1 if it starts from zeros
        self._views: dict[int, View] = {}  # as they were

    def add(self, runs: Sequence[TokenRun], age: int, call: str) -> None:
        ledger = self.ledger
        self.slots = ledger.spare(len(runs), call)
        for (owners, positions), slot in zip(runs, self.slots, strict=True):
            self._repeats |= type(positions) is not range
            for seq in owners:
                old = self._views[seq] = ledger.view(seq)
                first = old.first if old.next else positions[0]
                ledger.views[seq] = view_of(first, [positions[-1]], [slot], old)
                ledger.pool.hold([slot])
                for block in old.blocks:
                    ledger.pool.leave(block, 1)
                    self.left[block] = 0
            self.sources.append(old.blocks[-1] if old.next else -1)

    def undo(self) -> None:
        self.ledger.put(self._views)

    def commit(self, expire: bool = True) -> None:
        """Unless it is to `expire`, the state before the micro-batch stays as well."""
        ledger = self.ledger
        for seq, old in () if expire or self._repeats else self._views.items():
            if old.next:
                new = ledger.views[seq]
                slots = old.blocks[-1], new.blocks[-1]
                ledger.put({seq: view_of(old.first, [old.top, new.top], slots, new)})
        for block in self.left:
            ledger.pool.reclaim(block)


def place(ledgers: list[Ledger], runs: Sequence[TokenRun], age: int, call: str) -> list[Placement]:
    """Place the runs in every ledger, or in none."""
    placements = [StatePlacement(x) if type(x) is StateLedger else Placement(x) for x in ledgers]
    try:
        for placement in placements:
            placement.add(runs, age, call)
    except CacheFullError:
        for placement in placements:
            placement.undo()
        raise
    return placements
