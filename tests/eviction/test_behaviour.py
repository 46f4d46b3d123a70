"""What the expected cases leave open, with the answers worked out from full matrices."""

import pytest
import torch

import flagops
from flagops.eviction import CacheEvictor, Eviction, Evictor, Policy
from flagops.kv import Batch, CacheFullError, KVCache, Rope

NAMES = ["adaptive-rkv", "rkv", "h2o", "snapkv", "rkv-paper", "recent"]
ROPE = Rope.from_base(10000, 16)


def small(name="adaptive-rkv", **changes):
    sizes = {"group_size": 16, "start_tokens": 16, "recent_tokens": 16, "buffer": 8}
    return Eviction.preset(name, 64, **sizes | changes)


@pytest.fixture
def data(device):
    generator = torch.Generator().manual_seed(0)
    return [(1.5 * torch.randn(heads, 200, 16, generator=generator)).to(device) for heads in (4, 2)]


def rotated(x, positions):
    angles = positions[:, None] * ROPE.inv_freq.to(x.device)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Paged:
    """Feeds `data` to a cache of two layers, rotated for the positions that the cache gives."""

    def __init__(self, data, eviction, num_blocks=20, **options):
        self.cache = KVCache(2, 2, 16, num_blocks, rope=ROPE, device=data[0].device, **options)
        self.data, self.evictor = data, CacheEvictor(self.cache, eviction)

    def feed(self, seq, start, end, **options):
        def compute(ubatch):
            at = [start + index for index in ubatch.indices]
            query, key = (rotated(x[:, at], ubatch.positions).transpose(0, 1) for x in self.data)
            with self.evictor.watch(ubatch):
                return sum(ubatch.attend(i, query * (1 - 2 * i), key, key) for i in (0, 1))

        return self.cache.decode(Batch([seq] * (end - start)), compute, **options)

    def kept(self, seq=0):
        return [self.evictor.kept_positions(seq, layer).tolist() for layer in (0, 1)]


@pytest.mark.parametrize("name", NAMES)
def test_one_token_prompt_and_zero_keys(name, device):
    evictor, held = Evictor(small(name)), 0
    for _ in range(65):
        keys = torch.zeros(2, held + 1, 16, device=device)
        keep = evictor.step(torch.ones(4, 1, 16, device=device), keys)
        assert (keep is None) == (held < 64)
        held += 1
    ties = {"rkv-paper": [[*range(56), *range(57, 65)]] * 2, "recent": [*range(16), *range(32, 65)]}
    assert keep.tolist() == ties.get(name, [*range(48), 64])


@pytest.mark.parametrize("name", ["h2o", "snapkv"])
@pytest.mark.parametrize("normalize", [False, True])
def test_scores_survive_a_second_prompt(name, normalize, data):
    queries, keys = data
    evictor = Evictor(small(name, granularity="per_token", normalize_scores=normalize))
    logits = queries[:, :120] @ keys[:, :120].repeat_interleave(2, 0).mT / 4
    seen = torch.ones_like(logits[0], dtype=torch.bool).tril()
    weights, scores, counts = logits.masked_fill(~seen, -torch.inf).softmax(2), 0, 0
    for start, end in [(0, 10), *((t, t + 1) for t in range(10, 60)), (60, 120)]:
        keep = evictor.step(queries[:, start:end], keys[:, :end])
        pools = name == "snapkv" and end - start > 1
        rows = slice(end - 8 if pools else start, end)
        mass = weights[:, rows].sum(1)
        mass = torch.nn.functional.max_pool1d(mass, 7, 1, 3) if pools else mass
        mass[:, end:] = 0
        scores, counts = scores + mass.sum(0), counts + seen[rows].sum(0)
    best = (scores / counts if normalize else scores)[16:104].argsort(descending=True, stable=True)
    assert keep[16:48].tolist() == sorted((best[:32] + 16).tolist())


class ShortKeys(Policy):
    def scores(self, tokens):
        return -tokens.keys().norm(dim=3).sum(1)


def test_a_policy_of_ones_own(data):
    eviction = small("rkv", algorithm=ShortKeys(), granularity="per_token")
    shortest = data[1].norm(dim=2).sum(0)[16:184].argsort()[:32] + 16
    wanted = [*range(16), *sorted(shortest.tolist()), *range(184, 200)]
    assert Evictor(eviction).step(*data).tolist() == wanted
    paged = Paged(data, eviction)
    paged.feed(0, 0, 200)
    assert paged.kept() == [wanted] * 2


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (lambda tokens: tokens.positions[0], r"shape \(2, 100\), got \(100,\)"),
        (lambda tokens: tokens.positions * torch.nan, "NaN"),
        (lambda tokens: -tokens.attention(), "no negative score"),
    ],
)
def test_bad_scores_take_the_step_back(scores, message, data):
    policy = type("Bad", (Policy,), {"scores": staticmethod(scores)})()
    paged = Paged(data, small(algorithm=policy))
    paged.feed(0, 0, 40)
    with pytest.raises(ValueError, match=f"Bad.scores.*{message}"):
        paged.feed(0, 40, 100)
    assert paged.kept() == [list(range(40))] * 2


