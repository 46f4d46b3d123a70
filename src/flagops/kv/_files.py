"""A sequence as a safetensors file. docs/kv-cache.md describes the format."""

from __future__ import annotations

import json
from array import array
from typing import Any

import torch

from flagops.errors import FileFormatError
from flagops.files import Field, PathLike, expanded, replacing
from flagops.kv._books.ledger import Ledger
from flagops.kv._books.pool import no_room
from flagops.kv._books.view import END, View
from flagops.kv._store import Store

_FORMAT = "flagops.kv"
_VERSION = 1
_Layer = dict[str, torch.Tensor]
_DATA = ("keys", "values")


def _layout(store: Store) -> dict[str, Any]:
    """What a cache must share with the one that wrote a file. Its block size need not be."""
    return {
        "num_layers": store.storage.num_layers,
        "num_kv_heads": store.storage.heads,
        "head_size": store.storage.head_size,
        "dtype": str(store.storage.dtype).removeprefix("torch."),
        "window": [window or None for window in store.windows],
        "k_scale": [scales[0] for scales in store.storage.scales],
        "v_scale": [scales[1] for scales in store.storage.scales],
        "rope.is_neox": [rope and rope.is_neox for rope in store.ropes],
        "rope.inv_freq": [rope and rope.inv_freq.tolist() for rope in store.ropes],
    }


def _difference(name: str, ours: Any, theirs: Any) -> str | None:
    if isinstance(ours, list) and isinstance(theirs, list):
        if len(ours) != len(theirs):
            return f"{name}: expected {len(ours)} values, as in this cache, got {len(theirs)}"
        pairs = enumerate(zip(ours, theirs, strict=True))
        return next(filter(None, (_difference(f"{name}[{i}]", *pair) for i, pair in pairs)), None)
    # Frequencies that two machines compute can differ in their last bits.
    close = type(ours) is type(theirs) is float and abs(ours - theirs) <= 1e-6 * abs(ours)
    if close or ours == theirs:
        return None
    ours, theirs = ("a list" if isinstance(x, list) else x for x in (ours, theirs))
    return f"{name}: expected {ours}, as in this cache, got {theirs}"


def save(store: Store, seq: int, path: PathLike) -> None:
    from safetensors import SafetensorError, TensorSpec, serialize_file

    with replacing(path) as temporary:
        store.shift()
        views = [ledger.view(seq) for ledger in store.ledgers]
        orders = [list(view.order()) for view in views]
        ages = {view.ages[i] for view, order in zip(views, orders, strict=True) for i in order}
        ranks = {age: rank for rank, age in enumerate(sorted(ages))}
        tensors = {}
        for ledger, view, order in zip(store.ledgers, views, orders, strict=True):
            numbers = {
                "positions": [view.positions[entry] for entry in order],
                "ages": [ranks[view.ages[entry]] for entry in order],
                "marks": [view.next, view.grouped, view.evicted],
            }
            common = {name: torch.tensor(x, dtype=torch.int64) for name, x in numbers.items()}
            common |= {f"columns.{name}": view.column(name)[order] for name in view.columns}
            common |= {f"notes.{name}": note for name, note in view.notes.items()}
            keys, values = store.storage.gather(ledger.layers, view.slots(order))
            for i, layer in enumerate(ledger.layers):
                for name, x in {**common, "keys": keys[i], "values": values[i]}.items():
                    tensors[f"{layer}.{name}"] = x.cpu().contiguous()
        header = {"format": _FORMAT, "version": str(_VERSION), "layout": json.dumps(_layout(store))}
        # safetensors.torch.save_file would need numpy.
        specs = {
            name: TensorSpec(
                dtype=str(x.dtype).removeprefix("torch."),
                shape=x.shape,
                data_ptr=x.data_ptr(),
                data_len=x.nbytes,
            )
            for name, x in tensors.items()
        }
        try:
            serialize_file(specs, temporary, metadata=header)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _read(store: Store, path: PathLike) -> list[_Layer]:
    from safetensors import SafetensorError, safe_open

    file = expanded(path)
    file.open("rb").close()  # safetensors reports a folder or a forbidden file obscurely
    try:
        with safe_open(file, "pt") as opened:
            header = opened.metadata() or {}
            if header.get("format") != _FORMAT:
                raise FileFormatError(
                    f"{path}: expected a file from KVCache.save, got other tensors"
                )
            Field(header.get("version"), f"{path}: version").version(_VERSION)
            layout = Field(json.loads(header.get("layout", "{}")), f"{path}: layout").of(dict)
            for name, ours in _layout(store).items():
                if problem := _difference(name, ours, layout.get(name)):
                    raise FileFormatError(f"{path}: {problem}")
            layers: dict[str, _Layer] = {
                str(layer): {} for layer in range(store.storage.num_layers)
            }
            for key in opened.keys():
                layer, _, name = key.partition(".")
                layers.get(layer, {})[name] = opened.get_tensor(key)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise FileFormatError(f"{path}: truncated, damaged or not a state file: {error}") from None
    for layer, tensors in layers.items():
        _check(store, tensors, f"{path}: layer {layer}")
    return list(layers.values())


