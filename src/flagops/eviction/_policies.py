"""Policies score tokens; high scores survive.

Where a docstring says "the reference", it means openvino_contrib's `genai_optimizations`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch

from flagops import ops
from flagops.eviction._tokens import Tokens, pooled

_RADIUS = 3  # of the max-pooling, which keeps a token's neighbours with it


class Policy(ABC):
    """Subclass it, and pass an instance as `Eviction(algorithm=...)`."""

    @abstractmethod
    def scores(self, tokens: Tokens) -> torch.Tensor:
        """[layers, tokens]. High scores survive. It is called only when some tokens must go."""


class Recent(Policy):
    """The first and the newest tokens, as in StreamingLLM (arXiv 2309.17453).

    Departure: survivors keep their positions, unless `rerotate` is set.
    """

    def scores(self, tokens: Tokens) -> torch.Tensor:
        return tokens._floats(len(tokens)).copy_(torch.arange(len(tokens)))


class H2O(Policy):
    """H2O (arXiv 2306.14048): all the attention that a token has ever had.

    Departure, as in the reference: heads are summed, so all keep the same tokens.
    """

    prompt_radius = 0

    def __init__(self, normalize: bool) -> None:
        self.normalize = normalize

    def totals(self, tokens: Tokens, prompt: bool) -> torch.Tensor:
        """The tokens' totals, with their queries counted in."""
        attention = tokens.attention(self.prompt_radius if prompt else 0)
        later = len(tokens) - tokens._newer - torch.arange(len(tokens), device=attention.device)
        queries = later.clamp(0, tokens.queries.shape[1]).float().expand_as(attention)
        added = torch.stack([attention, queries], 2)
        return added if tokens._totals is None else tokens._totals + added

    def scores(self, tokens: Tokens) -> torch.Tensor:
        assert tokens._totals is not None
        attention, queries = tokens._totals.unbind(2)
        return attention / queries.clamp(min=1) if self.normalize else attention


class SnapKV(H2O):
    """SnapKV (arXiv 2404.14469): the pooled attention of a prompt's last queries.

    Departures: as in the reference, heads are summed and decode steps add to the scores as in
    H2O. Unlike it, a later prompt adds to them too.
    """

    prompt_radius = _RADIUS


class RKV(Policy):
    """The importance term of R-KV (arXiv 2505.24133): the pooled attention of the last queries.

    Departures, as in the reference: heads are averaged, the queries are forgotten at each
    eviction, and redundancy is left to a refiner.
    """

    def scores(self, tokens: Tokens) -> torch.Tensor:
        return tokens.attention(_RADIUS) / (tokens.queries.shape[1] * tokens.queries.shape[2])


class RKVPaper(Policy):
    """R-KV (arXiv 2505.24133) as in its authors' code: importance less redundancy, per KV head.

    Departures: each sequence has its own redundancy, and survivors stay in their order.
    """

    def __init__(self, window: int, mix: float, threshold: float) -> None:
        self.window, self.mix, self.threshold = window, mix, threshold

    def scores(self, tokens: Tokens) -> torch.Tensor:
        """[layers, kv_heads, tokens before the window]"""
        pages, count = tokens._pages, len(tokens)
        heads, older = pages.keys.shape[2], count - self.window
        mass = tokens._mass(hidden=self.window, shared=True).flatten(0, 1)[:, None]
        importance = pooled(mass, pages.order[:, :older].repeat_interleave(heads, 0), _RADIUS)
        importance = importance.view(-1, heads, older) / tokens.queries.shape[1]
        sums = tokens._floats(heads, count)
        ops.key_redundancy(sums, pages.keys, tokens._slots(), self.threshold)
        redundancy = (sums / count).softmax(2)[..., :older]
        return self.mix * importance - (1 - self.mix) * redundancy
