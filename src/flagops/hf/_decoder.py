"""One call of a model's decoder on the paged cache.

The real tokens of all rows are packed into one row, so padding is neither computed nor stored and
no layer has to gather anything. The model's own decoder runs on that, a chunk at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from flagops.checks import expected
from flagops.errors import ArgumentError, UnsupportedError
from flagops.hf import mixers, models
from flagops.hf.cache.calibrating import calibration
from flagops.hf.cache.paged import PagedCache
from flagops.hf.probe.running import STATE, with_attention
from flagops.kv import UBatch

# No mask function is registered under this name, so transformers builds no mask.
_IMPLEMENTATION = "flagops"
# The cache's tables are Python that changes at each step, which torch.compile cannot trace.
eager = torch.compiler.disable(reason="flagops' paged cache runs eagerly: drop fullgraph=True")


@eager  # a layer may be compiled by itself
def _attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, tokens, head_size], like key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    s_aux: torch.Tensor | None = None,  # sinks
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if dropout:
        raise UnsupportedError("the paged attention has no dropout: call model.eval()")
    # Attention runs in the cache's dtype, or for 8 bits in the values'. Autocast mixes dtypes too.
    ubatch, stored = STATE.get()
    dtype = value.dtype if stored.itemsize == 1 else stored
    query, key, rows = (x.select(0, 0).transpose(0, 1).to(dtype) for x in (query, key, value))
    output = ubatch.attend(module.layer_idx, query, key, rows, scaling, softcap or 0.0, s_aux)
    return output.unsqueeze(0).to(value.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def current_ubatch() -> UBatch:
    return STATE.get()[0]


def attending(
    decoder: Any, ubatch: Any, stored: torch.dtype, work: Callable[[], Any], recur: Any = None
) -> Any:
    """In `work`, the decoder's layers call `ubatch.attend`, and `ubatch.state` or `recur`."""
    work = partial(mixers.recurring, recur or partial(mixers.on_states, ubatch), work)
    return with_attention(decoder.config, _IMPLEMENTATION, (ubatch, stored), work)


