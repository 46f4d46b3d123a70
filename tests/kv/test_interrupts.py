"""After Ctrl-C on any line, a cache is as before the call, as after it, or refuses all use."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
from kv_model import audit, fill, interrupted, make, refuses

from flagops import ops
from flagops.errors import FlagopsError
from flagops.eviction import CacheEvictor, Eviction, Evictor
from flagops.kv import Batch, KVCache, SelfExtend, context_shift, reuse_chunks
from flagops.kv.layers import Layers

DATA = torch.randn(2, 3, 2, 8, generator=torch.Generator().manual_seed(0))
TOKENS = {"granularity": "per_token", "start_tokens": 1, "recent_tokens": 2}


def busy():
    """With two ledgers, shared pages, holes, pending shifts, and three free pages."""
    cache = make(9, window=[None, 40])
    fill(cache, 0, 14)
    fill(cache, 2, 3)
    cache.seq_rm(0, 2, 7)
    cache.seq_cp(0, 1, 0, 10)
    cache.seq_add(0, 12, -1, 1)
    cache.seq_add(2, 0, -1, 2)
    fill(cache, 3, 2)
    cache.seq_add(3, 0, -1, 1)
    return cache


def decode(cache, eviction=None):
    def compute(ubatch):
        for layer in (0, 1):
            ubatch.attend(layer, *[DATA[layer]] * 3)

    def evicting(ubatch):
        with CacheEvictor(cache, eviction).watch(ubatch):
            compute(ubatch)

    cache.decode(Batch([0, 0, 0] if eviction else [1, 0, 1]), evicting if eviction else compute)


CALLS = {
    "append": lambda c, _: c.append(1, DATA, DATA),
    "read": lambda c, _: c.read(0),
    "seq_rm": lambda c, _: c.seq_rm(-1, 1, 9),
    "seq_cp": lambda c, _: c.seq_cp(0, 2),
    "seq_keep": lambda c, _: c.seq_keep(1),
    "seq_add": lambda c, _: c.seq_add(1, 1, -1, 3),
    "seq_div": lambda c, _: c.seq_div(1, 0, -1, 2),
    "seq_thin": lambda c, _: c.seq_thin(0, [torch.eye(2, 15).roll(8).bool(), None]),
    "update": lambda c, _: c.update(),
    "defrag": lambda c, _: c.defrag(),
    "clear": lambda c, _: c.clear(data=True),
    "save": lambda c, path: c.save(3, path.with_name("other")),
    "load": lambda c, path: c.load(0, path),
    "init_update": lambda c, _: c.init_update(optimize=True).apply(),
    "decode": lambda c, _: decode(c),
    "evict": lambda c, _: decode(c, Eviction.preset("h2o", 6, **TOKENS)),
    "evict per head": lambda c, _: decode(c, Eviction.preset("rkv-paper", 4, window_size=2)),
    "context_shift": lambda c, _: context_shift(c, 1, 1),
    "SelfExtend": lambda c, _: SelfExtend(2, 4).apply(c, 1),
    "reuse_chunks": lambda c, _: reuse_chunks(c, 1, "ABCDEFGHIJ", "ABHIJX", 2),
    "grow": lambda c, _: Layers(c).grow(2),
}


def contents(cache):
    """After one more change, which would make a micro-batch final if one was left open."""
    cache.seq_rm(0, 0, 0)
    audit(cache)
    pool = cache._store.ledgers[0].pool
    assert len(pool) == cache.num_blocks * pool.heads
    return [sorted(cache._store.known)] + [
        (seq, view.next, view.grouped, [x.tolist() for x in cache.read(seq, layer, head)])
        for layer, head in ((0, 0), (0, 1), (1, None))
        for seq, view in sorted(cache._store.ledger(layer).views.items())
    ]


def first_and_last(passed):
    places = list(enumerate(passed))
    return sorted(
        {i for order in (places, places[::-1]) for i in {p: i for i, p in order}.values()}
    )


@pytest.mark.parametrize("name", CALLS)
def test_every_line(name, tmp_path):
    start, saved, path = busy(), make(window=[None, 40]), tmp_path / "state"
    fill(saved, 7, 16)  # so that loading must overwrite the sequence's own pages
    saved.save(7, path)
    done, outcomes = copy.deepcopy(start), Counter()
    with interrupted(None) as passed:
        CALLS[name](done, path)
    before, after = contents(copy.deepcopy(start)), contents(done)
    # Plans change nothing, so a sample of their lines will do. The state machine tries the rest.
    plans = {"view.py", "packing.py", "_batch.py", "headers.py", "_rope.py"}
    for point in first_and_last(passed):
        file = Path(passed[point][0].co_filename)
        if point % 8 and (file.name in plans or file.parent.name == "eviction"):
            continue
        cache = copy.deepcopy(start)
        with pytest.raises(KeyboardInterrupt), interrupted(point):
            CALLS[name](cache, path)
        outcomes[refused := refuses(cache)] += 1
        if refused:
            cache.clear()
            audit(cache)
            assert cache.free_blocks == cache.num_blocks
        else:
            assert contents(cache) in (before, after), passed[point]
    assert outcomes[False] and {x.name for x in tmp_path.iterdir()} <= {"state", "other"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_keys_that_have_turned_never_turn_again(error, monkeypatch, tmp_path):
    """A signal that arrives during an op is handled when the op returns."""
    cache, turn = busy(), ops.rotary_shift
    cache.save(0, tmp_path / "state")
    state = cache.init_batch(Batch([0]))
    evictor, ubatch = CacheEvictor(cache, Eviction()), state.ubatch
    cache.seq_add(2, 0, -1, 1)

    def late(*arguments):
        turn(*arguments)
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(ops, "rotary_shift", late)
        cache.update()
    calls = CALLS | {
        "seq_pos_min": lambda c, _: c.seq_pos_min(0),
        "seq_pos_max": lambda c, _: c.seq_pos_max(0),
        "free_blocks": lambda c, _: c.free_blocks,
        "free_states": lambda c, _: c.free_states,
        "read_state": lambda c, _: c.read_state(0, 0),
        "bytes_in_use": lambda c, _: c.bytes_in_use,
        "init_batch": lambda c, _: c.init_batch(Batch([0])),
        "init_full": lambda c, _: c.init_full(),
        "apply": lambda *_: state.apply(),
        "next": lambda *_: state.next(),
        "attend": lambda *_: ubatch.attend(0, *[DATA[0, :1]] * 3),
        "kept_positions": lambda *_: evictor.kept_positions(0, 0),
        "a copy": lambda c, _: copy.deepcopy(c).read(0),
    }
    assert {x for x in vars(KVCache) if x[0] != "_"} - calls.keys() == {"num_blocks", "num_states"}
    del calls["clear"]
    for call in calls.values():
        with pytest.raises(FlagopsError, match=r"interrupted.*clear\(\)"):
            call(cache, tmp_path / "state")
    cache.clear()
    raw = fill(cache, 0, 36)
    assert torch.equal(cache.read(0)[2], raw)


def test_an_interrupt_in_compute_takes_back_just_its_micro_batch():
    def compute(ubatch):
        if ubatch.indices[0]:
            raise KeyboardInterrupt

    cache = make()
    with pytest.raises(KeyboardInterrupt):
        cache.decode(Batch([0] * 9), compute, 3)
    assert (cache.seq_pos_max(0), cache.free_blocks) == (2, 15)


def test_an_evictor_keeps_its_scores_with_its_count():
    keys, eviction = torch.randn(2, 12, 8), Eviction.preset("h2o", 6, **TOKENS)
    done = Evictor(eviction)
    with interrupted(None) as passed:
        keep = done.step(keys, keys)
    kept = torch.cat([keys[:, keep], keys[:, :1]], 1)
    wanted = done.step(keys[:, :1], kept)
    for point in range(len(passed) - 12, len(passed)):
        evictor = Evictor(eviction)
        with pytest.raises(KeyboardInterrupt), interrupted(point):
            evictor.step(keys, keys)
        if not evictor._state.held:
            evictor.step(keys, keys)
        assert torch.equal(evictor._state.totals[:, :, 1].flatten(), 12.0 - keep)
        assert torch.equal(evictor.step(keys[:, :1], kept), wanted)
