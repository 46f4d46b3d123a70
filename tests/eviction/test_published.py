"""The published presets against kvpress's recorded choices. See data/README.md."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction import (
    CacheEvictor,
    Eviction,
    Evictor,
    ExpectedAttention,
    Policy,
    PyramidKV,
    Traits,
    choose_survivors,
)
from flagops.kv import Batch, KVCache, Rope

NAMES = ["keydiff", "knorm", "tova", "expected-attention", "pyramidkv"]
LAYERS, TOKENS = 3, 81
each = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def noted(device):
    return load_file(Path(__file__).with_name("data") / "kvpress.safetensors", str(device))


def preset(name, *budget, **changes):
    return Eviction.preset(name, *budget, **changes, window_size=4 if name == "pyramidkv" else None)


def theirs(noted, name, ratio):
    return [layer.nonzero()[:, 1].view(2, -1).tolist() for layer in noted[f"{name} {ratio}"]]


def in_a_cache(noted, eviction, chunk, rope=None):
    rope = rope or Rope(noted["inv_freq"])
    cache = KVCache(LAYERS, 2, 16, 8, rope=rope, device=noted["keys"].device)
    evictor = CacheEvictor(cache, eviction)

    def compute(ubatch):
        with evictor.watch(ubatch):
            for layer in range(LAYERS):
                parts = (noted[x][layer, :, ubatch.indices] for x in ("queries", "keys", "values"))
                ubatch.attend(layer, *(x.transpose(0, 1).contiguous() for x in parts))

    cache.decode(Batch([0] * TOKENS), compute, n_ubatch=chunk)
    kept = [evictor.kept_positions(0, layer).expand(2, -1) for layer in range(LAYERS)]
    for layer, own in enumerate(kept):
        for name, held in zip(("keys", "values"), cache.read(0, layer)[1:], strict=True):
            assert torch.equal(
                held.transpose(0, 1), noted[name][layer].take_along_dim(own[..., None], 1)
            )
    return [own.tolist() for own in kept]


@each
@pytest.mark.parametrize(("ratio", "chunk"), [(0.25, 81), (0.5, 40), (0.75, 3)])
def test_a_cache_keeps_what_kvpress_does(name, ratio, chunk, noted):
    assert in_a_cache(noted, preset(name, ratio=ratio), chunk) == theirs(noted, name, ratio)


@each
def test_an_evictor_keeps_what_kvpress_does(name, noted):
    for layer, wanted in enumerate(theirs(noted, name, 0.5)):
        place = {"layer": layer, "num_layers": LAYERS, "rope": Rope(noted["inv_freq"])}
        queries, keys, values = (noted[x][layer] for x in ("queries", "keys", "values"))
        keep = Evictor(preset(name, ratio=0.5), **place).step(queries, keys, values=values)
        assert keep.expand(2, -1).tolist() == wanted


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_foreign_cache_keeps_what_kvpress_does(name, noted, device):
    pages = noted["keys"].transpose(1, 2).reshape(-1, 1, 2, 16)
    table = torch.arange(len(pages), device=device).view(LAYERS, TOKENS)
    queries = noted["queries"].transpose(1, 2)
    kept = choose_survivors(preset(name, ratio=0.5), queries, pages, table, table % TOKENS)
    assert [layer.expand(2, -1).tolist() for layer in kept] == theirs(noted, name, 0.5)


def test_expected_attention_with_interleaved_and_partial_rotation(noted):
    """Neither another order of a head's channels nor more that are empty can change a choice."""
    order = torch.arange(16).view(2, 8).T.flatten()
    interleaved = noted | {x: noted[x][..., order] for x in ("queries", "keys")}
    eviction = preset("expected-attention", ratio=0.5)
    wanted = theirs(noted, "expected-attention", 0.5)
    assert in_a_cache(interleaved, eviction, 81, Rope(noted["inv_freq"], False)) == wanted
    queries, keys, values = (
        torch.nn.functional.pad(noted[x][0], (0, 16)) for x in ("queries", "keys", "values")
    )
    evictor = Evictor(eviction, 0.25, rope=Rope(noted["inv_freq"]))
    assert evictor.step(queries, keys, values=values).tolist() == wanted[0]


def test_values_come_with_each_layers_own_fp8_scale(device):
    seen = {}

    class Noting(Policy):
        traits = Traits(window=0)

        def scores(self, tokens):
            seen.update(zip(tokens.layers, tokens.values(), strict=True))
            return tokens.positions

    cache = KVCache(2, 2, 16, 4, dtype=torch.float8_e4m3fn, device=device, v_scale=[0.5, 2.0])
    evictor = CacheEvictor(cache, Eviction(Noting(), budget=9))
    values = torch.arange(20 * 2 * 16.0, device=device).view(20, 2, 16) % 7  # exact in fp8

    def compute(ubatch):
        with evictor.watch(ubatch):
            for layer in (0, 1):
                ubatch.attend(layer, values.repeat(1, 2, 1), -values, values)

    cache.decode(Batch([0] * 20), compute)
    assert all(torch.equal(seen[layer], values.transpose(0, 1)) for layer in (0, 1))


def test_what_a_preset_lacks_is_named(noted):
    eviction = preset("expected-attention", 9)
    queries, keys = noted["queries"][0], noted["keys"][0]
    evictor = Evictor(eviction, rope=Rope(noted["inv_freq"]))
    with pytest.raises(UnsupportedError, match=r"pass values to Evictor\.step"):
        evictor.step(queries, keys)
    with pytest.raises(ArgumentError, match=r"step: values: expected a tensor \(2, 81, 16\)"):
        evictor.step(queries, keys, values=queries)
    with pytest.raises(ArgumentError, match="Evictor: rope: expected the model's Rope"):
        Evictor(eviction)
    with pytest.raises(ArgumentError, match="the KVCache's rope: expected the model's Rope"):
        CacheEvictor(KVCache(2, 2, 16, 4), eviction)
    with pytest.raises(UnsupportedError, match="one fixed rotation to undo, got 'mrope'"):
        in_a_cache(noted, eviction, 81, Rope(noted["inv_freq"], unshiftable="mrope"))
    with pytest.raises(UnsupportedError, match="ExpectedAttention observes every query"):
        choose_survivors(eviction, *[None] * 4)
    with pytest.raises(ArgumentError, match="keep: expected a count, since the budget differs"):
        choose_survivors(preset("pyramidkv"), *[None] * 4)
    with pytest.raises(ArgumentError, match="PyramidKV: beta: expected at least 1"):
        PyramidKV(beta=0.5)
    with pytest.raises(ArgumentError, match="ExpectedAttention: horizon"):
        ExpectedAttention(horizon=0)