def test_random_anchors_follow_the_seed(data):
    def kept(seed):
        crush = {"refined_algorithm": "kvcrush", "refined_tokens": 16, "kvcrush_anchor": "random"}
        return Evictor(small("rkv", group_size=4, seed=seed, **crush)).step(*data).tolist()

    assert kept(1) == kept(1) != kept(2)


def test_evicting_groups_moves_no_data(data):
    paged, before = Paged(data, small()), flagops.status()["copy_blocks"].calls
    paged.feed(0, 0, 200)
    assert paged.cache.free_blocks == 16
    assert flagops.status()["copy_blocks"].calls == before


@pytest.mark.parametrize(
    "eviction",
    [small(), small("h2o", granularity="per_token"), small("rkv-paper"), small(rerotate=True)],
    ids=["pages", "packed", "per head", "rerotated"],
)
def test_a_fork_stays_intact_and_then_goes_the_same_way(eviction, data):
    paged = Paged(data, eviction)
    paged.feed(0, 0, 100)
    paged.feed(0, 100, 101)
    paged.cache.seq_cp(0, 1)
    before, outputs = [paged.cache.read(1, layer) for layer in (0, 1)], []
    for seq in (0, 1):
        torch.testing.assert_close([paged.cache.read(1, x) for x in (0, 1)], before, atol=0, rtol=0)
        outputs.append([paged.feed(seq, t, t + 1) for t in range(101, 135)])
    torch.testing.assert_close(*outputs)
    assert paged.kept(0) == paged.kept(1)
    paged.cache.seq_rm(-1)
    assert paged.cache.free_blocks == 20


@pytest.mark.parametrize("granularity", ["per_group", "per_token"])
def test_rerotated_keys_are_those_of_their_new_positions(granularity, data):
    paged = Paged(data, small(rerotate=True, granularity=granularity))
    for start, end in [(0, 100), (100, 150), (150, 151), (151, 152)]:
        paged.feed(0, start, end)
    for layer, kept in enumerate(paged.kept()):
        positions, keys, _ = paged.cache.read(0, layer)
        assert positions.tolist() == list(range(len(kept))) and kept[-1] == 151
        wanted = rotated(data[1][:, kept], positions).transpose(0, 1)
        torch.testing.assert_close(keys, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("granularity", ["per_group", "per_token"])
def test_attention_sees_just_the_survivors(granularity, data):
    paged = Paged(data, small(granularity=granularity))
    paged.feed(0, 0, 150)
    kept, wanted = paged.kept(), 0
    queries, keys = (rotated(x, torch.arange(200, device=x.device)) for x in data)
    for layer, own in enumerate(kept):
        at = torch.tensor([*own, 150, 151, 152], device=keys.device)
        wanted += torch.nn.functional.scaled_dot_product_attention(
            queries[:, 150:153] * (1 - 2 * layer), keys[:, at], keys[:, at],
            at <= at[-3:, None], enable_gqa=True,
        )  # fmt: skip
    torch.testing.assert_close(paged.feed(0, 150, 153), wanted.transpose(0, 1))


def test_no_room_to_rewrite_shared_pages_changes_nothing(data):
    paged = Paged(data, small("rkv-paper"), num_blocks=6)
    paged.feed(0, 0, 64)
    paged.cache.seq_cp(0, 1)
    with pytest.raises(CacheFullError, match="eviction"):
        paged.feed(0, 64, 80)
    assert paged.kept(0) == paged.kept(1) and paged.cache.free_blocks == 2


def test_removed_tokens_take_their_queries_along(data):
    cut, plain = (Paged(data, small("h2o", granularity="per_token")) for _ in range(2))
    for paged, end in ((cut, 60), (plain, 45)):
        paged.feed(0, 0, 40)
        for t in range(40, end):
            paged.feed(0, t, t + 1)
        paged.cache.seq_rm(0, 45)
        paged.feed(0, 100, 150)
    assert cut.kept() == plain.kept()


def test_a_layer_with_a_window_is_skipped(data):
    paged = Paged(data, small(), window=[150, None])
    paged.feed(0, 0, 140)
    assert [len(kept) for kept in paged.kept()] == [140, 60]
    with pytest.raises(NotImplementedError, match="sliding window"):
        CacheEvictor(paged.cache, small(rerotate=True))


@pytest.mark.parametrize("name", [*NAMES, "random"])
def test_each_fork_keeps_a_prompt_of_its_own(name, data):
    paged = Paged(data, small(name, keep_prompt=True, granularity="per_token"), 40)
    paged.feed(0, 0, 70)
    paged.cache.seq_cp(0, 1, 0, 20)
    for seq, prompt in ((1, 20), (0, 70)):
        for t in range(prompt, prompt + 80):
            paged.feed(seq, t, t + 1)
        kept = torch.tensor(paged.kept(seq))
        assert kept.shape[-1] == prompt + 64 and (kept[..., :prompt] == torch.arange(prompt)).all()
    paged.cache.seq_rm(0)
    for t in range(81):
        paged.feed(0, t, t + 1)
    assert torch.tensor(paged.kept()).shape[-1] == 1 + 64
