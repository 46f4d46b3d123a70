"""Cases for the eviction scores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flagops.cases import MODELS, Arguments, Cases, Inputs, Model, Shape, sized, with_sizes_of
from flagops.kernels.attention.cases import SMALL, at_heads, paged_batch
from flagops.kernels.common import cache_dtype
from flagops.kernels.pages.codes import encoded
from flagops.kernels.scoring.similarity import cosines_ref

_COSINE_ROUNDING = 2e-6


@with_sizes_of(paged_batch)
def _mass(
    inputs: Inputs,
    shared: bool = False,
    given_lse: bool = False,
    largest: bool = False,
    **shape: Any,
) -> Arguments:
    """Each sequence has sinks and a scale of its own, as layers that are scored together have."""
    _, query, keys, _, tables, *rest, scale, _, _, sinks = paged_batch(inputs, **shape)
    (tokens, heads, _), seqs = query.shape, len(tables)
    slots = keys.shape[1] * tables.shape[-1]
    mass = inputs.uniform(0, 0.01, seqs, shape["kv_heads"] if shared else heads, slots)
    lse = inputs.uniform(5, 7, tokens, heads) if given_lse else None
    scale = None if scale is None else inputs.uniform(0.5, 1, seqs)
    sinks = None if sinks is None else inputs.uniform(0, 6, seqs, heads)
    return mass, query, keys, tables, *rest, scale, lse, shared, sinks, largest


attention_mass = Cases(
    make=_mass,
    accuracy=[
        {"tokens": 3, **SMALL, "context": 150},
        {"tokens": 70, "seqs": 2, **SMALL, "context": 150, "ragged": True, "window": 37}
        | {"given_lse": True},
        {"tokens": 9, "seqs": 2, "heads": 6, "kv_heads": 2, "head_size": 80, "context": 90}
        | {"holes": True, "soft_cap": 2.0, "cache": "fp8_e5m2", "shared": True, "sinks": True},
        {"tokens": 3, **SMALL, "context": 150, "cache": "int8", "sinks": True},
        {"tokens": 70, "seqs": 1, **SMALL, "context": 150, "cache": "int8", "uneven": True}
        | {"holes": True, "largest": True},
    ],
    benchmark=at_heads("decode at 672", {"SmolLM2-135M": (1,), "Llama-3-8B": (32,)}, context=672)
    | at_heads("window at 8,192", {"Llama-3-8B": (8,)}, context=8192, seqs=1)
    | at_heads("prefill to 4,096", {"SmolLM2-135M": (512,)}, context=4096, seqs=1),
    ranges={
        "tokens": range(30),
        "seqs": range(4),
        "context": range(1, 300),
        "ragged": (True, False),
    },
    traffic=lambda mass, query, keys, tables, *_: 2 * mass.nbytes + tables.numel() * keys[0].nbytes,
)


def _slots(inputs: Inputs, seqs: int, count: int, end: int, padding: bool) -> torch.Tensor:
    slots = inputs.distinct(end, count).repeat(seqs, 1)
    slots = slots.sort(1).values if not padding else slots
    if padding:
        slots[1::2, count - count // 3 :] = -1
    return inputs.place(slots)


def _pooling(
    inputs: Inputs,
    tokens: int,
    heads: int,
    context: int,
    radius: int = 3,
    group_size: int = 32,
    padding: bool = False,
) -> Arguments:
    """`tokens` counts sequences."""
    return (
        inputs.output(tokens, -(-context // group_size), dtype=torch.float32),
        inputs.uniform(0, 1, tokens, heads, context + 9),
        _slots(inputs, tokens, context, context + 9, padding),
        radius,
        group_size,
    )


def _cached(name: str, note: str, shape: Callable[[Model], Shape]) -> dict[str, Shape]:
    """As `at_sizes`, for ops whose `tokens` count sequences or layers."""
    made = sized(shape(MODELS[name]), lambda model: {f"model, {note}": shape(model)})
    return {f"{name}, {note}": made}


pooled_scores = Cases(
    make=_pooling,
    accuracy=[
        {"tokens": 3, "heads": 4, "context": 300, "padding": True},
        {"tokens": 2, "heads": 3, "context": 150, "group_size": 1},
        {"tokens": 2, "heads": 1, "context": 700, "group_size": 200, "radius": 0},
    ],
    benchmark=_cached(
        "SmolLM2-135M",
        "30 layers of 704",
        lambda m: {"tokens": m.layers, "heads": m.heads, "context": 704},
    )
    | _cached(
        "Llama-3-8B", "32,768 cached", lambda m: {"tokens": 1, "heads": m.heads, "context": 32768}
    ),
    ranges={"tokens": range(5), "context": range(1, 400), "group_size": range(17, 33)},
    streams=False,
)


def _keys(
    inputs: Inputs,
    tokens: int,  # counts sequences
    kv_heads: int,
    head_size: int,
    context: int,
    cache: str = "auto",
    padding: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys that lean one way, as a model's do, so that thresholds cut through their cosines."""
    blocks = context // 16 + 2
    keys = inputs.normal(blocks, kv_heads, 16, head_size, dtype=torch.float32) + 0.7
    keys[1, :, 3] = 0
    keys = (
        encoded(keys)
        if cache == "int8"
        else inputs.place(keys.to(cache_dtype(cache) or inputs.dtype))
    )
    return keys.transpose(1, 2), _slots(inputs, tokens, context, 16 * blocks, padding)


