"""Choosing survivors for many layers at once, on shapes that no value decides."""

import itertools

import pytest
import torch

from flagops import ops
from flagops.eviction import Eviction, Policy, choose_survivors
from flagops.eviction.selection import survivors
from flagops.eviction.tokens import TokenPages, Tokens, add_to_totals

ANCHORS = ["alternate", "zeros", "ones", "mean", "random"]
REGIONS = {"group_size": 4, "start_tokens": 4, "intermediate_tokens": 24, "recent_tokens": 4}


class Given(Policy):
    def __init__(self, values):
        self.values = values

    def scores(self, tokens):
        return self.values


@pytest.fixture
def unreadable(monkeypatch):
    """Makes 64 tokens whose tensors have no values, so that any read on the host raises."""
    for name in ops.__all__:
        monkeypatch.setattr(ops, name, lambda *_, **__: None)

    def make(eviction, **options):
        with torch.device("meta"):
            order = torch.arange(64).repeat(3, 1)
            pages = TokenPages(
                torch.empty(12, 16, 2, 8), order[:, :4].int(), order.int(), order, 1.0
            )
            tokens = Tokens((0, 1, 2), torch.empty(3, 8, 4, 8), pages, eviction, **options)
        add_to_totals(tokens, 3)
        return tokens

    return make


@pytest.mark.parametrize("name", ["h2o", "snapkv", "rkv", "rkv_paper", "recent", "random"])
def test_no_built_in_choice_reads_a_tensor_on_the_host(name, unreadable):
    refiners = [{"refined_algorithm": "diversekv"}]
    refiners += [{"refined_algorithm": "kvcrush", "kvcrush_anchor": x} for x in ANCHORS]
    changes = [{}, {"normalize_scores": True}, {"granularity": "per_token"}]
    if name != "rkv_paper":
        changes += [x | {"refined_tokens": count} for x in refiners for count in (0, 8)]
    for change, spared in itertools.product(changes, (0, 8)):
        eviction = Eviction(name, **REGIONS | change)
        assert survivors(eviction, unreadable(eviction), spared).shape[-1] == 32 + spared


def test_scores_of_ones_own_are_read_only_where_that_may_wait(unreadable):
    eviction = Eviction(Given(torch.empty(3, 64, device="meta")), **REGIONS)
    assert survivors(eviction, unreadable(eviction, may_wait=False)).shape == (3, 32)
    with pytest.raises(RuntimeError, match="meta"):
        survivors(eviction, unreadable(eviction))


def crushed(scores, eviction):
    """One layer's survivors and its split, in plain Python."""
    size, places = eviction.group_size, eviction.intermediate_tokens // eviction.group_size
    groups = [scores[at : at + size] for at in range(4, len(scores) - 4, size)]
    ranking = sorted(range(len(groups)), key=lambda g: -sum(groups[g]))
    reached = list(itertools.accumulate(sum(groups[g]) for g in ranking))
    enough = next(i for i, x in enumerate(reached) if x >= eviction.attention_mass * reached[-1])
    primary = min(enough + 1, places)
    if eviction.refined_tokens:
        primary = places - eviction.refined_tokens // size
    left, free = sorted(ranking[primary:]), places - primary
    worst_first = sorted((x, g, i) for g in left for i, x in enumerate(groups[g]))
    better = [g for _, g, _ in worst_first[len(worst_first) // 2 :]]
    coins = torch.rand(len(groups), generator=torch.Generator().manual_seed(eviction.seed)) < 0.5

    def distance(g):
        ones = better.count(g)
        anchors = [g % 2, False, True, 2 * ones > size, coins[g]]
        return size - ones if anchors[ANCHORS.index(eviction.kvcrush_anchor)] else ones

    spread = sorted(left, key=lambda g: -distance(g))
    picks = [spread[i * (len(left) - 1) // max(free - 1, 1)] for i in range(free)]
    middle = [4 + g * size + i for g in sorted(ranking[:primary] + picks) for i in range(size)]
    return [*range(4), *middle, *range(len(scores) - 4, len(scores))], primary


@pytest.mark.parametrize("anchor", ANCHORS)
def test_kvcrush_equals_a_loop_over_the_layers(anchor, device):
    generator, splits = torch.Generator().manual_seed(0), set()
    positions = torch.arange(96, device=device).repeat(12, 1)
    cache = torch.zeros(12, 1, 1, 8, device=device), torch.zeros(96, 1, 1, 8, device=device)
    for size, refined, mass in itertools.product((1, 2, 4), (0, 4, 24), (0.3, 0.7)):
        if size == 1 and anchor == "mean":
            continue
        # Whole numbers sum exactly and tie often. Each layer is more peaked than the last.
        draws = torch.rand(12, 96, generator=generator) ** (1.6 ** torch.arange(12.0))[:, None]
        scores = (draws * 50).floor()
        crush = {"refined_algorithm": "kvcrush", "kvcrush_anchor": anchor, "seed": 5}
        sizes = REGIONS | {"group_size": size, "refined_tokens": refined}
        eviction = Eviction(Given(scores), attention_mass=mass, **crush, **sizes)
        wanted, primary = zip(*(crushed(row, eviction) for row in scores.tolist()), strict=True)
        assert choose_survivors(eviction, *cache, positions, positions).tolist() == list(wanted)
        splits.add(len(set(primary)))
    assert max(splits) > 4
