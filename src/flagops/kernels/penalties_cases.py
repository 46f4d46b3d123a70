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
