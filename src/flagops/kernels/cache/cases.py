"""Cases for the cache ops. For a block copy, `tokens` counts the slots of the copied blocks.

The latent cache's default sizes are DeepSeek-V3's.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flagops.cases import Arguments, Cases, Inputs, Model, Shape, at_sizes, slot_index
from flagops.kernels.common import cache_dtype
from flagops.kernels.pages.codes import TAIL

_ExactCases = partial(Cases, exact=True)  # these ops move values, and at most round them once


def _write(
    packed: bool,
    inputs: Inputs,
    tokens: int,
    kv_heads: int,
    head_size: int,
    block_size: int = 16,
    cache: str = "auto",
    padding: bool = False,
    per_head: bool = False,
) -> Arguments:
    blocks, dtype = tokens // block_size + 2, inputs.dtype if cache == "auto" else torch.uint8
    x = 16 // dtype.itemsize
    shapes: list[tuple[int, ...]] = [(block_size, kv_heads, head_size)] * 2
    if packed:
        shapes = [(kv_heads, head_size // x, block_size, x), (kv_heads, head_size, block_size)]
    scales = (
        inputs.place(scale * torch.arange(1.0, kv_heads + 1, dtype=torch.float32))
        if per_head
        else inputs.scalar(scale)
        for scale in (0.37, 0.21)
    )
    new = [inputs.normal(tokens + 2 * padding, kv_heads, head_size, std=std) for std in (1, 100)]
    caches = [inputs.output(blocks, *shape, dtype=dtype) for shape in shapes]
    if cache == "int8":
        shape = blocks, block_size, kv_heads, head_size + TAIL
        caches = [torch.ones(shape, dtype=torch.int8, device=inputs.device) for _ in "kv"]
    return *new, *caches, inputs.slots(tokens, blocks, block_size, padding), cache, *scales


def _heads(model: Model) -> Shape:
    return {"kv_heads": model.kv_heads, "head_size": model.head_size}


def _written(key: Any, value: Any, keys: Any, values: Any, slots: Any, *_: Any) -> Any:
    packed = keys.ndim == 5
    blocks, offsets = slot_index(slots, keys.shape[3 if packed else 1])
    index = (blocks, slice(None), slice(None), offsets) if packed else (blocks, offsets)
    return {"key_cache": index, "value_cache": index}


reshape_and_cache = _ExactCases(
    make=partial(_write, True),
    accuracy=[
        {"tokens": 20, "kv_heads": 3, "head_size": 64, "padding": True},
        {"tokens": 50, "kv_heads": 7, "head_size": 80, "block_size": 48},
        {"tokens": 20, "kv_heads": 3, "head_size": 96, "cache": "fp8_e4m3", "padding": True},
        {"tokens": 20, "kv_heads": 3, "head_size": 96, "cache": "fp8_e5m2"},
        {"tokens": 20, "kv_heads": 3, "head_size": 96, "cache": "fp8", "per_head": True},
    ],
    benchmark=at_sizes(_heads, {"Llama-3-8B": (32, 1, 16384), "SmolLM2-135M": (512,)})
    | at_sizes(lambda model: {**_heads(model), "cache": "fp8"}, {"Llama-3-8B": (16384,)}, "fp8"),
    ranges={
        "tokens": range(60),
        "kv_heads": (3, 4),
        "head_size": (80, 96, 128),
        "block_size": (5, 16, 48),
        "cache": ("auto", "fp8"),
        "padding": (True, False),
    },
    traffic=lambda key, value, keys, *_: 2 * key.numel() * (key.itemsize + keys.itemsize),
    touched=_written,
)
reshape_and_cache_flash = replace(
    reshape_and_cache,
    make=partial(_write, False),
    accuracy=[
        *reshape_and_cache.accuracy,
        {"tokens": 20, "kv_heads": 3, "head_size": 80, "cache": "int8", "padding": True},
    ],
)


def _copy(
    inputs: Inputs,
    tokens: int,
    kv_heads: int,
    head_size: int,
    layers: int = 2,
    block_size: int = 16,
) -> Arguments:
    pairs = -(-tokens // block_size)
    shape = (2 * pairs + 1, block_size, kv_heads, head_size)
    keys, values = ([inputs.normal(*shape) for _ in range(layers)] for _ in range(2))
    return keys, values, inputs.place(inputs.distinct(shape[0], 2 * pairs).view(pairs, 2))


def _swap(
    inputs: Inputs, tokens: int, kv_heads: int, head_size: int, block_size: int = 16
) -> Arguments:
    pairs = -(-tokens // block_size)
    src, dst = (inputs.normal(pairs + extra, block_size, kv_heads, head_size) for extra in (3, 1))
    mapping = inputs.distinct(pairs + 1, pairs)[:, None].repeat(1, 2)
    mapping[:, 0] = inputs.distinct(pairs + 3, pairs)
    return src, dst, inputs.place(mapping)


swap_blocks = _ExactCases(
    make=_swap,
    accuracy=[
        {"tokens": 48, "kv_heads": 3, "head_size": 64},
        {"tokens": 96, "kv_heads": 7, "head_size": 112, "block_size": 48},
    ],
    benchmark=at_sizes(_heads, {"Llama-3-8B": (512, 16, 32768)}),
    ranges={"tokens": range(100), "kv_heads": (3, 4), "head_size": (40, 64), "block_size": (9, 16)},
    traffic=lambda src, dst, pairs: 2 * len(pairs) * src[0].nbytes,
    touched=lambda src, dst, pairs: {"dst": pairs[:, 1]},
)

copy_blocks = _ExactCases(
    make=_copy,
    accuracy=swap_blocks.accuracy,
    benchmark=at_sizes(
        lambda model: {**_heads(model), "layers": model.layers},
        {"SmolLM2-135M": (64, 16), "Llama-3-8B": (512,)},
    ),
    ranges={**swap_blocks.ranges, "layers": range(1, 4)},
    traffic=lambda keys, values, pairs: 2 * len(pairs) * sum(x[0].nbytes for x in keys + values),
    touched=lambda keys, values, pairs: dict.fromkeys(("key_caches", "value_caches"), pairs[:, 1]),
)


def _move(
    inputs: Inputs,
    tokens: int,
    kv_heads: int,
    head_size: int,
    block_size: int = 16,
    cache: str = "auto",
    padding: bool = False,
) -> Arguments:
    shape = (2 * tokens // block_size + 3, block_size, kv_heads, head_size)
    sources, destinations = inputs.distinct(shape[0] * block_size, 2 * tokens).view(2, tokens)
    if padding:
        sources[1::3], destinations[1::4] = -1, -1
    caches = (_filled(inputs, cache, *shape) for _ in range(2))
    return *caches, inputs.place(sources), inputs.place(destinations)


def _moved(keys: Any, values: Any, sources: Any, destinations: Any) -> Any:
    index = slot_index(destinations[sources >= 0], keys.shape[1])
    return {"key_cache": index, "value_cache": index}


copy_slots = _ExactCases(
    make=_move,
    accuracy=[
        {"tokens": 20, "kv_heads": 3, "head_size": 64, "padding": True},
        {"tokens": 50, "kv_heads": 9, "head_size": 300, "block_size": 5, "cache": "fp8"},
    ],
    benchmark=at_sizes(_heads, {"SmolLM2-135M": (960, 32), "Llama-3-8B": (16384,)}),
    ranges={**swap_blocks.ranges, "padding": (True, False)},
    traffic=lambda keys, values, sources, _: 4 * len(sources) * keys[0, 0].nbytes,
    touched=_moved,
)


def _at(
    *tokens: int, note: str = "", split: bool = False, any_model: bool = False, **shape: Any
) -> dict[str, Shape]:
    """For latent attention, whose entries the op takes whole or `split` into their two parts."""

    def entries(model: Model, _: int) -> dict[str, Shape]:
        parts = {"latent": model.latent, "rotary": model.kv_heads * model.head_size}
        sizes = parts if split else {"width": sum(parts.values())}
        return {"": sizes} if model.latent or any_model else {}

    return at_sizes(lambda _: shape, {"DeepSeek-V3": tokens}, note, layers=entries)


def _filled(inputs: Inputs, cache: str, *shape: int) -> torch.Tensor:
    entries = inputs.normal(*shape, dtype=cache_dtype(cache))
    return entries if cache == "auto" else entries.view(torch.uint8)


def _concat(
    inputs: Inputs,
    tokens: int,
    latent: int = 512,
    rotary: int = 64,
    block_size: int = 16,
    cache: str = "auto",
    padding: bool = False,
) -> Arguments:
    blocks = tokens // block_size + 2
    new = [inputs.normal(tokens + 2 * padding, size, std=100) for size in (latent, rotary)]
    old = _filled(inputs, cache, blocks, block_size, latent + rotary)
    return *new, old, inputs.slots(tokens, blocks, block_size, padding), cache, inputs.scalar(0.37)


concat_and_cache_mla = _ExactCases(
    make=_concat,
    accuracy=[
        {"tokens": 20, "padding": True},
        {"tokens": 50, "latent": 1100, "rotary": 24, "block_size": 48, "cache": "fp8"},
    ],
    benchmark=_at(32, 1, 32768, split=True) | _at(4096, note="fp8", split=True, cache="fp8"),
    ranges={
        "tokens": range(40),
        "latent": range(257, 513),
        "rotary": range(2, 70),
        "block_size": (5, 16),
    },
    traffic=lambda x, _, cache, *rest: len(x) * cache.shape[2] * (x.itemsize + cache.itemsize),
    touched=lambda kv_c, k_pe, cache, slots, *_: {"kv_cache": slot_index(slots, cache.shape[1])},
)


def _convert(
    inputs: Inputs, tokens: int, width: int = 576, cache: str = "fp8", widen: bool = False
) -> Arguments:
    shape = (-(-tokens // 16), 16, width)
    narrow, wide = _filled(inputs, cache, *shape), inputs.normal(*shape, std=100)
    return *((wide, narrow) if widen else (narrow, wide)), 0.37, cache


convert_fp8 = _ExactCases(
    make=_convert,
    accuracy=[
        {"tokens": 48},
        {"tokens": 20, "width": 50, "widen": True},
        {"tokens": 20, "width": 50, "cache": "fp8_e5m2"},
    ],
    benchmark=_at(512, 32768, any_model=True)
    | _at(32768, note="from fp8", any_model=True, widen=True),
    ranges={"tokens": range(50), "width": range(2, 600)},
)


def _gather(
    inputs: Inputs,
    tokens: int,
    seqs: int = 4,
    width: int = 576,
    block_size: int = 16,
    cache: str = "auto",
    skips: bool = False,
) -> Arguments:
    pages = (tokens // seqs + 1 + 20 * skips) // block_size + 1
    starts = torch.tensor([tokens * seq // seqs for seq in range(seqs + 1)], dtype=torch.int32)
    return (
        _filled(inputs, cache, seqs * pages + 1, block_size, width),
        inputs.output(tokens + 2 * skips, width),
        inputs.place(inputs.distinct(seqs * pages + 1, seqs * pages).view(seqs, pages).int()),
        inputs.place(starts),
        seqs,
        cache,
        inputs.scalar(0.37),
        inputs.integers(0, 20, seqs, dtype=torch.int32) if skips else None,
    )


gather_and_maybe_dequant_cache = _ExactCases(
    make=_gather,
    accuracy=[
        {"tokens": 70},
        {"tokens": 3, "seqs": 5, "width": 1100, "block_size": 5, "cache": "fp8", "skips": True},
    ],
    benchmark=_at(1024, 32768) | _at(32768, note="fp8", cache="fp8"),
    ranges={
        "tokens": range(90),
        "seqs": range(1, 6),
        "width": range(513, 700),
        "block_size": (5, 16),
    },
    traffic=lambda cache, dst, *_: dst.numel() * (cache.itemsize + dst.itemsize),
)
