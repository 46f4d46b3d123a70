"""Budgets of any count, as a ratio and by layer, in an `Evictor`."""

import pytest
import torch
from eviction_oracles import WITHOUT_A_MODEL

from flagops.errors import ArgumentError
from flagops.eviction import Eviction, Evictor, Policy, Recent, Traits
from flagops.kv import Rope

UNROTATED = Rope(torch.zeros(1))


def held_after(evictor, steps):
    """[kv_heads, tokens] after each step: the numbers of the tokens that are left."""
    generator = torch.Generator().manual_seed(0)
    queries, keys = (torch.randn(heads, 800, 16, generator=generator) for heads in (4, 2))
    held, seen, results = torch.zeros(2, 0, dtype=torch.int64), 0, []
    for count in steps:  # a negative count is a prompt that goes on
        new, seen = torch.arange(seen, seen + abs(count)), seen + abs(count)
        held = torch.cat([held, new.expand(2, -1)], 1)
        own = keys.take_along_dim(held[..., None], 1)
        if (keep := evictor.step(queries[:, new], own, count < 0, own)) is not None:
            held = held.gather(1, keep.expand(2, -1))
        assert (held.diff() > 0).all()
        results.append(held)
    return results


def counts(eviction, steps, **place):
    return [held.shape[1] for held in held_after(Evictor(eviction, rope=UNROTATED, **place), steps)]


@pytest.mark.parametrize("name", WITHOUT_A_MODEL)
def test_a_prompt_is_cut_to_exactly_its_budget(name):
    for prompt, half in ((1, 1), (2, 1), (6, 3), (40, 20), (100, 50), (750, 375)):
        assert counts(Eviction.preset(name, ratio=0.5), [prompt]) == [half]
    for budget in (9, 64, 100, 161, 700):
        first, *later = counts(Eviction.preset(name, budget, buffer=1), [750, 1, 1])
        assert first == budget >= max(later) and min(later) > budget - 32


@pytest.mark.parametrize("refiner", ["diversekv", "kvcrush"])
def test_a_refiners_places_shrink_with_the_budget(refiner):
    eviction = Eviction("rkv", ratio=0.1, refined_algorithm=refiner, refined_tokens=64)
    assert [counts(eviction, [prompt])[0] for prompt in (20, 200, 750)] == [2, 20, 75]


class Lots(Policy):
    traits = Traits(window=0)
    lots = torch.randperm(200, generator=torch.Generator().manual_seed(0)).float()

    def scores(self, tokens):
        return self.lots[None]


def test_whole_groups_come_first_and_single_tokens_fill_the_rest():
    """A budget of 100 has groups of 8, with 8 start and 32 recent tokens: 7 groups and 4 more."""
    lots, groups = Lots.lots.tolist(), [range(at, at + 8) for at in range(8, 168, 8)]
    groups.sort(key=lambda group: -sum(lots[i] for i in group))
    best, others = ([i for group in some for i in group] for some in (groups[:7], groups[7:]))
    singles = sorted(others, key=lambda i: -lots[i])[:4]
    (held,) = held_after(Evictor(Eviction(Lots(), ratio=0.5)), [200])
    assert held[0].tolist() == sorted([*range(8), *best, *singles, *range(168, 200)])


def test_ends_that_were_asked_for_shrink_only_to_fit():
    ends = {"granularity": "per_token", "start_tokens": 10, "recent_tokens": 4}
    for ratio, start, recent in ((0.07, 10, 4), (0.04, 4, 4), (0.005, 0, 1)):
        (held,) = held_after(Evictor(Eviction(Lots(), ratio=ratio, **ends)), [200])
        assert held[0].tolist() == [*range(start), *range(200 - recent, 200)]


def test_when_a_ratio_evicts():
    steps = [-60, 40, 1, 1, 98, 1]
    assert counts(Eviction.preset("tova", ratio=0.29), steps) == [60, 29, 30, 31, 58, 59]
    in_chunks = Eviction.preset("tova", ratio=0.29, during_prefill=True)
    assert counts(in_chunks, steps) == [17, 29, 30, 31, 58, 59]
    assert counts(Eviction.preset("tova", ratio=0.9), [750, 1, 1]) == [675, 675, 675]
    only_prompts = Eviction.preset("tova", ratio=0.9, during_decode=False)
    assert counts(only_prompts, [750, 1, 1]) == [675, 676, 677]


@pytest.mark.parametrize(("keep_prompt", "first", "most"), [(False, 4, 672), (True, 8, 680)])
def test_a_short_prompts_share_leaves_its_reply_the_default_budget(keep_prompt, first, most):
    held = counts(Eviction.preset("tova", ratio=0.5, keep_prompt=keep_prompt), [8] + [1] * 700)
    assert held == [min(first + step, most) for step in range(701)]


class Shares(Recent):
    def __init__(self, shares):
        self.shares = shares

    def layer_budgets(self, mean, layers, prompt, window):
        return self.shares


def test_a_budget_for_each_layer():
    for eviction in (
        Eviction.preset("recent", [60, 13]),
        Eviction.preset("recent", ratio=[0.6, 0.13]),
        Eviction(Shares(torch.tensor([60, 13]))),
    ):
        assert [counts(eviction, [100], layer=i, num_layers=2) for i in (0, 1)] == [[60], [13]]
    with pytest.raises(ArgumentError, match=r"Evictor: eviction\.budget: .* of 3 layers, got 2"):
        Evictor(Eviction(budget=[60, 13]), num_layers=3)
    for shares in ([4, 4], [0], [2.5], None):
        with pytest.raises(ArgumentError, match=r"^Shares\.layer_budgets: expected"):
            counts(Eviction(Shares(shares)), [100])


class HeavyHitters(Policy):
    traits = Traits(window=0, per_head=True)

    def observe(self, tokens):
        tokens.state["sum"] = tokens.state.get("sum", 0) + tokens.attention(per_head=True)

    def scores(self, tokens):
        return tokens.state["sum"]


def test_each_heads_state_follows_its_own_tokens():
    steps = [-30, 20, *[1] * 90]
    results = held_after(Evictor(Eviction(HeavyHitters(), budget=24, buffer=40)), steps)
    generator = torch.Generator().manual_seed(0)
    queries, keys = (torch.randn(heads, 800, 16, generator=generator) for heads in (4, 2))
    for head in range(2):
        held, sums = [], torch.zeros(140)
        for t in range(140):
            held.append(t)
            logits = queries[2 * head : 2 * head + 2, t] @ keys[head, held].T / 4
            sums[held] += logits.softmax(1).sum(0)
            if t in (49, 89, 129):
                held = sorted(sorted(held, key=lambda i: -sums[i])[:24])
        assert results[-1][head].tolist() == held
