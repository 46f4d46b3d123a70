"""The cache as its users see it: each call is checked, and handed to the store."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from flagops.checks import expected, per_layer, positive, whole
from flagops.errors import UnsupportedError
from flagops.files import PathLike
from flagops.kv import _evicting, _reading, _state
from flagops.kv._batch import Batch, fits, single_runs, split_batch
from flagops.kv._pages import FORMATS
from flagops.kv._rope import Rope
from flagops.kv._state import BatchState
from flagops.kv._storage import Storage, state_rows
from flagops.kv._store import Store
from flagops.kv._ubatch import UBatch, by_token
from flagops.kv.files import sequence
from flagops.kv.tables.layout import Layout, States
from flagops.kv.tables.ledger import Edit
from flagops.kv.tables.placement import Placement, TokenRun, most_pages
from flagops.kv.tables.records import UBatchRecord
from flagops.kv.tables.spans import END, Span
from flagops.kv.tables.view import View
from flagops.runtime.spec import FP8

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _range(call: str, p0: int, p1: int) -> tuple[int, int]:
    p0, p1 = max(whole(f"{call}: p0", p0, None), 0), whole(f"{call}: p1", p1, None)
    return p0, max(END if p1 < 0 else p1, p0)


def in_turn(method: _Method) -> _Method:
    """Threads take turns, among all that share the pool of the call's first `KVCache`."""

    @functools.wraps(method)
    def locked(*args: Any, **kwargs: Any) -> Any:
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, KVCache):
                with cache._store.forks.lock:
                    return method(*args, **kwargs)
        raise expected(f"{method.__qualname__}: cache", "a flagops.kv.KVCache", "none")

    return cast(_Method, locked)


