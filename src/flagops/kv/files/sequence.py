"""A sequence as a safetensors file. docs/kv-cache.md describes the format."""

from __future__ import annotations

import itertools
import os
import zlib
from array import array
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from flagops.errors import FileFormatError
from flagops.files import PathLike, replacing
from flagops.kv._store import Store
from flagops.kv.files import headers
from flagops.kv.files.headers import DATA, part_name
from flagops.kv.tables.ledger import Ledger
from flagops.kv.tables.pool import BlockPool, Promised, no_room
from flagops.kv.tables.spans import END, Ranges, joined
from flagops.kv.tables.states import MOST_STATES, view_of
from flagops.kv.tables.view import View
from flagops.runtime.spec import dtype_name

_Layer = dict[str, torch.Tensor]
_Parts = dict[tuple[int, int | None], _Layer]  # by layer, and head if they are apart
_RANGES = ("expired", "unwritten")


def _checksum(layout: str, tensors: dict[str, torch.Tensor]) -> str:
    crc = zlib.crc32(layout.encode())
    for name, x in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {dtype_name(x.dtype)} {list(x.shape)}".encode(), crc)
        if x.nbytes:
            crc = zlib.crc32(x.flatten().view(torch.uint8).numpy(), crc)
    return f"{crc:08x}"


def _saved_states(store: Store, view: View) -> dict[str, torch.Tensor]:
    own = {f"{i}.{name}": x for (i, name), x in store.storage.gather_states(view.blocks).items()}
    own |= {f"notes.{name}": note.clone() for name, note in view.notes.items()}
    own["positions"] = torch.tensor([view.first, *view.positions], dtype=torch.int64)
    return {f"states.{name}": x.cpu().contiguous() for name, x in own.items()}


def save(store: Store, seq: int, path: PathLike) -> None:
    store.check_states_written(seq, "save")
    with replacing(path) as temporary:
        store.shift()
        views = [ledger.view(seq) for ledger in store.paged]
        orders = [list(view.order()) for view in views]
        ages = {view.ages[i] for view, order in zip(views, orders, strict=True) for i in order}
        ranks = {age: rank for rank, age in enumerate(sorted(ages))}
        tensors = _saved_states(store, store.states.view(seq)) if store.states else {}
        for ledger, view, order in zip(store.paged, views, orders, strict=True):
            numbers: dict[str, Any] = {
                "positions": [view.positions[entry] for entry in order],
                "ages": [ranks[view.ages[entry]] for entry in order],
                "marks": [view.next, view.grouped, view.evicted],
            }
            if ledger.window:
                numbers["expired"] = [edge for pair in view.expired for edge in pair]
            if view.unwritten:
                numbers["unwritten"] = [edge for pair in view.unwritten for edge in pair]
            common = {name: torch.tensor(x, dtype=torch.int64) for name, x in numbers.items()}
            common |= {f"columns.{name}": view.column(name)[order] for name in view.columns}
            common |= {f"notes.{name}": note for name, note in view.notes.items()}
            pages = store.storage.pages[ledger.layers[0]]
            keys, values = pages.gather(ledger.layers, view.slots(order))
            for i, layer in enumerate(ledger.layers):
                part = part_name(layer, ledger.head)
                tensors |= {f"{part}.keys": keys[i].cpu(), f"{part}.values": values[i].cpu()}
                for name, x in common.items():  # safetensors refuses tensors that share memory
                    tensors[f"{part}.{name}"] = x.new_empty(x.shape, device="cpu").copy_(x)
        header = headers.metadata(store)
        header["crc32"] = _checksum(header["layout"], tensors)
        # safetensors makes a file that only its owner can read, whatever the umask.
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(tensors, temporary, header)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        temporary.chmod(mode)
        with temporary.open("rb") as stream:  # a file past the limits could never be loaded
            headers.check(stream, temporary.stat().st_size, f"cannot write {path}", store)


