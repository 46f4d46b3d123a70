"""Cases for paged attention. `tokens` counts queries."""

from typing import Any

import torch

from flagops.cases import Arguments, Cases, Inputs, Model, Shape, at_sizes
from flagops.kernels.common import cache_dtype
from flagops.kernels.pages.codes import TAIL, encoded
from flagops.runtime.spec import FP8_FORMATS


def random_cache(inputs: Inputs, cache: str, *shape: int) -> torch.Tensor:
    if cache != "int8":
        return inputs.normal(*shape, dtype=cache_dtype(cache))
    if inputs.device.type == "meta":
        return torch.empty(*shape[:-1], shape[-1] + TAIL, dtype=torch.int8, device="meta")
    return encoded(inputs.normal(*shape))


def paged_batch(
    inputs: Inputs,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    context: int,
    seqs: int = 0,
    block_size: int = 16,
    cache: str = "auto",
    ragged: bool = False,
    holes: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: bool = False,
    uneven: bool = False,
) -> Arguments:
    """Each token has a sequence to itself, as in decoding, unless `seqs` share them.

    With `ragged` the contexts differ, and with `holes` positions repeat and come in any order.
    With `uneven`, heads have from few to nearly all of twice the context, in pages of one pool.
    """
    seqs = seqs or tokens
    starts = [tokens * seq * seq // max(seqs, 1) ** 2 if ragged else tokens * seq // max(seqs, 1)
              for seq in range(seqs + 1)]  # fmt: skip
    lengths = [
        max(context // (seq + 1) if ragged else context, starts[seq + 1] - starts[seq])
        for seq in range(seqs)
    ]
    counts = torch.tensor(lengths, dtype=torch.int32)
    if uneven:
        shares = (2 * torch.arange(kv_heads) + 1) / kv_heads
        counts = (
            (counts[:, None] * shares).int().maximum(torch.tensor(starts).diff()[:, None].int())
        )
    width = -(-max(counts.flatten().tolist(), default=1) // block_size)
    blocks = counts.numel() * width + 1
    # A head's page is contiguous, as in flagops.kv.
    shape = blocks, 1 if uneven else kv_heads, block_size, head_size
    caches = [random_cache(inputs, cache, *shape).transpose(1, 2) for _ in range(2)]
    positions: Arguments = None, None
    if holes:
        slots = *counts.shape, width * block_size
        positions = (
            inputs.integers(0, context, tokens, dtype=torch.int32),
            inputs.integers(-context // 4, context, *slots, dtype=torch.int32),
        )
    scales = (inputs.scalar(0.7), inputs.scalar(1.3)) if cache in FP8_FORMATS else (None, None)
    return (
        inputs.output(tokens, heads, head_size),
        inputs.normal(tokens, heads, head_size),
        *caches,
        inputs.place(inputs.distinct(blocks, blocks - 1).view(*counts.shape, width).int()),
        counts.to(inputs.device) if uneven else inputs.place(counts),
        inputs.place(torch.tensor(starts, dtype=torch.int32)),
        head_size**-0.5,
        *positions,
        window,
        soft_cap,
        *scales,
        inputs.output(tokens, heads, dtype=torch.float32) if holes else None,
        inputs.uniform(0, 6, heads) if sinks else None,
    )


def heads_of(model: Model) -> Shape:
    return {"heads": model.heads, "kv_heads": model.kv_heads, "head_size": model.head_size}


def _traffic(out: Any, query: Any, keys: Any, values: Any, tables: Any, *_: Any) -> int:
    return out.nbytes + query.nbytes + tables.numel() * (keys[0].nbytes + values[0].nbytes)


def at_heads(note: str, sizes: dict[str, tuple[int, ...]], **shape: Any) -> dict[str, Shape]:
    return at_sizes(lambda model: {**heads_of(model), **shape}, sizes, note)


SMALL = {"heads": 6, "kv_heads": 2, "head_size": 32}

paged_attention = Cases(
    make=paged_batch,
    accuracy=[
        {"tokens": 3, **SMALL, "context": 300},
        {"tokens": 70, "seqs": 3, **SMALL, "context": 150, "ragged": True, "window": 37},
        {"tokens": 9, "seqs": 2, "heads": 7, "kv_heads": 7, "head_size": 80, "context": 290}
        | {"block_size": 48, "holes": True, "soft_cap": 2.0, "cache": "fp8_e5m2"},
        {"tokens": 2, **SMALL, "context": 17, "cache": "fp8_e4m3", "holes": True, "sinks": True},
        {"tokens": 2, **SMALL, "head_size": 64, "context": 300, "cache": "int8", "uneven": True},
        {"tokens": 9, "seqs": 2, **SMALL, "head_size": 40, "context": 70, "cache": "int8"}
        | {"uneven": True, "holes": True},
    ],
    benchmark=at_heads("decode at 8,192", {"SmolLM2-135M": (1,), "Llama-3-8B": (1,)}, context=8192)
    | at_heads("decode at 1,024", {"Llama-3-8B": (32,)}, context=1024)
    | at_heads("fp8 decode at 8,192", {"Llama-3-8B": (1,)}, context=8192, cache="fp8")
    | at_heads("prefill to 4,096", {"SmolLM2-135M": (512,)}, context=4096, seqs=1)
    | at_heads("prefill to 1,024", {"Llama-3-8B": (1024,)}, context=1024, seqs=1),
    ranges={
        "tokens": range(60),
        "seqs": range(4),
        "context": range(1, 400),
        "ragged": (True, False),
        "window": (0, 2, 50),
    },
    traffic=_traffic,
    averages=True,
)


def _merge(
    inputs: Inputs, tokens: int, heads: int, head_size: int, empty: bool = False
) -> Arguments:
    """With `empty`, some parts are marked by an infinite log-sum-exp, and hold NaN."""
    parts = []
    for mark in (torch.inf, -torch.inf):
        part, lse = inputs.normal(tokens, heads, head_size), inputs.uniform(-5, 5, heads, tokens)
        if empty:
            absent = inputs.flags(0.4, heads, tokens)
            part.masked_fill_(absent.T[..., None], torch.nan)
            lse.masked_fill_(absent, mark)
        parts += [part, lse]
    total = None if empty else inputs.output(heads, tokens, dtype=torch.float32)
    return inputs.output(tokens, heads, head_size), total, *parts


merge_attn_states = Cases(
    make=_merge,
    accuracy=[
        {"tokens": 3, "heads": 9, "head_size": 64},
        {"tokens": 5, "heads": 19, "head_size": 80, "empty": True},
    ],
    benchmark=at_sizes(
        lambda model: {"heads": model.heads, "head_size": model.head_size},
        {"Llama-3-8B": (32, 1, 2048)},
    ),
    ranges={"tokens": range(6), "heads": range(2, 40)},
)
