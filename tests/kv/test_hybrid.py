"""Layers that differ: in their heads, in whose pages they read, and in recurrent states."""

import copy
import gc
import pickle

import pytest
import safetensors
import torch
from kv_model import HEADS, ROPE, SIZE, advance, attention, audit, books, digest, encoded, make
from safetensors.torch import load_file, save_file

from flagops.errors import ArgumentError, FileFormatError, UnsupportedError
from flagops.eviction import CacheEvictor, Eviction
from flagops.kv import Batch, CacheFullError, SelfExtend, Status, context_shift, reuse_chunks
from flagops.kv.layers import Layers, fork
from flagops.kv.pinned import Pinned, form_of

STATE = {"sum": ((2, 3), torch.int64)}
H2O = Eviction.preset("h2o", 7, granularity="per_token", start_tokens=1, recent_tokens=2)


def hybrid(heads=(None, HEADS), **options):
    return make(**{"heads": heads, "states": [STATE, None], **options})


def computing(cache, tokens):
    def compute(ubatch):
        with ubatch.state(0, "sum") as state:
            advance(state, [tokens[i] for i in ubatch.indices])
        for layer in cache._store.layout.heads:
            ubatch.attend(layer, *torch.randn(3, len(ubatch), HEADS, SIZE))

    return compute


def feed(cache, seq, tokens, **options):
    cache.decode(Batch([seq] * len(tokens)), computing(cache, tokens), **options)


def holds(cache, seq, tokens):
    return (cache.read_state(seq, 0)["sum"] == digest(tokens, torch.int64)).all()


CHANGES = {
    "the end": lambda x: x.seq_rm(0, 5),
    "the start of all": lambda x: x.seq_rm(-1, 0, 4),
    "a part": lambda x: x.seq_cp(0, 2, 0, 3),
    "a merge": lambda x: x.seq_cp(0, 1),
    "a shift of a part": lambda x: x.seq_add(0, 3, -1, 2),
    "a shift below zero": lambda x: x.seq_add(0, -1, -1, -1),
    "a division": lambda x: x.seq_div(0, -1, -1, 2),
    "context_shift": lambda x: context_shift(x, 0, 1),
    "SelfExtend": lambda x: SelfExtend(2, 4).apply(x, 0),
    "owners": lambda x: x.decode(Batch([0, (2,), 1, 1, 1, (0, 1)]), computing(x, [1] * 6), 1),
    "append": lambda x: x.append(0, *torch.zeros(2, 2, 1, HEADS, SIZE)),
}


@pytest.mark.parametrize("heads", [(None, HEADS), HEADS, None])
def test_what_a_state_cannot_follow_changes_nothing(heads):
    cache = hybrid(heads)
    feed(cache, 0, range(1, 7))
    feed(cache, 1, range(7, 11))
    before = books(cache)
    for name, change in CHANGES.items():
        with pytest.raises(UnsupportedError, match="state"):
            change(cache)
        assert books(cache) == before, name
    for position in (5, 7):
        with pytest.raises(ArgumentError, match="continue at 6"):
            cache.decode(Batch([0], [position]), computing(cache, [1]))
    assert holds(cache, 0, range(1, 7)) and holds(cache, 1, range(7, 11))
    assert (cache.seq_pos_min(0), cache.seq_pos_max(0)) == (5, 5)


def test_forks_share_a_state_until_one_goes_on():
    cache = hybrid(None, num_states=3)
    feed(cache, 0, [1, 2])
    for seq in range(1, 9):
        cache.seq_cp(0, seq)
    assert (cache.bytes_in_use, cache.free_states) == (48, 2)
    feed(cache, 1, [3])
    feed(cache, 2, [4])
    with pytest.raises(CacheFullError, match="raise num_states"):
        feed(cache, 3, [5])
    assert cache.init_batch(Batch([3])).status == Status.FAILED_PREPARE
    assert holds(cache, 1, [1, 2, 3]) and holds(cache, 2, [1, 2, 4]) and holds(cache, 3, [1, 2])
    cache.seq_keep(1)
    cache.decode(Batch([1, 5, 1, 5]), computing(cache, [6, 7, 8, 9]))  # halved, for want of states
    assert holds(cache, 1, [1, 2, 3, 6, 8]) and holds(cache, 5, [7, 9])
    cache.clear(data=True)
    assert not cache._store.storage.states[0, "sum"][:-1].any()


def test_a_fork_of_the_cache_gives_its_states_back():
    cache = hybrid(num_states=3)
    feed(cache, 0, [1, 2])
    other = fork(cache)
    feed(other, 0, [3])
    Layers(cache).grow(2, states=True)
    assert holds(cache, 0, [1, 2]) and holds(other, 0, [1, 2, 3]) and cache.free_states == 3
    del other
    gc.collect()
    assert cache.free_states == 4
    audit(cache)


