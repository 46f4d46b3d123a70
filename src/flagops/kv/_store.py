"""A cache's working parts: ledgers plan each change, the storage moves its data, and the ledgers
enter it. Arguments come here checked, and so does the guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from flagops.checks import expected, whole
from flagops.errors import CacheFullError, UnsupportedError
from flagops.kv._forks import Forks
from flagops.kv._rope import Rope
from flagops.kv._storage import Remade, Storage
from flagops.kv.guard import Guard
from flagops.kv.tables.ledger import Edit, Ledger, next_position, serving
from flagops.kv.tables.packing import defragmented, is_fragmented
from flagops.kv.tables.placement import Placement, TokenRun
from flagops.kv.tables.pool import Promised
from flagops.kv.tables.records import UBatchRecord
from flagops.kv.tables.spans import Span, including
from flagops.kv.tables.states import StateLedger, place


class Store:
    def __init__(
        self,
        storage: Storage,
        ropes: list[Rope | None],
        knows_ropes: bool,  # None among them then means no rotation
        windows: list[int],  # 0 for none
        threshold: float | None,  # of fragmentation
    ) -> None:
        self.ropes, self.windows, self.threshold = ropes, windows, threshold
        self.knows_ropes, self.forks, self.layout = knows_ropes, Forks(storage), storage.layout
        self.age = 0  # of the next token
        self.open_ubatch: UBatchRecord | None = None  # the open micro-batch
        self.placements: list[Placement] = []
        self.guard = Guard()
        self.paused = False  # a micro-batch that becomes final lets nothing expire
        self.clear()
        self.forks.join(self)

    def __getstate__(self) -> dict[str, Any]:
        """With a storage of its own, in which nothing is but the tokens that it sees."""
        with self.forks.lock:
            self.forks.repair(self)
            storage = self.storage.excerpt([], [], {}) if self.guard.changing else self._excerpt()
            return vars(self) | {"forks": self.forks.excerpt(storage)}

    def _excerpt(self) -> Remade:
        self.hide_unwritten()
        seen = [(x.layers, self._slots(i)) for i, x in enumerate(self.paged)]
        if not (ledger := self.states):
            return self.storage.excerpt(seen, [], {})
        held = {slot for view in ledger.views.values() for slot in view.blocks}
        slots = sorted(held.union(*(placement.left for placement in self.placements[-1:])))
        states = self.storage.gather_states(slots)
        if record := self.open_ubatch:
            for name in states.keys() - record.written:  # these have their last owner's
                for slot in self.placements[-1].slots:
                    states[name][slots.index(slot)].zero_()
        return self.storage.excerpt(seen, slots, states)

    def _slots(self, index: int) -> list[int]:
        """Of a ledger's tokens, and those that a rollback would give them."""
        ledger, size = self.ledgers[index], self.storage.size
        slots = {slot for view in ledger.views.values() for slot in view.slots(view.order())}
        for placement in self.placements[index : index + 1]:
            older = slots.difference(placement.slots)
            for old, new in reversed(placement.copies):
                older.update([old * size + i for i in range(size) if new * size + i in older])
            slots |= older
        return sorted(slots)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.forks.join(self, is_open=self.open_ubatch is not None)

    @property
    def storage(self) -> Storage:
        return self.forks.storage

    @property
    def states(self) -> StateLedger | None:
        """If there is one, it is the last ledger."""
        return ledger if type(ledger := self.ledgers[-1]) is StateLedger else None

    @property
    def paged(self) -> list[Ledger]:
        return self.ledgers[:-1] if self.layout.states else self.ledgers

    def usable(self, call: str) -> Store:
        self.guard.check(call)
        self.forks.repair(self)
        return self

    def fork(self) -> Store:
        """A store with the same sequences, in the same pages."""
        self.settle()
        self.shift()  # what is pending is known to one ledger only
        fork, guard, ledgers = Store.__new__(Store), Guard(), [x.copy(x.pool) for x in self.ledgers]
        own = {"guard": guard, "ledgers": ledgers, "ropes": [*self.ropes], "known": {*self.known}}
        with guard:
            fork.__setstate__(vars(self) | own)
            for ledger in ledgers:
                for view in ledger.views.values():
                    ledger.pool.hold(view.blocks)
        return fork

    @property
    def free_blocks(self) -> int:
        return min(
            (x.pool.free // x.pool.heads for x in self.paged), default=self.storage.num_blocks
        )

    def clear(self, data: bool = False) -> None:
        """It relies on nothing that an interrupted change can have left."""
        self.guard.changing = 1
        self._detach()
        self.forks.take_turn(self)
        # Layers with one rotation share a ledger, so that its shift is one call: done or not done.
        alike: dict[object, list[int]] = {}
        for layer, heads in self.layout.heads.items():
            alike.setdefault((heads, self.windows[layer], self.ropes[layer]), []).append(layer)
        groups: list[tuple[list[int], int | None]] = [(x, None) for x in alike.values()]
        if forks := self.forks.others(self):
            groups = [(x.layers, x.head) for x in forks[0].ledgers if x.layers]
        else:
            self.forks.storage = self.storage.arranged(by_head=False)
        *pools, for_states = self.storage.pools([*(layers for layers, _ in groups), ()])
        self.ledgers = [
            Ledger(layers, pool, self.storage.size, self.windows[layers[0]], head)
            for (layers, head), pool in zip(groups, pools, strict=True)
        ]
        if self.layout.states:
            self.ledgers.append(StateLedger(for_states))
        self.served = serving(self.ledgers, self.layout)
        self.known: set[int] = set()
        if forks:
            self.forks.recount(self)
        for ledger in {x.pool: x for x in self.ledgers}.values() if data else ():
            free = (block for block, taken in enumerate(ledger.pool.taken) if not taken)
            if ledger is self.states:
                self.storage.zero_states(free)
            else:
                self.storage.pages[ledger.layers[0]].zero(ledger.layers, free)
        self.guard.changing = 0

    def ledger(self, layer: int, call: str = "KVCache") -> Ledger:
        if whole(f"{call}: layer", layer) >= len(self.served):
            raise expected(f"{call}: layer", f"a layer in [0, {len(self.served)})", layer)
        return self.ledgers[self.served[layer]]

    def ledgers_of(self, layer: int) -> list[Ledger]:
        """A layer's one, or those of its heads."""
        first, source = self.served[layer], self.layout.sources[layer]
        count = self.layout.heads[source].number if self.storage.by_head else 1
        return self.ledgers[first : first + count]

    def next_position(self, seq: int) -> int:
        """`seq_pos_max + 1`, unless an eviction took the newest tokens."""
        return next_position(self.ledgers, seq)

    def split(self) -> None:
        """Give each layer a ledger of its own, until `clear`."""
        self.settle()
        if len(self.paged) < len(self.layout.heads):
            self.forks.split(self)

    def split_heads(self, check_room: Callable[[], object] = lambda: None) -> None:
        """Give each head a ledger of its own, and all of one shape one pool, until `clear`.

        If `check_room` then finds none, the heads stay together.
        """
        self.settle()
        undo = None if self.storage.by_head else self.forks.split_heads(self)
        try:
            check_room()
        except CacheFullError:
            if undo:
                undo()
            raise

    def remap(self, call: str, seq: int, spans: Sequence[Span], grouped: int | None = None) -> None:
        """Move and remove positions in one step, or change nothing."""
        seq = whole(f"{call}: seq", seq)
        self.settle()
        edits, promised = [], Promised()
        for ledger in reversed(self.ledgers):  # a state's refusal comes before any lack of room
            if seq in ledger.views:
                edits.append(ledger.remapped(seq, spans, call, promised))
                if grouped is not None:
                    edits[-1].views[seq].grouped = grouped
        self.enter(edits[::-1], call)

    def is_due(self, ledger: Ledger) -> bool:
        return is_fragmented(ledger, self.threshold) if self.threshold else False

    def tidy(self, always: bool) -> None:
        """Apply pending shifts, and defragment: `always`, or where that is due."""
        self.settle()
        self.shift()
        self.enter([defragmented(x)[0] for x in self.paged if always or self.is_due(x)], "defrag")

    def shift(self) -> None:
        for ledger in self.ledgers:
            if ledger.shifts and (rope := self.ropes[ledger.layers[0]]):
                pages = self.storage.pages[ledger.layers[0]]
                with self.guard.after(partial(pages.shift, ledger.layers, ledger.shifts, rope)):
                    ledger.shifts = {}
            elif ledger.shifts:  # its keys are not rotated
                ledger.shifts = {}

    def why_unshiftable(self, layer: int) -> str | None:
        if not self.knows_ropes:
            return (
                "keys cannot be shifted to other positions, as this KVCache has no rope; give it"
                " the model's Rope, or rope=[None] * num_layers if the keys are not rotated"
            )
        if (rope := self.ropes[layer]) and rope.unshiftable:
            return (
                f"keys with the {rope.unshiftable} layout cannot be shifted to other positions;"
                " remove them with seq_rm and decode them again"
            )
        return None

    def enter(self, edits: list[Edit], call: str, known: Iterable[int] = ()) -> None:
        for edit in edits:
            if edit.shifts and (why := self.why_unshiftable(edit.ledger.layers[0])):
                raise UnsupportedError(f"{call}: {why}")
            for seq, view in edit.views.items():
                edit.ledger.check_window(seq, view, call)
        for edit in edits:
            layers = edit.ledger.layers
            if edit.copies:
                self.storage.pages[layers[0]].copy_pages(layers, edit.copies)
            if edit.moves:
                self.storage.pages[layers[0]].move(layers, *zip(*edit.moves, strict=True))
        with self.guard:
            for edit in edits:
                edit.enter()
            self.known.update(known)

    def open(
        self, record: UBatchRecord, call: str, then: Callable[[list[Placement]], None]
    ) -> None:
        """Place tokens. They can be taken back until `settle`, and are if `then` raises."""
        self.shift()
        with self.guard:
            try:
                self.placements = place(self.ledgers, record.runs, self.age, call)
            except CacheFullError:
                self.guard.undone()
                raise
            record.refusal = self._refusal(record.runs)
            self.open_ubatch, record.applied = record, True
            self.age += len(self.placements[0].slots)
            try:
                for placement in self.placements:
                    if placement.copies:
                        layers = placement.ledger.layers
                        self.storage.pages[layers[0]].copy_pages(layers, placement.copies)
                then(self.placements)
            except BaseException:
                self.settle(keep=False)
                self.guard.undone()
                raise

    def _refusal(self, runs: list[TokenRun]) -> str | None:
        for ledger in self.ledgers:
            for (seq, *_), positions in runs:
                for start, end in ledger.views[seq].unwritten:
                    if not ledger.window or end > positions[0] - ledger.window + 1:
                        return (
                            f"attend: sequence {seq} has no keys at positions [{start}, {end}):"
                            " the cache was changed before their micro-batch had attended in every"
                            f" layer; take them back with seq_rm({seq}, {start}, -1)"
                        )
        return None

    def settle(self, keep: bool = True, meant: bool = False) -> None:
        """Close the open micro-batch, if there is one. Every change starts with this.

        Unless its driver `meant` it to end here, tokens that lack keys are not attended to. With
        states they could not be removed later, so they are taken back now.
        """
        self.forks.take_turn(self)
        if (record := self.open_ubatch) is None:
            return
        lacking = len(record.written) < len(self.layout.parts)
        if lacking and self.layout.states and not meant:
            keep = False
        if keep and lacking:
            self.hide_unwritten()
            self.storage.zero_states(self.placements[-1].slots if self.layout.states else ())
        with self.guard:
            placements, then = self.placements, record.on_keep
            self._detach()
            if keep and lacking and not meant:
                self._mark_unwritten(record)
            for placement in placements:
                placement.commit(not self.paused) if keep else placement.undo()
            if keep:
                self.known.update(seq for run in record.runs for seq in run.owners)
                if then:
                    then()
            else:
                record.applied = False
                record.written.clear()

    def _mark_unwritten(self, record: UBatchRecord) -> None:
        for ledger in self.ledgers:
            if not record.written.issuperset(ledger.layers):
                for owners, positions in record.runs:
                    for view in map(ledger.view, owners):
                        view.unwritten = including(view.unwritten, positions)

    def take_back(self, record: UBatchRecord) -> None:
        """For handlers: it raises nothing that would hide their exception."""
        if self.open_ubatch is record and not self.guard.changing:
            self.settle(keep=False)

    def hide_unwritten(self) -> None:
        """Where the open micro-batch has not attended, its slots hold their last owner's keys."""
        if self.open_ubatch and len(written := self.open_ubatch.written) < len(self.layout.parts):
            for placement in self.placements:
                layers = placement.ledger.layers
                if skipped := tuple(sorted(set(layers) - written) if written else layers):
                    self.storage.pages[layers[0]].blank(skipped, placement.slots)

    def check_states_written(self, seq: int, call: str) -> None:
        """Before they are handed out."""
        record = self.open_ubatch
        if record and self.layout.states.keys() - record.written and seq in record.rows():
            raise RuntimeError(
                f"{call}: the open micro-batch has not written all states of sequence {seq};"
                " finish it, or call rollback()"
            )

    def _detach(self) -> None:
        if record := self.open_ubatch:
            record.tables, record.state_tables, record.on_keep = {}, None, None
        self.open_ubatch, self.placements = None, []
