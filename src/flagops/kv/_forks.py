"""A cache and its forks: each has its own sequences, in one storage and one set of pools.

Invariants:

- The ledgers of all sound members group the layers alike, and those at one index share a pool.
- Only the member that changed last can have an open micro-batch, or have left a pool miscounted.
- A member that is dropped or interrupted is never read again: pools are counted anew without it.
- A change to several members is a list of assignments. If it is cut short, the next call ends it.
"""

from __future__ import annotations

import threading
import weakref
from array import array
from collections.abc import Callable
from functools import partial
from typing import Protocol

from flagops.kv._storage import Places, Remade, Storage
from flagops.kv.guard import Guard
from flagops.kv.tables.ledger import Ledger, serving
from flagops.kv.tables.placement import Placement
from flagops.kv.tables.pool import BlockPool
from flagops.kv.tables.states import StateLedger

_Assignment = tuple[object, str, object]


class Member(Protocol):
    guard: Guard
    ledgers: list[Ledger]
    placements: list[Placement]  # of its open micro-batch

    def settle(self) -> None: ...


class Forks:
    def __init__(self, storage: Storage, miscounted: bool = False) -> None:
        self.storage = storage
        self.lock = threading.RLock()
        self.has_freed = False  # pages of a member that is gone
        self._members: list[weakref.ref[Member]] = []
        self._last: weakref.ref[Member] | None = None
        # The garbage collector can run inside any change, so all that it does is append here.
        self._gone: list[object] = [None] if miscounted else []
        self._pending: list[_Assignment] = []

    def excerpt(self, storage: Remade) -> Remade:
        """For a copy of one member, with what that sees. It counts its pools anew."""
        return Remade(Forks, storage, len(self._members) > 1 or bool(self._gone))

    def join(self, member: Member, is_open: bool = False) -> None:
        self._members.append(weakref.ref(member, self._gone.append))
        if is_open:
            self._last = weakref.ref(member)

    def others(self, caller: Member) -> list[Member]:
        """The sound ones."""
        members = (member() for member in self._members)
        return [x for x in members if x and x is not caller and not x.guard.changing]

    def _other_last(self, caller: Member) -> Member | None:
        last = self._last() if self._last else None
        return None if last is caller else last

    def finish(self) -> None:
        for assignment in self._pending:
            setattr(*assignment)
        self._pending = []

    def _assign(self, assignments: list[_Assignment]) -> None:
        self._pending = assignments
        self.finish()

    def repair(self, caller: Member) -> None:
        """Makes up for members that were dropped or interrupted."""
        last = self._other_last(caller)
        if self._gone or self._pending or (last and last.guard.changing):
            with self.lock:  # the change may be another thread's, and still under way
                self.finish()
                if (last := self._other_last(caller)) and last.guard.changing:
                    self._gone.append(None)
                    self._last = None
                if self._gone and not caller.guard.changing:
                    self.recount(caller)

    def take_turn(self, caller: Member) -> None:
        """Before a change."""
        self.repair(caller)
        if not self._last or self._last() is not caller:
            if last := self._other_last(caller):
                last.settle()
            self._last = weakref.ref(caller)

    def recount(self, caller: Member) -> None:
        known, members = len(self._gone), [caller, *self.others(caller)]
        assignments: list[_Assignment] = [(self, "has_freed", True)]
        pools = self.storage.pools(ledger.layers for ledger in caller.ledgers)
        for index, ledgers in enumerate(zip(*(x.ledgers for x in members), strict=True)):
            pool = pools[index]
            for ledger in ledgers:
                for view in ledger.views.values():
                    pool.hold(view.blocks)
                assignments.append((ledger, "pool", pool))
            for placement in (x.placements[index] for x in members if x.placements):
                pool.hold(placement.left)
                for block in placement.left:
                    pool.leave(block, 1)
        self._members = [member for member in self._members if member()]
        self._assign(assignments)
        del self._gone[:known]

    def split(self, caller: Member) -> None:
        """Gives each layer a ledger of its own."""
        members = [caller, *self.others(caller)]
        split = [[one for ledger in x.ledgers for one in ledger.split()] for x in members]
        assignments: list[_Assignment] = []
        for member, ledgers in zip(members, split, strict=True):
            for ledger, first in zip(ledgers, split[0], strict=True):
                ledger.pool = first.pool
            served = serving(ledgers, self.storage.layout)
            assignments += [(member, "ledgers", ledgers), (member, "served", served)]
        self._assign(assignments)

    def split_heads(self, caller: Member) -> Callable[[], None]:
        """Gives each head a ledger of its own. No data moves, and no micro-batch may be open.

        Until anything else changes, the result takes that back.
        """
        old, storage = self.storage, self.storage.arranged(by_head=True)
        layout = storage.layout
        pools = dict(zip(layout.heads, storage.pools([x] for x in layout.heads), strict=True))
        assignments: list[_Assignment] = [(self, "storage", storage)]
        for member in (caller, *self.others(caller)):
            ledgers, served = [], serving(member.ledgers, layout)
            for layer, (heads, _) in layout.heads.items():
                whole, first = member.ledgers[served[layer]], old.pages[layer].index[layer]
                for head in range(heads):
                    own = first * old.num_blocks * heads + head
                    ledgers.append(whole.of_head(layer, head, pools[layer], own, heads))
            ledgers += member.ledgers[-1:] if layout.states else []
            assignments += [
                (member, "ledgers", ledgers),
                (member, "served", serving(ledgers, layout)),
            ]
        before = [(owner, name, getattr(owner, name)) for owner, name, _ in assignments]
        self._assign(assignments)
        return partial(self._assign, before)

    def grow(self, caller: Member, added: int, states: bool) -> None:
        """Pages keep their numbers, so a micro-batch stays open.

        Here and below, `states` chooses their pool in place of the pages'.
        """
        places = {pool: {b: b for b in pool.in_use()} for pool in _pools(caller, states)}
        size = self.storage.num_states if states else self.storage.num_blocks
        self._assign(self._moved(caller, size + added, places, states))

    def shrink(self, caller: Member, size: int, states: bool) -> None:
        """Numbers the pages in use from 0. No micro-batch may be open."""
        places = {x: {b: n for n, b in enumerate(x.in_use())} for x in _pools(caller, states)}
        assignments = self._moved(caller, size, places, states)
        for member in (caller, *self.others(caller)):
            for ledger in (x for x in member.ledgers if x.pool in places):
                new = places[ledger.pool]
                shifts = {new[b]: x for b, x in ledger.shifts.items()}
                assignments.append((ledger, "shifts", shifts))
                for view in ledger.views.values():
                    assignments.append((view, "blocks", array("i", [new[b] for b in view.blocks])))
        self._assign(assignments)

    def _moved(
        self, caller: Member, size: int, places: dict[BlockPool, Places], states: bool
    ) -> list[_Assignment]:
        pools = {pool: pool.resized(size * pool.heads, new) for pool, new in places.items()}
        used = [(layers, places[pool]) for pool, layers in _pools(caller, states).items()]
        if states:
            storage = self.storage.with_states(size, used[0][1])
        else:
            storage = self.storage.with_blocks(size, used)
        assignments: list[_Assignment] = [(self, "storage", storage)]
        for member in (caller, *self.others(caller)):
            assignments += [(x, "pool", pools[x.pool]) for x in member.ledgers if x.pool in pools]
        return assignments


def _pools(member: Member, states: bool) -> dict[BlockPool, list[int]]:
    """With the layers of a ledger that draws on each."""
    return {x.pool: x.layers for x in member.ledgers if (type(x) is StateLedger) == states}