def test_a_state_that_was_not_written_is_never_handed_out(tmp_path):
    cache = hybrid(num_states=3)
    feed(cache, 0, [1, 2])
    feed(cache, 1, [77])
    cache.seq_rm(1)
    state = cache.init_batch(Batch([0]))
    state.apply()
    state.ubatch.attend(1, *torch.randn(3, 1, HEADS, SIZE))
    with pytest.raises(ZeroDivisionError), state.ubatch.state(0, "sum"):
        raise ZeroDivisionError
    with pytest.raises(ArgumentError, match=r"none for \[\(0, 'sum'\)\]"):
        state.next()
    for call in (lambda: cache.read_state(0, 0), lambda: cache.save(0, tmp_path / "x")):
        with pytest.raises(RuntimeError, match="has not written"):
            call()
    for one in (pickle.loads(pickle.dumps(cache)), cache):
        assert one is cache or not one._store.storage.states[0, "sum"][2].any()
        one.seq_cp(0, 2)
        assert one.seq_pos_max(2) == 1 and holds(one, 2, [1, 2])
        audit(one)


def test_reserving_memory_touches_no_state():
    cache = hybrid(num_states=1)
    feed(cache, 0, [1, 2])
    ubatch = cache.init_full(4).ubatch
    with ubatch.state(0, "sum") as state:
        state.states[state.dst_indices.long()] = 9
    assert holds(cache, 0, [1, 2]) and not state.states[state.state_indices.long()].any()


def test_a_prompt_reuses_a_state_whole_or_not_at_all():
    cache = hybrid()
    feed(cache, 0, [1, 2, 3])
    assert reuse_chunks(cache, 0, [1, 2, 3], [1, 2, 3, 4], 1) == 3 and holds(cache, 0, [1, 2, 3])
    assert reuse_chunks(cache, 0, [1, 2, 3], [1, 2, 9, 4], 1) == 0 == cache.bytes_in_use


def test_a_pause_keeps_the_state_before_it_through_a_file(tmp_path):
    cache = hybrid()
    feed(cache, 0, [1, 2])
    with Layers(cache).windows_paused(True):
        feed(cache, 0, [3, 4])
    cache.save(0, tmp_path / "x")
    cache.load(1, tmp_path / "x")
    with pytest.raises(UnsupportedError, match="recurrent state"):
        cache.seq_rm(1, 3)
    cache.seq_rm(1, 2)
    feed(cache, 0, [5])
    assert holds(cache, 0, [1, 2, 3, 4, 5]) and holds(cache, 1, [1, 2])
    assert cache.free_states == cache.num_states - 2
    audit(cache)


@pytest.mark.parametrize("heads", [(None, HEADS), HEADS, None])
def test_files_with_states(heads, tmp_path):
    cache, other, path = hybrid(heads), hybrid(heads, block_size=8, num_states=2), tmp_path / "x"
    feed(cache, 0, [1, 2, 3])
    cache.save(0, path)
    other.load(4, path)
    with safetensors.safe_open(path, "pt") as opened:
        header = opened.metadata()
    assert header["version"] == "2"
    for unlike in (make(), hybrid(heads, states=[{"sum": ((3, 2), torch.int64)}, None])):
        with pytest.raises(FileFormatError, match="states"):
            unlike.load(0, path)
    del header["crc32"]
    tensors, before = load_file(path), books(other)
    edits = [{"states.0.sum": torch.zeros(1, 2, 3)}, {"states.positions": torch.tensor([3, 2])}]
    edits += [{"states.positions": torch.tensor([0, 5])}] if heads else []
    for edit in edits:
        save_file(tensors | edit, path, header)
        with pytest.raises(FileFormatError, match="states: "):
            other.load(4, path)
    assert books(other) == before and holds(other, 4, [1, 2, 3])
    cache.seq_rm(0)
    cache.save(0, path)
    other.load(4, path)
    assert other.bytes_in_use == 0 and holds(other, 4, [])


def test_pinned_tables_follow_each_step():
    cache, pinned, addresses = hybrid(), {}, set()
    for token in (1, 2, 3):
        state = cache.init_batch(Batch([0, 1]))
        state.apply()
        own = pinned.setdefault(form_of(cache, state.ubatch), Pinned(cache, state.ubatch))
        own.fill(cache, state.ubatch)
        with own.state(cache, 0, "sum") as tables:
            advance(tables, [token, 10 * token])
        own.attend(cache, 1, torch.randn(3, 2, HEADS, SIZE), 1.0)
        own.finish(state.ubatch, own.queries)
        state.next()
        addresses.add(tuple(x.data_ptr() for x in tables))
    assert len(addresses) == 1 and holds(cache, 0, [1, 2, 3]) and holds(cache, 1, [10, 20, 30])


