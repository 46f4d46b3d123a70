"""Whether the layers ask for no more than the paged attention computes."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from flagops.hf.probe.running import Call, Mask, Trial
from flagops.hf.probe.settings import mixing, windows
from flagops.kernels.pages import LARGEST_HEAD

_SINKS, _SPARSE = "attention sinks", "sparse attention"
_ARGUMENTS = {
    "sinks": _SINKS,
    "position_bias": "a position bias in its attention",
    "indices": _SPARSE,
    "block_indices": _SPARSE,
}
# The window is taken from the mask, which is what stock's eager and SDPA attention follow.
_UNDERSTOOD = ("dropout", "position_ids", "s_aux", "scaling", "sliding_window", "softcap")
_FAR = 100_003  # an index beyond any block that a mask could have


def _mask_problem(mask: Mask | None, device: torch.device) -> str | None:
    if mask is None:
        return "an attention mask of its own making"
    reach, zero = mask.reach or 2 * _FAR, torch.zeros((), dtype=torch.long, device=device)
    edges = {x + step for x in (1, reach, _FAR, _FAR + reach) for step in (-1, 0, 1)}
    keys = torch.tensor(sorted(x for x in edges if mask.reach or x < 2 * _FAR - 1), device=device)
    queries = keys[:, None]
    allowed = mask.allows(zero, zero, queries, keys)
    if (allowed & (keys > queries)).any():
        return "bidirectional attention"
    if (allowed != ((keys <= queries) & (keys > queries - reach))).any():
        return "chunked attention" if mask.reach else "a mask that is not simply causal"
    return None


def _is_plain(call: Call, mask: Tensor) -> bool:
    """Whether the model's own eager attention is a softmax of scaled, capped products and sinks.

    It may read the layer's fields, which no argument shows.
    """
    home = sys.modules.get(type(call.module).__module__)
    if not (eager := getattr(home, "eager_attention_forward", None)):
        return True
    seeded, device = torch.Generator().manual_seed(0), call.query.device
    query, key, value = (
        torch.randn(x.shape, generator=seeded, dtype=torch.float32, device="cpu").to(device)
        for x in (call.query, call.key, call.value)
    )
    scale = call.arguments.get("scaling") or query.shape[-1] ** -0.5
    # Small products show a sink, and large ones a cap.
    sizes = torch.logspace(-1, 1, query.shape[2], dtype=torch.float32, device=device)[:, None]
    query *= sizes / (scale * query.shape[-1] ** 0.5)
    with torch.autocast(device.type, enabled=False):
        theirs = eager(call.module, query, key, value, mask.float(), **call.arguments)[0]
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores: Tensor = query @ key.mT * scale
        if cap := call.arguments.get("softcap"):
            scores = (scores / cap).tanh() * cap
        if (sinks := call.arguments.get("s_aux")) is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand_as(scores[..., :1])], 3)
        ours = (scores.softmax(-1)[..., : key.shape[2]] @ value).transpose(1, 2)
    return bool((theirs - ours).norm() <= 5e-3 * ours.norm())  # allows for TF32


def _layer_problems(run: Trial, call: Call) -> Iterator[str | None]:
    for name, value in call.arguments.items():
        if name not in _UNDERSTOOD and not isinstance(value, bool | None):
            yield _ARGUMENTS.get(name, f"attention with the unknown argument {name!r}")
    if call.key.shape != call.value.shape:
        yield "keys and values of different sizes, as in multi-head latent attention (MLA)"
    if (source := run.source(call)) is not call:
        if source.value.data_ptr() != call.value.data_ptr() or source.window != call.window:
            yield "layers that share keys, but not values or windows"
    if call.key.shape[3] > LARGEST_HEAD:
        yield f"heads of {call.key.shape[3]}, and not at most {LARGEST_HEAD}"
    if call.key.shape[2] != call.query.shape[2]:
        yield "keys that belong to no token, as in cross-attention"
    if False in (call.arguments.get("is_causal"), getattr(call.module, "is_causal", None)):
        yield "bidirectional attention"
    yield _mask_problem(call.mask, call.query.device)
    if call.mask and not _is_plain(call, call.mask.stand_in):
        yield "attention that is not a plain softmax, as with sinks that no argument shows"


def problems(run: Trial, config: Any, recurrent: Container[int]) -> Iterator[str | None]:
    """Only the first counts: later checks rely on the earlier ones."""
    if not run.calls and not recurrent:
        yield "attention of its own, outside transformers' AttentionInterface"
    for call in run.calls:
        yield from _layer_problems(run, call)
    if [call.layer for call in run.calls] != [x for x in mixing(config) if x not in recurrent]:
        yield "layers that do not attend exactly once each"
    if any(windows(config)[call.layer] and not call.window for call in run.calls):
        yield "a sliding window that only its cache applies, and not its mask"
