"""Copies of a sequence's keys and values, for `KVCache.read`."""

from __future__ import annotations

import torch
from torch import Tensor

from flagops.checks import expected, whole
from flagops.errors import ArgumentError
from flagops.kv._store import Store
from flagops.kv.tables.ledger import Ledger


def _ledgers(store: Store, layer: int | None, head: int | None) -> list[Ledger]:
    layout = store.layout
    if layer is None:
        if head is not None:
            raise expected("read: layer", "one, since a head is named", None)
        if not layout.is_uniform:
            raise ArgumentError("read: the layers differ in their pages; pass layer=")
        return store.paged
    store.ledger(layer, "read")
    if layer not in layout.sources:
        raise expected("read: layer", "a layer with pages", layer)
    heads = layout.heads[layout.sources[layer]].number
    if head is not None and whole("read: head", head) >= heads:
        raise expected("read: head", f"a head in [0, {heads})", head)
    return [x for x in store.ledgers_of(layer) if head is None or x.head in (None, head)]


def read(
    store: Store, seq: int, layer: int | None, head: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    layer = None if layer is None else whole("read: layer", layer)
    ledgers, storage = _ledgers(store, layer, head), store.storage
    views = [ledger.view(seq) for ledger in ledgers]
    orders = [view.order() for view in views]
    tokens = [
        [(view.positions[entry], view.ages[entry]) for entry in order]
        for view, order in zip(views, orders, strict=True)
    ]
    if any(other != tokens[0] for other in tokens):
        parts, cure = ("heads", "layer= and head=") if storage.by_head else ("layers", "layer=")
        raise ArgumentError(f"read: the {parts} hold different tokens of {seq}; pass {cure}")
    store.shift()
    found: dict[int, list[list[Tensor]]] = {}  # each layer's keys and values, by ledger
    for ledger, view, order in zip(ledgers, views, orders, strict=True):
        layers = ledger.layers if layer is None else [store.layout.sources[layer]]
        pages = storage.pages[layers[0]]
        keys, values = pages.decoded(layers, pages.gather(layers, view.slots(order)))
        for i, number in enumerate(layers):
            found.setdefault(number, []).append([keys[i], values[i]])
    if len(ledgers) > 1:
        each = [[torch.cat(x, 1) for x in zip(*found[n], strict=True)] for n in sorted(found)]
        keys, values = map(torch.stack, zip(*each, strict=True))
    if layer is not None:
        heads = slice(None) if head is None else 0 if storage.by_head else head
        keys, values = keys[0, :, heads], values[0, :, heads]
    return storage.indices(position for position, _ in tokens[0]), keys, values
