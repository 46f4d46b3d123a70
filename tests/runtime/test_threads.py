"""What threads keep, how little stack they may have, and builds that fail for a while."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from lowered import run

import flagops
from flagops.errors import KernelError, UnsupportedError
from flagops.lowering import build
from flagops.runtime import hardware, runner
from flagops.runtime.cpu import program
from flagops.runtime.plan import Launch
from flagops.runtime.schema import Schema


def test_a_thread_gives_its_scratch_back():
    logits, ids, zero = torch.randn(1, 2**21), torch.arange(0, 2**21, 64)[None], torch.zeros(1)

    def resident_after(threads):
        for _ in range(threads):
            with ThreadPoolExecutor(1) as pool:
                call = flagops.ops.apply_penalties, logits, ids, ids, zero, zero, zero + 1
                pool.submit(*call).result()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = resident_after(5)
    assert resident_after(60) - before < 100 << 20  # each thread touches 8 MiB


@triton.jit
def _sums(x_ptr, SIZE: tl.constexpr):
    at = x_ptr + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(at, tl.cumsum(tl.load(at), 0))


@pytest.mark.parametrize("size", [16, 2**20])
def test_tiles_may_be_larger_than_the_threads_stack(size):
    x = torch.ones(2, size, dtype=torch.int64)
    run(_sums, (2,), x.clone(), size)  # Triton's front end needs more stack than this thread has
    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run, _sums, (2,), x, size, work=x.numel()).result()
    finally:
        threading.stack_size(usual)
    assert torch.equal(x, torch.arange(1, size + 1).expand(2, -1))


def failing_compiler(monkeypatch, folder):
    script = folder / "cc"
    script.write_bytes(b"#!/bin/sh\necho 'Ger\xe4t voll' >&2; exit 1\n")
    script.chmod(0o755)
    monkeypatch.setattr(build, "_command", lambda: (str(script),))


def no_folder(monkeypatch, folder):
    (folder / "file").touch()
    monkeypatch.setattr(build, "cache_directory", lambda: folder / "file" / "cache")


@pytest.mark.parametrize(
    ("size", "fault", "message"),
    [(2, failing_compiler, "Ger.t voll"), (4, no_folder, "cannot write sums")],
)
def test_a_failed_build_is_a_refusal_and_is_tried_again(
    size, fault, message, monkeypatch, tmp_path
):
    x = torch.ones(8)
    run(_sums, (1,), x.clone(), 8)
    monkeypatch.setattr(build, "cache_directory", lambda: tmp_path)
    with monkeypatch.context() as broken, pytest.raises(UnsupportedError, match=message):
        fault(broken, tmp_path)
        run(_sums, (1,), x, size)
    run(_sums, (1,), x, size)
    assert x[size - 1] == size


@triton.jit
def _add_then_check(x_ptr):
    total = tl.load(x_ptr) + 1
    tl.store(x_ptr, total)
    tl.device_assert(total < 4, "too large")


def adding():
    def launcher(target, x):
        yield Launch(_add_then_check, (1,), x=x)

    return runner.Runner("add", Schema("add", "(Tensor(a!) x) -> ()"), lambda: launcher)


def test_a_replay_that_fails_after_a_write_is_not_repeated():
    op, x = adding(), torch.zeros(1)
    with pytest.raises(KernelError, match="too large"):
        for _ in range(4):
            op.call(x)
    assert x.item() == 4


def test_preparing_builds_and_runs_nothing():
    op, x, before = adding(), torch.zeros(1, dtype=torch.int16), program.compiled_kernels()
    with runner.preparing():
        op.call(x)
    assert (x.item(), op.calls, program.compiled_kernels()) == (0, 0, before + 1)
    op.call(x)
    assert (x.item(), op.calls, program.compiled_kernels()) == (1, 1, before + 1)


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_threads_fit_the_affinity_and_the_quota(files, count, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    hardware.fit_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    hardware.fit_threads()
    assert chosen == [count]
