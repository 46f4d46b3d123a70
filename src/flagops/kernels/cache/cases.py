"""Cases for the cache writes."""

from functools import partial
from typing import Any

import torch

from flagops.kernels.cases import Arguments, Cases, Inputs, Model, Shape, at_sizes, slot_index


def _make(
    packed: bool,
    inputs: Inputs,
    tokens: int,
    kv_heads: int,
    head_size: int,
    block_size: int = 16,
    cache: str = "auto",
    padding: bool = False,
) -> Arguments:
    blocks, dtype = tokens // block_size + 2, inputs.dtype if cache == "auto" else torch.uint8
    x = 16 // dtype.itemsize
    shapes: list[tuple[int, ...]] = [(blocks, block_size, kv_heads, head_size)] * 2
    if packed:
        shapes = [
            (blocks, kv_heads, head_size // x, block_size, x),
            (blocks, kv_heads, head_size, block_size),
        ]
    return (
        *(inputs.normal(tokens + 2 * padding, kv_heads, head_size, std=std) for std in (1, 100)),
        *(inputs.output(*shape, dtype=dtype) for shape in shapes),
        inputs.slots(tokens, blocks, block_size, padding),
        cache,
        inputs.scalar(0.37),
        inputs.scalar(0.21),
    )


def _heads(model: Model) -> Shape:
    return {"kv_heads": model.kv_heads, "head_size": model.head_size}


def _touched(
    packed: bool, key: Any, value: Any, keys: Any, values: Any, slots: Any, *_: Any
) -> Any:
    blocks, offsets = slot_index(slots, keys.shape[3 if packed else 1])
    index = (blocks, slice(None), slice(None), offsets) if packed else (blocks, offsets)
    return {"key_cache": index, "value_cache": index}


def _cases(packed: bool) -> Cases:
    return Cases(
        make=partial(_make, packed),
        accuracy=[
            {"tokens": 20, "kv_heads": 3, "head_size": 64, "padding": True},
            {"tokens": 50, "kv_heads": 7, "head_size": 80, "block_size": 48},
            {"tokens": 20, "kv_heads": 3, "head_size": 96, "cache": "fp8_e4m3", "padding": True},
            {"tokens": 20, "kv_heads": 3, "head_size": 96, "cache": "fp8_e5m2"},
        ],
        benchmark=at_sizes(_heads, {"Llama-3-8B": (32, 1, 16384), "SmolLM2-135M": (512,)})
        | at_sizes(
            lambda model: {**_heads(model), "cache": "fp8"}, {"Llama-3-8B": (16384,)}, "fp8"
        ),
        ranges={
            "tokens": range(60),
            "kv_heads": (3, 4),
            "head_size": (80, 96, 128),
            "block_size": (5, 16, 48),
            "cache": ("auto", "fp8"),
            "padding": (True, False),
        },
        traffic=lambda key, value, keys, *_: 2 * key.numel() * (key.itemsize + keys.itemsize),
        exact=True,
        touched=partial(_touched, packed),
    )


reshape_and_cache = _cases(packed=True)
reshape_and_cache_flash = _cases(packed=False)
