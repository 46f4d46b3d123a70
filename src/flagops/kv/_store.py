"""A cache's working parts: ledgers plan each change, the storage moves its data, and the ledgers
enter it. Arguments come here checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from flagops.checks import expected, whole
from flagops.errors import UnsupportedError
from flagops.kv._books.ledger import Edit, Ledger, next_position
from flagops.kv._books.packing import defragmented, is_fragmented
from flagops.kv._books.placement import Placement, Run, place
from flagops.kv._books.view import Span, mapped
from flagops.kv._rope import Rope
from flagops.kv._storage import Storage

Observer = Callable[[int, torch.Tensor, float, float], None]  # layer, query, scale, soft cap


class Tables(NamedTuple):
    """One ledger's arguments for the ops. Each run of the micro-batch is one sequence there."""

    slots: torch.Tensor
    block_tables: torch.Tensor
    seq_lens: torch.Tensor
    query_starts: torch.Tensor
    query_positions: torch.Tensor | None
    key_positions: torch.Tensor | None
    window: int


@dataclass(eq=False)
class Step:
    """What a cache knows of a micro-batch."""

    runs: list[Run]
    unfinished: Callable[[], set[int]] = set  # the sequences with later tokens in the batch
    tables: list[Tables] = field(default_factory=list)  # one for each ledger, while it is open
    attended: set[int] = field(default_factory=set)  # layers
    # For eviction: it sees each layer's queries, and acts once the micro-batch is final.
    on_attend: Observer | None = None
    on_keep: Callable[[], None] | None = None


class Store:
    def __init__(
        self,
        storage: Storage,
        ropes: list[Rope | None],
        windows: list[int],  # 0 for none
        threshold: float | None,  # of fragmentation
    ) -> None:
        self.storage, self.ropes, self.windows, self.threshold = storage, ropes, windows, threshold
        self.age = 0  # of the next token
        self.step: Step | None = None  # the open micro-batch
        self._placements: list[Placement] = []
        self.clear()

    @property
    def free_blocks(self) -> int:
        return min(ledger.pool.free for ledger in self.ledgers)

    def clear(self) -> None:
        self.settle()
        # Layers with one rotation share a ledger, so that its shift is one call: done or not done.
        alike: dict[tuple[int, Rope | None], list[int]] = {}
        for layer, kind in enumerate(zip(self.windows, self.ropes, strict=True)):
            alike.setdefault(kind, []).append(layer)
        sizes = self.storage.num_blocks, self.storage.size
        self.serve([Ledger(layers, *sizes, window) for (window, _), layers in alike.items()])
        self.known: set[int] = set()

    def serve(self, ledgers: list[Ledger]) -> None:
        self.ledgers = ledgers
        serving = {layer: i for i, ledger in enumerate(ledgers) for layer in ledger.layers}
        self.served = [serving[layer] for layer in range(len(serving))]

    def ledger(self, layer: int, call: str = "KVCache") -> Ledger:
        if whole(f"{call}: layer", layer) >= len(self.served):
            raise expected(f"{call}: layer", f"a layer in [0, {len(self.served)})", layer)
        return self.ledgers[self.served[layer]]

    def next_position(self, seq: int) -> int:
        """`seq_pos_max + 1`, unless an eviction took the newest tokens."""
        return next_position(self.ledgers, seq)

    def split(self) -> None:
        """Give each layer a ledger of its own, until `clear`."""
        self.settle()
        if len(self.ledgers) < len(self.served):
            self.serve([one for ledger in self.ledgers for one in ledger.split()])

    def remap(self, call: str, seq: int, spans: Sequence[Span]) -> None:
        """Move and remove positions in one step, or change nothing."""
        seq = whole(f"{call}: seq", seq)
        self.settle()
        edits = []
        for ledger in self.ledgers:
            if view := ledger.views.get(seq):
                edits.append(ledger.repositioned(seq, mapped(spans, view.positions), call))
                edits[-1].views[seq].follow(view, spans)
        self.enter(edits)

    def is_due(self, ledger: Ledger) -> bool:
        return is_fragmented(ledger, self.threshold) if self.threshold else False

    def tidy(self, always: bool) -> None:
        """Apply pending shifts, and defragment: `always`, or where that is due."""
        self.settle()
        self.shift()
        self.enter([defragmented(x)[0] for x in self.ledgers if always or self.is_due(x)])

    def shift(self) -> None:
        for ledger in self.ledgers:
            if ledger.shifts:
                if rope := self.ropes[ledger.layers[0]]:
                    self.storage.shift(ledger.layers, ledger.shifts, rope)
                ledger.shifts = {}

    def enter(self, edits: list[Edit]) -> None:
        for edit in edits:
            rope = self.ropes[edit.ledger.layers[0]]
            if edit.shifts and rope and rope.unshiftable:
                raise UnsupportedError(
                    f"keys with the {rope.unshiftable} layout cannot be shifted to other positions;"
                    " remove them with seq_rm and decode them again"
                )
        for edit in edits:
            self.storage.copy_pages(edit.ledger.layers, edit.copies)
            if edit.moves:
                self.storage.move(edit.ledger.layers, *zip(*edit.moves, strict=True))
        for edit in edits:
            edit.enter()

    def open(self, runs: list[Run], call: str, then: Callable[[list[Placement]], None]) -> None:
        """Place tokens. They can be taken back until `settle`, and are if `then` raises."""
        self.shift()
        self._placements = place(self.ledgers, runs, self.age, call)
        self.age += len(self._placements[0].slots)
        try:
            for placement in self._placements:
                self.storage.copy_pages(placement.ledger.layers, placement.copies)
            then(self._placements)
        except BaseException:
            self.settle(keep=False)
            raise

    def settle(self, keep: bool = True) -> None:
        """Close the open micro-batch, if there is one. Every change starts with this."""
        if self._placements:
            placements, self._placements = self._placements, []
            for placement in placements:
                placement.commit() if keep else placement.undo()
            if (step := self.step) is not None:
                then, step.on_keep = step.on_keep, None
                step.tables, self.step = [], None
                if keep:
                    self.known.update(seq for run in step.runs for seq in run.owners)
                    if then:
                        then()