def _read(store: Store, path: PathLike) -> tuple[_Parts, _Layer]:
    """The tensors of each layer that has pages, or of each head, and those of the states."""
    file, storage = headers.regular(path), store.storage
    with file.open("rb") as stream:
        pages = headers.check(stream, os.fstat(stream.fileno()).st_size, path, store)
    if pages > storage.num_blocks:
        raise no_room("load", pages, store.free_blocks, storage.num_blocks)
    try:
        with safe_open(file, "pt") as opened:
            header = opened.metadata()
            tensors = {key: opened.get_tensor(key) for key in opened.keys()}
    except (SafetensorError, RuntimeError, TypeError) as error:  # or a shape that torch refuses
        raise headers.damaged(path, error) from None
    if "crc32" in header and header["crc32"] != _checksum(header["layout"], tensors):
        raise headers.damaged(path, "its content does not match its checksum")
    parts: dict[str, _Layer] = {}
    for key, x in tensors.items():
        part, _, name = key.partition(".")
        parts.setdefault(part, {})[name] = x
    layers, states = _Parts(), parts.get("states", {})
    for layer, heads in store.layout.heads.items():
        for head in range(heads.number) if header["version"] == "3" else [None]:
            own = layers[layer, head] = parts.get(part_name(layer, head), {})
            shape = heads.number if head is None else 1, storage.pages[layer].row
            _check(store, shape, own, f"{path}: layer {part_name(layer, head)}")
    if store.states:
        _check_states(store, states, layers, f"{path}: states")
    return layers, states


def _check_forms(tensors: _Layer, forms: dict[str, Any], place: str) -> None:
    for name, form in forms.items():
        got = (tensors[name].dtype, tuple(tensors[name].shape)) if name in tensors else "nothing"
        if got != form:
            raise FileFormatError(f"{place}: {name}: expected {form}, got {got}")


def _check_states(store: Store, states: _Layer, layers: _Parts, place: str) -> None:
    count = (
        min(max(states["positions"].numel() - 1, 0), MOST_STATES) if "positions" in states else 0
    )
    forms = {
        f"{i}.{name}": (x.dtype, (count, *x.shape)) for (i, name), x in store.layout.states.items()
    }
    _check_forms(states, {"positions": (torch.int64, (count + 1,)), **forms}, place)
    first, *positions = states["positions"].tolist()
    if first < 0 or any(a >= b for a, b in itertools.pairwise([first - 1, *positions, END])):
        raise FileFormatError(
            f"{place}: positions: expected rising ones, got {[first, *positions]}"
        )
    for (layer, _), own in layers.items():
        if int(own["marks"][0]) != positions[-1] + 1 if positions else len(own["positions"]):
            raise FileFormatError(f"{place}: positions: they do not end where layer {layer} does")


def _check(store: Store, shape: tuple[int, int], layer: _Layer, place: str) -> None:
    count = layer["positions"].numel() if "positions" in layer else 0
    numbers = torch.int64, (count,)
    data = store.storage.dtype, (count, *shape)
    forms = {"positions": numbers, "ages": numbers, "marks": (torch.int64, (3,))}
    _check_forms(layer, {**forms, "keys": data, "values": data}, place)
    for name, x in layer.items():
        if name.startswith("columns.") and x.shape[:1] != (count,):
            raise FileFormatError(f"{place}: {name}: expected {count} rows, got {tuple(x.shape)}")
        if name in _RANGES and (x.dtype, x.ndim, x.numel() % 2) != (torch.int64, 1, 0):
            raise FileFormatError(f"{place}: {name}: expected pairs of positions")
    following, grouped, _ = layer["marks"].tolist()
    if not 0 <= grouped <= END or not 0 <= following <= END:
        raise FileFormatError(f"{place}: marks: expected positions, got {following} and {grouped}")
    for name, end in (("positions", following), ("ages", END)):
        if ((layer[name] < 0) | (layer[name] >= end)).any():
            raise FileFormatError(f"{place}: {name}: expected values in [0, {end})")


def _alike(layers: list[_Layer]) -> bool:
    """Whether one ledger can serve these layers."""
    first = layers[0]
    return all(
        other.keys() == first.keys()
        and all(torch.equal(x, first[name]) for name, x in other.items() if name not in DATA)
        for other in layers[1:]
    )


def _of_head(layer: _Layer, head: int) -> _Layer:
    own = {name: x for name, x in layer.items() if not (head and name.startswith("notes."))}
    return own | {name: layer[name][:, head : head + 1] for name in DATA}


