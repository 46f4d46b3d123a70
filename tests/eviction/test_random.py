"""The baseline: an even draw, which only the seed, the layer and the first position decide."""

import pytest
import torch

from flagops.eviction import CacheEvictor, Eviction, Evictor, choose_survivors
from flagops.kv import Batch, KVCache, Rope

sizes = pytest.mark.parametrize("size", [1, 4])


def drawn(size=1, **changes):
    return Eviction.preset(
        "random", 32, group_size=size, start_tokens=4, recent_tokens=8, **changes
    )


def rows(eviction, device, count=1):
    """What each of `count` layers keeps of 92 tokens."""
    positions = torch.arange(92, device=device).repeat(count, 1)
    queries, keys = (torch.zeros(n, 1, 1, 8, device=device) for n in (count, 92))
    return choose_survivors(eviction, queries, keys, positions, positions)


@sizes
@pytest.mark.parametrize("across", ["layers", "seeds"])
def test_every_candidate_has_the_same_chance(across, size, device):
    if across == "layers":
        kept = rows(drawn(size), device, 600)
    else:
        kept = torch.cat([rows(drawn(size, seed=seed), device) for seed in range(600)])
    held = torch.zeros(600, 92).scatter_(1, kept.cpu(), 1)
    assert held[:, :4].all() and held[:, -8:].all()
    # 20 of 80 stay: a count has a mean of 150 and a deviation of 10.6.
    assert (held[:, 4:-8].sum(0) - 150).abs().max() < 4 * 10.6
    groups = held[:, 4:-8:size]
    assert (groups.T.corrcoef() - torch.eye(groups.shape[1])).abs().max() < 0.2


def test_only_the_seed_and_the_layer_matter(device):
    state = torch.get_rng_state()
    first, again, other = (rows(drawn(seed=x), device, 2).tolist() for x in (7, 7, 2**63 - 1))
    assert first == again and len({*map(tuple, first + other)}) == 4
    assert torch.equal(torch.get_rng_state(), state)
    torch.set_default_dtype(torch.float16)
    try:
        assert rows(drawn(seed=7), device, 2).tolist() == first
    finally:
        torch.set_default_dtype(torch.float32)


STEPS = [50, 1, 1, 1, 1, 1, 20, *[1] * 17]  # 92 tokens


@sizes
def test_an_evictor_that_draws_often_keeps_what_one_draw_does(size, device):
    evictor, held, seen = Evictor(drawn(size)), torch.arange(10, device=device), 10
    for count in [STEPS[0] - 10, *STEPS[1:]]:  # the first ten come without queries
        held, seen = torch.cat([held, seen + torch.arange(count, device=device)]), seen + count
        keep = evictor.step(*(torch.zeros(1, n, 8, device=device) for n in (count, len(held))))
        held = held if keep is None else held[keep]
    assert held.tolist() == rows(drawn(size), device)[0].tolist()


@sizes
@pytest.mark.parametrize("rerotate", [False, True])
def test_a_cache_that_draws_often_keeps_what_one_draw_does(rerotate, size, device):
    cache = KVCache(2, 1, 16, 32, block_size=4, rope=Rope.from_base(10000, 16), device=device)
    evictor = CacheEvictor(cache, drawn(size, rerotate=rerotate))

    def compute(ubatch):
        with evictor.watch(ubatch):
            for layer in (0, 1):
                ubatch.attend(layer, *torch.ones(3, len(ubatch), 1, 16, device=device))

    for count in STEPS:
        cache.decode(Batch([0] * count), compute)
    kept = [evictor.kept_positions(0, layer).tolist() for layer in (0, 1)]
    assert kept == rows(drawn(size), device, 2).tolist()