def _check(store: Store, layer: _Layer, place: str) -> None:
    count = layer["positions"].numel() if "positions" in layer else 0
    numbers, data = (
        (torch.int64, (count,)),
        (store.storage.dtype, (count, *store.storage.shape[2::2])),
    )
    forms = {"positions": numbers, "ages": numbers, "marks": (torch.int64, (3,))}
    for name, form in {**forms, "keys": data, "values": data}.items():
        got = (layer[name].dtype, tuple(layer[name].shape)) if name in layer else "nothing"
        if got != form:
            raise FileFormatError(f"{place}: {name}: expected {form}, got {got}")
    for name, x in layer.items():
        if name.startswith("columns.") and x.shape[:1] != (count,):
            raise FileFormatError(f"{place}: {name}: expected {count} rows, got {tuple(x.shape)}")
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
        and all(torch.equal(x, first[name]) for name, x in other.items() if name not in _DATA)
        for other in layers[1:]
    )


def _view(store: Store, ledger: Ledger, seq: int, layer: _Layer) -> tuple[View, list[int]]:
    """The loaded view, and those of its pages that still hold the sequence it replaces."""
    pages = -(-len(layer["positions"]) // ledger.size)
    own = [block for block in ledger.view(seq).blocks if not ledger.pool.is_shared(block)]
    if pages > ledger.pool.free + len(own):
        raise no_room("load", pages, ledger.pool.free + len(own), store.storage.num_blocks)
    blocks = ledger.pool.spare(min(pages, ledger.pool.free), "load")
    reused = own[: pages - len(blocks)]
    view = View(ledger.size)
    view.positions = array("i", layer["positions"].tolist())
    view.ages = array("q", (layer["ages"] + store.age).tolist())
    view.next, view.grouped, evicted = layer["marks"].tolist()
    view.evicted = bool(evicted)
    for key, x in layer.items():
        kind, _, name = key.partition(".")
        if kind in ("columns", "notes"):
            getattr(view, kind)[name] = x.to(store.storage.device, copy=True)
    return view.edited(view.positions.tolist(), blocks + reused), reused


def load(store: Store, seq: int, path: PathLike) -> None:
    layers = _read(store, path)
    store.settle()
    storage, ledgers = store.storage, store.ledgers
    if not all(_alike([layers[i] for i in ledger.layers]) for ledger in ledgers):
        ledgers = [one for ledger in ledgers for one in ledger.split()]
    plans = [(x, *_view(store, x, seq, layers[x.layers[0]])) for x in ledgers]
    backups = []
    try:
        for ledger, view, reused in plans:
            slots = [block * ledger.size + i for block in reused for i in range(ledger.size)]
            backups.append((ledger.layers, slots, storage.gather(ledger.layers, slots)))
            data = [torch.stack([layers[i][name] for i in ledger.layers]) for name in _DATA]
            storage.scatter(ledger.layers, view.slots(range(view.count)), data)
    except BaseException:
        for backup in backups:
            storage.scatter(*backup)
        raise
    for ledger, view, reused in plans:
        ledger.put({seq: view})
        for block in reused:
            ledger.shifts.pop(block, None)
    store.age = max(store.age, *(max(view.ages, default=0) + 1 for _, view, _ in plans))
    store.serve(ledgers)
    store.known.add(seq)
