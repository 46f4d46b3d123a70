"""Cases for the latent cache. The default sizes are DeepSeek-V3's."""

from typing import Any

import torch

from flagops.kernels.cases import Arguments, Cases, Inputs, Shape, at_sizes, slot_index
from flagops.kernels.common import cache_dtype


def _at(*tokens: int, note: str = "", **shape: Any) -> dict[str, Shape]:
    return at_sizes(lambda model: shape, {"DeepSeek-V3": tokens}, note)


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
    return (
        *(inputs.normal(tokens + 2 * padding, size, std=100) for size in (latent, rotary)),
        _filled(inputs, cache, blocks, block_size, latent + rotary),
        inputs.slots(tokens, blocks, block_size, padding),
        cache,
        inputs.scalar(0.37),
    )


concat_and_cache_mla = Cases(
    make=_concat,
    accuracy=[
        {"tokens": 20, "padding": True},
        {"tokens": 50, "latent": 1100, "rotary": 24, "block_size": 48, "cache": "fp8"},
    ],
    benchmark=_at(32, 1, 32768) | _at(4096, note="fp8", cache="fp8"),
    ranges={
        "tokens": range(40),
        "latent": range(257, 513),
        "rotary": range(2, 70),
        "block_size": (5, 16),
    },
    traffic=lambda latent, rotary, cache, *_: (
        len(latent) * cache.shape[2] * (latent.itemsize + cache.itemsize)
    ),
    exact=True,
    touched=lambda latent, rotary, cache, slots, *_: {
        "kv_cache": slot_index(slots, cache.shape[1])
    },
)


def _convert(
    inputs: Inputs, tokens: int, width: int = 576, cache: str = "fp8", widen: bool = False
) -> Arguments:
    shape = (-(-tokens // 16), 16, width)
    narrow, wide = _filled(inputs, cache, *shape), inputs.normal(*shape, std=100)
    return *((wide, narrow) if widen else (narrow, wide)), 0.37, cache


convert_fp8 = Cases(
    make=_convert,
    accuracy=[
        {"tokens": 48},
        {"tokens": 20, "width": 50, "widen": True},
        {"tokens": 20, "width": 50, "cache": "fp8_e5m2"},
    ],
    benchmark=_at(512, 32768) | _at(32768, note="from fp8", widen=True),
    ranges={"tokens": range(50), "width": range(2, 600)},
    exact=True,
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


gather_and_maybe_dequant_cache = Cases(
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
    exact=True,
)
