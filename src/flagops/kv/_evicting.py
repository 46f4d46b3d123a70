"""Taking entries out of single layers or heads, and packing what is left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from flagops.checks import expected
from flagops.kv._store import Store
from flagops.kv.tables.ledger import Ledger
from flagops.kv.tables.packing import without
from flagops.kv.tables.pool import BlockPool, Promised

Gone = Mapping[tuple[int, int], list[int]]  # entries, by layer and head


def evict(store: Store, seq: int, entries: Mapping[Ledger, list[int]]) -> None:
    """Each ledger has one layer."""
    store.shift()
    promised, storage = Promised(), store.storage
    edits = [without(ledger, seq, gone, promised) for ledger, gone in entries.items()]
    # Numbered across the pool, the data of all layers of one shape moves in one call.
    plans: dict[Any, tuple[list[tuple[int, int]], ...]] = {x: ([], []) for x in storage.shapes}
    for edit in edits:
        copies, moves = plans[pages := storage.pages[edit.ledger.layers[0]]]
        page = pages.index[edit.ledger.layers[0]] * pages.num_blocks
        slot = page * pages.size
        copies += ((page + a, page + b) for a, b in edit.copies)
        moves += ((slot + a, slot + b) for a, b in edit.moves)
    for pages, (copies, _) in plans.items():
        pages.copy_pages(pages.layers[:1], copies)

    def fill_holes() -> None:
        for pages, (_, moves) in plans.items():
            if moves:
                pages.move(pages.layers[:1], *zip(*moves, strict=True))

    with store.guard.after(fill_holes):
        for edit in edits:
            edit.enter()


def thin(store: Store, seq: int, gone: Gone, call: str) -> None:
    """It is refused without room to copy the shared pages whose holes are to be filled."""
    entries: dict[Ledger, list[int]] = {}

    def check_room() -> None:
        entries.update({store.ledgers_of(layer)[head]: x for (layer, head), x in gone.items() if x})
        needs: Counter[BlockPool] = Counter()
        for ledger, own in entries.items():
            view = ledger.view(seq)
            pages = -(-(view.count - len(own)) // ledger.size)
            needs[ledger.pool] += min(sum(map(ledger.pool.is_shared, view.blocks)), pages)
        for pool, count in needs.items():
            pool.require(count, call)

    store.split_heads(check_room)
    evict(store, seq, entries)


def unwanted(store: Store, seq: int, keep: Any) -> Gone:
    """From the argument of `seq_thin`."""
    name, layout, end = "seq_thin: keep", store.layout, store.next_position(seq)
    if not isinstance(keep, list | tuple | torch.Tensor) or len(keep) != layout.num_layers:
        got: object = (
            len(keep) if isinstance(keep, list | tuple | torch.Tensor) else type(keep).__name__
        )
        raise expected(name, f"a mask or None for each of {layout.num_layers} layers", got)
    gone = {}
    for layer, mask in enumerate(keep):
        if mask is None:
            continue
        if layer not in layout.heads or store.windows[layer]:
            wanted = f"None for layer {layer}, which has a window or no pages of its own"
            raise expected(name, wanted, "a mask")
        form = torch.bool, (layout.heads[layer].number, end)
        is_tensor = isinstance(mask, torch.Tensor)
        if (got := (mask.dtype, tuple(mask.shape)) if is_tensor else type(mask).__name__) != form:
            raise expected(name, f"{form} for layer {layer}", got)
        ledgers = store.ledgers_of(layer)
        for head, stays in enumerate(mask.tolist()):
            view = ledgers[head % len(ledgers)].view(seq)
            gone[layer, head] = [i for i in view.order()[1:-1] if not stays[view.positions[i]]]
    return gone
