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
from typing import Protocol

from flagops.kv._storage import Remade, Storage
from flagops.kv.guard import Guard
from flagops.kv.tables.ledger import Ledger, serving
from flagops.kv.tables.placement import Placement
from flagops.kv.tables.pool import BlockPool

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

    def excerpt(self, seen: list[tuple[list[int], list[int]]]) -> Remade:
        """For a copy of one member, which sees these layers' slots. It counts its pools anew."""
        return Remade(Forks, self.storage.excerpt(seen), len(self._members) > 1 or bool(self._gone))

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
        for index, ledgers in enumerate(zip(*(x.ledgers for x in members), strict=True)):
            pool = BlockPool(self.storage.num_blocks)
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
            assignments += [(member, "ledgers", ledgers), (member, "served", serving(ledgers))]
        self._assign(assignments)

    def grow(self, caller: Member, added: int) -> None:
        """Pages keep their numbers, so a micro-batch stays open."""
        places = [{b: b for b in x.pool.in_use()} for x in caller.ledgers]
        self._assign(self._moved(caller, self.storage.num_blocks + added, places))

    def shrink(self, caller: Member, num_blocks: int) -> None:
        """Numbers the pages in use from 0. No micro-batch may be open."""
        places = [{b: i for i, b in enumerate(x.pool.in_use())} for x in caller.ledgers]
        assignments = self._moved(caller, num_blocks, places)
        for member in (caller, *self.others(caller)):
            for ledger, new in zip(member.ledgers, places, strict=True):
                shifts = {new[b]: x for b, x in ledger.shifts.items()}
                assignments.append((ledger, "shifts", shifts))
                for view in ledger.views.values():
                    assignments.append((view, "blocks", array("i", [new[b] for b in view.blocks])))
        self._assign(assignments)

    def _moved(self, caller: Member, size: int, places: list[dict[int, int]]) -> list[_Assignment]:
        used = list(zip(caller.ledgers, places, strict=True))
        pools = [ledger.pool.resized(size, new) for ledger, new in used]
        storage = self.storage.resized(size, [(ledger.layers, new) for ledger, new in used])
        assignments: list[_Assignment] = [(self, "storage", storage)]
        for member in (caller, *self.others(caller)):
            pairs = zip(member.ledgers, pools, strict=True)
            assignments += [(ledger, "pool", pool) for ledger, pool in pairs]
        return assignments
