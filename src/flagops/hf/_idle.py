"""Warnings about eviction settings that will not do what they say."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch

from flagops.eviction import Eviction, Random, RKVPaper
from flagops.eviction.settings import by_layer, policy_of
from flagops.files import PathLike
from flagops.hf import models
from flagops.kv.layers import Layers

_RECORD = "hf.eviction"  # a note of each saved row: `describe` as UTF-8


def _changed(eviction: Eviction) -> dict[str, Any]:
    pairs = ((field, getattr(eviction, field.name)) for field in fields(eviction))
    return {field.name: value for field, value in pairs if value != field.default}


def _unread(eviction: Eviction) -> Iterator[str]:
    """The fields that neither this policy nor its refiner reads."""
    traits, refiner = policy_of(eviction).traits, eviction.refined_algorithm
    regions = ("start_tokens", "intermediate_tokens", "recent_tokens")
    if not isinstance(policy_of(eviction), RKVPaper):
        yield from ("mix_lambda", "similarity_threshold")
    if not traits.per_head or not eviction.during_decode:
        yield "buffer"
    if traits.per_head and eviction.budget != sum(getattr(eviction, name) for name in regions):
        yield from regions
    elif not traits.per_head and (eviction.budget or eviction.ratio):
        yield "intermediate_tokens"
    if not traits.totals:
        yield "normalize_scores"
    if eviction.keep_prompt:
        yield "during_prefill"
    if not refiner:
        yield "refined_tokens"
    if not refiner or eviction.refined_tokens:
        yield "attention_mass"
    if refiner != "kvcrush":
        yield "kvcrush_anchor"
    draws = refiner == "kvcrush" and eviction.kvcrush_anchor == "random"
    if not draws and not isinstance(policy_of(eviction), Random):
        yield "seed"


def _in_force(eviction: Eviction) -> dict[str, Any]:
    unread = {"algorithm", *_unread(eviction)}
    return {name: value for name, value in _changed(eviction).items() if name not in unread}


def describe(eviction: Eviction | None) -> str:
    """Equal for settings that act alike. Files hold it, so its form must stay."""
    if eviction is None:
        return "no eviction"
    settings = ", ".join(f"{k}={v!r}" for k, v in sorted(_in_force(eviction).items()))
    return f"{type(policy_of(eviction)).__name__}({settings})"


def problems(
    eviction: Eviction, config: Any, context: int | None, chunk_size: int | None
) -> Iterator[str]:
    if all(windows := models.windows(config)):
        yield (
            "eviction has no effect: it skips layers with a sliding window, and every layer of "
            f"this model has one, of {windows[0]:,} tokens"
        )
    elif context and context <= eviction.max_tokens and not (eviction.ratio or by_layer(eviction)):
        yield (
            f"eviction has no effect: its budget of {eviction.max_tokens:,} tokens is not below "
            f"the context of {context:,}"
        )
    elif eviction.during_prefill and not chunk_size and (rope := models.unshiftable(config)):
        yield (
            f"eviction: during_prefill has no effect without chunks: with the rope type {rope!r} a "
            "prompt is computed whole, unless chunk_size or prefill_chunk_size is set"
        )
    if unread := sorted(_changed(eviction).keys() & set(_unread(eviction))):
        yield f"eviction: setting {', '.join(unread)} has no effect on {describe(eviction)}"


def record(layers: Layers, seq: int, eviction: Eviction | None) -> None:
    """Notes the policy in a row that is about to be saved."""
    if (held := layers.held(seq, 0)).next:
        held.notes[_RECORD] = torch.tensor(list(describe(eviction).encode()), dtype=torch.uint8)


def _saved_under(layers: Layers, seq: int, eviction: Eviction | None) -> str | None:
    """The policy of a loaded row, if that is known to be another."""
    scored = [layers.held(seq, i) for i, window in enumerate(layers.windows) if not window]
    if not scored or not scored[0].next:
        return None
    if (note := layers.held(seq, 0).notes.get(_RECORD)) is not None:
        saved = bytes(note.flatten()[:1000].byte().tolist()).decode(errors="replace")
        return None if saved == describe(eviction) else saved
    # Older files have no record. What eviction left in them tells the kind of policy.
    if "eviction.marks" not in scored[0].notes:
        return describe(None) if eviction else None
    totals = "eviction.totals" in scored[0].columns
    if eviction and policy_of(eviction).traits.totals == totals:
        return None
    return f"a policy that {'sums' if totals else 'does not sum'} attention over time"


def check_loaded(layers: Layers, seqs: range, eviction: Eviction | None, path: PathLike) -> None:
    if saved := next(filter(None, (_saved_under(layers, seq, eviction) for seq in seqs)), None):
        warnings.warn(
            f"load: {path} was saved under {saved}, but this cache's eviction policy is "
            f"{describe(eviction)}; that had no effect on the saved tokens and their scores, and "
            "applies only from now on",
            stacklevel=2,
        )
