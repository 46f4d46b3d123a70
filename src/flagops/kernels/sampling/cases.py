"""Cases for the penalties, the masks and the draw."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagops.cases import Arguments, Cases, Inputs, at_sizes
from flagops.kernels.sampling.draw import draw_ref, min_p_ref
from flagops.kernels.sampling.top_k_top_p import ranked_ref

_on_logits = partial(Cases, served_dtype=torch.float32)
_LOGIT_BATCHES = {"Qwen3-8B": (32, 1, 256), "SmolLM2-135M": (32,)}


def _masks(inputs: Inputs, tokens: int, vocab: int, seen: float = 0.01) -> Arguments:
    masks = (inputs.flags(share, tokens, vocab) for share in (seen, seen / 4))
    return inputs.normal(tokens, vocab, std=3), *masks, inputs.uniform(0.8, 2, tokens)


apply_repetition_penalties = _on_logits(
    make=_masks,
    accuracy=[{"tokens": 3, "vocab": 1000, "seen": 0.3}, {"tokens": 2, "vocab": 20011}],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, _LOGIT_BATCHES),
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


def _history_traffic(logits: Tensor, prompt: Tensor, output: Tensor, *penalties: Tensor) -> int:
    return (prompt.numel() + output.numel()) * (prompt.itemsize + 2 * logits.itemsize)


apply_penalties = _on_logits(
    make=_histories,
    accuracy=[
        {"tokens": 3, "vocab": 50, "prompt": 40, "output": 300, "padding": 5},
        {"tokens": 5, "vocab": 5003, "prompt": 700, "output": 0},
    ],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, _LOGIT_BATCHES),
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


apply_packed_penalties = _on_logits(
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


_MASS_ROUNDING = 1e-5  # of a float32 sum over a whole vocabulary


def _filters(
    inputs: Inputs, tokens: int, vocab: int, top_k: int = 0, top_p: float = 0.9, spread: float = 3
) -> Arguments:
    """Each row's k and p lie a little below `top_k` and `top_p`; 0 leaves that filter out."""
    k = inputs.integers(top_k // 2 + 1, top_k + 1, tokens, dtype=torch.int32) if top_k else None
    p = inputs.uniform(0.95 * top_p, top_p, tokens) if top_p else None
    return inputs.normal(tokens, vocab, std=spread), k, p


def _near_a_cut(
    logits: Tensor, k: Tensor | None, p: Tensor | None, ties: bool
) -> dict[str, Tensor]:
    ranked, ids, before = ranked_ref(logits, k)
    near, kept = torch.zeros_like(ranked, dtype=torch.bool), ranked > -torch.inf
    if p is not None:
        # Other implementations sum in the logits' own dtype, from the other end.
        slack = max(10 * _MASS_ROUNDING, torch.finfo(logits.dtype).eps) if ties else _MASS_ROUNDING
        near = (before - p[:, None]).abs() <= slack
        kept &= (before < p[:, None]) | (before == 0)
    undecided = torch.zeros_like(near).scatter_(1, ids, near)
    if ties:
        cut = torch.where(kept, ranked, torch.inf).amin(1, keepdim=True)
        undecided |= logits == cut
        if k is not None and p is not None:  # keeping all of top-k's ties moves top-p's cut too
            undecided |= ((logits >= ranked.nan_to_num(neginf=torch.inf).amin(1, keepdim=True))
                          .sum(1, keepdim=True) > k[:, None])  # fmt: skip
    return {"logits": undecided}


apply_top_k_top_p = _on_logits(
    make=_filters,
    accuracy=[
        {"tokens": 3, "vocab": 1000, "top_k": 50},
        {"tokens": 2, "vocab": 30011, "spread": 0.5},
        {"tokens": 2, "vocab": 30011, "top_k": 20000, "top_p": 0},
        {"tokens": 2, "vocab": 30011},
    ],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, _LOGIT_BATCHES, "top-p")
    | at_sizes(
        lambda model: {"vocab": model.vocab, "top_k": 50}, {"Qwen3-8B": (32,)}, "top-k and p"
    )
    | at_sizes(lambda m: {"vocab": m.vocab, "top_k": 50, "top_p": 0}, {"Qwen3-8B": (32,)}, "top-k"),
    ranges={
        "tokens": range(5),
        "vocab": range(2, 20000),
        "top_k": (2, 40, 3000, 50000),
        "top_p": (1e-6, 0.5, 0.99, 2.0),
        "spread": (0.0, 0.01, 1.0, 30.0),
    },
    traffic=lambda logits, k, p: 2 * logits.nbytes,
    exact=True,
    undecided=_near_a_cut,
)


_DRAW_BENCHMARK = at_sizes(lambda model: {"vocab": model.vocab}, {"Qwen3-8B": (32, 1, 256)})
_DRAW_RANGES = {"tokens": range(6), "vocab": range(2, 20000)}


def _min_p(inputs: Inputs, tokens: int, vocab: int, requests: int = 0) -> Arguments:
    mapping = inputs.integers(-1, requests, tokens, dtype=torch.int32) if requests else None
    logits = inputs.normal(tokens, vocab, std=3)
    return logits, inputs.uniform(0.001, 0.2, requests or tokens), mapping


def _near_min_p(logits: Tensor, min_p: Tensor, requests: Any, ties: bool) -> Any:
    x = logits.float()
    gaps = x - x.amax(1, keepdim=True) - min_p_ref(min_p, requests).log()
    return {"logits": gaps.abs() < 1e-5}


apply_min_p = _on_logits(
    make=_min_p,
    accuracy=[{"tokens": 3, "vocab": 1000}, {"tokens": 9, "vocab": 9001, "requests": 4}],
    benchmark=_DRAW_BENCHMARK,
    ranges=_DRAW_RANGES,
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


sample_tokens = _on_logits(
    make=_draw,
    accuracy=[{"tokens": 5, "vocab": 1000}, {"tokens": 20, "vocab": 9001, "heated": True}],
    benchmark=_DRAW_BENCHMARK,
    ranges=_DRAW_RANGES,
    exact=True,
    undecided=_near_a_step,
)
