"""Plans that pack part-empty pages. Sources and destinations never overlap."""

from collections.abc import Sequence

from flagops.kv._ledger import Edit, Ledger
from flagops.kv._view import View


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


def _moved(view: View, moves: dict[int, int], added: Sequence[int] = ()) -> View:
    size, blocks = view.size, [*view.blocks, *added]
    pages = {block: page for page, block in enumerate(blocks)}
    missing = len(blocks) * size - len(view.positions)
    positions = view.positions.tolist() + [-1] * missing
    sources = list(range(len(view.positions))) + [0] * missing
    for source, destination in moves.items():
        entry, to = (pages[slot // size] * size + slot % size for slot in (source, destination))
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
        tolerated = threshold * (len(ledger.refs) - ledger.free)
        holes = (len(view.positions) - view.count for view in ledger.views.values())
        at_most = sum(-(-count // ledger.size) for count in holes)
        ledger.disturbed = at_most > tolerated and defragmented(ledger)[1] > tolerated
    return ledger.disturbed


def packed(ledger: Ledger, seq: int) -> Edit:
    """Pack one sequence. If there is room, its tokens leave the shared pages that have holes."""
    view, size = ledger.view(seq), ledger.size
    if len(view.blocks) * size - view.count < size:
        return Edit(ledger)
    own, sparse, tokens, leaving = [], [], 0, 0
    for page, block in enumerate(view.blocks):
        entries = view.positions[page * size : (page + 1) * size]
        count = len(entries) - entries.count(-1)
        if ledger.refs[block] == 1:
            own.append(block)
            tokens += count
        elif count < size:
            sparse.append(block)
            leaving += count
    needed = max(-(-(tokens + leaving) // size) - len(own), 0)
    if needed > ledger.free:
        sparse, needed = [], 0
    added = ledger.spare(needed, "pack")
    moves = _fill_holes(own + added + sparse, set(_live(view)), size)
    return Edit(ledger, {seq: _moved(view, moves, added)}, moves=list(moves.items()))
