"""Caches that share a pool behave like deep copies, over random calls."""

import copy
import random
from collections import Counter

import pytest
import torch
from kv_model import make

from flagops.kv import Batch
from flagops.kv.layers import Layers, fork

SEQS = range(2)


def change(rng):
    seq, other, layer = rng.choice(SEQS), rng.choice(SEQS), rng.randrange(2)
    start, count = rng.randrange(12), rng.randint(1, 7)
    data = torch.randn(2, count, 2, 8)

    def evict(cache):
        layers = Layers(cache)
        if len(order := layers.held(seq, layer).order()) > 2 and not layers.windows[layer]:
            layers.evict(seq, {layer: [order[0], order[len(order) // 2]]})

    def take_back(cache):
        state = cache.init_batch(Batch([seq] * count))
        state.apply()
        for index in range(2):
            state.ubatch.attend(index, data[0], data[0], data[1])
        state.rollback()

    def leave_open(cache):
        state = cache.init_batch(Batch([seq] * count))
        state.apply()
        for index in range(2):
            state.ubatch.attend(index, data[0], data[0], data[1])

    changes = [
        *[lambda cache: cache.append(seq, data, -data)] * 4,
        lambda cache: cache.seq_rm(seq, start, start + count),
        lambda cache: cache.seq_add(seq, start, -1, count),
        lambda cache: cache.seq_cp(other, seq, start, -1),
        lambda cache: cache.defrag(),
        evict,
        take_back,
    ]
    return rng.choice([*changes * 4, leave_open, lambda cache: cache.clear(data=True)])


def check(pairs):
    for cache, alone in pairs:
        for seq in SEQS:
            assert cache.seq_pos_max(seq) == alone.seq_pos_max(seq)
            for layer in range(2 * (cache.seq_pos_max(seq) >= 0)):
                torch.testing.assert_close(cache.read(seq, layer), alone.read(seq, layer))
    for ledgers in zip(*(cache._store.ledgers for cache, _ in pairs), strict=True):
        held = Counter(b for x in ledgers for view in x.views.values() for b in view.blocks)
        for pool in (ledger.pool for ledger in ledgers):
            assert list(pool.refs) == [held[block] for block in range(len(pool))]


@pytest.mark.parametrize("seed", range(4))
def test_forks_equal_deep_copies(seed, steps=120):
    rng = random.Random(seed)
    pairs = [(make(512), make(512))]
    for step in range(steps):
        index, draw = rng.randrange(len(pairs)), rng.random()
        if draw < 0.12 and len(pairs) < 4:
            pairs.append((fork(pairs[index][0]), copy.deepcopy(pairs[index][1])))
        elif 0.12 <= draw < 0.17 and len(pairs) > 1:
            del pairs[index]
        elif 0.17 <= draw < 0.22:
            Layers(pairs[index][0]).grow(100)
        elif 0.22 <= draw < 0.27:
            Layers(pairs[index][0]).shrink(500)
        else:
            list(map(change(rng), pairs[index]))
        if step % 5 == 4:
            check(pairs)
