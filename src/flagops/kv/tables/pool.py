"""Which blocks are free, and how many holders each of the others has.

Invariants: a block with a holder is `taken`, and `free` counts those that are not. A block
without one is taken only between `leave` and `reclaim`.
"""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterable

from flagops.errors import CacheFullError


def no_room(call: str, needed: int, free: int, total: int) -> CacheFullError:
    return CacheFullError(
        f"{call}: the KV cache is full: this needs {needed} free blocks, and {free} of {total} are"
        " free; remove tokens, call defrag() or raise num_blocks"
    )


class BlockPool:
    def __init__(self, num_blocks: int, heads: int = 1) -> None:
        self.heads = heads  # how many draw on it, if each has a ledger of its own
        self.refs = array("i", [0]) * num_blocks
        self.taken = bytearray(num_blocks)
        self.free = num_blocks

    def __len__(self) -> int:
        return len(self.refs)

    @property
    def used(self) -> int:
        return len(self.refs) - self.free

    def copy(self) -> BlockPool:
        pool = copy.copy(self)
        pool.refs, pool.taken = self.refs[:], self.taken[:]
        return pool

    def resized(self, num_blocks: int, places: dict[int, int]) -> BlockPool:
        """A new pool. `places` has the new number of each block in use."""
        pool = BlockPool(num_blocks, self.heads)
        pool.hold(places.values())
        for old, new in places.items():
            pool.refs[new] = self.refs[old]
        return pool

    def is_shared(self, block: int) -> bool:
        return self.refs[block] > 1

    def in_use(self) -> list[int]:
        return [block for block, taken in enumerate(self.taken) if taken]

    def require(self, count: int, call: str, reused: int = 0) -> None:
        if count > self.free:
            needed, free, each = count + reused, self.free + reused, self.heads
            raise no_room(call, -(-needed // each), free // each, len(self) // each)

    def spare(self, count: int, call: str, promised: Promised | None = None) -> list[int]:
        """The lowest free blocks, so that memory which was never needed is never touched.

        They stay free until they are held. So plans that are entered together share `promised`.
        """
        taken, block = promised.get(self, (0, -1)) if promised else (0, -1)
        self.require(taken + count, call)
        blocks = [block := self.taken.index(0, block + 1) for _ in range(count)]
        if promised is not None:
            promised[self] = taken + count, block
        return blocks

    def unpromised(self, promised: Promised) -> int:
        return self.free - promised.get(self, (0,))[0]

    def hold(self, blocks: Iterable[int]) -> None:
        refs, taken = self.refs, self.taken
        for block in blocks:
            refs[block] += 1
            if not taken[block]:
                taken[block] = 1
                self.free -= 1

    def release(self, blocks: Iterable[int]) -> list[int]:
        """Returns the blocks that this frees."""
        freed = []
        for block in blocks:
            self.refs[block] -= 1
            if self.reclaim(block):
                freed.append(block)
        return freed

    def leave(self, block: int, holders: int) -> None:
        """Like `release`, but the block stays taken, since its holders may come back."""
        self.refs[block] -= holders

    def reclaim(self, block: int) -> bool:
        """Frees a taken block, if it has no holder."""
        if self.refs[block]:
            return False
        self.taken[block] = 0
        self.free += 1
        return True


Promised = dict[BlockPool, tuple[int, int]]  # how many of its free blocks, and the last of them
