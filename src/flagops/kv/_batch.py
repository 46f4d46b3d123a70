"""A batch of tokens: its positions, its split into micro-batches, and whether those fit."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any

from flagops.checks import expected, listed, one_of, whole
from flagops.errors import CacheFullError
from flagops.kv.tables.ledger import Ledger, copies, next_position
from flagops.kv.tables.placement import TokenRun, most_pages
from flagops.kv.tables.spans import END
from flagops.kv.tables.states import MOST_STATES, StateLedger, StatesFullError, place


def _owners(item: Any) -> tuple[int, ...]:
    if type(item) is int and item >= 0:
        return (item,)
    items = item if isinstance(item, tuple | list) else [item]
    if not items:
        raise expected("Batch: seq_ids", "at least one owner for each token", item)
    return tuple(dict.fromkeys(whole("Batch: seq_ids", seq) for seq in items))


class Batch:
    """Each token's sequence, or a tuple of owners. A token attends to its first owner.

    Without `positions`, each sequence continues where it stands.
    """

    def __init__(
        self, seq_ids: Iterable[int | Sequence[int]], positions: Iterable[int] | None = None
    ) -> None:
        owners = [_owners(item) for item in listed("Batch: seq_ids", seq_ids)]
        if not owners:
            raise expected("Batch: seq_ids", "at least one token", "none")
        if positions is not None:
            name = "Batch: positions"
            positions = [whole(name, position) for position in listed(name, positions)]
            if len(positions) != len(owners):
                raise expected(name, f"{len(owners)}, one a token", len(positions))
        self.owners = tuple(owners)
        self.positions = None if positions is None else tuple(positions)

    def __len__(self) -> int:
        return len(self.owners)


def runs_of(
    batch: Batch, indices: Iterable[int], ledgers: list[Ledger], call: str, begun: bool = False
) -> list[TokenRun]:
    """These tokens with their positions. If the batch has `begun`, they may repeat the last one."""
    following: dict[int, int] = {}
    runs = []
    for owners, group in itertools.groupby(indices, batch.owners.__getitem__):
        tokens = list(group)
        expects = [following.get(seq) or next_position(ledgers, seq) for seq in owners]
        positions: Sequence[int]
        if batch.positions is None:
            positions = range(max(expects), max(expects) + len(tokens))
        else:
            positions = [batch.positions[index] for index in tokens]
            for before, after in itertools.pairwise(positions):
                if not 0 <= after - before <= 1:
                    wanted = f"sequence {owners[0]} to go on from {before} without a gap or a fall"
                    raise expected(f"{call}: positions", wanted, after)
        if positions[-1] >= END:
            raise expected(f"{call}: positions", f"positions below {END}", positions[-1])
        for seq, position in zip(owners, expects, strict=True):
            may_repeat = batch.positions is not None and (begun or seq in following)
            if position and not 0 <= position - positions[0] <= may_repeat:
                wanted = f"sequence {seq} to continue at {position}"
                raise expected(f"{call}: positions", wanted, positions[0])
            following[seq] = positions[-1] + 1
        runs.append(TokenRun(owners, positions))
    if type(states := ledgers[-1]) is StateLedger:
        states.check_shared(runs, call)
    return runs


def split_batch(batch: Batch, n_ubatch: int, split: str, call: str) -> list[list[int]]:
    """Each micro-batch's tokens. No token comes before an earlier one of any of its owners."""
    if not isinstance(batch, Batch):
        raise expected(f"{call}: batch", "a flagops.kv.Batch", type(batch).__name__)
    n_ubatch, owners = whole(f"{call}: n_ubatch", n_ubatch, 1), batch.owners
    one_of(f"{call}: split", split, ("simple", "equal", "seq"))
    if split == "simple":
        return [list(range(len(owners))[i : i + n_ubatch]) for i in range(0, len(owners), n_ubatch)]
    waiting: dict[int, deque[int]] = {}
    for index, seqs in enumerate(owners):
        for seq in seqs:
            waiting.setdefault(seq, deque()).append(index)

    def ready(seqs: Iterable[int]) -> list[int]:
        heads = {waiting[seq][0] for seq in seqs if waiting[seq]}
        return sorted(i for i in heads if all(waiting[seq][0] == i for seq in owners[i]))

    def take(index: int) -> int:
        for seq in owners[index]:
            waiting[seq].popleft()
        return index

    ubatches = []
    while heads := ready(waiting):
        if split == "seq":
            ubatch = [take(heads[0])]
            while len(ubatch) < n_ubatch:
                current = set(owners[ubatch[-1]])
                heads = [i for i in ready(current) if current.issuperset(owners[i])]
                if not heads:
                    break
                ubatch.append(take(heads[0]))
        else:
            # Tokens that are ready together cannot have an owner in common.
            rows = [[take(index)] for index in heads[:n_ubatch]]
            sets = [set(owners[row[0]]) for row in rows]
            while (len(rows[0]) + 1) * len(rows) <= n_ubatch:
                heads = [i for seqs in sets for i in ready(seqs) if set(owners[i]) == seqs]
                if len(heads) < len(rows):
                    break
                for row, index in zip(rows, heads, strict=True):
                    row.append(take(index))
            ubatch = [index for row in rows for index in row]
        ubatches.append(ubatch)
    return ubatches


def single_runs(batch: Batch, ubatches: list[list[int]]) -> list[list[int]]:
    """Cuts micro-batches where a sequence would begin a second run, as a state is read once."""
    result: list[list[int]] = []
    for indices in ubatches:
        seen: set[int] = set()
        result.append([])
        for owners, run in itertools.groupby(indices, batch.owners.__getitem__):
            if not seen.isdisjoint(owners):
                seen.clear()
                result.append([])
            seen.update(owners)
            result[-1] += run
    return result


def rehearse(
    batch: Batch, ubatches: list[list[int]], scratch: list[Ledger], call: str, halve: bool = False
) -> list[list[int]]:
    """Place the micro-batches in ledgers that are then thrown away, or raise CacheFullError.

    With `halve`, one that does not fit is cut down until it does. Returns them as they fitted.
    """
    fitted = []
    for rest in ubatches:
        size = len(rest)
        while rest:
            try:
                placed = place(scratch, runs_of(batch, rest[:size], scratch, call, True), 0, call)
            except CacheFullError as error:
                if size == 1 or not halve:
                    if isinstance(error, StatesFullError):
                        raise
                    total = len(scratch[0].pool) // scratch[0].pool.heads
                    raise CacheFullError(
                        f"{call}: the KV cache is full: its {total} blocks have no room for"
                        f" {len(batch.owners)} more tokens; remove tokens or raise num_blocks"
                    ) from None
                size //= 2
                continue
            for placement in placed:
                placement.commit()
            fitted.append(rest[:size])
            rest = rest[size:]
            size = len(rest)
    return fitted


def fits(batch: Batch, ubatches: list[list[int]], ledgers: list[Ledger], call: str) -> bool:
    """Checks the positions too. Only a tight fit or a shared token needs a rehearsal."""
    counts: Counter[int] = Counter()
    for owners, positions in runs_of(batch, range(len(batch.owners)), ledgers, call):
        for seq in owners:
            counts[seq] += len(positions)
    needs = most_pages(ledgers, counts)
    if type(ledgers[-1]) is StateLedger:
        needs[ledgers[-1].pool] = len(counts) * min(len(ubatches), MOST_STATES)
    if counts.total() == len(batch.owners) and all(n <= pool.free for pool, n in needs.items()):
        return True
    try:
        rehearse(batch, ubatches, copies(ledgers, counts), call)
    except CacheFullError:
        return False
    return True
