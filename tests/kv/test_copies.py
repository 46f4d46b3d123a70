"""A pickled or deep-copied cache goes its own way, with the right keys."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from kv_model import audit, encoded, fill, make

from flagops.errors import UnsupportedError
from flagops.eviction import CacheEvictor, Eviction
from flagops.kv import Batch
from flagops.kv.layers import Layers, fork


def through_torch(cache):
    torch.save(cache, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


COPIES = {
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "deepcopy": copy.deepcopy,
    "torch.save": through_torch,
    "multiprocessing": lambda cache: pickle.loads(ForkingPickler.dumps(cache)),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_writes_shifts_and_grows_by_itself(way, inference):
    cache = make(4)
    first = fill(cache, 0, 6)
    cache.seq_add(0, 0, -1, 3)
    with torch.inference_mode(inference):
        other = COPIES[way](cache)
    added = torch.randn(3, 2, 8)

    def compute(ubatch):
        for layer in (0, 1):
            ubatch.attend(layer, added, encoded(added, ubatch.positions), added)

    other.decode(Batch([0] * 3), compute)
    other.seq_add(0, 0, -1, 2)
    Layers(other).grow(4)
    both = torch.cat([first, added.expand(2, -1, -1, -1)], 1)
    for one, raw, start in ((other, both, 5), (cache, first, 3)):
        positions, keys, values = one.read(0)
        assert positions.tolist() == list(range(start, start + raw.shape[1]))
        assert torch.equal(values, raw)
        torch.testing.assert_close(keys, encoded(raw, positions), atol=1e-4, rtol=0)
        audit(one)
        one.clear(data=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_pickle_holds_no_free_page(dtype):
    cache = make(512, dtype=dtype, k_scale=[0.5, 2.0])
    fill(cache, 0, 5)
    pool = 2 * 2 * 512 * 4 * 2 * 8 * dtype.itemsize
    assert len(data := pickle.dumps(cache)) < 0.1 * pool
    assert all(map(torch.equal, pickle.loads(data).read(0), cache.read(0)))


def test_no_pickle_holds_a_token_that_its_cache_does_not_see():
    """In a freed page, a hole, a page's tail, a fork, and slots that are placed but not written."""
    cache = make()
    own, other = fill(cache, 0, 11), fork(cache)
    others = [fill(cache, 1, 6), fill(other, 0, 5), own[:, 2:4], own[:, 9:]]
    cache.seq_rm(1)
    cache.seq_rm(0, 2, 4)
    cache.seq_rm(0, 9)
    state = cache.init_batch(Batch([0] * 7))
    state.apply()
    torch.save(cache, stream := io.BytesIO())
    for data in (stream.getvalue(), pickle.dumps((cache, state))):
        heads = torch.cat(others, 1).flatten(0, 2)
        assert not any(head.numpy().tobytes() in data for head in heads)
        assert own[1, 8, 0].numpy().tobytes() in data
    copied, its_state = pickle.loads(data)
    its_state.rollback()  # to the page that it shared
    assert torch.equal(copied.read(0)[2], own[:, [0, 1, 4, 5, 6, 7, 8]])
    audit(copied)


@pytest.mark.parametrize("way", ["pickle", "file"])
def test_a_prefix_is_stored_without_the_queries_of_other_tokens(way, tmp_path):
    cache, queries = make(), torch.randn(12, 2, 8)
    evictor = CacheEvictor(cache, Eviction.preset("rkv"))

    def compute(ubatch):
        with evictor.watch(ubatch):
            for layer in (0, 1):
                ubatch.attend(layer, queries, *torch.ones(2, 12, 2, 8))

    cache.decode(Batch([0] * 6 + [1] * 6), compute)
    cache.seq_cp(0, 2, 0, 5)
    cache.seq_rm(2, 4)
    cache.seq_keep(2)
    cache.save(2, tmp_path / "state")
    data = pickle.dumps(cache) if way == "pickle" else (tmp_path / "state").read_bytes()
    assert [x[0].numpy().tobytes() in data for x in queries] == [True] * 4 + [False] * 8


@pytest.mark.parametrize("way", ["pickle", "deepcopy"])
def test_an_open_micro_batch_is_copied_unless_it_is_about_to_evict(way):
    cache, data = make(), torch.randn(9, 2, 8)
    state = cache.init_batch(Batch([0] * 9))
    state.apply()
    other, its_state = COPIES[way]((cache, state))
    its_state.rollback()
    assert (other.seq_pos_max(0), cache.seq_pos_max(0)) == (-1, 8)
    eviction = Eviction.preset("h2o", 4, granularity="per_token", start_tokens=1, recent_tokens=1)
    with CacheEvictor(cache, eviction).watch(state.ubatch):
        for layer in (0, 1):
            state.ubatch.attend(layer, data, data, data)
    with pytest.raises(UnsupportedError, match="eviction is pending"):
        COPIES[way](cache)
    state.next()
    assert len(COPIES[way](cache).read(0, 1)[0]) == 4
