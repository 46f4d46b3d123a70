"""Cases for min-p and the draw."""

from typing import Any

import torch

from flagops.kernels.cases import Arguments, Cases, Inputs, at_sizes
from flagops.kernels.draw import draw_ref, min_p_ref

_BENCHMARK = at_sizes(lambda model: {"vocab": model.vocab}, {"Qwen3-8B": (32, 1, 256)})
_RANGES = {"tokens": range(6), "vocab": range(2, 20000)}


def _min_p(inputs: Inputs, tokens: int, vocab: int, requests: int = 0) -> Arguments:
    mapping = inputs.integers(-1, requests, tokens, dtype=torch.int32) if requests else None
    return (
        inputs.normal(tokens, vocab, std=3),
        inputs.uniform(0.001, 0.2, requests or tokens),
        mapping,
    )


def _near_min_p(logits: torch.Tensor, min_p: torch.Tensor, requests: Any, ties: bool) -> Any:
    x = logits.float()
    gaps = x - x.amax(1, keepdim=True) - min_p_ref(min_p, requests).log()
    return {"logits": gaps.abs() < 1e-5}


apply_min_p = Cases(
    make=_min_p,
    accuracy=[{"tokens": 3, "vocab": 1000}, {"tokens": 9, "vocab": 9001, "requests": 4}],
    benchmark=_BENCHMARK,
    ranges=_RANGES,
    traffic=lambda logits, *_: 2 * logits.nbytes,
    exact=True,
    undecided=_near_min_p,
)


def _draw(inputs: Inputs, tokens: int, vocab: int, heated: bool = False) -> Arguments:
    return (
        inputs.output(tokens, dtype=torch.int64),
        inputs.normal(tokens, vocab, std=3),
        inputs.integers(-(2**40), 2**40, tokens),
        inputs.integers(0, 1000, tokens) if heated else None,
        inputs.uniform(-0.3, 1.5, tokens).clamp_(min=0) if heated else None,
    )


def _near_a_step(tokens: Any, logits: Any, *rest: Any, ties: bool) -> Any:
    cumulative, uniform = draw_ref(logits, *rest)
    return {"tokens": ((cumulative - uniform).abs().amin(1) < 2e-6) & (uniform[:, 0] > 0)}


sample_tokens = Cases(
    make=_draw,
    accuracy=[{"tokens": 5, "vocab": 1000}, {"tokens": 20, "vocab": 9001, "heated": True}],
    benchmark=_BENCHMARK,
    ranges=_RANGES,
    exact=True,
    undecided=_near_a_step,
)
