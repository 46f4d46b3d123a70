"""Giving slots to one micro-batch's tokens, in a way that can be undone exactly.

Until `commit`, no slot that a view saw beforehand is given out, and no page is freed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from flagops.kv.tables.ledger import Ledger
from flagops.kv.tables.pool import BlockPool
from flagops.kv.tables.view import View


class TokenRun(NamedTuple):
    """Neighbouring tokens of a batch that have the same owners."""

    owners: tuple[int, ...]
    positions: Sequence[int]


class Placement:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.slots: list[int] = []
        self.copies: list[tuple[int, int]] = []  # to be made before the tokens are written
        self.lengths: list[int] = []  # of each run's first owner, once the run was added
        self._before: dict[int, tuple[int, int, int, int, int, bool]] = {}
        self.left: dict[int, int] = {}  # pages that were copied, and how far their leavers saw
        self._unwritten: set[int] = set()  # shared pages whose new tokens a copy would miss
        self._repeats = False  # positions were given, so the batch's next may repeat the last

    def add(self, runs: Sequence[TokenRun], age: int, call: str) -> None:
        """If this finds no room, `undo` restores the ledger."""
        size = self.ledger.size
        for owners, positions in runs:
            views = [self._touch(seq) for seq in owners]
            count, done = len(positions), 0
            self._repeats |= type(positions) is not range
            offset = self._tail(views, call)
            while done < count:
                if not offset:
                    (block,) = self.ledger.pool.spare(1, call)
                    self.ledger.pool.hold([block] * len(views))
                    for view in views:
                        view.pad()
                        view.blocks.append(block)
                block, step = views[0].blocks[-1], min(size - offset, count - done)
                self.slots += range(block * size + offset, block * size + offset + step)
                for view in views:
                    view.positions.extend(positions[done : done + step])
                    view.ages.extend(range(age + done, age + done + step))
                offset, done = 0, done + step
            first, last, age = positions[0], positions[-1], age + count
            for view in views:
                follows = last - first == count - 1 and (first == view.top + 1 or not view.count)
                view.count += count
                view.dense &= follows and view.count == len(view.positions)
                view.top, view.next = last, last + 1
            if len(views) > 1:
                self._unwritten.add(views[0].blocks[-1])
            self.lengths.append(len(views[0].positions))

    def _touch(self, seq: int) -> View:
        view = self.ledger.views[seq] = self.ledger.view(seq)
        if seq not in self._before:
            tail, length = view.blocks[-1] if view.blocks else -1, len(view.positions)
            self._before[seq] = (tail, length, view.count, view.top, view.next, view.dense)
        return view

    def _tail(self, views: list[View], call: str) -> int:
        """Where in their last page the views may write, or 0 if they need a new page."""
        ledger = self.ledger
        offset = len(views[0].positions) % ledger.size
        if not offset:
            return 0
        block = views[0].blocks[-1]
        for view in views[1:]:
            if len(view.positions) % ledger.size != offset or view.blocks[-1] != block:
                return 0
        seen = self.left.get(block, 0)
        if ledger.pool.refs[block] == len(views) and offset >= seen:
            return offset
        if block in self._unwritten:
            return 0
        (own,) = ledger.pool.spare(1, call)
        ledger.pool.hold([own] * len(views))
        ledger.pool.leave(block, len(views))
        self.left[block] = max(seen, offset)
        self.copies.append((block, own))
        for view in views:
            view.blocks[-1] = own
        return offset

    def undo(self) -> None:
        ledger = self.ledger
        for seq, (tail, length, count, top, following, dense) in self._before.items():
            view, pages = ledger.views[seq], -(-length // ledger.size)
            ledger.release(view.blocks[pages:])
            del view.blocks[pages:], view.positions[length:], view.ages[length:]
            if pages and view.blocks[-1] != tail:
                ledger.pool.hold([tail])
                ledger.release(view.blocks[-1:])
                view.blocks[-1] = tail
            view.count, view.top, view.next, view.dense = count, top, following, dense
            view.columns = {name: column[:length] for name, column in view.columns.items()}
            if not view.next:
                del ledger.views[seq]

    def commit(self, expire: bool = True) -> None:
        ledger = self.ledger
        ledger.disturbed |= bool(self._unwritten)
        for block in self.left:
            ledger.pool.reclaim(block)
        if ledger.window and expire:
            for seq in self._before:
                ledger.expire(seq, self._repeats)


def most_pages(ledgers: list[Ledger], counts: dict[int, int]) -> dict[BlockPool, int]:
    """The most that these numbers of tokens can take of each pool, if each token has one owner."""
    needs: dict[BlockPool, int] = {}
    for ledger in ledgers:
        size, pages = ledger.size, needs.get(ledger.pool, 0)
        for seq, count in counts.items():
            view = ledger.views.get(seq)
            offset = len(view.positions) % size if view else 0
            pages += -(-(offset + count) // size)
            if view and offset and not ledger.pool.is_shared(view.blocks[-1]):
                pages -= 1
        needs[ledger.pool] = pages
    return needs
