"""The sequence operations and recipes: worked examples, known faults and bad input."""

import math

import pytest
import torch
from kv_model import ROPE, audit, books, drop, encoded, fill, make, pending

from flagops.kv import Batch, CacheFullError, KVCache, Rope, SelfExtend, context_shift, reuse_chunks
from flagops.kv.layers import Layers
from flagops.kv.tables.packing import defragmented
from flagops.registry import OPS


def positions(cache, seq, layer=None):
    """Also checks that each key is its value, rotated for its position."""
    at, keys, values = cache.read(seq, layer)
    torch.testing.assert_close(keys, encoded(values, at), atol=1e-4, rtol=0)
    audit(cache)
    return at.tolist()


def filled(count, **options):
    cache = make(**options)
    return cache, fill(cache, 0, count)


@pytest.mark.parametrize(
    "shift",
    [
        lambda cache: cache.seq_add(0, 2, -1, 3),
        lambda cache: cache.seq_div(0, 0, -1, 2),
        lambda cache: context_shift(cache, 0, 1),
        lambda cache: SelfExtend(2, 4).apply(cache, 0),
    ],
)
def test_keys_are_shifted_only_if_their_rotation_is_stated(shift):
    (unknown, _), (unrotated, raw) = (filled(8, rope=rope) for rope in (None, [None, None]))
    before = books(unknown)
    with pytest.raises(NotImplementedError, match="has no rope"):
        shift(unknown)
    assert books(unknown) == before
    assert reuse_chunks(unknown, 0, "ABCDEFGH", "ABEFGHX", 2) == 2
    shift(unrotated)
    assert books(unrotated) != before and torch.equal(unrotated.read(0)[1][:, -1], raw[:, -1])


def test_copy_remove_and_keep():
    cache, _ = filled(6, block_size=1)
    cache.seq_cp(0, 1, -1, 4)
    cache.seq_rm(0, 2, -1)
    assert (positions(cache, 0), positions(cache, 1)) == ([0, 1], [0, 1, 2, 3])
    assert cache.free_blocks == 16 - 4
    cache.seq_keep(0)
    assert (cache.free_blocks, cache.seq_pos_max(1), cache.seq_pos_min(1)) == (16 - 2, -1, -1)


def test_a_shift_leaves_the_other_owner_alone():
    cache, _ = filled(4)
    cache.seq_cp(0, 1)
    cache.seq_add(1, -1, -1, -2)
    assert (positions(cache, 0), positions(cache, 1)) == ([0, 1, 2, 3], [0, 1])


def test_pending_shifts_accumulate_and_repeats_are_counted():
    cache, _ = filled(4)
    cache.seq_add(0, -1, -1, 4)
    cache.seq_div(0, -1, -1, 2)
    assert pending(cache, 0) == [2, 1, 1, 0]
    assert positions(cache, 0) == [2, 2, 3, 3]
    cache.seq_rm(0, 3, 4)
    assert (cache.seq_pos_min(0), cache.seq_pos_max(0)) == (2, 2)


def test_context_shift():
    cache, raw = filled(10)
    assert context_shift(cache, 0, 2) == 4
    assert pending(cache, 0) == [0, 0, -4, -4, -4, -4]
    assert positions(cache, 0) == list(range(6))
    assert torch.equal(cache.read(0)[2], raw[:, [0, 1, 6, 7, 8, 9]])


