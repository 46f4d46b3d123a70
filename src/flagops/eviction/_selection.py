"""From scores to survivors: the best groups first, then a refiner's choice among the others."""

from __future__ import annotations

from typing import NamedTuple

import torch

from flagops import ops
from flagops.checks import expected
from flagops.eviction._policies import is_trusted
from flagops.eviction._tokens import Tokens, ranked
from flagops.eviction.settings import Eviction, policy_of


class _Candidates(NamedTuple):
    """The groups between the start and the recent tokens."""

    scores: torch.Tensor  # [layers, groups, group_size]
    ranking: torch.Tensor  # [layers, groups], best first
    primary: list[int]  # how many of the best each layer keeps for their scores
    places: int  # how many it keeps in all


class DiverseKV:
    """The groups whose keys are least like the primary ones.

    It is the reference's form of R-KV's redundancy term (arXiv 2505.24133), and has no paper of
    its own. Departures: each sequence has its own similarities, and a zero key is like no other.
    """

    def __init__(self, eviction: Eviction) -> None:
        self.start = eviction.start_tokens

    def choose(self, tokens: Tokens, candidates: _Candidates) -> torch.Tensor:
        scores, ranking, primary, places = candidates
        (layers, groups, size), pages = scores.shape, tokens.internal.pages
        keys = pages.keys
        slots, thresholds = pages.slots()[:, self.start :], pages.floats(keys.shape[2])
        ops.mean_key_similarity(thresholds, keys, slots)
        slots = slots[:, : groups * size].unflatten(1, (groups, size))
        slots = slots.gather(1, ranking[..., None].expand(-1, -1, size))
        counts = ranking.new_tensor(primary)[:, None]
        is_primary = torch.arange(groups, device=keys.device) < counts
        # Layers differ in their splits. The kernel skips the padding that evens them out.
        left = slots.masked_fill(is_primary[..., None], -1)
        others = slots.masked_fill(~(is_primary & (counts < places))[..., None], -1)
        first, last = min(primary), max(count for count in primary if count < places)
        sums = pages.floats(keys.shape[2], (groups - first) * size)
        ops.key_similarity(
            sums, keys, left[:, first:].flatten(1), others[:, :last].flatten(1), thresholds
        )
        diversity = pages.floats(groups)
        diversity[:, first:] = -sums.view(layers, -1, groups - first, size).sum((1, 3))
        diversity.masked_fill_(is_primary, torch.inf)
        return ranked(torch.empty_like(diversity).scatter_(1, ranking, diversity))[:, :places]


class KVCrush:
    """KVCrush (arXiv 2503.00022): groups spread evenly by their bits' distance from an anchor.

    Departure, as in the reference: a bit belongs to a token, not to a head. Unlike it, ranks are
    spaced in integers, and a group may be one token.
    """

    def __init__(self, eviction: Eviction) -> None:
        self.anchor, self.seed = eviction.kvcrush_anchor, eviction.seed

    def choose(self, tokens: Tokens, candidates: _Candidates) -> torch.Tensor:
        scores, ranking, primary, places = candidates
        chosen = ranking[:, :places].clone()
        for layer, count in enumerate(primary):
            if free := places - count:
                left = ranking[layer, count:].sort().values
                ranks = scores[layer, left].flatten().argsort(stable=True).argsort()
                bits = (ranks >= len(ranks) // 2).view(len(left), -1)
                distances = (bits != self._anchors(bits, left, ranking.shape[1])[:, None]).sum(1)
                picks = torch.arange(free, device=left.device) * (len(left) - 1) // max(free - 1, 1)
                chosen[layer, count:] = left[ranked(distances)[picks]]
        return chosen

    def _anchors(self, bits: torch.Tensor, left: torch.Tensor, groups: int) -> torch.Tensor:
        if self.anchor == "alternate":
            return left % 2 == 1
        if self.anchor == "mean":
            return bits.sum(1) * 2 > bits.shape[1]
        if self.anchor == "random":
            # A generator of its own, so that neither sampling nor other rows affect the coins.
            coins = torch.rand(groups, generator=torch.Generator().manual_seed(self.seed)) < 0.5
            return coins.to(left.device)[left]
        return bits.new_full(left.shape, self.anchor == "ones")


def survivors(eviction: Eviction, tokens: Tokens) -> torch.Tensor:
    """Sorted indices: [layers, kept], or for rkv_paper [layers, kv_heads, kept]."""
    scores, count = _scores(eviction, tokens), len(tokens)
    everything = torch.arange(count, device=scores.device)
    if policy_of(eviction).traits.per_head:
        start, end = 0, scores.shape[2]
        middle = ranked(scores)[..., : eviction.max_tokens - (count - end)].sort().values
    else:
        size, start = eviction.group_size, eviction.start_tokens
        end = -(-count // size) * size - eviction.recent_tokens
        scores = scores[:, start:end].unflatten(1, (-1, size))
        groups = _choose(eviction, tokens, scores).sort().values
        middle = (start + groups[..., None] * size + everything[:size]).flatten(1)
    first, last = (x.expand(*middle.shape[:-1], -1) for x in (everything[:start], everything[end:]))
    return torch.cat([first, middle, last], -1)


def _scores(eviction: Eviction, tokens: Tokens) -> torch.Tensor:
    policy, keys = policy_of(eviction), tokens.internal.pages.keys
    scores = policy.scores(tokens)
    if is_trusted(policy):
        return scores
    name = f"{type(policy).__name__}.scores"
    shape: tuple[int, ...] = (len(tokens.layers), len(tokens))
    if policy.traits.per_head:
        shape = (shape[0], keys.shape[2], shape[1] - (tokens.internal.tuning.window or 0))
    if not isinstance(scores, torch.Tensor) or scores.shape != shape:
        got = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
        raise expected(name, f"a tensor of shape {shape}", got)
    scores = scores.detach().to(keys.device, torch.float32)
    if scores.isnan().any():
        raise expected(name, "numbers", "NaN")
    if eviction.refined_algorithm and not eviction.refined_tokens and scores.min() < 0:
        wanted = "no negative score, since refined_tokens=0 takes a share of their sum"
        raise expected(name, wanted, scores.min().item())
    return scores


def _choose(eviction: Eviction, tokens: Tokens, scores: torch.Tensor) -> torch.Tensor:
    """[layers, places]: the surviving candidates, in any order."""
    sums, places = scores.sum(2), eviction.intermediate_tokens // eviction.group_size
    ranking = ranked(sums)
    if not eviction.refined_algorithm:
        return ranking[:, :places]
    if eviction.refined_tokens:
        primary = [places - eviction.refined_tokens // eviction.group_size] * len(sums)
    else:
        reached = sums.gather(1, ranking).double().cumsum(1)
        short = (reached < eviction.attention_mass * reached[:, -1:]).sum(1)
        primary = (short + 1).clamp(max=places).tolist()
    if min(primary) == places:
        return ranking[:, :places]
    refiner = DiverseKV if eviction.refined_algorithm == "diversekv" else KVCrush
    return refiner(eviction).choose(tokens, _Candidates(scores, ranking, primary, places))
