"""Plans that pack part-empty pages. Sources and destinations never overlap."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from flagops.kv.tables.ledger import Edit, Ledger
from flagops.kv.tables.pool import Promised
from flagops.kv.tables.view import View, upload


def _fill_holes(blocks: Sequence[int], live: set[int], size: int) -> dict[int, int]:
    """Moves that put the live slots of `blocks` first: the last tokens fill the first holes."""
    slots = [slot for block in blocks for slot in range(block * size, (block + 1) * size)]
    used = sum(slot in live for slot in slots)
    sources = [slot for slot in slots[used:] if slot in live]
    moves: dict[int, int] = {}
    hole: list[int] = []
    for index, slot in enumerate(slots[: used + 1]):
        if index < used and slot not in live:
            hole.append(slot)
        elif hole:
            moves.update(zip(sources[-len(hole) :], hole, strict=True))
            del sources[-len(hole) :]
            hole = []
    return moves


def _live(view: View) -> list[int]:
    return view.slots([entry for entry, position in enumerate(view.positions) if position >= 0])


def _moved(view: View, moves: dict[int, int]) -> View:
    size, blocks = view.size, view.blocks
    pages = {block: page for page, block in enumerate(blocks)}
    missing = len(blocks) * size - len(view.positions)
    positions = view.positions.tolist() + [-1] * missing
    sources = list(range(len(view.positions))) + [0] * missing
    for source, destination in moves.items():
        entry, to = (pages[slot // size] * size + slot % size for slot in (source, destination))
        if positions[entry] >= 0:  # else only another holder of the page sees the token
            positions[to], sources[to], positions[entry] = positions[entry], entry, -1
    return view.edited(positions, blocks, sources)


def defragmented(ledger: Ledger) -> tuple[Edit, int]:
    """The plan, and the fewest pages that it frees.

    Pages are packed with others that have the same holders, so what is shared stays shared.
    """
    size, edit, freed = ledger.size, Edit(ledger), 0
    holders: dict[int, list[int]] = {}
    for seq, view in ledger.views.items():
        for block in view.blocks:
            holders.setdefault(block, []).append(seq)
    groups: dict[tuple[int, ...], list[int]] = {}
    for block, holding in holders.items():
        if len(holding) == ledger.pool.refs[block]:  # else a fork of the cache holds it too
            groups.setdefault(tuple(holding), []).append(block)
    live = {slot for view in ledger.views.values() for slot in _live(view)}
    used = dict.fromkeys(holders, 0)
    for slot in live:
        used[slot // size] += 1
    changes: dict[int, dict[int, int]] = {}
    for seqs, blocks in groups.items():
        # Moves that free no page would cost time and gain nothing.
        if gain := sum(size - used[block] for block in blocks) // size:
            freed += gain
            moves = _fill_holes(blocks, live, size)
            edit.moves += moves.items()
            for seq in seqs:
                changes.setdefault(seq, {}).update(moves)
    edit.views = {seq: _moved(ledger.views[seq], moves) for seq, moves in changes.items()}
    return edit, freed


def is_fragmented(ledger: Ledger, threshold: float) -> bool:
    """Whether packing would free more than this share of the pages in use."""
    if ledger.disturbed:
        tolerated = threshold * ledger.pool.used / ledger.pool.heads
        holes = (len(view.positions) - view.count for view in ledger.views.values())
        at_most = sum(-(-count // ledger.size) for count in holes)
        ledger.disturbed = at_most > tolerated and defragmented(ledger)[1] > tolerated
    return ledger.disturbed


def without(ledger: Ledger, seq: int, entries: Iterable[int], promised: Promised) -> Edit:
    """Evict entries. Whole pages just leave the table; the last tokens fill any other holes.

    A shared page is copied before its holes are filled. With no room for that, the holes stay.
    """
    before, size = ledger.view(seq), ledger.size
    view, edit, holes = before.copy(), Edit(ledger), set(entries)
    view.evicted, view.dense, view.count = True, False, view.count - len(holes)
    if before.count < len(view.positions):
        holes.update(entry for entry, position in enumerate(view.positions) if position < 0)
    sources = array("q", range(len(view.positions)) if view.columns else ())
    counts = Counter(entry // size for entry in holes)
    empty = sorted(page for page, count in counts.items() if count == size)
    for page in reversed(empty):
        part = slice(page * size, (page + 1) * size)
        del view.blocks[page], view.positions[part], view.ages[part], sources[part]
    left = {e - bisect_left(empty, e // size) * size for e in holes if counts[e // size] < size}
    targets = sorted(entry for entry in left if entry < view.count)
    shared = sorted({e // size for e in targets if ledger.pool.is_shared(view.blocks[e // size])})
    if len(shared) > ledger.pool.unpromised(promised):
        view = before.copy()
        view.evicted = True
        positions = [-1 if entry in holes else p for entry, p in enumerate(view.positions)]
        return Edit(ledger, {seq: view.edited(positions)})
    for page, block in zip(shared, ledger.pool.spare(len(shared), "evict", promised), strict=True):
        edit.copies.append((view.blocks[page], block))
        view.blocks[page] = block
    movers = [entry for entry in range(view.count, len(view.positions)) if entry not in left]
    edit.moves = list(zip(view.slots(movers), view.slots(targets), strict=True))
    for numbers in (view.positions, view.ages, sources):
        for mover, target in zip(movers, targets, strict=True) if numbers else ():
            numbers[target] = numbers[mover]
        del numbers[view.count :]
    del view.blocks[-(-view.count // size) :]
    view.ordered &= not movers
    view.top = max(view.positions[-1:] if view.ordered else view.positions, default=-1)
    view.columns = {
        name: before.column(name)[upload(sources, column.device)]
        for name, column in before.columns.items()
    }
    edit.views[seq] = view
    return edit
