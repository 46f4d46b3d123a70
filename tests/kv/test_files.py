"""Saving and loading a sequence."""

import binascii
import json
import os
import time
from pathlib import Path

import pytest
import safetensors
import torch
from kv_model import audit, books, encoded, fill, make
from safetensors.torch import load_file, save_file

from flagops.errors import FileFormatError
from flagops.kv import CacheFullError, KVCache, Rope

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
        ({}, {"version": "4"}, "version up to 3"),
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
    monkeypatch.setattr("flagops.kv.files.sequence.save_file", fail)
    with pytest.raises(OSError, match="no space"):
        cache.save(0, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_the_checksum_is_as_documented(tmp_path):
    cache, path = make(), tmp_path / "state"
    fill(cache, 0, 5)
    cache.save(0, path)
    with safetensors.safe_open(path, "pt") as opened:
        header = opened.metadata()
    content = header["layout"].encode()
    for name, x in sorted(load_file(path).items()):
        array = x.numpy()
        content += f"{name} {array.dtype} {list(array.shape)}".encode() + array.tobytes()
    assert (header["version"], int(header["crc32"], 16)) == ("1", binascii.crc32(content))


def test_a_flipped_bit_anywhere_is_refused_or_harmless(tmp_path):
    cache, path = make(layers=1), tmp_path / "state"
    fill(cache, 0, 2)
    cache._store.ledger(0).view(0).notes["note"] = torch.ones(2)
    cache.save(0, path)
    whole, wanted, before = path.read_bytes(), cache.read(0), books(cache)
    header, loaded = 8 + int.from_bytes(whole[:8], "little"), []
    for at in range(len(whole)):
        for bit in {0, at % 8}:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            try:
                cache.load(0, path)
                loaded.append(at)
                before = books(cache)
            except FileFormatError as error:
                assert "state" in str(error) and books(cache) == before
            assert all(map(torch.equal, cache.read(0), wanted))
    # Only the checksum's own name can change unnoticed.
    assert all(at < header and b"crc32" not in whole[:at] + whole[at + 1 :] for at in loaded)


def framed(header):
    return len(header).to_bytes(8, "little") + header


def described(size=0, name="0.keys", **changes):
    """VERSION_1's metadata, and one tensor of `size` bytes."""
    with safetensors.safe_open(VERSION_1, "pt") as opened:
        header = {"__metadata__": opened.metadata() | changes}
    header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    return framed(json.dumps(header).encode()), size


HUGE = 8 << 30
BAD_FILES = {  # the start, the zeros after it, and the message
    "zeros": (lambda: (b"", HUGE), "not a state file"),
    "weights": (lambda: described(HUGE, format="pt"), "KVCache.save"),
    "another model": (lambda: described(HUGE, layout='{"num_layers": 80}'), "num_layers"),
    "too many tokens": (lambda: described(HUGE), "the KV cache is full"),
    "a huge note": (lambda: described(HUGE, "0.notes.x"), "bytes of tensors"),
    "a long tail": (lambda: (VERSION_1.read_bytes(), HUGE), "expected 2,560 bytes"),
    "a huge header": (lambda: ((90 << 20).to_bytes(8, "little"), 90 << 20), "header of at most"),
    "a deep header": (lambda: (framed(b'{"]":' * 30_000), 0), "nested too deeply"),
    "a deep layout": (lambda: described(layout="[" * 100_000), "nested too deeply"),
    "many lists": (lambda: (framed(b"[" + b"[]," * 2_000_000), 0), "quotes and brackets"),
    "many values": (lambda: (framed(b"[" + b"0," * 4_000_000), 0), "not a state file"),
    "a long name": (lambda: described(name="x" * 10**6), "layer 0: positions"),
    "a long number": (lambda: described(layout="1" * 10**6), "not a state file"),
    "a long value": (lambda: described(layout=json.dumps({"num_layers": "x" * 10**6})), "layers"),
    "a long version": (lambda: described(version="9" * 10**6), "version"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_file_past_the_limits_is_refused_quickly_and_briefly(kind, tmp_path):
    (content, message), cache, path = BAD_FILES[kind], make(), tmp_path / "state"
    start, zeros = content()
    path.write_bytes(start)
    os.truncate(path, len(start) + zeros)
    began = time.thread_time()
    with pytest.raises((FileFormatError, CacheFullError), match=message) as refusal:
        cache.load(0, path)
    assert time.thread_time() - began < 1 and len(str(refusal.value)) < 2000
    assert cache.bytes_in_use == 0


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileFormatError, match="regular file"):
        make().load(0, tmp_path / "pipe")


def test_a_cache_of_many_wide_layers_is_within_the_limits(tmp_path):
    cache = KVCache(500, 1, 512, 1, 1, rope=Rope.from_base(10000, 512))
    cache.append(0, *torch.ones(2, 500, 1, 1, 512))
    cache.save(0, tmp_path / "state")
    cache.load(0, tmp_path / "state")
    assert cache.read(0)[1].all()
