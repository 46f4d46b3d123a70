"""Sampling on registry ops, under transformers' greedy search."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from flagops import ops


@dataclass
class Sampler:
    """A logits processor that draws a token, and leaves no other to choose."""

    seed: int
    temperature: float
    top_k: int | None = None
    top_p: float | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        (rows, step), logits = input_ids.shape, scores / self.temperature
        k = self.top_k and input_ids.new_full((rows,), min(self.top_k, scores.shape[1]))
        p = self.top_p and scores.new_full((rows,), self.top_p)
        if self.top_k or self.top_p:
            ops.apply_top_k_top_p(logits, k, p)
        tokens, seeds = input_ids.new_empty(rows), torch.arange(rows, device=scores.device)
        ops.sample_tokens(tokens, logits, seeds + self.seed, input_ids.new_full((rows,), step))
        return logits.fill_(-torch.inf).scatter_(1, tokens[:, None], 0.0)
