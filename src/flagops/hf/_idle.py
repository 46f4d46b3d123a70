"""Warnings about eviction settings that will not do what they say."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from flagops.eviction import Eviction
from flagops.eviction.settings import by_layer, changed_fields, policy_of
from flagops.files import PathLike
from flagops.hf import models
from flagops.kv.layers import Layers

_RECORD = "hf.eviction"  # a note of each saved row: `describe` as UTF-8


def describe(eviction: Eviction | None) -> str:
    """Equal for settings that act alike. Files hold it, so its form must stay."""
    if eviction is None:
        return "no eviction"
    in_force = changed_fields(eviction, read=True).items()
    settings = ", ".join(f"{k}={v!r}" for k, v in in_force if k != "algorithm")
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
    if unread := changed_fields(eviction, read=False):
        yield f"eviction: setting {', '.join(unread)} has no effect on {describe(eviction)}"


def record(layers: Layers, seq: int, eviction: Eviction | None) -> None:
    """Notes the policy in a row that is about to be saved."""
    if (held := layers.held(seq, 0)).next:
        held.notes[_RECORD] = torch.tensor(list(describe(eviction).encode()), dtype=torch.uint8)


def _saved_under(layers: Layers, seq: int, eviction: Eviction | None) -> str | None:
    """The policy of a loaded row, if that is known to be another."""
    scored = [layers.held(seq, i) for i in layers.unbounded]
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
