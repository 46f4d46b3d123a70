"""Cases for top-k and top-p masking."""

import torch

from flagops.kernels.cases import Arguments, Cases, Inputs, at_sizes
from flagops.kernels.penalties_cases import LOGIT_BATCHES
from flagops.kernels.top_k_top_p import ranked_ref

_MASS_ROUNDING = 1e-5  # of a float32 sum over a whole vocabulary


def _make(
    inputs: Inputs, tokens: int, vocab: int, top_k: int = 0, top_p: float = 0.9, spread: float = 3
) -> Arguments:
    """Each row's k and p lie a little below `top_k` and `top_p`; 0 leaves that filter out."""
    k = inputs.integers(top_k // 2 + 1, top_k + 1, tokens, dtype=torch.int32) if top_k else None
    p = inputs.uniform(0.95 * top_p, top_p, tokens) if top_p else None
    return inputs.normal(tokens, vocab, std=spread), k, p


def _undecided(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None, ties: bool
) -> dict[str, torch.Tensor]:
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


apply_top_k_top_p = Cases(
    make=_make,
    accuracy=[
        {"tokens": 3, "vocab": 1000, "top_k": 50},
        {"tokens": 2, "vocab": 30011, "spread": 0.5},
        {"tokens": 2, "vocab": 30011, "top_k": 20000, "top_p": 0},
        {"tokens": 2, "vocab": 30011},
    ],
    benchmark=at_sizes(lambda model: {"vocab": model.vocab}, LOGIT_BATCHES, "top-p")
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
    undecided=_undecided,
)
