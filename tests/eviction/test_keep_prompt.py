"""`keep_prompt` in an `Evictor`. tests/hf has it in a paged cache."""

import pytest
import torch
from eviction_oracles import WITHOUT_A_MODEL

from flagops.errors import ArgumentError
from flagops.eviction import Eviction, Evictor, choose_survivors
from flagops.kv import Rope

UNROTATED = Rope(torch.zeros(1))
REGIONS = {"group_size": 4, "start_tokens": 4, "recent_tokens": 4}


def held_after(eviction, steps, device):
    """[kv_heads, tokens] after each step: the numbers of the tokens that are left."""
    generator, evictor = torch.Generator().manual_seed(0), Evictor(eviction, rope=UNROTATED)
    queries, keys = (torch.randn(n, 200, 16, generator=generator).to(device) for n in (4, 2))
    held, seen = torch.zeros(2, 0, dtype=torch.int64, device=device), 0
    for count, more in steps:
        new, seen = torch.arange(seen, seen + count, device=device), seen + count
        held = torch.cat([held, new.expand(2, -1)], 1)
        own = keys.gather(1, held[..., None].expand(-1, -1, 16))
        if (keep := evictor.step(queries[:, new], own, more, values=own)) is not None:
            held = held.gather(1, keep.expand(2, -1))
        yield held


def reply(count):
    return [(1, False)] * count


@pytest.mark.parametrize("name", WITHOUT_A_MODEL)
@pytest.mark.parametrize(
    ("changes", "most"),
    [({}, 40 + 16), ({"start_tokens": 0}, 44 + 16), ({"granularity": "per_token"}, 42 + 16)],
)
def test_the_prompt_stays_and_the_reply_has_the_budget(name, changes, most, device):
    options = REGIONS | changes | {"during_prefill": True, "buffer": 1}
    eviction = Eviction.preset(name, 16, keep_prompt=True, **options)
    steps = list(held_after(eviction, [(41, True), (1, False), *reply(30)], device))
    assert max(x.shape[1] for x in steps) == (42 + 16 if eviction.group_size == 1 else most)
    assert steps[-1][:, :42].tolist() == [list(range(42))] * 2


@pytest.mark.parametrize("name", ["adaptive-rkv", "h2o", "snapkv", "random"])
def test_it_acts_as_more_start_tokens_would(name, device):
    ours = Eviction.preset(name, 24, keep_prompt=True, **REGIONS)
    theirs = Eviction.preset(name, 64, **REGIONS | {"start_tokens": 44})
    steps = [(42, False), *reply(50)]
    for got, wanted in zip(*(held_after(x, steps, device) for x in (ours, theirs)), strict=True):
        assert torch.equal(got, wanted)


def test_a_later_prompt_protects_all_that_is_held(device):
    eviction = Eviction("recent", keep_prompt=True, granularity="per_token", start_tokens=0,
                        intermediate_tokens=3, recent_tokens=1)  # fmt: skip
    *_, last = held_after(eviction, [(10, False), *reply(20), (5, False), *reply(20)], device)
    assert last[0].tolist() == [*range(10), *range(26, 35), *range(51, 55)]


def test_a_foreign_cache_has_no_prompt():
    with pytest.raises(ArgumentError, match=r"keep_prompt: expected False.*start_tokens"):
        choose_survivors(Eviction(keep_prompt=True), *[None] * 4)
