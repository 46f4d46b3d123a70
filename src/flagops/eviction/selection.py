"""From scores to survivors: the best groups first, then a refiner's choice among the others.

Shapes follow from the settings and the number of tokens, so nothing here waits for a GPU.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from flagops import ops
from flagops.checks import expected
from flagops.eviction.budgets import is_free, regions_in
from flagops.eviction.policies.base import is_trusted
from flagops.eviction.settings import Eviction, policy_of
from flagops.eviction.tokens import Tokens, ranked, uploaded


class _Candidates(NamedTuple):
    """The groups between the start and the recent tokens."""

    scores: torch.Tensor  # [layers, groups, group_size]
    ranking: torch.Tensor  # [layers, groups], best first
    primary: torch.Tensor  # [layers, 1]: how many of the best each keeps for their scores
    places: int  # how many it keeps in all
    start: int  # the first of their tokens


def _diverse_kv(tokens: Tokens, candidates: _Candidates) -> torch.Tensor:
    """DiverseKV: the groups whose keys are least like the primary ones.

    It is the reference's form of R-KV's redundancy term (arXiv 2505.24133), and has no paper of
    its own. Departures: each sequence has its own similarities, and a zero key is like no other.
    """
    scores, ranking, primary, places, start = candidates
    (layers, groups, size), pages = scores.shape, tokens.pages
    keys = pages.keys
    # Layers differ in their splits, and some have no place to fill. The kernels skip padding.
    slots = pages.slots()[:, start:].int().masked_fill(primary == places, -1)
    thresholds = pages.floats(keys.shape[2])
    ops.mean_key_similarity(thresholds, keys, slots)
    slots = slots[:, : groups * size].unflatten(1, (groups, size))
    # Both lists end in their padding, so that at most one tile of each is partly wasted.
    worst_first, ranks = ranking.flip(1), torch.arange(groups, device=keys.device)
    is_left = ranks < groups - primary
    left = _listed(slots, worst_first, is_left)
    others = _listed(slots, ranking[:, :places], ranks[:places] < primary)
    sums = pages.floats(keys.shape[2], groups * size)
    ops.key_similarity(sums, keys, left, others, thresholds)
    diversity = -tokens.of_all_heads(sums.view(layers, -1, groups, size).sum((1, 3)))
    diversity = diversity.where(is_left, torch.inf)
    return ranked(torch.empty_like(diversity).scatter_(1, worst_first, diversity))[:, :places]


def _listed(slots: torch.Tensor, groups: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The slots of some `groups`, in their order, with padding for those that are not `wanted`."""
    chosen = slots.gather(1, groups[..., None].expand(-1, -1, slots.shape[2]))
    return chosen.masked_fill_(~wanted[..., None], -1).flatten(1)