class KVCache:
    """Keys and values in pages, which sequences share until one of them changes a page.

    The heads, `rope`, `window`, the fp8 scales and `states` take one value, or a list with one for
    each layer. A layer has no pages if its `num_kv_heads` is None, or if `reads` names an earlier
    layer for it. `states` is {name: (shape, dtype)}, and `num_states` is how many fit. In a list
    of ropes, None means keys that are not rotated; without `rope`, no key can be shifted. Ranges of
    positions are [p0, p1); a negative p0 means 0, and a negative p1 means no end.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int | Sequence[int | None] | None,
        head_size: int | Sequence[int | None] | None,
        num_blocks: int,
        block_size: int = 16,
        dtype: torch.dtype = torch.float32,
        rope: Rope | Sequence[Rope | None] | None = None,
        device: torch.device | str = "cpu",
        window: int | Sequence[int | None] | None = None,
        defrag_threshold: float | None = 0.1,
        k_scale: float | Sequence[float] = 1.0,
        v_scale: float | Sequence[float] = 1.0,
        reads: Sequence[int | None] | None = None,
        states: States | Sequence[States | None] | None = None,
        num_states: int = 16,
    ) -> None:
        self.num_layers = whole("KVCache: num_layers", num_layers, 1)
        layout = Layout(self.num_layers, num_kv_heads, head_size, reads, states)
        self.num_kv_heads, self.head_size = layout.by_layer(0), layout.by_layer(1)
        num_states = whole("KVCache: num_states", num_states, 1) if layout.states else 0
        num_blocks = whole("KVCache: num_blocks", num_blocks, 1)
        self.block_size = whole("KVCache: block_size", block_size, 1)
        if dtype not in FORMATS:
            raise expected("KVCache: dtype", " or ".join(map(str, FORMATS)), repr(dtype))
        if dtype == torch.int8 and (odd := [x.size for x in layout.heads.values() if x.size % 4]):
            raise expected("KVCache: head_size", "a multiple of 4, for int8", odd[0])
        self.dtype = dtype
        threshold = defrag_threshold and positive("KVCache: defrag_threshold", defrag_threshold)
        ropes: list[Rope | None] = per_layer("KVCache: rope", rope, num_layers)
        for layer, one in enumerate(ropes):
            if not isinstance(one, Rope | None):
                raise expected("KVCache: rope", "a Rope or None", type(one).__name__)
            if one and (heads := layout.heads.get(layer)) and 2 * len(one.inv_freq) > heads.size:
                wanted = f"at most {heads.size // 2} frequencies"
                raise expected("KVCache: rope", wanted, len(one.inv_freq))
        windows = [
            0 if one is None else whole("KVCache: window", one, 1)
            for one in per_layer("KVCache: window", window, num_layers)
        ]
        for layer, source in layout.sources.items():
            if windows[layer] != windows[source]:
                wanted = f"{windows[source] or None} in layer {layer}, which reads layer {source}"
                raise expected("KVCache: window", wanted, windows[layer] or None)
        windows = [one if layer in layout.sources else 0 for layer, one in enumerate(windows)]
        k_scales, v_scales = (
            [positive(name, one) for one in per_layer(name, scale, num_layers)]
            for name, scale in (("KVCache: k_scale", k_scale), ("KVCache: v_scale", v_scale))
        )
        scales = list(zip(k_scales, v_scales, strict=True))
        if dtype not in FP8:
            scales = [(1.0, 1.0)] * num_layers
        storage = Storage(layout, num_blocks, self.block_size, num_states, dtype, device, scales)
        self.device = storage.device
        self._store = Store(storage, ropes, rope is not None, windows, threshold)

    @property
    def num_blocks(self) -> int:
        return self._store.storage.num_blocks

    @property
    @in_turn
    def free_blocks(self) -> int:
        """The pages that every layer has free."""
        return self._store.usable("free_blocks").free_blocks

    @property
    def num_states(self) -> int:
        return self._store.storage.num_states

    @property
    @in_turn
    def free_states(self) -> int:
        states = self._store.usable("free_states").states
        return states.pool.free if states else 0

    @property
    @in_turn
    def bytes_in_use(self) -> int:
        store = self._store.usable("bytes_in_use")
        pages, pools = store.storage.pages, {x.pool: x.layers for x in store.paged}
        total = sum(pool.used * len(x) * pages[x[0]].page_bytes for pool, x in pools.items())
        return total + (
            states.pool.used * store.layout.state_bytes if (states := store.states) else 0
        )

    @in_turn
    def clear(self, data: bool = False) -> None:
        """Forget every sequence, even after an interrupt. With `data`, zero the tensors too."""
        self._store.clear(bool(data))

    @in_turn
    def append(self, seq: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store [layers, tokens, heads, head_size], rotated for the sequence's next positions."""
        seq, layout = whole("append: seq", seq), self._store.layout
        if layout.states or not layout.is_uniform:
            raise UnsupportedError(
                "append: one tensor cannot fill layers that differ or have states; use decode"
            )
        for name, x in (("keys", keys), ("values", values)):
            if not isinstance(x, torch.Tensor):
                raise expected(f"append: {name}", "a tensor", type(x).__name__)
            tokens = keys.shape[1] if keys.ndim == 4 else "tokens"
            shape = (self.num_layers, tokens, self.num_kv_heads, self.head_size)
            if x.shape != shape:
                raise expected(f"append: {name}", f"shape {shape}", tuple(x.shape))
            dtype = self.dtype if self._store.storage.format == "auto" else keys.dtype
            if (x.dtype, x.device) != (dtype, self.device):
                wanted = f"{dtype} on {self.device}"
                raise expected(f"append: {name}", wanted, f"{x.dtype} on {x.device}")
        store = self._settled("append")
        start, count = store.next_position(seq), keys.shape[1]
        if start + count > END:
            raise expected("append", f"positions below {END}", start + count - 1)
        if not count:
            store.known.add(seq)
            return
        for pool, needed in most_pages(store.ledgers, {seq: count}).items():
            pool.require(needed, "append")

        def write(placements: list[Placement]) -> None:
            slots = [placements[i].slots for i in store.served]
            if store.storage.by_head:
                layers = (placements[i : i + keys.shape[2]] for i in store.served)
                slots = [by_token(x.slots for x in heads) for heads in layers]
            store.storage.pages[0].write(slots, keys, values)

        runs = [TokenRun((seq,), range(start, start + count))]
        record = UBatchRecord(runs, written=set(layout.parts))
        try:
            store.open(record, "append", write)
            store.settle()
        except BaseException:
            store.take_back(record)
            raise

    @in_turn
    def read(
        self, seq: int, layer: int | None = None, head: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Positions, keys and values, oldest first. A `layer` or `head` takes its axis away."""
        return _reading.read(self._store, self._existing("read", seq), layer, head)

    @in_turn
    def read_state(self, seq: int, layer: int) -> dict[str, torch.Tensor]:
        """Copies of a layer's recurrent states, by name. An empty sequence has zeros."""
        seq, store = self._existing("read_state", seq), self._store
        layer = whole("read_state: layer", layer)
        pools = {name: x for (own, name), x in store.storage.states.items() if own == layer}
        if not (pools and store.states):
            raise expected("read_state: layer", "a layer with states", layer)
        store.check_states_written(seq, "read_state")
        (row,) = state_rows(store.states.view(seq).blocks[-1:] or [-1])
        return {name: pool[row].detach().clone() for name, pool in pools.items()}

    @in_turn
    def seq_rm(self, seq: int, p0: int = -1, p1: int = -1) -> bool:
        """Remove a range of positions from a sequence, or from all if `seq` is negative."""
        seq, (p0, p1) = whole("seq_rm: seq", seq, None), _range("seq_rm", p0, p1)
        store, spans, edits = self._settled("seq_rm"), [Span(0, p0), Span(p1, END)], []
        for ledger in store.ledgers if p0 < p1 else ():
            seqs = ledger.views if seq < 0 else ledger.views.keys() & {seq}
            edits.append(Edit(ledger, {one: ledger.part(one, spans, "seq_rm") for one in seqs}))
        store.enter(edits, "seq_rm")
        return True

    @in_turn
    def seq_cp(self, src: int, dst: int, p0: int = -1, p1: int = -1) -> None:
        """Let `dst` share a range of `src`, beside what it has. No data is copied."""
        src, dst = whole("seq_cp: src", src), whole("seq_cp: dst", dst)
        spans = [Span(*_range("seq_cp", p0, p1))]
        store, edits = self._store.usable("seq_cp"), []
        if src == dst:
            return
        store.settle()
        for ledger in store.ledgers:
            part = ledger.part(src, spans, "seq_cp")
            edits.append(Edit(ledger, {dst: ledger.merged(dst, part, "seq_cp")}))
        store.enter(edits, "seq_cp", known=[dst])

    @in_turn
    def seq_keep(self, seq: int) -> None:
        """Forget every other sequence."""
        seq = whole("seq_keep: seq", seq)
        store = self._settled("seq_keep")
        with store.guard:
            for ledger in store.ledgers:
                ledger.put({one: View(self.block_size) for one in ledger.views if one != seq})
            store.known &= {seq}

    @in_turn
    def seq_thin(self, seq: int, keep: torch.Tensor | Sequence[torch.Tensor | None]) -> None:
        """Each head keeps its first and newest token, and those that `keep` marks.

        That is bool [layers, kv_heads, positions], or a list with None for a layer to leave alone.
        """
        seq, store = whole("seq_thin: seq", seq), self._settled("seq_thin")
        _evicting.thin(store, seq, _evicting.unwanted(store, seq, keep), "seq_thin")

    @in_turn
    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Add `delta` to a range of positions. Tokens that fall below 0 are removed."""
        (p0, p1), delta = _range("seq_add", p0, p1), whole("seq_add: delta", delta, None)
        spans = [Span(0, p0), Span(p0, p1, delta), Span(p1, END)]
        self._store.usable("seq_add").remap("seq_add", seq, spans)

    @in_turn
    def seq_div(self, seq: int, p0: int, p1: int, divisor: int) -> None:
        """Divide a range of positions, rounding down."""
        (p0, p1), divisor = _range("seq_div", p0, p1), whole("seq_div: divisor", divisor, 1)
        spans = [Span(0, p0), Span(p0, p1, 0, divisor), Span(p1, END)]
        self._store.usable("seq_div").remap("seq_div", seq, spans)

    @in_turn
    def seq_pos_min(self, seq: int) -> int:
        """The lowest position, or -1. Where layers differ, it is the highest of their lowest."""
        seq = whole("seq_pos_min: seq", seq)
        store = self._store.usable("seq_pos_min")
        lowest = [ledger.view(seq).lowest() for ledger in store.paged]
        if store.states:  # as in llama.cpp, a state stands at its last position only
            lowest.append(store.states.view(seq).top)
        return max(lowest)

    @in_turn
    def seq_pos_max(self, seq: int) -> int:
        """The highest position, or -1."""
        seq = whole("seq_pos_max: seq", seq)
        return max(x.view(seq).top for x in self._store.usable("seq_pos_max").ledgers)

    @in_turn
    def update(self) -> None:
        """Turn the keys whose positions have changed, then defragment if that is due."""
        self._store.usable("update").tidy(always=False)

    @in_turn
    def defrag(self) -> None:
        """Apply pending shifts, pack part-empty pages and free the rest."""
        self._store.usable("defrag").tidy(always=True)

    @in_turn
    def save(self, seq: int, path: PathLike) -> None:
        """Write one sequence as safetensors. The file appears whole or not at all."""
        sequence.save(self._store, self._existing("save", seq), path)

    @in_turn
    def load(self, seq: int, path: PathLike) -> None:
        """Replace a sequence with a saved one. On any error it stays as it was."""
        sequence.load(self._store.usable("load"), whole("load: seq", seq), path)

    @in_turn
    def init_batch(self, batch: Batch, n_ubatch: int = 512, split: str = "simple") -> BatchState:
        """Split a batch. The status is FAILED_PREPARE unless every micro-batch has room."""
        ubatches = self._split(batch, n_ubatch, split, "init_batch")
        room = fits(batch, ubatches, self._settled("init_batch").ledgers, "init_batch")
        return _state.TokensState(self._store, batch, ubatches, room)

    @in_turn
    def init_update(self, optimize: bool = False) -> BatchState:
        """Plan `update`, or with `optimize`, `defrag`. NO_UPDATE means that nothing is due."""
        return _state.UpdateState(self._store.usable("init_update"), optimize)

    def init_full(self, n_ubatch: int = 512) -> BatchState:
        """A micro-batch as large as any, against a full cache, for reserving memory."""
        store = self._store.usable("init_full")
        return _state.FullState(store, whole("init_full: n_ubatch", n_ubatch, 1))

    @in_turn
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
        ubatches = self._split(batch, n_ubatch, split, "decode")
        rows = _state.decode(self._settled("decode"), batch, ubatches, compute, abort)
        if rows is None or split == "simple":
            return rows
        order = torch.tensor([index for indices in ubatches for index in indices])
        return rows[order.argsort().to(rows.device)]

    def _split(self, batch: Batch, n_ubatch: int, split: str, call: str) -> list[list[int]]:
        ubatches = split_batch(batch, n_ubatch, split, call)
        return single_runs(batch, ubatches) if self._store.layout.states else ubatches

    def _settled(self, call: str) -> Store:
        self._store.usable(call).settle()
        return self._store

    def _existing(self, call: str, seq: int) -> int:
        """A sequence whose keys are about to be handed out."""
        seq = whole(f"{call}: seq", seq)
        self._store.usable(call).hide_unwritten()
        if seq not in self._store.known and not self._store.next_position(seq):
            raise expected(f"{call}: seq", "a sequence of this cache", f"the unknown {seq}")
        return seq