def forward(
    decoder: Any,
    stock_forward: Callable[..., Any],
    cache: PagedCache,
    input_ids: torch.Tensor | None = None,
    inputs_embeds: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Adds the tokens to `cache`, inside a step of it. Padding's hidden states are zero."""
    inputs = inputs_embeds if input_ids is None else input_ids
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ArgumentError("expected exactly one of input_ids and inputs_embeds")
    if inputs.ndim != (3 if input_ids is None else 2) or not inputs.numel():
        raise expected("input", "a batch of at least one token", f"shape {tuple(inputs.shape)}")
    traits = models.traits(decoder)
    kwargs.pop("logits_to_keep", None)  # Gemma 4's would shorten each chunk; its head does it too
    _check_features(decoder.config, kwargs, traits.unpacked)
    feeder = cache._feeder
    rows, width = inputs.shape[:2]
    histories = feeder.fit_rows(rows)
    columns = _real_columns(cache, attention_mask, rows, width)
    feeder.turn.skip_ended(input_ids, columns, feeder.batch.columns)
    if position_ids is not None:
        _check_positions(cache, position_ids, columns, width)
    twins = _twins(inputs, columns, histories)

    flat = inputs.flatten(0, 1)
    name = "inputs_embeds" if input_ids is None else "input_ids"
    kwargs |= {"use_cache": False, "return_dict": True}
    stored = cache.kv.dtype
    places: list[int] = []
    outputs = []

    def compute(ubatch: UBatch, spans: dict[int, slice]) -> None:
        chunk = [row * width + c for row, span in spans.items() for c in columns[row][span]]
        packed = flat if len(chunk) == len(flat) else flat[chunk]
        given = {name: packed[None], "position_ids": ubatch.positions[None]}
        call = partial(stock_forward, **given, **kwargs)
        outputs.append(attending(decoder, ubatch, stored, call))
        places.extend(chunk)

    def run(ubatch: UBatch, ids: list[int]) -> None:
        given = {"input_ids": torch.tensor([ids], device=inputs.device), "use_cache": False}
        call = partial(stock_forward, **given, position_ids=ubatch.positions[None])
        attending(decoder, ubatch, ubatch._store.storage.dtype, call)

    def extend() -> None:
        if feeder.watcher and feeder.policy and feeder.policy.calibrates:
            feeder.watcher.calibration = calibration(decoder, feeder.batch, run)
        feeder.extend(columns, width, twins, compute, ids=input_ids, run=run)

    mixers.replacing(models.recurrent_layers(decoder), extend)

    def unpack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        shape = (rows, width, *(parts[0].shape[2:] if parts else [traits.width]))
        if len(parts) == 1 and len(places) == len(flat):
            return parts[0].reshape(shape)
        states = torch.zeros(shape, dtype=decoder.dtype, device=decoder.device)
        if parts:
            states.flatten(0, 1)[places] = torch.cat(list(parts), 1)[0].to(states.dtype)
        for row, first in twins.items():
            states[row] = states[first]
        return states

    layers = zip(*(output.hidden_states or () for output in outputs), strict=True)
    routers = zip(*(output.get("router_logits") or () for output in outputs), strict=True)
    # Each is [tokens, experts].
    routed = tuple(unpack([x[None] for x in parts]).flatten(0, 1) for parts in routers)
    return traits.output(
        last_hidden_state=unpack([output.last_hidden_state for output in outputs]),
        hidden_states=tuple(None if p[0] is None else unpack(p) for p in layers) or None,
        **({"router_logits": routed} if routed else {}),
    )


def _check_features(config: Any, kwargs: dict[str, Any], unpacked: frozenset[str]) -> None:
    for name in unpacked & kwargs.keys():
        if isinstance(kwargs[name], torch.Tensor):
            raise UnsupportedError(f"{name} is not supported with the paged cache: leave it out")
    if kwargs.get("output_attentions", config.output_attentions):
        raise UnsupportedError(
            "output_attentions is not supported: the paged attention builds no attention matrix"
        )
    for name in ("shared_kv_states", "return_shared_kv_states"):
        if kwargs.get(name):
            raise UnsupportedError(f"{name} is not supported: the paged cache hands out no keys")
    if kwargs.get("is_causal") is False:
        raise UnsupportedError("is_causal=False is not supported by the paged attention")


def _real_columns(
    cache: PagedCache, mask: torch.Tensor | None, rows: int, width: int
) -> list[Sequence[int]]:
    """Which of the new columns are not padding, by row."""
    if mask is None:
        return [range(width)] * rows
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise UnsupportedError("a custom attention_mask is not supported: pass a 2D padding mask")
    past = cache.get_seq_length()
    if mask.shape not in ((rows, past + width), (rows, width)):
        wanted = f"shape {(rows, past + width)}, for {past} cached and {width} new columns"
        raise expected("attention_mask", wanted, tuple(mask.shape))
    if mask.shape[1] > width:
        cache._feeder.drop_masked(mask[:, :past])
    return [[c for c, real in enumerate(row) if real] for row in mask[:, -width:].tolist()]


def _check_positions(
    cache: PagedCache, position_ids: torch.Tensor, columns: list[Sequence[int]], width: int
) -> None:
    """The cache decides positions, so the caller's must only mean "go on from the last token"."""
    if position_ids.shape not in ((1, width), (len(columns), width)):
        raise expected("position_ids", f"shape {(len(columns), width)}", tuple(position_ids.shape))
    past = cache.get_seq_length()
    for row, given in enumerate(position_ids.expand(len(columns), -1).tolist()):
        given = [given[column] for column in columns[row]]
        if not given or given == [past + column for column in columns[row]]:
            continue
        seen = cache.seen_tokens(row)
        follows = given[0] == seen or given[0] == cache._feeder.batch.next_position(row)
        follows |= cache._feeder.skips_filler and seen < given[0] <= past  # counts filler too
        if not follows or given != list(range(given[0], given[0] + len(given))):
            raise UnsupportedError(
                f"custom position_ids are not supported: row {row} should count up from {seen}, "
                f"got {given[:4]}. For generate(), pad on the left; with a used cache, give it the "
                "whole conversation, with at least one new token"
            )


def _twins(
    inputs: torch.Tensor, columns: list[Sequence[int]], histories: list[int]
) -> dict[int, int]:
    """Rows that repeat an earlier one, as generate() makes them for beams and samples."""
    twins: dict[int, int] = {}
    for row in range(1, len(histories)):
        if (
            histories[row] == histories[row - 1]
            and columns[row] == columns[row - 1]
            and torch.equal(inputs[row], inputs[row - 1])
        ):
            twins[row] = twins.get(row - 1, row - 1)
    return twins
