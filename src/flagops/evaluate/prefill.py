"""One prefill for all policies and budgets.

Eviction starts after the prompt, so the prompt's queries, keys and values do not depend on it.
They are recorded once, and each cache is then handed the recording: it stores the keys and scores
them as usual, and no layer or attention is computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from flagops import ops
from flagops.eviction import Eviction
from flagops.eviction.settings import policy_of
from flagops.hf import PagedCache
from flagops.hf.models import cache_argument, layout
from flagops.kv import UBatch

_MOST_RECORDED_BYTES = 4 << 30  # a longer prompt is computed again for each cache
_Call = tuple[tuple[Any, ...], dict[str, Any]]


def extend(model: Any, cache: Any, ids: Sequence[int], logits: int = 1) -> torch.Tensor:
    """Reads more tokens. Returns the logits after the last ones."""
    inputs = torch.tensor([ids], device=model.device)
    return model(inputs, logits_to_keep=logits, **{cache_argument(model.forward): cache}).logits[0]


class Prompt:
    """Of a model that `flagops.hf.enable` has switched, and not fused."""

    def __init__(self, model: Any, ids: list[int]) -> None:
        self.model, self.ids = model, ids
        self._chunks: list[list[_Call]] = []
        self._logits: torch.Tensor | None = None

    def _fits(self) -> bool:
        shape = layout(self.model.base_model)
        if shape.reads or isinstance(shape.kv_heads, list):  # as with states, which no keys give
            return False
        heads = self.model.config.num_attention_heads + 2 * shape.kv_heads
        size = len(self.ids) * shape.layers * heads * shape.head_size * shape.dtype.itemsize
        return size <= _MOST_RECORDED_BYTES

    def _record(self) -> torch.Tensor:
        """Listens in on a cache that serves nothing else."""
        cache = PagedCache(self.model, eviction=None)
        feeder: Any = cache._feeder
        add_chunks, self._chunks = feeder.extend, []

        def listening(compute: Any, ubatch: Any, spans: dict[int, slice]) -> None:
            def attend(*args: Any, **kwargs: Any) -> torch.Tensor:
                self._chunks[-1].append((args, kwargs))
                return UBatch.attend(ubatch, *args, **kwargs)

            self._chunks.append([])
            ubatch.attend = attend
            compute(ubatch, spans)
            del ubatch.attend  # or the cache would stay until a garbage collection

        feeder.extend = lambda *args, **_: add_chunks(*args[:-1], partial(listening, args[-1]))
        logits = extend(self.model, cache, self.ids)
        del feeder.extend
        return logits

    def _replay(self, cache: PagedCache) -> None:
        feeder, chunks = cache._feeder, iter(self._chunks)
        storing = SimpleNamespace(
            reshape_and_cache_flash=ops.reshape_and_cache_flash, paged_attention=lambda *_: None
        )

        def compute(ubatch: UBatch, spans: dict[int, slice]) -> None:
            ubatch._record.calls = storing
            for args, kwargs in next(chunks):
                ubatch.attend(*args, **kwargs)

        def read() -> None:
            feeder.fit_rows(1)
            feeder.extend([range(len(self.ids))], len(self.ids), {}, compute)

        feeder.step(read)

    def compressed(self, eviction: Eviction | None) -> tuple[PagedCache, torch.Tensor]:
        """A cache that has read the prompt and evicted, and the logits of the next token."""
        cache = PagedCache(self.model, eviction=eviction)
        runs_model = eviction and (
            eviction.during_prefill or policy_of(eviction).why_model_is_needed
        )
        if runs_model or not self._fits():
            return cache, extend(self.model, cache, self.ids)
        if self._logits is None:
            self._logits = self._record()
        self._replay(cache)
        return cache, self._logits
