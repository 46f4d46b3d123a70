"""A `PagedCache` as a file or a pickle."""

import json
import os
import pickle
import stat
import struct
import time
import zipfile
from pathlib import Path

import pytest
import torch
from tiny_models import tiny

from flagops import hf
from flagops.errors import FileFormatError

VERSION_1 = Path(__file__).parents[1] / "data" / "paged-plain-v1.kv"


@pytest.fixture
def cache():
    model = tiny("llama", num_hidden_layers=1)
    hf.enable(model)
    cache = hf.PagedCache(model)
    cache.load(VERSION_1)
    return cache


def test_a_pickled_cache_goes_on_like_the_stock_model():
    model = tiny("llama")
    ids = torch.randint(3, 50, (1, 290), generator=torch.Generator().manual_seed(0))
    wanted = model(ids).logits[:, 280:]
    hf.enable(model)
    cache = hf.PagedCache(model)
    model(ids[:, :40], past_key_values=cache)
    cache, blocks = pickle.loads(pickle.dumps(cache)), cache.kv.num_blocks
    model(ids[:, 40:200], past_key_values=cache)
    model(ids[:, 200:280], past_key_values=cache)
    got = model(ids[:, 280:], past_key_values=cache).logits
    assert cache.kv.num_blocks > blocks
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_both_saves_follow_the_umask_or_the_file_that_they_replace(cache, umask, tmp_path):
    earlier = os.umask(umask)
    try:
        for name, save in (("rows", cache.save), ("seq", lambda path: cache.kv.save(0, path))):
            save(path := tmp_path / name)
            assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~umask
            path.chmod(0o640)
            save(path)
            assert stat.S_IMODE(path.stat().st_mode) == 0o640
    finally:
        os.umask(earlier)


def rewrite(path, changes, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w", method, 1) as new:
        for name, content in ({x: old.read(x) for x in old.namelist()} | changes).items():
            new.writestr(name, content)


def manifest(path, **changes):
    with zipfile.ZipFile(VERSION_1) as old:
        rewrite(path, {"rows.json": json.dumps(json.loads(old.read("rows.json")) | changes)})


def zeros(path, size=8 << 30):
    path.touch()
    os.truncate(path, size)


def huge_directory(path):
    zeros(path, size := 3 << 30)
    with path.open("ab") as stream:
        stream.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 9, 9, size, 0, 0))


def huge_row(path):
    """A sparse zip, whose first row claims 3 GiB."""
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w") as new:
        for name in ("rows.json", "1.safetensors", "0.safetensors"):
            new.writestr(name, old.read(name))
        new.filelist[-1].file_size = new.filelist[-1].compress_size = 3 << 30
        new.start_dir += 3 << 30


def bomb(path):
    rewrite(path, {"0.safetensors": bytes(40 << 20)}, zipfile.ZIP_DEFLATED)


ROW = {"seen": 13, "padding": [], "floor": 0}
BAD_FILES = {
    "zeros": (zeros, "not a zip"),
    "a pipe": (os.mkfifo, "regular file"),
    "a huge directory": (huge_directory, "directory of at most"),
    "a huge row": (huge_row, "got 3,221,225,472"),
    "a bomb": (bomb, "unpack to at most"),
    "bzip2": (lambda p: rewrite(p, {}, zipfile.ZIP_BZIP2), "stored or deflated"),
    "a huge manifest": (lambda p: rewrite(p, {"rows.json": b" " * (17 << 20)}), "manifest of at"),
    "a deep manifest": (lambda p: rewrite(p, {"rows.json": b"[" * 100_000}), "nested too deeply"),
    "a manifest of lists": (lambda p: manifest(p, rows=[[]] * 10**6), "quotes and brackets"),
    "no version": (lambda p: rewrite(p, {"rows.json": b"{}"}), "version"),
    "many rows": (lambda p: manifest(p, rows=[ROW] * 10_001), "at most 10,000 rows"),
    "missing rows": (lambda p: manifest(p, rows=[ROW] * 10_000), "2.safetensors"),
    "much padding": (lambda p: manifest(p, rows=[ROW | {"padding": [0] * 2_000_000}]), "add up"),
    "a long grouping": (lambda p: manifest(p, grouping=[0] * 10**6), "Self-Extend"),
    "a long name": (lambda p: manifest(p, **{"x" * 10**7: 0}), "unknown key"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_file_past_the_limits_is_refused_quickly_and_briefly(cache, kind, tmp_path):
    (write, message), path, before = BAD_FILES[kind], tmp_path / "chat.kv", cache.kv.read(0)
    write(path)
    began = time.thread_time()
    with pytest.raises(FileFormatError, match=rf"chat\.kv.*{message}") as refusal:
        cache.load(path)
    assert time.thread_time() - began < 1 and len(str(refusal.value)) < 2000
    assert all(map(torch.equal, cache.kv.read(0), before)) and cache.get_seq_length() == 13


def test_a_file_that_a_zip_tool_has_compressed_still_loads(cache, tmp_path):
    before = cache.kv.read(1)
    rewrite(tmp_path / "chat.kv", {}, zipfile.ZIP_DEFLATED)
    cache.reset()
    cache.load(tmp_path / "chat.kv")
    assert all(map(torch.equal, cache.kv.read(1), before))


def test_a_row_of_another_model_is_refused_before_it_is_unpacked(monkeypatch):
    model = tiny("llama", num_hidden_layers=2)
    hf.enable(model)
    monkeypatch.delattr("shutil.copyfileobj")
    with pytest.raises(FileFormatError, match="num_layers: expected 2"):
        hf.PagedCache(model).load(VERSION_1)
