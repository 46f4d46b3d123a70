"""`kernel[grid](...)` on CPU tensors, and nothing at all unless it is asked for."""

import gc
import inspect
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import flagops
from flagops.errors import ArgumentError, KernelError, UnsupportedError


@triton.jit
def _scale(out, x, shift, count, factor=3.0, negate=False, BLOCK: tl.constexpr = 32):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + i, i < count) * factor
    if shift is not None:
        y += tl.load(shift)
    tl.store(out + i, -y if negate else y, i < count)


def grid(meta):
    return (triton.cdiv(meta["count"], meta["BLOCK"]),)


@pytest.mark.parametrize("count", [0, 1, 77, 100_000])
def test_defaults_keywords_and_a_callable_grid(on_cpu, count):
    x, out = torch.arange(float(count)), torch.zeros(count)
    _scale[grid](out, x, None, count, num_warps=16, num_stages=3, maxnreg=64, waves_per_eu=2)
    assert torch.equal(out, 3 * x)
    _scale[grid](out, x, torch.ones(1), count, negate=True, factor=0.5)
    assert torch.equal(out, -(x / 2 + 1))


@pytest.mark.parametrize(("tune", "tried"), [("", {8}), ("1", {8, 2048})])
def test_autotuning_and_heuristics(tune, tried, monkeypatch):
    monkeypatch.setenv("FLAGOPS_TRITON_TUNE", tune)
    blocks, x, out = set(), torch.arange(5000.0), torch.zeros(5000)
    kernel = triton.heuristics({"negate": lambda meta: meta["count"] > 9})(_scale)
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 2048)], ["count"])(kernel)
    with flagops.on_cpu():
        kernel[lambda meta: blocks.add(meta["BLOCK"]) or grid(meta)](out, x, None, 5000)
    assert torch.equal(out, -3 * x) and blocks == tried


@triton.jit
def _scalars(outs, large, unsigned: tl.uint64, wide: tl.float64, narrow: tl.bfloat16):
    tl.store(outs[0], large + (unsigned >> 62).to(tl.int64))
    tl.store(outs[1], wide + narrow.to(tl.float64))


def test_every_kind_of_scalar_and_a_tuple(on_cpu):
    whole, real = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.float64)
    _scalars[(1,)]((whole, real), -(2**40), 2**64 - 1, 0.1, 1.5)
    assert (whole.item(), real.item()) == (3 - 2**40, 0.1 + 1.5)


@triton.jit
def _tiles(source, out, rows, columns):
    at = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [16, 16])
    target.store(at, source.load(at) * 2)


def test_tensor_descriptors(on_cpu):
    x, out = torch.randn(21, 40), torch.zeros(21, 40)
    _tiles[2, 3](TensorDescriptor.from_tensor(x, [16, 16]), out, 21, 40)
    assert torch.equal(out, 2 * x)


def test_a_warm_up_runs_nothing_and_its_handle_launches(on_cpu):
    x, out = torch.ones(8), torch.zeros(8)
    handle = _scale.warmup(out, x, None, 8, grid=(1,))
    assert not out.any()
    handle[1, 1, 1](out, x, None, 8, 3.0, False, 32)
    assert (out == 3).all()


def test_a_tensor_that_is_not_host_memory_is_never_read(on_cpu):
    out = torch.zeros(8)
    with pytest.raises(ArgumentError, match=r"_scale: x: expected a tensor on the CPU.*meta"):
        _scale[grid](out, torch.ones(8, device="meta"), None, 8)
    with pytest.raises(UnsupportedError, match=r"_scale: x: .*transform"):
        _scale[grid](out, torch._to_functional_tensor(torch.ones(8)), None, 8)
    assert not out.any()


@triton.jit
def _unmasked(out, x, STORE: tl.constexpr, RACE: tl.constexpr):
    i = tl.arange(0, 16) + (0 if RACE else tl.program_id(0) * 16)
    values = tl.load(x + i, (i < 20) | (not STORE))
    tl.store(out + i, values, (i < 20) | STORE)


@pytest.mark.parametrize(
    ("store", "race", "line", "words"),
    [
        (False, False, 3, "tl.load is out of bounds"),
        (True, False, 4, "tl.store is out of bounds"),
        (True, True, 4, "tl.store writes an address that another program wrote"),
    ],
)
def test_the_checked_mode_names_the_line(store, race, line, words):
    memory, first = torch.zeros(64), inspect.getsourcelines(_unmasked.fn)[1]
    place = f"test_launch.py:{first + line}"
    with flagops.on_cpu(checked=True), pytest.raises(KernelError, match=f"{place}: {words}"):
        _unmasked[(2,)](memory[:20], torch.ones(20), store, race)
    assert not memory[20:].any()


