"""Cases for the penalty ops."""

import torch

from flagops.kernels.cases import Arguments, Cases, Inputs, at_sizes

LOGIT_BATCHES = {"Qwen3-8B": (32, 1, 256), "SmolLM2-135M": (32,)}


def _masks(inputs: Inputs, tokens: int, vocab: int, seen: float = 0.01) -> Arguments:
    masks = (inputs.flags(share, tokens, vocab) for share in (seen, seen / 4))
    return inputs.normal(tokens, vocab, std=3), *masks, inputs.uniform(0.8, 2, tokens)


apply_repetition_penalties = Cases(
    make=_masks,
    accuracy=[{"tokens": 3, "vocab": 1000, "seen": 0.3}, {"tokens": 2, "vocab": 20011}],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, LOGIT_BATCHES),
    ranges={"tokens": range(6), "vocab": range(1, 20000), "seen": (0.0, 0.05, 1.0)},
    traffic=lambda logits, prompt, output, penalties: prompt.nbytes + output.nbytes,
)


def _histories(
    inputs: Inputs, tokens: int, vocab: int, prompt: int = 1024, output: int = 256, padding: int = 0
) -> Arguments:
    return (
        inputs.normal(tokens, vocab, std=3),
        inputs.integers(-padding, vocab + padding, tokens, prompt),
        inputs.integers(-padding, vocab + padding, tokens, output),
        inputs.uniform(-1, 2, tokens),
        inputs.uniform(-1, 2, tokens),
        inputs.uniform(0.8, 2, tokens),
    )


def _history_traffic(
    logits: torch.Tensor, prompt: torch.Tensor, output: torch.Tensor, *penalties: torch.Tensor
) -> int:
    return (prompt.numel() + output.numel()) * (prompt.itemsize + 2 * logits.itemsize)


apply_penalties = Cases(
    make=_histories,
    accuracy=[
        {"tokens": 3, "vocab": 50, "prompt": 40, "output": 300, "padding": 5},
        {"tokens": 5, "vocab": 5003, "prompt": 700, "output": 0},
    ],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, LOGIT_BATCHES),
    ranges={
        "tokens": range(6),
        "vocab": range(2, 500),
        "prompt": range(300),
        "output": range(300),
        "padding": (0, 9),
    },
    traffic=_history_traffic,
    streams=False,
)


def _packed(
    inputs: Inputs, tokens: int, vocab: int, seen: float = 0.01, drafts: int = 0
) -> Arguments:
    requests, words = tokens + 2, -(-vocab // 32)
    bits = 1 << inputs.integers(0, 32, requests, words)
    counts = inputs.integers(1, 4, requests, vocab, dtype=torch.int32)
    return (
        inputs.normal(tokens, vocab, std=3),
        inputs.integers(-bool(drafts), requests, tokens, dtype=torch.int32),
        inputs.integers(-1, min(vocab + 1, 9), tokens, dtype=torch.int32),
        inputs.integers(0, drafts + 1, tokens, dtype=torch.int32),
        inputs.uniform(0.8, 2, requests),
        *(inputs.uniform(-1, 2, requests) for _ in range(2)),
        inputs.place((bits * inputs.flags(32 * seen, requests, words)).int()),
        counts.mul_(inputs.flags(seen / 4, requests, vocab)),
    )


apply_packed_penalties = Cases(
    make=_packed,
    accuracy=[
        {"tokens": 3, "vocab": 1000, "seen": 0.3},
        {"tokens": 12, "vocab": 5003, "drafts": 3},
    ],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, {"Qwen3-8B": (32, 1, 256)}),
    ranges={
        "tokens": range(6),
        "vocab": range(33, 5000),
        "seen": (0.0, 0.05, 1.0),
        "drafts": (0, 2),
    },
    traffic=lambda logits, *_: logits.numel() * 33 // 8,
)
