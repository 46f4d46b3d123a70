"""Policy objects, and choosing survivors in someone else's pages."""

import pytest
import torch

from flagops.errors import ArgumentError
from flagops.eviction import (
    H2O,
    RKV,
    Eviction,
    Evictor,
    Random,
    Recent,
    RKVPaper,
    SnapKV,
    choose_survivors,
)

POLICIES = {
    "h2o": H2O,
    "snapkv": SnapKV,
    "rkv": RKV,
    "rkv_paper": RKVPaper,
    "recent": Recent,
    "random": Random,
}
HEADS, KV_HEADS, SIZE = 4, 2, 16


def settings(name, algorithm):
    if name == "rkv_paper":
        return Eviction(algorithm=algorithm, budget=24)
    sizes = {"start_tokens": 4, "intermediate_tokens": 12, "recent_tokens": 8, "group_size": 4}
    return Eviction(algorithm=algorithm, **sizes)


def tokens(count):
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(heads, count, SIZE, generator=generator) for heads in (HEADS, KV_HEADS)]


def history(eviction):
    """What survives a prompt, and each of many decode steps."""
    (queries, keys), evictor, kept = tokens(300), Evictor(eviction), []
    held = keys[:, :0]
    for start, end in [(0, 160), *((i, i + 1) for i in range(160, 300))]:
        held = torch.cat([held, keys[:, start:end]], 1)
        if (keep := evictor.step(queries[:, start:end], held)) is not None:
            held = held.gather(1, keep.expand(KV_HEADS, -1)[..., None].expand(-1, -1, SIZE))
            kept.append((end, keep.tolist()))
    return kept


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_object_and_a_subclass_equal_its_name(name):
    class Mine(POLICIES[name]):
        def scores(self, tokens):
            return super().scores(tokens)

    wanted = history(settings(name, name))
    assert len(wanted) > 1
    assert history(settings(name, POLICIES[name]())) == wanted == history(settings(name, Mine()))


def paged(keys, block_size=8):
    """The keys in shuffled blocks among NaN, in vLLM's head-major order of memory."""
    count = keys.shape[1] // block_size
    blocks = torch.randperm(2 * count, generator=torch.Generator().manual_seed(0))[:count]
    cache = torch.full((2 * count, KV_HEADS, block_size, SIZE), torch.nan).transpose(1, 2)
    cache[blocks] = keys.transpose(0, 1).unflatten(0, (count, block_size))
    return cache, blocks[None]


@pytest.mark.parametrize("name", POLICIES)
def test_a_foreign_cache_keeps_what_contiguous_keys_do(name):
    (queries, keys), eviction = tokens(160), settings(name, name)
    wanted = Evictor(eviction).step(queries, keys)
    positions = torch.randperm(160, generator=torch.Generator().manual_seed(1))
    chosen = choose_survivors(
        eviction, queries.transpose(0, 1)[None], *paged(keys[:, positions]), positions[None]
    )
    assert torch.equal(positions[chosen[0]], wanted)


def test_totals_are_the_attention_that_each_token_has_had():
    queries, keys = tokens(32)
    totals = torch.zeros(1, 32, 2)
    arguments = queries.transpose(0, 1)[None], *paged(keys), torch.arange(32)[None]
    assert choose_survivors(settings("h2o", "h2o"), *arguments, 28, totals=totals).shape == (1, 28)
    logits = queries @ keys.repeat_interleave(2, 0).mT / SIZE**0.5
    attention = logits.masked_fill(torch.ones(32, 32).triu(1).bool(), -torch.inf).softmax(2)
    torch.testing.assert_close(totals[0, :, 0], attention.sum((0, 1)))


def test_a_table_that_is_too_short_is_refused():
    queries, keys = tokens(32)
    cache, blocks = paged(keys)
    with pytest.raises(ArgumentError, match="choose_survivors: block_tables: expected at least 4"):
        choose_survivors(
            settings("rkv", "rkv"),
            queries.transpose(0, 1)[None],
            cache,
            blocks[:, :3],
            torch.arange(32)[None],
        )