def _rooms(ledgers: list[Ledger], seq: int, counts: list[int]) -> list[tuple[list[int], list[int]]]:
    """Free pages, and if those are too few, pages that still hold the sequence to be replaced."""
    promised, rooms = Promised(), []
    own: dict[BlockPool, list[int]] = {ledger.pool: [] for ledger in ledgers}
    needs = dict.fromkeys(own, 0)
    for ledger, count in zip(ledgers, counts, strict=True):
        own[ledger.pool] += (x for x in ledger.view(seq).blocks if not ledger.pool.is_shared(x))
        needs[ledger.pool] += -(-count // ledger.size)
    for pool, pages in needs.items():
        pool.require(pages - len(own[pool]), "load", len(own[pool]))
    for ledger, count in zip(ledgers, counts, strict=True):
        pool, pages = ledger.pool, -(-count // ledger.size)
        blocks = pool.spare(min(pages, pool.unpromised(promised)), "load", promised)
        rooms.append((blocks, own[pool][: pages - len(blocks)]))
        del own[pool][: pages - len(blocks)]
    return rooms


def _view(store: Store, ledger: Ledger, layer: _Layer, blocks: list[int]) -> View:
    view = View(ledger.size)
    view.positions = array("i", layer["positions"].tolist())
    view.ages = array("q", (layer["ages"] + store.age).tolist())
    view.next, view.grouped, evicted = layer["marks"].tolist()
    view.evicted = bool(evicted)
    for key, x in layer.items():
        kind, _, name = key.partition(".")
        if kind in ("columns", "notes"):
            getattr(view, kind)[name] = x.to(store.storage.device, copy=True)
    view.unwritten = _ranges(layer.get("unwritten"))
    if ledger.window and "expired" in layer:
        view.expired = _ranges(layer["expired"])
    elif ledger.window:  # the file does not say why its first positions are missing
        first = min(min(view.positions, default=0), view.next - ledger.window + 1)
        view.expired = joined([(0, first)])
    return view.edited(view.positions.tolist(), blocks)


def _ranges(edges: torch.Tensor | None) -> Ranges:
    return () if edges is None else joined(map(tuple, edges.view(-1, 2).tolist()))


def _state_view(store: Store, states: _Layer) -> View:
    """In free slots, which it fills."""
    assert store.states
    first, *positions = states["positions"].tolist()
    if not positions:
        return View(1)
    view = view_of(first, positions, store.states.spare(len(positions), "load"))
    for key, x in states.items():
        if key.startswith("notes."):
            view.notes[key.removeprefix("notes.")] = x.to(store.storage.device, copy=True)
    data = {(layer, name): states[f"{layer}.{name}"] for layer, name in store.layout.states}
    store.storage.scatter_states(view.blocks, data)
    return view


def load(store: Store, seq: int, path: PathLike) -> None:
    with headers.briefly():
        layers, states = _read(store, path)
    store.settle()
    state = _state_view(store, states) if store.states else None

    def rooms() -> list[tuple[list[int], list[int]]]:
        counts = [len(layers[x.layers[0], x.head]["positions"]) for x in store.paged]
        return _rooms(store.paged, seq, counts)

    if any(head is not None for _, head in layers):
        store.split_heads(rooms)
    elif store.storage.by_head:
        heads = [(x.layers[0], x.head or 0) for x in store.paged]
        layers |= {(layer, head): _of_head(layers[layer, None], head) for layer, head in heads}
    elif not all(_alike([layers[i, None] for i in x.layers]) for x in store.paged):
        # A file that does not fit must not leave the layers split.
        most = [max(len(layers[i, None]["positions"]) for i in x.layers) for x in store.paged]
        _rooms(store.paged, seq, most)
        store.split()
    plans = [
        (x, _view(store, x, layers[x.layers[0], x.head], free + reused), reused)
        for x, (free, reused) in zip(store.paged, rooms(), strict=True)
    ]
    if any(reused for *_, reused in plans):
        store.shift()  # or a page's new holder would miss what its old one had pending
    pages, backups = store.storage.pages, []
    for ledger, _, reused in plans:
        slots = [block * ledger.size + i for block in reused for i in range(ledger.size)]
        backups.append((ledger.layers, slots, pages[ledger.layers[0]].gather(ledger.layers, slots)))
    with store.guard:
        try:
            for ledger, view, _ in plans:
                data = [
                    torch.stack([layers[i, ledger.head][name] for i in ledger.layers])
                    for name in DATA
                ]
                pages[ledger.layers[0]].scatter(ledger.layers, view.slots(range(view.count)), data)
        except BaseException:
            for own, slots, data in backups:
                pages[own[0]].scatter(own, slots, data)
            store.guard.undone()
            raise
        for ledger, view, _ in plans:
            ledger.put({seq: view})
        if store.states and state:
            store.states.put({seq: state})
        store.age = max([store.age, *(max(view.ages, default=0) + 1 for _, view, _ in plans)])
        store.known.add(seq)
