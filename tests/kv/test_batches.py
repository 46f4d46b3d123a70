"""Batch plans, attention through the cache, and the decode loop."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kv_model import attention, audit, books, fill, make

from flagops.kv import AbortedError, Batch, CacheFullError, Status
from flagops.kv.layers import Layers
from flagops.kv.tables.view import View


def walk(state):
    ubatches = []
    while True:
        state.apply()
        ubatches.append(state.ubatch.indices)
        if not state.next():
            return ubatches


@pytest.mark.parametrize(
    ("owners", "split", "wanted"),
    [
        ([0, 0, 0, 1, 1], "simple", [[0, 1, 2, 3], [4]]),
        ([0, 0, 0, 1, 1], "equal", [[0, 1, 3, 4], [2]]),
        ([0, 0, 0, 1, 1], "seq", [[0, 1, 2], [3, 4]]),
        ([(0, 1), (0, 1), 0, 1, 0], "seq", [[0, 1, 2, 4], [3]]),
        ([(0, 1), (0, 1), 0, 1, 0], "equal", [[0, 1], [2, 3], [4]]),
    ],
)
def test_splits(owners, split, wanted):
    assert walk(make().init_batch(Batch(owners), 4, split)) == wanted


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_attention_equals_dense_attention(dtype):
    cache = make(dtype=dtype, window=[None, 9], k_scale=0.5, v_scale=[2.0, 0.25])
    fill(cache, 0, 7)
    cache.seq_cp(0, 1)
    cache.seq_rm(1, 2, 3)
    cache.seq_div(1, 0, -1, 2)
    owners = [0, 1, 2, 1, 0, 2, 2]
    mixed = torch.randn(7, 8, 8, generator=torch.Generator().manual_seed(0))

    def compute(ubatch):
        query, key, value = mixed[ubatch.indices].split([4, 2, 2], 1)
        return torch.stack([ubatch.attend(i, query, key, value, 0.3, 2.0) for i in (0, 1)], 1)

    out = cache.decode(Batch(owners), compute, 4, "equal")
    for row, (seq, position) in enumerate(zip(owners, [7, 4, 0, 5, 8, 1, 2], strict=True)):
        for layer, window in enumerate([None, 9]):
            held, keys, values = cache.read(seq, layer)
            wanted = attention(mixed[row, :4], position, keys, values, held, window, 2.0, 0.3)
            torch.testing.assert_close(out[row, layer], wanted)


def test_a_failed_plan_restores_what_the_window_would_have_dropped():
    cache = make(4, window=4)
    fill(cache, 0, 7)
    before = books(cache)
    state = cache.init_batch(Batch([0] * 8 + [1, 2, 3, 4]), 4)
    assert state.status == Status.FAILED_PREPARE == 2 and not state.next()
    with pytest.raises(CacheFullError):
        state.apply()
    assert cache.init_batch(Batch([0] * 50), 4).status == Status.SUCCESS
    assert books(cache) == before


@pytest.mark.parametrize("owners", [[(0, 1)] * 5, [0, 1], [1, 0, 2]])
def test_rollback_restores_every_owner(owners):
    cache = make()
    raw = fill(cache, 0, 7)
    cache.seq_cp(0, 1, 0, 7 if len(owners) == 5 else 5)
    before, state = books(cache), cache.init_batch(Batch(owners))
    state.apply()
    ubatch, zeros = state.ubatch, torch.zeros(len(owners), 2, 8)
    ubatch.attend(0, zeros, zeros, zeros)
    state.rollback()
    assert state.status == Status.FAILED_COMPUTE and books(cache) == before
    assert torch.equal(cache.read(0)[2], raw)
    audit(cache)
    with pytest.raises(RuntimeError, match="not open"):
        ubatch.attend(0, zeros, zeros, zeros)


def test_an_abort_keeps_the_finished_micro_batches():
    cache, answers = make(), iter([False, True])
    with pytest.raises(AbortedError):
        cache.decode(Batch([0] * 9), lambda ubatch: None, 3, abort=lambda: next(answers))
    assert (cache.seq_pos_max(0), cache.free_blocks) == (2, 15)


def test_decode_rolls_back_a_micro_batch_that_skips_a_layer():
    cache, zeros = make(), torch.zeros(3, 2, 8)
    with pytest.raises(ValueError, match=r"attend in all \d layers, got only \[0\]"):
        cache.decode(Batch([0] * 3), lambda ubatch: ubatch.attend(0, zeros, zeros, zeros))
    assert cache.free_blocks == cache.num_blocks


def test_decode_halves_and_then_restores_the_size():
    cache, sizes = make(3, window=4), []
    cache.decode(Batch([0] * 40), lambda ubatch: sizes.append(len(ubatch)), 12)
    assert sizes == [12, 6, 6, 6, 6, 4]


def test_decode_defragments_only_if_that_makes_room():
    cache = make(3, defrag_threshold=None)
    fill(cache, 0, 12)
    cache.seq_rm(0, 2, 6)
    before = books(cache)
    with pytest.raises(CacheFullError, match="no room for 5 more tokens"):
        cache.decode(Batch([0] * 5), lambda ubatch: ubatch.positions)
    assert books(cache) == before
    assert cache.decode(Batch([0] * 4), lambda ubatch: ubatch.positions).tolist() == [
        12,
        13,
        14,
        15,
    ]


def test_a_decode_step_neither_copies_nor_rebuilds_a_sequence(monkeypatch):
    cache = make(window=[None, 6])
    fill(cache, 0, 9)
    for name in ("copy", "edited", "order"):
        monkeypatch.delattr(View, name)
    for _ in range(40):
        cache.decode(Batch([0]), lambda ubatch: None)
    assert cache.seq_pos_max(0) == 48 and len(cache._store.ledger(1).view(0).blocks) <= 3


def test_update_and_full_states():
    cache = make()
    fill(cache, 0, 8)
    assert cache.init_update().status == Status.NO_UPDATE
    cache.seq_add(0, 0, -1, 1)
    state = cache.init_update()
    assert state.status == Status.SUCCESS and cache._store.ledger(0).shifts
    state.apply()
    assert cache.init_update().status == Status.NO_UPDATE
    before, state, ones = books(cache), cache.init_full(512), torch.ones(64, 2, 8)
    state.apply()
    assert len(state.ubatch) == 64 and not state.ubatch.attend(1, ones, ones, ones).any()
    assert not state.next() and books(cache) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least one token"),
        (([-1],), "seq_ids"),
        (([0, 0], [3]), "one a token"),
        (([0], [4]), "continue at 3, got 4"),
        (([0, 0], [3, 5]), "gap"),
        (([1, 0, 1], [7, 3, 6]), "continue at 8, got 6"),
        (([1, (0, 1)],), "sequence 1 to continue at 1"),
    ],
)
def test_bad_batches(arguments, message):
    cache = make()
    fill(cache, 0, 3)
    with pytest.raises(ValueError, match=message):
        cache.init_batch(Batch(*arguments))


def over_old_keys(layers, **options):
    """Sequence 1's open micro-batch, in the page that held 0's keys, attended in `layers`."""
    cache = make(1, **options)
    cache.append(0, *torch.full((2, 2, 4, 2, 8), 42.0))
    cache.seq_rm(0)
    state = cache.init_batch(Batch([1] * 4))
    state.apply()
    for layer in layers:
        state.ubatch.attend(layer, *torch.ones(3, 4, 2, 8))
    return cache, state


def test_next_refuses_a_skipped_layer_and_leaves_the_micro_batch_open():
    cache, state = over_old_keys([0])
    with pytest.raises(ValueError, match=r"next: .*attend in all 2 layers, got only \[0\]"):
        state.next()
    state.ubatch.attend(1, *torch.ones(3, 4, 2, 8))
    assert not state.next() and (cache.read(1)[1] == 1).all()


@pytest.mark.parametrize("options", [{}, {"window": [None, 9]}, {"dtype": torch.float8_e4m3fn}])
@pytest.mark.parametrize("layers", [[], [0], [1]], ids=str)
@pytest.mark.parametrize("then", ["read", "save", "fork", "grow", "copy"])
def test_a_skipped_layer_holds_zeros_and_never_other_keys(then, layers, options, tmp_path):
    cache, _ = over_old_keys(layers, **options)
    if then == "save":
        cache.save(1, tmp_path / "state")
        (cache := make(**options)).load(1, tmp_path / "state")
    elif then != "read":
        cache.seq_cp(1, 2)
    if then == "grow":
        Layers(cache).grow(1)
    for data in (copy.deepcopy(cache) if then == "copy" else cache).read(1)[1:]:
        assert [x.unique().tolist() for x in data] == [[i in layers] for i in (0, 1)]


@pytest.mark.parametrize("layers", [[], [0]], ids=str)
def test_tokens_that_another_change_left_without_keys_are_not_attended_to(layers, tmp_path):
    cache, _ = over_old_keys(layers)
    cache.seq_cp(1, 2)
    Layers(cache).grow(4)
    cache.seq_add(2, 0, -1, 3)
    cache.save(2, tmp_path / "state")
    cache.load(3, tmp_path / "state")
    ones = torch.ones(1, 2, 8)

    def compute(ubatch):
        return sum(ubatch.attend(layer, ones, ones, ones) for layer in (0, 1))

    for seq, start in ((1, 0), (2, 3), (3, 3)):
        with pytest.raises(ValueError, match=rf"no keys at .*seq_rm\({seq}, {start}, -1\)"):
            cache.decode(Batch([seq]), compute)
        cache.seq_rm(seq, start, -1)
        assert torch.equal(cache.decode(Batch([seq]), compute), 2 * ones)


def test_threads_take_turns():
    cache, query = make(64), torch.zeros(1, 2, 8)

    def reply(seq):
        def compute(ubatch):
            time.sleep(1e-3)
            return sum(ubatch.attend(layer, query, query, query + seq) for layer in (0, 1))

        return [cache.decode(Batch([seq]), compute).mean().item() for _ in range(12)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reply, range(3))) == [pytest.approx([2 * x] * 12) for x in range(3)]
    audit(cache)


def test_attention_sees_zeros_where_a_decode_attended_nowhere():
    cache, state = over_old_keys([])
    state.rollback()
    cache.decode(Batch([1] * 3), lambda ubatch: None)
    query, value = torch.zeros(1, 2, 8), torch.ones(1, 2, 8)
    out = cache.decode(Batch([1]), lambda u: sum(u.attend(i, query, query, value) for i in (0, 1)))
    torch.testing.assert_close(out, value * 2 / 4)


def test_a_retry_after_a_rollback_must_attend_again():
    _, state = over_old_keys([0, 1])
    state.rollback()
    state.apply()
    state.ubatch.attend(0, *torch.ones(3, 4, 2, 8))
    with pytest.raises(ValueError, match=r"only \[0\]"):
        state.next()
