"""Saving and loading a sequence."""

import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch
from kv_model import audit, books, encoded, fill, make
from safetensors.torch import load_file, save_file

from flagops.kv import CacheFullError, Rope

VERSION_1 = Path(__file__).parents[1] / "data" / "state-v1.safetensors"


def test_version_1_still_opens():
    cache = make(block_size=3)
    cache.load(5, VERSION_1)
    positions, keys, values = cache.read(5)
    assert positions.tolist() == [0, 1, 1, 2, 2]
    assert torch.equal(values, torch.arange(192.0).view(2, 6, 2, 8)[:, [0, 2, 3, 4, 5]] / 192)
    torch.testing.assert_close(keys, encoded(values, positions))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("count", [0, 14])
def test_round_trip_into_scattered_pages_and_over_itself(dtype, count, tmp_path):
    source, cache = make(dtype=dtype), make(6, dtype=dtype)
    fill(source, 0, count)
    source.seq_add(0, 5, -1, 9)
    source.save(0, tmp_path / "state")
    for seq in range(6):
        fill(cache, seq, 4)
    for seq in (0, 2, 5):
        cache.seq_rm(seq)
    cache.seq_add(3, 0, -1, 2)
    cache.load(3, tmp_path / "state")
    assert all(map(torch.equal, cache.read(3), source.read(0)))
    audit(cache)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": 3}, ValueError, "num_layers: expected 3, as in this cache, got 2"),
        ({"dtype": torch.bfloat16}, ValueError, "dtype"),
        ({"window": 8}, ValueError, "window"),
        ({"rope": Rope.from_base(500, 8)}, ValueError, "inv_freq"),
        ({"rope": None}, ValueError, "rope"),
        ({"num_blocks": 1}, CacheFullError, "load: the KV cache is full"),
    ],
)
def test_a_file_that_does_not_suit_the_cache_changes_nothing(options, error, message):
    cache = make(**options)
    fill(cache, 0, 3)
    before, contents = books(cache), cache.read(0)
    with pytest.raises(error, match=message):
        cache.load(0, VERSION_1)
    assert books(cache) == before and all(map(torch.equal, cache.read(0), contents))


def test_damaged_files(tmp_path):
    cache, path, whole = make(), tmp_path / "state", VERSION_1.read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="state: truncated"):
            cache.load(0, path)
    with safetensors.safe_open(VERSION_1, "pt") as opened:
        header = opened.metadata()
    for tensors, changes, message in [
        ({}, {"version": "2"}, "version up to 1"),
        ({}, {"format": "pt"}, "KVCache.save"),
        ({"1.keys": torch.zeros(4, 2, 8)}, {}, "layer 1: keys"),
        ({"0.positions": torch.full((5,), -2)}, {}, "layer 0: positions"),
    ]:
        save_file(load_file(VERSION_1) | tensors, path, header | changes)
        with pytest.raises(ValueError, match=message):
            cache.load(0, path)
    assert cache.bytes_in_use == 0


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    cache, path = make(), tmp_path / "state"
    fill(cache, 0, 3)
    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors, "serialize_file", fail)
    with pytest.raises(OSError, match="no space"):
        cache.save(0, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_numpy_is_not_needed(tmp_path):
    script = """if True:
        import sys
        sys.modules["numpy"] = None
        import torch, flagops.kv
        cache = flagops.kv.KVCache(2, 2, 8, 16, 4)
        cache.append(0, *torch.randn(2, 2, 5, 2, 8))
        cache.save(0, sys.argv[1])
        cache.load(1, sys.argv[1])
        assert torch.equal(cache.read(0)[1], cache.read(1)[1])
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "state"], check=True, timeout=120)