def test_self_extend_frees_nothing_and_follows_forks_and_files(tmp_path):
    (cache, _), extend = filled(10), SelfExtend(2, 4)
    assert extend.apply(cache, 0) == 6
    assert positions(cache, 0) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 5]
    assert cache.free_blocks == 13
    cache.seq_cp(0, 1)
    cache.save(0, tmp_path / "state")
    cache.load(2, tmp_path / "state")
    for seq in range(3):
        for _ in range(7):
            fill(cache, seq, 1)
            extend.apply(cache, seq)
        assert positions(cache, seq) == [t // 2 for t in range(17)]


@pytest.mark.parametrize("is_neox", [False, True])
def test_a_key_worked_by_hand(is_neox):
    rope = Rope.from_base(10000, 4, is_neox)
    cache = KVCache(1, 1, 6, 2, rope=rope)
    keys = encoded(torch.tensor([1.0, 0, 0, 1, 7, 8]).expand(1, 6, 1, 6), range(6), rope)
    cache.append(0, keys, keys)
    cache.seq_add(0, 5, 6, -3)
    cache.seq_rm(0, 3, -1)
    middle = [-0.0200, 0.9093] if is_neox else [0.9093, -0.0200]
    assert cache.read(0)[1][0, -1, 0].tolist() == pytest.approx(
        [-0.4161, *middle, 0.9998, 7, 8], abs=1e-4
    )


def test_yarn_amplitude_is_not_applied_again():
    rope = Rope.from_base(10000, 8, scaling="yarn", factor=4, original_context=64)
    cache, keys = make(rope=rope), torch.zeros(2, 2, 2, 8)
    keys[..., :4] = 1 + 0.1 * math.log(4)
    cache.append(0, keys, keys)
    cache.seq_add(0, 1, 2, 40)
    shifted = cache.read(0)[1]
    assert torch.equal(shifted[:, 0], keys[:, 0])
    assert shifted[..., :4].hypot(shifted[..., 4:]).sub(1.1386).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_defrag_fills_the_first_holes_with_the_last_tokens(dtype):
    cache, _ = filled(8, block_size=2, dtype=dtype, defrag_threshold=None)
    cache.seq_rm(0, 1, 3)
    cache.seq_rm(0, 4, 5)
    before = cache.read(0)
    cache.defrag()
    assert "".join("A..B.CDE"[p] for p in cache._store.ledger(0).view(0).positions) == "ADEBC"
    assert cache.free_blocks == 13
    assert all(map(torch.equal, cache.read(0), before))


def test_a_large_defrag_is_one_call_and_keeps_pages_shared():
    cache, _ = filled(400, num_blocks=100)
    for position in range(0, 400, 2):
        cache.seq_rm(0, position, position + 1)
    cache.seq_cp(0, 1)
    calls = OPS["copy_blocks"].runner.calls
    cache.update()
    assert (cache.free_blocks, OPS["copy_blocks"].runner.calls) == (50, calls + 1)
    assert positions(cache, 0) == positions(cache, 1) == list(range(1, 400, 2))


def test_part_empty_last_pages_are_not_fragmentation():
    cache = make(defrag_threshold=0.01)
    for seq in range(8):
        fill(cache, seq, 2)
        cache.seq_rm(seq, 0, 1)
    assert not defragmented(cache._store.ledger(0))[0].moves
    assert cache.init_update(optimize=True).status.name == "NO_UPDATE"


def test_many_context_shifts_keep_the_count_and_the_memory():
    cache, _ = filled(3, num_blocks=9)
    for _ in range(40):
        fill(cache, 0, 24 - cache.seq_pos_max(0))
        context_shift(cache, 0, 3)
        cache.update()
        assert positions(cache, 0) == list(range(14))


def test_chunk_reuse():
    cache, raw = filled(8)
    assert reuse_chunks(cache, 0, "ABCDEFGH", "ADEGHX", 2) == 5
    assert pending(cache, 0) == [0, -2, -2, -3, -3]
    assert positions(cache, 0) == list(range(5))
    assert torch.equal(cache.read(0)[2], raw[:, [0, 3, 4, 6, 7]])


@pytest.mark.parametrize(
    ("prompt", "minimum", "options", "kept"),
    [
        ("ABCDEFGH", 2, {}, 7),
        ("ADEGHX", 0, {}, 1),
        ("ADEGHX", 2, {"rope": Rope(ROPE.inv_freq, unshiftable="mrope")}, 1),
        ("ABX", 2, {"window": 3}, 0),
        ("ABCDEFGX", 2, {"window": 3}, 7),
    ],
)
def test_limits_of_chunk_reuse(prompt, minimum, options, kept):
    cache, _ = filled(8, **options)
    assert reuse_chunks(cache, 0, "ABCDEFGH", prompt, minimum) == kept == cache.seq_pos_max(0) + 1


def test_forks_copy_nothing_until_they_write():
    cache, _ = filled(10)
    used = cache.bytes_in_use
    assert used == 3 * 4 * 2 * 2 * 2 * 8 * 4
    cache.seq_cp(0, 1)
    cache.seq_cp(0, 1)
    cache.seq_rm(1, 1, 2)
    assert cache.bytes_in_use == used
    fill(cache, 1, 1)
    assert (cache.free_blocks, positions(cache, 1)) == (12, [0, *range(2, 11)])
    cache.seq_rm(-1, 4, -1)
    assert (positions(cache, 0), positions(cache, 1)) == ([0, 1, 2, 3], [0, 2, 3])
    cache.clear(data=True)
    assert cache.free_blocks == 16 and not cache._store.storage.pages[0].tensors[0].any()


def test_growth_keeps_tokens_and_pending_shifts():
    cache, _ = filled(8, num_blocks=2)
    cache.seq_add(0, 4, -1, 3)
    Layers(cache).grow(16 - cache.num_blocks)
    fill(cache, 0, 2)
    assert positions(cache, 0) == [0, 1, 2, 3, *range(7, 13)]


def test_dropping_from_one_layer_packs_it_and_spares_a_fork(tmp_path):
    cache, raw = filled(12)
    cache.seq_cp(0, 1)
    cache._store.split()
    cache._store.ledger(0).view(0).columns["score"] = torch.arange(12.0)
    drop(cache, 0, 0, [0, 1, 2, 3, 5, 6, 9, 11])
    cache.save(0, tmp_path / "state")
    other = make()
    other.load(0, tmp_path / "state")
    for one in (cache, other):
        assert len(one._store.ledger(0).view(0).blocks) == 1
        assert torch.equal(one.read(0, 0)[2], raw[0, [4, 7, 8, 10]])
        with pytest.raises(ValueError, match="pass layer="):
            one.read(0)
        drop(one, 0, 1, range(12))
        one.seq_cp(0, 2)
        fill(one, 2, 1)
        assert (positions(one, 2, 0), positions(one, 2, 1)) == ([4, 7, 8, 10, 12], [12])
        Layers(one).renumber(2, 0)
        view = one._store.ledger(0).view(2)
        assert view.column("score")[view.order()].tolist() == [4, 7, 8, 10, 0]
        assert positions(one, 2, 0) == list(range(5))
    assert torch.equal(cache.read(1)[2], raw)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: fill(c, 1, 9), CacheFullError, "needs 3 free blocks, and 1 of 3"),
        (lambda c: c.seq_add(1, 0, -1, 1), CacheFullError, "seq_add: the KV cache is full"),
        (lambda c: c.seq_div(1, 0, -1, 2), CacheFullError, "seq_div"),
        (lambda c: context_shift(c, 1, 1, 1), CacheFullError, "context_shift"),
        (lambda c: c.seq_div(0, 0, -1, 0), ValueError, "divisor: expected .* at least 1, got 0"),
        (lambda c: c.seq_add(0, 7, -1, 2**31), ValueError, "positions below"),
        (lambda c: c.seq_add(0, 0, -1, 0.5), ValueError, "delta"),
        (lambda c: c.seq_cp(0, -1), ValueError, "dst"),
        (lambda c: c.read(9), ValueError, "unknown 9"),
        (lambda c: c.read(0, 2), ValueError, "layer"),
        (lambda c: c.append(0, *torch.zeros(2, 2, 1, 8, 2)), ValueError, "keys: expected shape"),
        (lambda c: c.append(0, *torch.zeros(2, 2, 1, 2, 8).half()), ValueError, "float32"),
        (lambda c: context_shift(c, 0, 2, 7), ValueError, "at most the 6"),
        (lambda c: SelfExtend(3, 4), ValueError, "multiple of group_size"),
        (lambda c: make(window=[4]), ValueError, "each of 2 layers"),
        (lambda c: make(dtype=torch.uint8), ValueError, "dtype"),
        (lambda c: make(dtype=torch.int8, size=10), ValueError, "a multiple of 4, for int8"),
        (lambda c: make(rope=Rope.from_base(10, 16)), ValueError, "at most 4 frequencies"),
        (lambda c: Rope.from_base(10, 8, scaling="yarm"), ValueError, "did you mean 'yarn'"),
    ],
)
def test_a_refusal_changes_nothing(call, error, message):
    cache, _ = filled(8, num_blocks=3)
    cache.seq_cp(0, 1)
    before = books(cache)
    with pytest.raises(error, match=message):
        call(cache)
    assert books(cache) == before and positions(cache, 1) == list(range(8))


def test_an_unshiftable_layout_is_refused():
    cache, _ = filled(8, rope=[ROPE, Rope(ROPE.inv_freq, unshiftable="mrope")])
    before = books(cache)
    with pytest.raises(NotImplementedError, match="mrope"):
        context_shift(cache, 0, 2)
    assert books(cache) == before


@pytest.mark.parametrize("end", range(20, 33))
@pytest.mark.parametrize("cut", [0, 1])
def test_defrag_with_a_fork_whose_end_was_cut(cut, end):
    cache, raw = filled(32, block_size=16)
    cache.seq_rm(0, 2, 20)
    cache.seq_cp(0, 1)
    cache.seq_rm(cut, end)
    cache.decode(Batch([7]), lambda ubatch: None)
    cache.defrag()
    for seq, stop in ((cut, end), (1 - cut, 32)):
        assert positions(cache, seq) == (kept := [0, 1, *range(20, stop)])
        assert torch.equal(cache.read(seq)[2], raw[:, kept])
