"""What a policy learns of a model's queries beforehand. It follows the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from flagops.eviction.policies.triattention import Calibration, calibration_ids
from flagops.hf.cache.rows import Rows
from flagops.hf.fingerprint.following import FINGERPRINTER
from flagops.kv import Batch, UBatch
from flagops.kv.tables.records import Asked

Run = Callable[[UBatch, list[int]], None]  # the decoder, on these ids
_known: WeakKeyDictionary[Any, tuple[object, dict[int, Calibration]]] = WeakKeyDictionary()


def calibration(decoder: Any, batch: Rows, run: Run) -> dict[int, Calibration]:
    """By layer. It is made in a cache of its own."""
    state = getattr(decoder, FINGERPRINTER).fingerprint, batch.kv.device
    if decoder not in _known or _known[decoder][0] != state:
        vocabulary = decoder.get_input_embeddings().num_embeddings
        ids = calibration_ids(vocabulary, decoder.config.max_position_embeddings - 1)
        found = {layer: Calibration(batch.layers.ropes[layer]) for layer in batch.layers.unbounded}

        def observe(layer: int, asked: Asked) -> None:
            if layer in found:
                found[layer].add(asked.query)

        def compute(ubatch: UBatch) -> None:
            ubatch._record.on_attend = observe
            run(ubatch, ids)

        batch.empty_cache(1, len(ids), batch.layout.dtype).decode(Batch([0] * len(ids)), compute)
        _known[decoder] = state, found
    return _known[decoder][1]