@triton.jit
def _locked_sum(total, lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


def test_a_lock_is_no_race(on_cpu):
    total, lock = torch.zeros(2, 1, dtype=torch.int32)
    _locked_sum[(5000,)](total, lock)
    assert total.item() == sum(range(5000))


@triton.jit
def _relay(out, flags, values):
    """Each program waits for the one before it."""
    own, i = tl.program_id(0), tl.arange(0, 4)
    tl.atomic_poll(flags + own, 1)
    tl.atomic_store(
        values + own * 4 + 4 + i, tl.atomic_load(values + own * 4 + i, i < 3) + 1, i < 3
    )
    tl.atomic_store(flags + own + 1, tl.atomic_load(flags + own))
    tl.store(out + own * 4 + i, tl.atomic_poll(flags + own + i % 2, i // 2, timeout_ns=1000))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_atomic_loads_stores_and_polls(on_cpu, dtype):
    flags, values = torch.eye(9, dtype=torch.int32)[0], torch.zeros(9, 4, dtype=dtype)
    _relay[(8,)](found := torch.empty(8, 4, dtype=torch.bool), flags, values)
    assert values.tolist() == [[n, n, n, 0] for n in range(9)]
    assert found.tolist() == [[False, False, True, True]] * 8


@triton.jit
def _update(old, x, y):
    i = tl.arange(0, 4)
    new, chosen = tl.load(y + i), i < 3
    tl.store(old + i, tl.atomic_add(x + i, new, chosen), chosen)
    tl.atomic_max(x + 4 + i, new, chosen)
    tl.atomic_min(x + 8 + i, new, chosen)
    tl.atomic_xchg(x + 12 + i, new, chosen)
    tl.atomic_cas(x + 16 + i, tl.load(old + i), new)
    if new.dtype.is_int():
        tl.atomic_and(x + 20 + i, new, chosen)
        tl.atomic_or(x + 24 + i, new, chosen)
        tl.atomic_xor(x + 28 + i, new, chosen)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int64, torch.uint32], ids=str
)
def test_each_atomic_update(dtype):
    a, b = (torch.tensor(x).to(dtype) for x in ([5, -3, -6, 7], [-2, 4, -9, 1]))
    x, old = a.repeat(8, 1), torch.zeros(4, dtype=dtype)
    with flagops.on_cpu():
        _update[(1,)](old, x, b)
    a, b = a.long(), b.long()
    wanted = torch.stack([a + b, a.maximum(b), a.minimum(b), b, b, a & b, a | b, a ^ b])
    wanted[:, 3], count = a[3], 5 if dtype.is_floating_point else 8
    assert x[:count].tolist() == wanted[:count].to(dtype).tolist()
    assert old[:3].tolist() == a[:3].tolist()


@triton.jit
def _residue(out, x):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i) * tl.load(x + 64 + i) - tl.load(x + 128 + i))


def test_without_fusion_a_product_is_rounded():
    x, out = torch.randn(3, 64), torch.ones(64)
    x[2] = x[0] * x[1]
    with flagops.on_cpu():
        _residue[(1,)](torch.empty(64), x)  # its build must not be taken for the other
        _residue[(1,)](out, x, enable_fp_fusion=False)
    assert not out.any()


def test_launchers_can_divide_by_what_the_driver_reports():
    with flagops.on_cpu():
        device = triton.runtime.driver.active.utils.get_device_properties(None)
        built = _scale.warmup(torch.ones(8), torch.ones(8), None, 8, grid=(1,))
        built._init_handles()
    registers = built.n_regs * device["warpSize"] * built.metadata.num_warps
    assert (
        device["max_num_regs"] // registers
        >= 1
        == device["max_shared_mem"] // built.metadata.shared
    )
    assert all(device.values()) and device["multiprocessor_count"] == torch.get_num_threads()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_leaving_the_block_undoes_it():
    @triton.jit
    def one(out):
        tl.store(out, 1)

    before, out = triton.runtime.driver._active, torch.zeros(1)
    with pytest.raises(KeyError), flagops.on_cpu():
        one[(1,)](out)
        raise KeyError
    assert out.item() == 1 and triton.runtime.driver._active is before
    assert "cpu" not in triton.backends.backends
    one.device_caches.clear()
    gc.collect()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_first_launch_under_torch_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def scaled(x):
        out = torch.empty_like(x)
        _scale[(1,)](out, x + 1, None, 4, BLOCK=4)
        return out + 1

    with flagops.on_cpu():
        assert torch.compile(scaled, backend="eager")(torch.ones(4)).tolist() == [7] * 4


@triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 64)], [], restore_value=["x"])
@triton.jit
def _add_sines(x, y, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < count) + tl.sin(tl.load(y + i, i < count)), i < count)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_launches_a_kernel(monkeypatch, tmp_path):
    @torch.library.triton_op("flagops_tests::add_sines", mutates_args=["x"])
    def add_sines(x: torch.Tensor, y: torch.Tensor) -> None:
        torch.library.wrap_triton(_add_sines)[grid](x, y, x.numel())
        torch.library.wrap_triton(_add_sines.fn)[grid](x, y, x.numel(), BLOCK=32, num_warps=2)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = torch.compile(lambda x, y: add_sines(x, y), fullgraph=True, dynamic=True)
    with flagops.on_cpu():
        for count in (100, 333):
            x, y = torch.ones(count), torch.arange(float(count))
            compiled(x, y)
            torch.testing.assert_close(x, 1 + 2 * y.sin())
    assert len(list(tmp_path.glob("*/_add_sines.flagops"))) == 3


SCRIPT = """
import sys, triton, triton.language as tl
assert "flagops" in triton.backends.backends and not {"torch", "flagops"} & set(sys.modules)
import torch

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 8), 1)

fill[(1,)](out := torch.zeros(8)[:5])
print(out.tolist())
"""


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("", "0 active drivers"),
        ("1", "[1.0, 1.0, 1.0, 1.0, 1.0]"),
        ("checked", "script.py:8: tl.store is out of bounds"),
        ("chekced", "FLAGOPS_TRITON: expected 1, checked or 0, got 'chekced'"),
    ],
)
def test_the_variable(value, words, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"FLAGOPS_TRITON": value, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True
    )
    assert words in done.stdout + done.stderr
