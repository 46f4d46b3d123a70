"""The compile cache and the choice of compiler, in fresh processes."""

import ctypes
import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flagops.lowering import build

PENALISE = """
import torch, flagops
logits, seen = torch.full((2, 100), 8.0), torch.ones(2, 100, dtype=torch.bool)
flagops.ops.apply_repetition_penalties(logits, seen, seen, torch.full((2,), 2.0))
assert (logits == 4).all()
"""
# The children of one process race without paying for eight imports of torch.
RACE = f"""
import os, flagops, flagops.kernels.sampling.penalties
children = []
for _ in range(8):
    children.append(os.fork())
    if not children[-1]:
        exec({PENALISE!r})
        os._exit(0)
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
"""


def python(*arguments, **environment):
    base = {k: v for k, v in os.environ.items() if k not in ("FLAGOPS_CACHE_DIR", "XDG_CACHE_HOME")}
    environment = base | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def succeeds(done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_racing_processes_share_an_empty_cache_and_mend_a_truncated_one(tmp_path):
    succeeds(python("-c", RACE, FLAGOPS_CACHE_DIR=tmp_path))
    sizes = {library: library.stat().st_size for library in tmp_path.glob("*.so")}
    assert len(sizes) == 2  # the driver and the kernel
    for library, size in sizes.items():
        os.truncate(library, size // 2)
    succeeds(python("-c", RACE, FLAGOPS_CACHE_DIR=tmp_path))
    assert {library: library.stat().st_size for library in sizes} == sizes
    assert not list(tmp_path.glob(".*"))


def test_a_home_that_cannot_be_written(tmp_path):
    home = tmp_path / "home"
    home.touch()  # permissions would not stop root, and a file in the folder's place does
    succeeds(python("-c", PENALISE, HOME=home, TMPDIR=tmp_path))
    assert not list(tmp_path.glob("flagops-*"))


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Builds a library in the cache at `tmp_path`, and returns its path."""
    monkeypatch.setenv("FLAGOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build, "cache_directory", build.cache_directory.__wrapped__)
    monkeypatch.setattr(build, "prune", build.prune.__wrapped__)
    return lambda name, value=1: build.library_path(name, "", lambda: f"int value = {value};")


def value_in(library):
    return ctypes.c_int.in_dll(build.load(library), "value").value


def test_what_another_user_could_have_written_is_not_loaded(cached, tmp_path):
    first = cached("shared", 1)
    first.chmod(0o777)
    assert value_in(cached("shared", 2)) == 2
    tmp_path.chmod(0o777)
    own = cached("shared", 3)
    assert own.parent.parent == tmp_path and value_in(own) == 3
    assert cached("shared", 4) == own and "3" in own.with_suffix(".c").read_text()
    own.parent.chmod(0o777)
    assert not cached("shared").is_relative_to(tmp_path)


def test_a_full_cache_drops_the_least_used_of_its_own_files(cached, tmp_path, monkeypatch):
    (tmp_path / "mine.so").touch()
    for age, path in enumerate((cached("idle"), cached("used"), tmp_path / "mine.so")):
        os.utime(path, (9 - age, 9 - age))
    monkeypatch.setattr(build, "_KEPT_BYTES", 1.5 * cached("used").stat().st_size)
    cached("new")
    names = sorted(path.name.split("-")[0] for path in tmp_path.iterdir())
    assert names == ["mine.so", "new", "new", "used", "used"]


def test_other_cpu_features_get_other_entries(tmp_path):
    succeeds(python("-c", PENALISE, FLAGOPS_CACHE_DIR=tmp_path))
    succeeds(python("-c", PENALISE, FLAGOPS_CACHE_DIR=tmp_path, FLAGOPS_CFLAGS=""))
    assert len(list(tmp_path.glob("apply_repetition_penalties*.so"))) == 2


def test_the_current_folder_as_the_cache_and_a_blank_compiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeeds(python("-c", PENALISE, FLAGOPS_CACHE_DIR=".", CC=" "))
    assert len(list(tmp_path.glob("*.so"))) == 2


@pytest.mark.parametrize(
    ("compiler", "message"),
    [("/absent/cc", "CPU kernels need a C compiler"), ("cc 'x", "cannot read CC=cc 'x")],
)
def test_a_direct_call_without_a_compiler_says_so(compiler, message):
    assert f"apply_repetition_penalties: {message}" in python("-c", PENALISE, CC=compiler).stderr


def narrower_targets():
    """The host's own vectors are what every other test runs."""
    has_avx512 = platform.machine() == "x86_64" and "avx512bw" in Path("/proc/cpuinfo").read_text()
    return ["", *["-march=haswell"] * has_avx512]


@pytest.mark.parametrize("flags", narrower_targets())
def test_the_lowering_on_narrower_vectors(flags):
    names = ("arithmetic", "maths", "memory", "tiles", "weave")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    succeeds(python("-m", "pytest", "-qx", *files, FLAGOPS_CFLAGS=flags))


@pytest.mark.parametrize("file", ["schedule.py", "emit/memory.py", "c/vector.h"])
def test_editing_the_lowering_changes_the_key(file, tmp_path):
    copy = shutil.copytree(Path(build.__file__).parents[1], tmp_path / "flagops")
    namespace = runpy.run_path(copy / "lowering/build.py")

    def library():
        namespace["toolchain_digest"].cache_clear()
        return namespace["library_path"]("edited", "", lambda: "int x;")

    before = library()
    assert library() == before
    with (copy / "lowering" / file).open("a") as stream:
        stream.write("\n")
    assert library() != before