def _kvcrush(eviction: Eviction, candidates: _Candidates) -> torch.Tensor:
    """KVCrush (arXiv 2503.00022): groups spread evenly by their bits' distance from an anchor.

    Departure, as in the reference: a bit belongs to a token, not to a head. Unlike it, ranks are
    spaced in integers, and a group may be one token.
    """
    scores, ranking, primary, places, _ = candidates
    _, groups, size = scores.shape
    is_left, left = ranking.argsort() >= primary, groups - primary
    # A token's bit says whether it is in the better half of those that are left.
    worst_first = scores.flatten(1).argsort(stable=True)
    counted = is_left.repeat_interleave(size, 1).gather(1, worst_first).cumsum(1)
    ranks = torch.empty_like(counted).scatter_(1, worst_first, counted - 1)
    bits = (ranks >= left * size // 2).view(scores.shape)
    distances = (bits != _anchors(eviction, bits)[..., None]).sum(2).masked_fill(~is_left, -1)
    turns = torch.arange(places, device=bits.device) - primary
    picks = turns.clamp(min=0) * (left - 1) // (places - primary - 1).clamp(min=1)
    return torch.where(turns < 0, ranking[:, :places], ranked(distances).gather(1, picks))


def _anchors(eviction: Eviction, bits: torch.Tensor) -> torch.Tensor:
    anchor, (_, groups, size) = eviction.kvcrush_anchor, bits.shape
    if anchor == "alternate":
        return torch.arange(groups, device=bits.device) % 2 == 1
    if anchor == "mean":
        return bits.sum(2) * 2 > size
    if anchor == "random":
        # A generator of its own, so that neither sampling nor other rows affect the coins.
        coins = torch.rand(groups, generator=torch.Generator().manual_seed(eviction.seed)) < 0.5
        return uploaded(coins, bits.device)
    return bits.new_full((groups,), anchor == "ones")


def survivors(
    eviction: Eviction,
    tokens: Tokens,
    spared: int = 0,
    budget: int | None = None,
    exact: bool = False,
) -> torch.Tensor:
    """Sorted indices: [layers, kept], or per head [layers, kv_heads, kept].

    The first `spared` tokens stay besides the budget. With `exact`, single tokens fill what whole
    groups leave of a budget that is not the regions' sum.
    """
    budget = budget or eviction.max_tokens
    scores, count = tokens.of_all_heads(_scores(eviction, tokens)), len(tokens)
    everything = torch.arange(count, device=scores.device)
    if eviction.per_head:
        start, end = spared, max(scores.shape[2], count - budget)
        best = ranked(scores[..., start:])[..., : budget - (count - end)]
        middle = start + best.sort().values
    else:
        size, oldest, recent = regions_in(eviction, budget)
        start, end = spared + oldest, -(-count // size) * size - recent
        places, singles = divmod(budget - oldest - (count - end), size)
        scores = scores[:, start:end]
        groups = _choose(eviction, tokens, scores.unflatten(1, (-1, size)), start, places)
        middle = (groups.sort().values[..., None] * size + everything[:size]).flatten(1)
        if singles and exact and is_free(eviction):
            middle = _with_singles(middle, scores, singles)
        middle = start + middle
    first, last = (x.expand(*middle.shape[:-1], -1) for x in (everything[:start], everything[end:]))
    return torch.cat([first, middle, last], -1)


def _with_singles(chosen: torch.Tensor, scores: torch.Tensor, count: int) -> torch.Tensor:
    """The `chosen` tokens and the best `count` others, sorted."""
    ranking = ranked(scores)
    taken = torch.zeros_like(ranking).scatter_(1, chosen, 1).gather(1, ranking)
    others = ranking.gather(1, taken.argsort(dim=1, stable=True)[:, :count])
    return torch.cat([chosen, others], 1).sort().values


def _scores(eviction: Eviction, tokens: Tokens) -> torch.Tensor:
    policy, keys = policy_of(eviction), tokens.pages.keys
    scores = policy.scores(tokens)
    name = f"{type(policy).__name__}.scores"
    layers, heads, count = len(tokens.layers), keys.shape[2], len(tokens)
    shapes: list[tuple[int, ...]] = [(layers, count)]
    if policy.traits.per_head:  # it may leave out its window, which then stays
        older = max(count - (tokens.eviction.window or 0), 0)
        shapes = list(dict.fromkeys([(layers, heads, count), (layers, heads, older)]))
    if not isinstance(scores, torch.Tensor) or scores.shape not in shapes:
        got = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
        hint = "; to score each KV head, set traits = Traits(per_head=True)"
        wanted = f"a tensor of shape {' or '.join(map(str, shapes))}"
        raise expected(name, wanted, f"{got}{hint}" if got == (layers, heads, count) else got)
    if is_trusted(policy):
        return scores
    scores = scores.detach().to(keys.device, torch.float32)
    if not tokens.may_wait:
        return scores.masked_fill(scores.isnan(), -torch.inf)
    if scores.isnan().any():
        raise expected(name, "numbers", "NaN")
    if eviction.refined_algorithm and not eviction.refined_tokens and scores.min() < 0:
        wanted = "no negative score, since refined_tokens=0 takes a share of their sum"
        raise expected(name, wanted, scores.min().item())
    return scores


def _choose(
    eviction: Eviction, tokens: Tokens, scores: torch.Tensor, start: int, places: int
) -> torch.Tensor:
    """[layers, places]: the surviving candidates, in any order."""
    sums = scores.sum(2)
    ranking = ranked(sums)
    if not eviction.refined_algorithm or not places:
        return ranking[:, :places]
    if eviction.refined_tokens:
        least = int(eviction.refined_algorithm == "diversekv")  # it measures against the primary
        refined = eviction.refined_tokens // scores.shape[2]
        primary = ranking.new_full((len(sums), 1), max(places - refined, least))
    else:
        reached = sums.gather(1, ranking).double().cumsum(1)
        short = (reached < eviction.attention_mass * reached[:, -1:]).sum(1, keepdim=True)
        primary = (short + 1).clamp(max=places)
    candidates = _Candidates(scores, ranking, primary, places, start)
    if eviction.refined_algorithm == "diversekv":
        return _diverse_kv(tokens, candidates)
    return _kvcrush(eviction, candidates)
