"""Cases for expert routing."""

import torch

from flagops.cases import Arguments, Cases, Inputs, at_sizes

_DEEPSEEK = {"DeepSeek-V3": (32, 1, 4096)}


def _route(
    inputs: Inputs, tokens: int, experts: int, k: int, renormalize: bool = False
) -> Arguments:
    dtypes = (torch.float32, torch.int64 if renormalize else torch.int32, torch.int32)
    outputs = (inputs.output(tokens, k, dtype=dtype) for dtype in dtypes)
    return *outputs, inputs.normal(tokens, experts, std=2), renormalize


topk_softmax = Cases(
    make=_route,
    accuracy=[
        {"tokens": 5, "experts": 128, "k": 8},
        {"tokens": 19, "experts": 60, "k": 6, "renormalize": True},
    ],
    benchmark={
        f"Qwen3-30B-A3B, {tokens} token{'s' * (tokens > 1)}": {
            "tokens": tokens,
            "experts": 128,
            "k": 8,
        }
        for tokens in (32, 1, 4096)
    },
    ranges={"tokens": range(12), "k": range(5, 9)},
)


def _sum(inputs: Inputs, tokens: int, k: int, hidden: int) -> Arguments:
    return inputs.normal(tokens, k, hidden), inputs.output(tokens, hidden)


moe_sum = Cases(
    make=_sum,
    accuracy=[{"tokens": 3, "k": 2, "hidden": 576}, {"tokens": 2, "k": 7, "hidden": 5003}],
    benchmark=at_sizes(
        lambda model: {"k": 8, "hidden": model.hidden}, {"DeepSeek-V3": (32, 1, 512)}
    ),
    ranges={"tokens": range(6), "hidden": range(2, 9000)},
)


def _align(
    inputs: Inputs, tokens: int, experts: int, k: int, block_size: int = 16, strays: int = 0
) -> Arguments:
    """With `strays`, so many ids on either side name no expert."""
    capacity = tokens * k + experts * (block_size - 1)
    sizes = (capacity, -(-capacity // block_size), 1)
    ids = inputs.integers(-strays, experts + strays, tokens, k, dtype=torch.int32)
    return ids, experts, block_size, *(inputs.output(size, dtype=torch.int32) for size in sizes)


moe_align_block_size = Cases(
    make=_align,
    accuracy=[
        {"tokens": 9, "experts": 8, "k": 2},
        {"tokens": 700, "experts": 60, "k": 6, "block_size": 48, "strays": 3},
    ],
    benchmark=at_sizes(lambda model: {"experts": 256, "k": 8, "block_size": 64}, _DEEPSEEK),
    ranges={
        "tokens": range(200),
        "experts": range(5, 9),
        "k": (2, 3),
        "block_size": (2, 16),
        "strays": (0, 2),
    },
    exact=True,
    streams=False,
)
