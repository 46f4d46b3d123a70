"""Cases for the rotary ops."""

from typing import Any

import torch
from torch.nn.functional import pad

from flagops.cases import (
    Arguments,
    Cases,
    Inputs,
    Model,
    Shape,
    at_sizes,
    each_tensor_once,
    slot_index,
)
from flagops.kernels.attention.cases import random_cache
from flagops.kernels.pages.codes import TAIL, decoded, hadamard_ref
from flagops.kernels.rotary.shift import rotary_shift_ref
from flagops.runtime.spec import FP8_FORMATS


def inverse_frequencies(rotary_dim: int) -> torch.Tensor:
    return 10000 ** -(torch.arange(0, rotary_dim, 2) / rotary_dim)


def cos_sin_table(inputs: Inputs, rotary_dim: int, dtype: torch.dtype) -> torch.Tensor:
    angles = torch.arange(4096)[:, None] * inverse_frequencies(rotary_dim)
    return inputs.place(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))


def _embedding(
    inputs: Inputs,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    rotary_dim: int = 0,
    neox: bool = True,
    float32_table: bool = False,
) -> Arguments:
    query = inputs.normal(tokens, heads * head_size)
    key = inputs.normal(tokens, kv_heads * head_size) if kv_heads else None
    table_dtype = torch.float32 if float32_table else inputs.dtype
    table = cos_sin_table(inputs, rotary_dim or head_size, table_dtype)
    return inputs.integers(0, len(table), tokens), query, key, head_size, table, neox


def _keys(model: Model) -> Shape:
    part = {"rotary_dim": model.rotary_dim} if model.rotary_dim else {}
    return {"kv_heads": model.kv_heads, "head_size": model.head_size, **part}


def _attention(model: Model) -> Shape:
    return {"heads": model.heads, **_keys(model)}


_HEAD_RANGES = {"head_size": (64, 80, 96), "rotary_dim": range(34, 65, 2), "neox": (True, False)}
_TOKEN_RANGES = {"tokens": range(9), "heads": range(5, 9), "kv_heads": range(2, 5)}

rotary_embedding = Cases(
    make=_embedding,
    accuracy=[
        {"tokens": 5, "heads": 9, "kv_heads": 3, "head_size": 64},
        {"tokens": 3, "heads": 7, "kv_heads": 7, "head_size": 80, "neox": False},
        {"tokens": 3, "heads": 7, "kv_heads": 0, "head_size": 128, "rotary_dim": 64}
        | {"float32_table": True},
    ],
    benchmark=at_sizes(_attention, {"Llama-3-8B": (32, 1, 4096), "SmolLM2-135M": (1, 32)})
    | at_sizes(
        lambda model: {**_attention(model), "neox": False},
        {"DeepSeek-V3": (256,)},
        needs=lambda model: model.latent,
    ),
    ranges={**_TOKEN_RANGES, **_HEAD_RANGES},
    traffic=lambda positions, query, key, *_: 2 * each_tensor_once(query, key),
)


def _shift(
    inputs: Inputs,
    tokens: int,
    kv_heads: int,
    head_size: int,
    rotary_dim: int = 0,
    neox: bool = True,
    block_size: int = 16,
    cache: str = "auto",
    mixed: bool = False,
) -> Arguments:
    """Every slot moves alike, as in a context shift, unless `mixed`."""
    blocks = tokens // block_size + 2
    keys = random_cache(inputs, cache, blocks, block_size, kv_heads, head_size)
    slots = inputs.slots(tokens, blocks, block_size, padding=mixed)
    if mixed:
        deltas = inputs.integers(-2, 2, tokens).mul_(1999)
    else:
        deltas = inputs.integers(-2048, -2047, tokens)
    inv_freq = inputs.place(inverse_frequencies(rotary_dim or head_size))
    return keys, slots, deltas, inv_freq, neox, inputs.scalar(0.5) if cache in FP8_FORMATS else None


def _open_codes(keys: torch.Tensor, slots: torch.Tensor, *rest: Any, ties: bool) -> Any:
    """Of int8 rows: codes that lie halfway between two, and the low half of their scale."""
    if keys.dtype != torch.int8:
        return {}
    rotary_shift_ref(exact := decoded(keys), slots, *rest)
    rotated = hadamard_ref(exact[slot_index(slots, keys.shape[1])])
    halfway = ((127 * rotated / rotated.abs().amax(2, keepdim=True)) % 1 - 0.5).abs() < 0.02
    return {"key_cache": pad(pad(halfway, (0, TAIL // 2), value=True), (0, TAIL // 2))}


rotary_shift = Cases(
    make=_shift,
    accuracy=[
        {"tokens": 70, "kv_heads": 3, "head_size": 64, "mixed": True},
        {"tokens": 50, "kv_heads": 7, "head_size": 96, "rotary_dim": 40, "neox": False}
        | {"block_size": 48},
        {"tokens": 20, "kv_heads": 2, "head_size": 64, "cache": "fp8_e4m3", "mixed": True},
        {"tokens": 20, "kv_heads": 2, "head_size": 64, "cache": "fp8_e5m2", "neox": False},
        {"tokens": 20, "kv_heads": 3, "head_size": 64, "rotary_dim": 40, "cache": "int8"}
        | {"mixed": True},
    ],
    benchmark=at_sizes(_keys, {"Llama-3-8B": (2048, 32, 32768), "SmolLM2-135M": (196608,)})
    | at_sizes(lambda model: {**_keys(model), "cache": "fp8"}, {"Llama-3-8B": (65536,)}, "fp8"),
    ranges={
        "tokens": range(80),
        "kv_heads": (3, 4),
        **_HEAD_RANGES,
        "block_size": (5, 16, 48),
        "mixed": (True, False),
    },
    traffic=lambda keys, slots, *_: 2 * len(slots) * keys[0, 0].nbytes,
    touched=lambda keys, slots, *_: {"key_cache": slot_index(slots, keys.shape[1])},
    undecided=_open_codes,
)


def _multimodal(
    inputs: Inputs,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    rotary_dim: int = 0,
    side: int = 24,
    interleaved: bool = False,
    neox: bool = True,
) -> Arguments:
    """Height has `side` of the pairs, and width one fewer."""
    _, query, key, _, table, _ = _embedding(inputs, tokens, heads, kv_heads, head_size, rotary_dim)
    rotary_dim = table.shape[1]
    sections = rotary_dim // 2 - 2 * side + 1, side, side - 1
    positions = inputs.integers(0, len(table), 3, tokens)
    return positions, query, key, table, head_size, rotary_dim, *sections, interleaved, neox


mrope = Cases(
    make=_multimodal,
    accuracy=[
        {"tokens": 5, "heads": 7, "kv_heads": 2, "head_size": 128},
        {"tokens": 4, "heads": 5, "kv_heads": 3, "head_size": 80, "rotary_dim": 40, "side": 5}
        | {"interleaved": True, "neox": False},
    ],
    benchmark=at_sizes(
        lambda model: {
            **_attention(model),
            "side": (model.rotary_dim or model.head_size) * 5 // 32,
            "interleaved": True,
        },
        {"Qwen3-8B": (32, 1, 4096)},
        needs=lambda model: model.multimodal_rotary,
    ),
    ranges=_TOKEN_RANGES,
    traffic=rotary_embedding.traffic,
)
