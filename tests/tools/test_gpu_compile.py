"""Every op compiles well for GPUs, and kernels that are wrong on purpose are caught."""

from dataclasses import replace
from types import SimpleNamespace

import gpu_compile
import pytest
import torch
import triton
import triton.language as tl

from flagops.bench.ops import gpu_builds
from flagops.cases import Cases
from flagops.registry import OPS
from flagops.runtime.plan import Launch
from flagops.runtime.schema import Schema

vendors = pytest.mark.parametrize("arch", ["sm_90", "gfx942"])


@pytest.mark.parametrize("arch", gpu_compile.ARCHITECTURES)
def test_compiles_for_gpus(op, arch):
    findings = gpu_compile.examine(op, arch, op.dtypes[:1])
    assert not findings.faults
    assert findings.binaries or findings.refusals
    assert all("fp8" in reason and arch in ("sm_80", "gfx942") for reason in findings.refusals)


@vendors
def test_int8_caches_compile_for_gpus(arch):
    """Their rows lie four bytes beyond a whole head apart, so they have no 128-bit loads."""
    listed = ((op, x) for op in OPS.values() for x in op.cases.accuracy if x.get("cache") == "int8")
    for op, shape in listed:
        for _, kernel in gpu_builds.kernels(op, shape, torch.bfloat16, arch):
            assert not gpu_builds.inspect(arch, kernel.compile()).spilled_bytes, kernel.name


@triton.jit
def _kernel(x_ptr, FAULT: tl.constexpr, BLOCK: tl.constexpr, BATCH: tl.constexpr):
    places = tl.arange(0, BLOCK)
    if FAULT == "compile":
        places = tl.arange(0, 3)
    elif FAULT == "narrow":
        places *= 2
    x = tl.load(x_ptr + places)
    if FAULT == "spill":  # the whole tile stays alive across a loop of unknown length
        for _ in range(tl.num_programs(0)):
            x = x * tl.sum(x)
    elif FAULT == "sine":
        x = tl.sin(x)
    tl.store(x_ptr + places, x + 1)


def faults(arch, fault, block=256, streams=True):
    def launcher(target, x):
        batch = x.shape[0] if fault == "recompile" else 0
        grid = (0 if fault == "idle" else 1,)
        yield Launch(_kernel, grid, num_warps=1, x=x, FAULT=fault, BLOCK=block, BATCH=batch)

    cases = Cases(
        make=lambda inputs, tokens: (inputs.normal(tokens, 2 * block),),
        accuracy=[],
        benchmark={"small": {"tokens": 2}},
        streams=streams,
    )
    op = replace(
        next(iter(OPS.values())),
        schema=Schema("wrong", "(Tensor(a!) x) -> ()"),
        implementation=SimpleNamespace(value=launcher),
        cases_code=SimpleNamespace(value=cases),
    )
    return "; ".join(gpu_compile.examine(op, arch, [torch.float32]).faults)


@vendors
def test_a_sound_kernel_passes_though_its_sine_uses_the_stack(arch):
    assert faults(arch, "sine") == ""


@vendors
def test_catches_a_compile_error(arch):
    assert "Triton cannot compile _kernel" in faults(arch, "compile")


@pytest.mark.parametrize(("arch", "block"), [("sm_90", 32 * 256), ("gfx942", 64 * 512)])
def test_catches_a_spill(arch, block):
    assert "_kernel spills" in faults(arch, "spill", block)


@vendors
def test_catches_narrow_loads_unless_the_op_does_not_stream(arch):
    assert faults(arch, "narrow") == "_kernel has no 128-bit loads"
    assert faults(arch, "narrow", streams=False) == ""


def test_catches_a_specialised_batch_size():
    assert "_kernel compiles again for a batch of 17" in faults("sm_90", "recompile")


def test_catches_a_launcher_without_a_kernel():
    assert faults("sm_90", "idle") == "no kernel is launched"


def test_exit_status(monkeypatch, capsys):
    arguments = ["swap_blocks", "--arch", "sm_90", "--dtype", "bfloat16"]
    assert gpu_compile.main(arguments) == 0
    monkeypatch.setattr(
        gpu_compile.gpu_builds, "inspect", lambda *_: gpu_compile.Binary(255, 8, True)
    )
    assert gpu_compile.main(arguments) == 1
    assert "spills 8 bytes" in capsys.readouterr().out


@vendors
def test_heads_of_512_with_sinks_do_not_spill(arch):
    op = OPS["paged_attention"]
    shape = {"tokens": 8, "heads": 16, "kv_heads": 2, "head_size": 512}
    shape |= {"context": 4096, "sinks": True}
    cases = replace(op.cases, benchmark={"wide": shape})
    wide = SimpleNamespace(cases=cases, runner=op.runner)
    findings = gpu_compile.examine(wide, arch, [torch.bfloat16, torch.float32])
    assert ["for float32 on a GPU" in reason for reason in findings.refusals] == [True]
    assert findings.binaries and not findings.faults
