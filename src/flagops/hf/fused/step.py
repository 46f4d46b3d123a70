"""A twin's decode step, which is recorded once and then replayed for every cache."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flagops.graphs import Pool
from flagops.graphs.repeated import repeater
from flagops.hf._decoder import attending
from flagops.hf.fused.twin import Angles, Twin
from flagops.kv import KVCache, UBatch
from flagops.kv.pinned import Pinned, memory_of


class Recorded:
    """It serves the micro-batches of one form."""

    @torch.inference_mode(False)  # it outlives the mode that it was made in
    def __init__(
        self, twin: Twin, pinned: Pinned, pool: Pool, embedded: Tensor, angles: Angles
    ) -> None:
        self._twin, self._pinned, self._repeat = twin, pinned, repeater(embedded.device, pool)
        self._embedded = embedded.new_empty(embedded.shape)
        self._positions = embedded.new_empty(embedded.shape[:2], dtype=torch.int64)
        self._angles = {kind: x.new_empty(x.shape) for kind, x in angles.items()}

    def _step(self, cache: KVCache) -> tuple[Tensor, Any]:
        pinned = self._pinned

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *more: Any) -> Tensor:
            return pinned.attend(cache, layer, (query, key, value), *more)

        ubatch = SimpleNamespace(attend=attend, state=partial(pinned.state, cache))
        run = partial(self._twin, self._embedded, self._positions, self._angles)
        return attending(self._twin.decoder, ubatch, cache.dtype, run), dict(pinned.queries)

    def __call__(self, cache: KVCache, ubatch: UBatch, embedded: Tensor, angles: Angles) -> Tensor:
        self._embedded.copy_(embedded)
        self._positions.copy_(ubatch.positions)
        for kind, x in angles.items():
            self._angles[kind].copy_(x)
        self._pinned.fill(cache, ubatch)
        owner = cache._store.storage  # it lives as long as the pages stay where they are
        result, queries = self._repeat(partial(self._step, cache), owner, partial(memory_of, cache))
        self._pinned.finish(ubatch, queries)
        return result.clone()
