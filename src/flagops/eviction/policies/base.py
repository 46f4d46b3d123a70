"""Policies score tokens; high scores survive.

Where a docstring says "the reference", it means openvino_contrib's `genai_optimizations`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from flagops import ops
from flagops.eviction.tokens import Tokens, pooled, uploaded

_RADIUS = 3  # of the max-pooling, which keeps a token's neighbours with it
_Method = TypeVar("_Method", bound=Callable[..., Any])
_trusted: set[Callable[..., Any]] = set()


class Traits(NamedTuple):
    """What a policy needs of the cache that it serves."""

    # How many of a prompt's last queries score. `window_size` replaces it, unless it is None (all
    # of them) or 0.
    window: int | None = 8
    totals: bool = False  # each token's attention is summed over the sequence's life
    prompt_radius: int = 0  # of the pooling, when a prompt's queries join the totals
    per_head: bool = False  # each KV head keeps its own tokens


class Policy(ABC):
    """Subclass it, and pass an instance as `Eviction(algorithm=...)`."""

    traits = Traits()

    @abstractmethod
    def scores(self, tokens: Tokens) -> torch.Tensor:
        """[layers, tokens], or with `per_head` [layers, kv_heads, tokens]. High scores survive.

        It is called only when some tokens must go.
        """

    def observe(self, tokens: Tokens) -> None:  # noqa: B027 (it is optional)
        """Is shown every query once, before `scores`, to update the tokens' state or summary.

        The queries are those of the newest tokens: a prompt's chunk, or some decode steps.
        """

    def layer_budgets(self, mean: float, layers: int, prompt: int, window: int) -> Sequence[int]:
        """Shares out a budget of `mean` tokens a layer, after a prompt of `prompt` tokens."""
        return [max(int(mean), 1)] * layers


def overrides(policy: Policy, method: str) -> bool:
    return getattr(type(policy), method) is not getattr(Policy, method)


def trust(scores: _Method) -> _Method:
    _trusted.add(scores)
    return scores


def is_trusted(policy: Policy) -> bool:
    """Whether its `scores` is one of ours. Checking the result would wait for a GPU."""
    return getattr(policy.scores, "__func__", None) in _trusted


class Recent(Policy):
    """The first and the newest tokens, as in StreamingLLM (arXiv 2309.17453).

    Departure: survivors keep their positions, unless `rerotate` is set.
    """

    traits = Traits(window=0)

    @trust
    def scores(self, tokens: Tokens) -> torch.Tensor:
        scores = tokens._basis.pages.floats(len(tokens))
        return scores.copy_(torch.arange(len(tokens), device=scores.device))


class Random(Policy):
    """The baseline that a score must beat: an even draw from all that the sequence has seen.

    A token's lot follows from the seed, the layer and its first position, and never changes.
    """

    traits = Traits(window=0)

    @trust
    def scores(self, tokens: Tokens) -> torch.Tensor:
        basis, origins = tokens._basis, tokens._basis.first_positions()
        layers = uploaded(tokens.layers, origins.device)[:, None]
        lots = _scrambled(_scrambled(_scrambled(layers) ^ basis.tuning.seed) + origins)
        return (lots & 0xFFFFFF).float() / 2**24


def _scrambled(x: torch.Tensor) -> torch.Tensor:
    """The finaliser of SplitMix64, in signed integers that wrap."""
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9 - 2**64),
        (27, 0x94D049BB133111EB - 2**64),
        (31, 1),
    ):
        x = (x ^ (x >> shift) & (1 << 64 - shift) - 1) * factor
    return x


class H2O(Policy):
    """H2O (arXiv 2306.14048): all the attention that a token has ever had.

    Departure, as in the reference: heads are summed, so all keep the same tokens.
    """

    traits = Traits(window=None, totals=True)

    @trust
    def scores(self, tokens: Tokens) -> torch.Tensor:
        basis = tokens._basis
        assert basis.totals is not None
        attention, queries = basis.totals.unbind(2)
        return attention / queries.clamp(min=1) if basis.tuning.normalize else attention


class SnapKV(H2O):
    """SnapKV (arXiv 2404.14469): the pooled attention of a prompt's last queries.

    Departures: as in the reference, heads are summed and decode steps add to the scores as in
    H2O. Unlike it, a later prompt adds to them too.
    """

    traits = Traits(totals=True, prompt_radius=_RADIUS)


class RKV(Policy):
    """The importance term of R-KV (arXiv 2505.24133): the pooled attention of the last queries.

    Departures, as in the reference: heads are averaged, the queries are forgotten at each
    eviction, and redundancy is left to a refiner.
    """

    @trust
    def scores(self, tokens: Tokens) -> torch.Tensor:
        return tokens.attention(_RADIUS) / (tokens.queries.shape[1] * tokens.queries.shape[2])


class RKVPaper(Policy):
    """R-KV (arXiv 2505.24133) as in its authors' code: importance less redundancy, per KV head.

    Departures: each sequence has its own redundancy, and survivors stay in their order.
    """

    traits = Traits(per_head=True)

    @trust
    def scores(self, tokens: Tokens) -> torch.Tensor:
        """[layers, kv_heads, tokens before the window]"""
        pages, count = tokens._basis.pages, len(tokens)
        window, _, mix, threshold, _ = tokens._basis.tuning
        assert window
        heads, older = pages.keys.shape[2], count - window
        if older <= 0:
            return pages.floats(heads, 0)
        mass = pages.mass(tokens.queries, hidden=window, shared=True).flatten(0, 1)[:, None]
        importance = pooled(mass, pages.order[:, :older].repeat_interleave(heads, 0), _RADIUS)
        importance = importance.view(-1, heads, older) / tokens.queries.shape[1]
        sums = pages.floats(heads, count)
        ops.key_redundancy(sums, pages.keys, pages.slots(), threshold)
        redundancy = (sums / count).softmax(2)[..., :older]
        return mix * importance - (1 - mix) * redundancy


BY_NAME: dict[str, Policy] = {
    "h2o": H2O(),
    "snapkv": SnapKV(),
    "rkv": RKV(),
    "rkv_paper": RKVPaper(),
    "recent": Recent(),
    "random": Random(),
}