def test_heads_differ_by_layer_and_layers_read_others(tmp_path):
    sizes, reads = [SIZE, 2 * SIZE, SIZE, None], [None, None, None, 1]
    cache = make(layers=4, size=sizes, reads=reads)
    raw = {layer: torch.randn(9, HEADS, size) for layer, size in enumerate(sizes[:3])}
    sinks = torch.tensor([0.5, 2.0])

    def compute(ubatch):
        at, end = ubatch.positions, ubatch.indices[-1] + 1
        with pytest.raises(ArgumentError, match="layer 1, which must attend before"):
            ubatch.attend(3, raw[1][at])
        for layer, x in raw.items():
            ubatch.attend(layer, x[at], encoded(x[at], at), x[at])
        query, keys = torch.randn_like(raw[1][at]), encoded(raw[1][:end], range(end))
        plain = ubatch.attend(3, query, scale=0.3)[-1]
        wanted = attention(query[-1], end - 1, keys, raw[1][:end], torch.arange(end), scale=0.3)
        torch.testing.assert_close(plain, wanted)
        logits = torch.einsum("hd,nhd->hn", query[-1], keys) * 0.3
        share = torch.sigmoid(logits.logsumexp(1) - sinks)[:, None]
        sunk = ubatch.attend(3, query, scale=0.3, sinks=sinks)[-1]
        torch.testing.assert_close(sunk, wanted * share)

    cache.decode(Batch([0] * 9), compute, n_ubatch=5)
    assert cache.bytes_in_use == 3 * 2 * 4 * HEADS * 4 * SIZE * 4
    cache.seq_cp(0, 1)
    context_shift(cache, 1, 1, 5)
    Layers(cache).grow(3)
    cache.defrag()
    cache.save(1, tmp_path / "x")
    cache.load(2, tmp_path / "x")
    cache = copy.deepcopy(cache)
    for layer, source in enumerate([0, 1, 2, 1]):
        _, keys, values = cache.read(2, layer)
        assert torch.equal(values, raw[source][[0, 6, 7, 8]])
        torch.testing.assert_close(keys, encoded(values, range(4), ROPE))
    with pytest.raises(ArgumentError, match="pass layer="):
        cache.read(2)
    audit(cache)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": None}, "heads in some layer, or states"),
        ({"reads": [1, None]}, "an earlier layer with pages"),
        ({"reads": [None, 0], "window": [4, None]}, "4 in layer 1, which reads layer 0"),
        ({"size": [SIZE, SIZE // 2]}, "at most 2 frequencies"),
        ({"states": {"a": (3, 4)}}, r"\(shape, dtype\)"),
        ({"states": {"a": ((0,), torch.float32)}}, "at least 1"),
        ({"states": STATE, "num_states": 0}, "num_states"),
    ],
)
def test_bad_layouts(options, message):
    with pytest.raises(ArgumentError, match=message):
        make(**options)


def test_eviction_passes_over_layers_without_pages():
    states = [STATE, None, STATE, None]
    caches = make(), make(layers=4, heads=[None, HEADS, None, HEADS], states=states)
    heads, found = torch.randn(2, 3, 20, HEADS, SIZE), []
    for cache, layers in zip(caches, ([0, 1], [1, 3]), strict=True):
        evictor = CacheEvictor(cache, H2O)

        def compute(ubatch, cache=cache, evictor=evictor, layers=layers):
            with evictor.watch(ubatch):
                for name in cache._store.layout.states:
                    with ubatch.state(*name) as state:
                        advance(state, ubatch.indices)
                for layer, own in zip(layers, heads, strict=True):
                    ubatch.attend(layer, *own[:, ubatch.indices])

        cache.decode(Batch([0] * 20), compute, n_ubatch=8)
        found.append([cache.read(0, layer) for layer in layers])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert len(found[0][0][0]) == 7 and holds(caches[1], 0, range(20))


def test_eviction_refuses_what_it_would_get_wrong():
    rerotating = Eviction.preset("snapkv", 64, rerotate=True)
    for cache, eviction, message in (
        (hybrid(), rerotating, "recurrent states"),
        (make(reads=[None, 0]), H2O, "layers share keys"),
        (make(), Eviction.preset("kvzip"), "only flagops.hf"),
        (make(), Eviction.preset("triattention"), "calibrates itself on a model"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            CacheEvictor(cache, eviction)


def test_layers_of_different_shapes_each_evict_as_they_would_alone():
    sizes, found = [SIZE, 2 * SIZE], []
    data = [torch.randn(3, 20, HEADS, size) for size in sizes]
    for layers in ([0, 1], [0], [1]):
        cache = make(layers=len(layers), size=[sizes[i] for i in layers])
        evictor = CacheEvictor(cache, H2O)

        def compute(ubatch, layers=layers, evictor=evictor):
            with evictor.watch(ubatch):
                for place, layer in enumerate(layers):
                    ubatch.attend(place, *data[layer])

        cache.decode(Batch([0] * 20), compute)
        found += [cache.read(0, place) for place in range(len(layers))]
    torch.testing.assert_close(found[:2], found[2:], rtol=0, atol=0)
    assert len(found[0][0]) == 7
