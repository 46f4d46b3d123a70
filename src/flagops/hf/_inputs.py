"""Keeping a `PagedCache` in a generate() whose model would throw it away.

Phi-3 does so when the text outgrows its original context, to compute all keys again with the
frequencies for long texts. The cache's options, and whoever holds it, would be left behind.
"""

from __future__ import annotations

from typing import Any

from transformers import GenerationMixin

from flagops.hf import models
from flagops.hf.cache.paged import PagedCache

METHOD = "prepare_inputs_for_generation"


def is_overridden(model: Any) -> bool:
    return getattr(type(model), METHOD) is not getattr(GenerationMixin, METHOD)


def prepare(shadow: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    model, inputs = shadow.owner, shadow.original(*args, **kwargs)
    cache = next((x for x in kwargs.values() if isinstance(x, PagedCache)), None)
    if cache is None or any(x is cache for x in inputs.values()):
        return inputs
    if models.unshiftable(model.config) and cache.get_seq_length():
        drafting = cache._feeder.batch.drafting
        cache.reset()
        cache._feeder.batch.drafting = drafting
        kwargs["next_sequence_length"] = None  # the whole text
    return getattr(GenerationMixin, METHOD)(model, *args, **kwargs)
