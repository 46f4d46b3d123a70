"""Heads of different lengths in one pool, beside a plain model of what each head holds."""

import copy
import random

import pytest
import torch
from kv_model import HEADS, SIZE, audit, encoded, fill, make

from flagops.errors import ArgumentError, CacheFullError, UnsupportedError
from flagops.eviction import CacheEvictor, Eviction
from flagops.kv import Batch
from flagops.kv.layers import Layers, fork

PLACES = [(layer, head) for layer in range(2) for head in range(HEADS)]


class Walk:
    """Random operations. `held[seq][layer, head]` lists (position, key before its rotation)."""

    def __init__(self, seed, path, dtype):
        self.draw, self.path, self.held = random.Random(seed), path, {}
        self.cache, self.close = make(14, dtype=dtype), 1e-4 if dtype == torch.float32 else 0.15
        torch.manual_seed(seed)

    def end(self, seq):
        return self.cache._store.next_position(seq)

    def add(self, seq, start, raw):
        own = self.held.setdefault(seq, {place: [] for place in PLACES})
        for layer, head in PLACES:
            own[layer, head] += [(start + i, x) for i, x in enumerate(raw[layer, :, head])]

    def append(self, seq):
        start = self.end(seq)
        self.add(seq, start, fill(self.cache, seq, self.draw.randint(1, 14)))

    def decode(self, seq):
        seqs = [seq] * self.draw.randint(1, 3) + [(seq + 1) % 3]
        raw, queries = torch.randn(2, len(seqs), HEADS, SIZE), torch.randn(len(seqs), 4, SIZE)
        seen, fails = {}, self.draw.random() < 0.2

        def compute(ubatch):
            for layer in range(2):
                own = raw[layer, ubatch.indices]
                rows = ubatch.attend(
                    layer, queries[ubatch.indices], encoded(own, ubatch.positions), own
                )
                seen.update({(i, layer): x for i, x in zip(ubatch.indices, rows, strict=True)})
            if fails:
                raise CacheFullError("on purpose")

        ends = {x: self.end(x) for x in seqs}
        self.cache.decode(Batch(seqs), compute)
        for i, own in enumerate(seqs):
            self.add(own, ends[own], raw[:, i : i + 1])
            ends[own] += 1
            for layer, head in PLACES:
                _, keys, values = self.expected(own, layer, head)
                asked = slice(2 * head, 2 * head + 2)
                wanted = (queries[i, asked] @ keys.T * SIZE**-0.5).softmax(1) @ values
                torch.testing.assert_close(seen[i, layer][asked], wanted, atol=self.close, rtol=0)

    def thin(self, seq):
        keep = torch.rand(2, HEADS, self.end(seq)) < torch.rand(2, HEADS, 1)
        self.cache.seq_thin(seq, keep)
        for place, own in self.held.get(seq, {}).items():
            own[1:-1] = [x for x in own[1:-1] if keep[place][x[0]]]

    def cut(self, seq):
        p0 = self.draw.randint(0, self.end(seq))
        p1 = self.draw.choice([p0 + 3, 999])
        self.cache.seq_rm(seq, p0, p1)
        for own in self.held.get(seq, {}).values():
            own[:] = [x for x in own if not p0 <= x[0] < p1]

    def shift(self, seq):
        p0 = self.draw.randint(0, self.end(seq))
        self.cache.seq_add(seq, p0, -1, 3)
        for own in self.held.get(seq, {}).values():
            own[:] = [(p + 3 * (p >= p0), x) for p, x in own]

    def branch(self, seq):
        self.cache.seq_rm(other := (seq + 1) % 3)
        self.cache.seq_cp(seq, other)
        self.held[other] = copy.deepcopy(self.held.get(seq, {place: [] for place in PLACES}))

    def through_a_file(self, seq):
        """By way of another cache, whose heads may still lie together."""
        if seq in self.held:
            self.cache.save(seq, self.path)
            between = make(40, 3, dtype=self.cache.dtype)
            between.load(5, self.path)
            between.save(5, self.path)
            self.cache.load(other := (seq + 1) % 3, self.path)
            self.held[other] = copy.deepcopy(self.held[seq])

    def tidy(self, _):
        self.cache.defrag()
        layers, used = Layers(self.cache), self.cache.num_blocks - self.cache.free_blocks
        layers.shrink(max(used, 1))
        layers.grow(14 - self.cache.num_blocks)
        self.cache = self.draw.choice([copy.deepcopy, fork])(self.cache)

    def expected(self, seq, layer, head):
        own = self.held[seq][layer, head]
        values = torch.stack([x for _, x in own]) if own else torch.zeros(0, SIZE)
        positions = [p for p, _ in own]
        return positions, encoded(values[:, None], positions)[:, 0], values

    def check(self):
        assert self.cache.free_blocks >= 0  # which also frees the pages of a fork that has gone
        audit(self.cache)
        for seq in self.held:
            for place in PLACES:
                positions, *data = self.cache.read(seq, *place)
                wanted, *right = self.expected(seq, *place)
                assert positions.tolist() == wanted
                torch.testing.assert_close(data, right, atol=self.close, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_random_operations(seed, dtype, tmp_path):
    walk, full = Walk(seed, tmp_path / "state", dtype), 0
    steps = [walk.append, walk.decode] * 2 + [walk.thin, walk.cut, walk.shift, walk.branch]
    for _ in range(120):
        try:
            walk.draw.choice([*steps, walk.through_a_file, walk.tidy])(walk.draw.randrange(3))
        except CacheFullError:  # and nothing has changed
            full += 1
        walk.check()
    assert full and Layers(walk.cache).by_head


def test_what_one_head_gives_up_serves_another_layer_and_sequence():
    cache = make(8)
    fill(cache, 0, 32)
    assert cache.free_blocks == 0
    keep = torch.zeros(2, HEADS, 32, dtype=torch.bool)
    keep[1, 0] = True
    whole = cache.bytes_in_use
    cache.seq_thin(0, keep)
    assert cache.bytes_in_use == whole * (8 + 3) // 32 and cache.free_blocks == 5
    fill(cache, 1, 20)  # that head now has 13 pages, where its share is 8
    assert cache.read(0, 0, 1)[0].tolist() == [0, 31] and len(cache.read(1)[0]) == 20
    with pytest.raises(
        ArgumentError, match="heads hold different tokens of 0; pass layer= and head="
    ):
        cache.read(0, 1)
    with pytest.raises(CacheFullError, match="needs 1 free blocks, and 0 of 8"):
        fill(cache, 2, 1)
    assert not cache.init_full(3).ubatch.attend(1, *torch.ones(3, 3, HEADS, SIZE)).any()
    cache.clear()
    assert cache.free_blocks == 8 and not Layers(cache).by_head


def test_a_fork_that_is_older_keeps_its_tokens_and_pending_shifts():
    cache = make()
    raw = fill(cache, 0, 9)
    other = fork(cache)
    other.seq_add(0, 0, -1, 2)
    cache.seq_thin(0, torch.zeros(2, HEADS, 9, dtype=torch.bool))
    torch.testing.assert_close(other.read(0)[1], encoded(raw, range(2, 11)))


def test_a_file_of_even_heads_opens_in_a_cache_of_uneven_ones(tmp_path):
    even, cache = make(), make()
    fill(even, 0, 9)
    even.save(0, tmp_path / "state")
    fill(cache, 0, 9)
    cache.seq_thin(0, [None, torch.zeros(HEADS, 9, dtype=torch.bool)])
    cache.load(1, tmp_path / "state")
    torch.testing.assert_close(cache.read(1), even.read(0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        (3, "a mask or None for each of 2 layers, got int"),
        ([None], "each of 2 layers, got 1"),
        ([torch.ones(HEADS, 9), None], r"torch.bool, \(2, 9\)\) for layer 0, got \(torch.float32"),
        ([torch.ones(HEADS, 8).bool(), None], r"got \(torch.bool, \(2, 8\)"),
        (torch.ones(2, HEADS, 9).bool(), "None for layer 1, which has a window"),
    ],
)
def test_a_bad_mask_changes_nothing(keep, words):
    fill(cache := make(window=[None, 40]), 0, 9)
    with pytest.raises(ArgumentError, match=f"seq_thin: keep: expected .*{words}"):
        cache.seq_thin(0, keep)
    assert len(cache.read(0)[0]) == 9


def test_without_room_the_heads_stay_together(tmp_path):
    nothing, other = torch.zeros(2, HEADS, 16, dtype=torch.bool), make()
    fill(other, 0, 16)
    other.seq_thin(0, nothing)
    other.save(0, tmp_path / "state")
    fill(cache := make(4), 0, 16)
    cache.seq_cp(0, 1)
    for change in (lambda: cache.seq_thin(0, nothing), lambda: cache.load(2, tmp_path / "state")):
        with pytest.raises(CacheFullError):
            change()
        assert not Layers(cache).by_head and len(cache.read(0)[0]) == 16
        audit(cache)


def test_a_policy_for_even_heads_refuses_them():
    fill(cache := make(), 0, 9)
    cache.seq_thin(0, torch.zeros(2, HEADS, 9, dtype=torch.bool))
    evictor = CacheEvictor(cache, Eviction.preset("h2o"))
    with pytest.raises(UnsupportedError, match="H2O cannot evict from a cache whose heads"):
        cache.decode(Batch([0]), lambda ubatch: evictor.watch(ubatch).__enter__())
    assert cache.seq_pos_max(0) == 8