@with_sizes_of(_keys)
def _mean(inputs: Inputs, **shape: Any) -> Arguments:
    keys, slots = _keys(inputs, **shape)
    return inputs.output(len(slots), keys.shape[2], dtype=torch.float32), keys, slots


@with_sizes_of(_keys)
def _similarity(inputs: Inputs, others: int = 50, padding: bool = False, **shape: Any) -> Arguments:
    keys, slots = _keys(inputs, padding=padding, **shape)
    (seqs, context), kv_heads = slots.shape, keys.shape[2]
    return (
        inputs.output(seqs, kv_heads, context, dtype=torch.float32),
        keys,
        slots,
        _slots(inputs, seqs, min(others, context), 16 * len(keys), padding),
        inputs.uniform(0.2, 0.4, seqs, kv_heads),
    )


@with_sizes_of(_keys)
def _redundancy(inputs: Inputs, **shape: Any) -> Arguments:
    keys, slots = _keys(inputs, **shape)
    sums = inputs.output(len(slots), keys.shape[2], slots.shape[1], dtype=torch.float32)
    return sums, keys, slots, 0.5


def _near_threshold(sums: Any, keys: Any, slots: Any, others: Any, limit: Any, ties: bool) -> Any:
    gaps = cosines_ref(keys, slots, others) - limit[..., None, None]
    return {"sums": (gaps.abs() < _COSINE_ROUNDING).any(3)}


def _near_last(sums: Any, keys: Any, slots: Any, limit: float, ties: bool) -> Any:
    """Where a cosine is at the threshold, it may be its row's last, or the one before it may."""
    cosines, undecided = cosines_ref(keys, slots, slots), torch.zeros_like(sums, dtype=torch.bool)
    places = torch.arange(slots.shape[1], device=slots.device)
    if sums.numel():
        low, high = (
            torch.where(cosines > limit + shift, places, 0).amax(3)
            for shift in (_COSINE_ROUNDING, -_COSINE_ROUNDING)
        )
        for last in (low, high):
            undecided |= torch.zeros_like(last).scatter_add_(2, last, (low != high).long()) > 0
    return {"sums": undecided}


def _key_cases(make: Any, contexts: tuple[int, int], undecided: Any = None, **more: int) -> Cases:
    def shape(context: int, model: Model) -> Shape:
        sizes = {"kv_heads": model.kv_heads, "head_size": model.head_size, "context": context}
        return {"tokens": 1, **sizes, **more}

    return Cases(
        make=make,
        accuracy=[
            {"tokens": 3, "kv_heads": 2, "head_size": 32, "context": 150, "padding": True},
            {"tokens": 1, "kv_heads": 3, "head_size": 80, "context": 70, "cache": "fp8_e5m2"},
            {"tokens": 1, "kv_heads": 2, "head_size": 32, "context": 70, "cache": "int8"},
        ],
        benchmark=_cached("SmolLM2-135M", f"{contexts[0]} cached", partial(shape, contexts[0]))
        | _cached("Llama-3-8B", f"{contexts[1]:,} cached", partial(shape, contexts[1])),
        ranges={"tokens": range(4), "context": range(1, 200), "padding": (True, False)},
        undecided=undecided,
    )


mean_key_similarity = _key_cases(_mean, (704, 2048))
key_similarity = _key_cases(_similarity, (704, 8192), _near_threshold, others=256)
key_redundancy = _key_cases(_redundancy, (704, 2048), _near_last)
