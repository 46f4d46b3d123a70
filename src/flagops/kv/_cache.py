"""The cache: ledgers plan each change, the storage moves its data, and the ledgers enter it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from flagops._errors import ArgumentError, UnsupportedError, expected
from flagops._files import PathLike
from flagops.kv import _files, _state
from flagops.kv._batch import Batch, fits, split_batch
from flagops.kv._checks import listed, per_layer, positive, whole
from flagops.kv._ledger import Edit, Ledger, next_position, no_room
from flagops.kv._packing import defragmented, is_fragmented, without
from flagops.kv._placement import Placement, Run, most_pages, place
from flagops.kv._rope import Rope
from flagops.kv._state import BatchState, UBatch
from flagops.kv._storage import FORMATS, Storage
from flagops.kv._view import END, Span, View, mapped


def _range(call: str, p0: int, p1: int) -> tuple[int, int]:
    p0, p1 = max(whole(f"{call}: p0", p0, None), 0), whole(f"{call}: p1", p1, None)
    return p0, max(END if p1 < 0 else p1, p0)


def _check_batch(call: str, batch: Batch) -> None:
    if not isinstance(batch, Batch):
        raise expected(f"{call}: batch", "a flagops.kv.Batch", type(batch).__name__)


class KVCache:
    """Keys and values in pages, which sequences share until one of them changes a page.

    `rope`, `window` and the fp8 scales take one value, or a list with one for each layer. Ranges of
    positions are [p0, p1); a negative p0 means 0, and a negative p1 means no end.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_size: int,
        num_blocks: int,
        block_size: int = 16,
        dtype: torch.dtype = torch.float32,
        rope: Rope | Sequence[Rope | None] | None = None,
        device: torch.device | str = "cpu",
        window: int | Sequence[int | None] | None = None,
        defrag_threshold: float | None = 0.1,
        k_scale: float | Sequence[float] = 1.0,
        v_scale: float | Sequence[float] = 1.0,
    ) -> None:
        self.num_layers = whole("KVCache: num_layers", num_layers, 1)
        self.num_kv_heads = whole("KVCache: num_kv_heads", num_kv_heads, 1)
        self.head_size = whole("KVCache: head_size", head_size, 1)
        self.num_blocks = whole("KVCache: num_blocks", num_blocks, 1)
        self.block_size = whole("KVCache: block_size", block_size, 1)
        if dtype not in FORMATS:
            raise expected("KVCache: dtype", " or ".join(map(str, FORMATS)), repr(dtype))
        self.dtype = dtype
        self._threshold = defrag_threshold and positive(
            "KVCache: defrag_threshold", defrag_threshold
        )
        self._ropes: list[Rope | None] = per_layer("KVCache: rope", rope, num_layers)
        for one in self._ropes:
            if not isinstance(one, Rope | None):
                raise expected("KVCache: rope", "a Rope or None", type(one).__name__)
            if one and 2 * len(one.inv_freq) > head_size:
                wanted = f"at most {head_size // 2} frequencies"
                raise expected("KVCache: rope", wanted, len(one.inv_freq))
        self._windows = [
            0 if one is None else whole("KVCache: window", one, 1)
            for one in per_layer("KVCache: window", window, num_layers)
        ]
        k_scales, v_scales = (
            [positive(name, one) for one in per_layer(name, scale, num_layers)]
            for name, scale in (("KVCache: k_scale", k_scale), ("KVCache: v_scale", v_scale))
        )
        scales = list(zip(k_scales, v_scales, strict=True))
        if FORMATS[dtype] == "auto":
            scales = [(1.0, 1.0)] * num_layers
        shape = (
            self.num_layers,
            self.num_blocks,
            self.num_kv_heads,
            self.block_size,
            self.head_size,
        )
        self._storage = Storage(shape, dtype, device, scales)
        self.device = self._storage.device
        self._age = 0
        self._ubatch: UBatch | None = None
        self._placements: list[Placement] = []  # of the open micro-batch
        self.clear()

    @property
    def free_blocks(self) -> int:
        """The pages that every layer has free."""
        return min(ledger.free for ledger in self._ledgers)

    @property
    def bytes_in_use(self) -> int:
        pages = sum((self.num_blocks - x.free) * len(x.layers) for x in self._ledgers)
        return pages * self._storage.page_bytes

    def clear(self, data: bool = False) -> None:
        """Forget every sequence. With `data`, zero the tensors too."""
        self._settle()
        # Layers with one rotation share a ledger, so that its shift is one call: done or not done.
        alike: dict[tuple[int, Rope | None], list[int]] = {}
        for layer, kind in enumerate(zip(self._windows, self._ropes, strict=True)):
            alike.setdefault(kind, []).append(layer)
        self._serve([Ledger(x, self.num_blocks, self.block_size, w) for (w, _), x in alike.items()])
        self._known: set[int] = set()
        if data:
            for tensor in self._storage.tensors:
                tensor.zero_()

    def append(self, seq: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store [layers, tokens, heads, head_size], rotated for the sequence's next positions."""
        seq = whole("append: seq", seq)
        for name, x in (("keys", keys), ("values", values)):
            if not isinstance(x, torch.Tensor):
                raise expected(f"append: {name}", "a tensor", type(x).__name__)
            tokens = keys.shape[1] if keys.ndim == 4 else "tokens"
            shape = (self.num_layers, tokens, self.num_kv_heads, self.head_size)
            if x.shape != shape:
                raise expected(f"append: {name}", f"shape {shape}", tuple(x.shape))
            dtype = self.dtype if self._storage.format == "auto" else keys.dtype
            if (x.dtype, x.device) != (dtype, self.device):
                wanted = f"{dtype} on {self.device}"
                raise expected(f"append: {name}", wanted, f"{x.dtype} on {x.device}")
        self._settle()
        start, count = self._next_position(seq), keys.shape[1]
        if start + count > END:
            raise expected("append", f"positions below {END}", start + count - 1)
        if count:
            for ledger in self._ledgers:
                if (needed := most_pages(ledger, {seq: count})) > ledger.free:
                    raise no_room("append", needed, ledger.free, self.num_blocks)

            def write(placements: list[Placement]) -> None:
                self._storage.write([placements[i].slots for i in self._served], keys, values)

            self._open([Run((seq,), range(start, start + count))], "append", write)
            self._settle()
        self._known.add(seq)

    def read(
        self, seq: int, layer: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Positions, keys and values, oldest first. Given `layer`, they have no axis of layers."""
        seq = self._existing("read", seq)
        ledgers = self._ledgers if layer is None else [self._ledger(layer, "read")]
        views = [ledger.view(seq) for ledger in ledgers]
        orders = [view.order() for view in views]
        tokens = [
            [(view.positions[entry], view.ages[entry]) for entry in order]
            for view, order in zip(views, orders, strict=True)
        ]
        if any(other != tokens[0] for other in tokens):
            raise ArgumentError(f"read: the layers hold different tokens of {seq}; pass layer=")
        self._shift()
        storage, parts = self._storage, {}
        for ledger, view, order in zip(ledgers, views, orders, strict=True):
            layers = ledger.layers if layer is None else [layer]
            keys, values = storage.decoded(layers, storage.gather(layers, view.slots(order)))
            parts.update({number: (keys[i], values[i]) for i, number in enumerate(layers)})
        if layer is not None:
            keys, values = parts[layer]
        elif len(ledgers) > 1:
            keys, values = (torch.stack([parts[n][i] for n in sorted(parts)]) for i in (0, 1))
        return storage.indices(position for position, _ in tokens[0]), keys, values

    def seq_rm(self, seq: int, p0: int = -1, p1: int = -1) -> bool:
        """Remove a range of positions from a sequence, or from all if `seq` is negative."""
        seq, (p0, p1) = whole("seq_rm: seq", seq, None), _range("seq_rm", p0, p1)
        self._settle()
        spans = [Span(0, p0), Span(p1, END)]
        for ledger in self._ledgers if p0 < p1 else ():
            seqs = ledger.views if seq < 0 else ledger.views.keys() & {seq}
            ledger.put({one: ledger.views[one].part(spans) for one in seqs})
        return True

    def seq_cp(self, src: int, dst: int, p0: int = -1, p1: int = -1) -> None:
        """Let `dst` share a range of `src`, beside what it has. No data is copied."""
        src, dst = whole("seq_cp: src", src), whole("seq_cp: dst", dst)
        spans = [Span(*_range("seq_cp", p0, p1))]
        if src == dst:
            return
        self._settle()
        for ledger in self._ledgers:
            part, held = ledger.view(src).part(spans), ledger.views.get(dst)
            ledger.put({dst: held.merged(part) if held else part})
        self._known.add(dst)

    def seq_keep(self, seq: int) -> None:
        """Forget every other sequence."""
        seq = whole("seq_keep: seq", seq)
        self._settle()
        for ledger in self._ledgers:
            ledger.put({other: View(self.block_size) for other in ledger.views if other != seq})
        self._known &= {seq}

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Add `delta` to a range of positions. Tokens that fall below 0 are removed."""
        (p0, p1), delta = _range("seq_add", p0, p1), whole("seq_add: delta", delta, None)
        self._remap("seq_add", seq, [Span(0, p0), Span(p0, p1, delta), Span(p1, END)])

    def seq_div(self, seq: int, p0: int, p1: int, divisor: int) -> None:
        """Divide a range of positions, rounding down."""
        (p0, p1), divisor = _range("seq_div", p0, p1), whole("seq_div: divisor", divisor, 1)
        self._remap("seq_div", seq, [Span(0, p0), Span(p0, p1, 0, divisor), Span(p1, END)])

    def seq_pos_min(self, seq: int) -> int:
        """The lowest position, or -1. Where layers differ, it is the highest of their lowest."""
        seq = whole("seq_pos_min: seq", seq)
        return max(ledger.view(seq).lowest() for ledger in self._ledgers)

    def seq_pos_max(self, seq: int) -> int:
        """The highest position, or -1."""
        seq = whole("seq_pos_max: seq", seq)
        return max(ledger.view(seq).top for ledger in self._ledgers)

    def update(self) -> None:
        """Turn the keys whose positions have changed, then defragment if that is due."""
        self._settle()
        self._shift()
        self._enter([defragmented(ledger)[0] for ledger in self._ledgers if self._is_due(ledger)])

    def defrag(self) -> None:
        """Apply pending shifts, pack part-empty pages and free the rest."""
        self._settle()
        self._shift()
        self._enter([defragmented(ledger)[0] for ledger in self._ledgers])

    def save(self, seq: int, path: PathLike) -> None:
        """Write one sequence as safetensors. The file appears whole or not at all."""
        _files.save(self, self._existing("save", seq), path)

    def load(self, seq: int, path: PathLike) -> None:
        """Replace a sequence with a saved one. On any error it stays as it was."""
        _files.load(self, whole("load: seq", seq), path)

    def init_batch(self, batch: Batch, n_ubatch: int = 512, split: str = "simple") -> BatchState:
        """Split a batch. The status is FAILED_PREPARE unless every micro-batch has room."""
        _check_batch("init_batch", batch)
        ubatches = split_batch(batch, n_ubatch, split, "init_batch")
        self._settle()
        room = fits(batch, ubatches, self._ledgers, "init_batch")
        return _state.TokensState(self, batch, ubatches, room)

    def init_update(self, optimize: bool = False) -> BatchState:
        """Plan `update`, or with `optimize`, `defrag`. NO_UPDATE means that nothing is due."""
        return _state.UpdateState(self, optimize)

    def init_full(self, n_ubatch: int = 512) -> BatchState:
        """A micro-batch as large as any, against a full cache, for reserving memory."""
        return _state.FullState(self, whole("init_full: n_ubatch", n_ubatch, 1))

    def decode(
        self,
        batch: Batch,
        compute: Callable[[UBatch], torch.Tensor | None],
        n_ubatch: int = 512,
        split: str = "simple",
        abort: Callable[[], bool] | None = None,
    ) -> torch.Tensor | None:
        """Call `compute` on each micro-batch, and return its rows in the batch's order.

        Short of room, it defragments and halves micro-batches. One that raises, or after which
        `abort()` is true, is rolled back; those before it stay.
        """
        _check_batch("decode", batch)
        self._settle()
        return _state.decode(self, batch, compute, n_ubatch, split, abort)

    # For the rest of flagops.

    def _next_position(self, seq: int) -> int:
        """`seq_pos_max + 1`, unless `_drop` took the newest tokens."""
        return next_position(self._ledgers, seq)

    def _ledger(self, layer: int, call: str = "KVCache") -> Ledger:
        if whole(f"{call}: layer", layer) >= self.num_layers:
            raise expected(f"{call}: layer", f"a layer in [0, {self.num_layers})", layer)
        return self._ledgers[self._served[layer]]

    def _grow(self, num_blocks: int) -> None:
        """Enlarge the pool. Only pages in use are copied; a micro-batch stays open."""
        if num_blocks > self.num_blocks:
            used = [(x.layers, [b for b, t in enumerate(x.taken) if t]) for x in self._ledgers]
            self._storage = self._storage.grown(num_blocks, used)
            for ledger in self._ledgers:
                ledger.grow(num_blocks - self.num_blocks)
            self.num_blocks = num_blocks

    def _split(self) -> None:
        """Give each layer a ledger of its own, until `clear`."""
        self._settle()
        if len(self._ledgers) < self.num_layers:
            self._serve([one for ledger in self._ledgers for one in ledger.split()])

    def _drop(self, seq: int, layer: int, tokens: Iterable[int]) -> None:
        """Evict tokens from one layer, by their places in `View.order()`."""
        self._split()
        order, tokens = (
            self._ledger(layer, "drop").view(seq).order(),
            listed("drop: tokens", tokens),
        )
        for token in tokens:
            if not 0 <= token < len(order):
                raise expected("drop: tokens", f"indices in [0, {len(order)})", token)
        self._evict(seq, {layer: [order[token] for token in tokens]})

    def _evict(self, seq: int, entries: dict[int, list[int]]) -> None:
        """Evict these entries from these layers, and pack the rest."""
        self._split()
        self._shift()
        edits = [without(self._ledger(layer), seq, gone) for layer, gone in entries.items()]
        # Numbered across the pool, all layers' data moves in one call.
        copies: list[tuple[int, int]] = []
        moves: list[tuple[int, int]] = []
        for layer, edit in zip(entries, edits, strict=True):
            page, slot = layer * self.num_blocks, layer * self.num_blocks * self.block_size
            copies += ((page + a, page + b) for a, b in edit.copies)
            moves += ((slot + a, slot + b) for a, b in edit.moves)
        self._storage.copy_pages([0], copies)
        if moves:
            self._storage.move([0], *zip(*moves, strict=True))
        for edit in edits:
            edit.enter()

    def _keep_per_head(self, seq: int, layer: int, entries: torch.Tensor) -> View:
        """Keep [tokens, heads] entries, oldest first. A slot takes its first head's position."""
        self._split()
        self._shift()
        ledger, size = self._ledger(layer), self.block_size
        view, pages = ledger.view(seq).copy(), -(-len(entries) // size)
        blocks = [block for block in view.blocks if ledger.refs[block] == 1][:pages]
        blocks += ledger.spare(pages - len(blocks), "evict")
        slots = self._storage.indices(view.blocks)[entries // size] * size + entries % size
        view.evicted, first = True, entries[:, 0].tolist()
        view = view.edited([view.positions[entry] for entry in first], blocks, first)
        data = self._storage.gather([layer], slots)
        self._storage.scatter([layer], view.slots(range(view.count)), data)
        ledger.put({seq: view})
        return view

    def _pause_windows(self, paused: bool) -> None:
        """While paused, no token expires, so that the newest can be taken back."""
        for ledger in self._ledgers:
            ledger.paused = paused

    def _renumber(self, seq: int, layer: int) -> None:
        """Move one layer's tokens to positions 0, 1, 2 and so on. Their keys turn lazily."""
        self._split()
        ledger = self._ledger(layer, "renumber")
        view = ledger.view(seq)
        positions = [-1] * len(view.positions)
        for position, entry in enumerate(view.order()):
            positions[entry] = position
        edit = ledger.repositioned(seq, positions, "renumber")
        edit.views[seq].next, edit.views[seq].grouped = view.count, 0
        self._enter([edit])

    def _remap(self, call: str, seq: int, spans: Sequence[Span]) -> None:
        """Move and remove positions in one step, or change nothing."""
        seq = whole(f"{call}: seq", seq)
        self._settle()
        edits = []
        for ledger in self._ledgers:
            if view := ledger.views.get(seq):
                edits.append(ledger.repositioned(seq, mapped(spans, view.positions), call))
                edits[-1].views[seq].follow(view, spans)
        self._enter(edits)

    def _serve(self, ledgers: list[Ledger]) -> None:
        self._ledgers = ledgers
        serving = {layer: i for i, ledger in enumerate(ledgers) for layer in ledger.layers}
        self._served = [serving[layer] for layer in range(self.num_layers)]

    def _existing(self, call: str, seq: int) -> int:
        seq = whole(f"{call}: seq", seq)
        if seq not in self._known and not self._next_position(seq):
            raise expected(f"{call}: seq", "a sequence of this cache", f"the unknown {seq}")
        return seq

    def _is_due(self, ledger: Ledger) -> bool:
        return is_fragmented(ledger, self._threshold) if self._threshold else False

    def _shift(self, ledgers: list[Ledger] | None = None) -> None:
        for ledger in ledgers or self._ledgers:
            if ledger.shifts:
                if rope := self._ropes[ledger.layers[0]]:
                    self._storage.shift(ledger.layers, ledger.shifts, rope)
                ledger.shifts = {}

    def _enter(self, edits: list[Edit]) -> None:
        for edit in edits:
            rope = self._ropes[edit.ledger.layers[0]]
            if edit.shifts and rope and rope.unshiftable:
                raise UnsupportedError(
                    f"keys with the {rope.unshiftable} layout cannot be shifted to other positions;"
                    " remove them with seq_rm and decode them again"
                )
        for edit in edits:
            self._storage.copy_pages(edit.ledger.layers, edit.copies)
            if edit.moves:
                self._storage.move(edit.ledger.layers, *zip(*edit.moves, strict=True))
        for edit in edits:
            edit.enter()

    def _open(self, runs: list[Run], call: str, then: Callable[[list[Placement]], None]) -> None:
        """Place tokens. They can be taken back until `_settle`, and are if `then` raises."""
        self._shift()
        self._placements = place(self._ledgers, runs, self._age, call)
        self._age += len(self._placements[0].slots)
        try:
            for placement in self._placements:
                self._storage.copy_pages(placement.ledger.layers, placement.copies)
            then(self._placements)
        except BaseException:
            self._settle(keep=False)
            raise

    def _settle(self, keep: bool = True) -> None:
        """Close the open micro-batch, if there is one. Every change starts with this."""
        if self._placements:
            placements, self._placements = self._placements, []
            for placement in placements:
                placement.commit() if keep else placement.undo()
            if (ubatch := self._ubatch) is not None:
                then, ubatch._on_keep = ubatch._on_keep, None
                ubatch._tables, self._ubatch = [], None
                if keep:
                    self._known.update(seq for run in ubatch._runs for seq in run.owners)
                    if then:
                        then()
