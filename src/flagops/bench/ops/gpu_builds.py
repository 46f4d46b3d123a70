"""Compiles an op's kernels for a GPU that this machine need not have, and reads the binaries."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flagops.cases import Inputs, Shape, tensors_in
from flagops.lowering import triton_gpu
from flagops.registry import Op
from flagops.runtime.cpu import triton_launch
from flagops.runtime.plan import AddressTable, Launch, Scratch, Target
from flagops.runtime.spec import TensorSpec

# The multiprocessors of an A100, H100, B200 and MI300X.
ARCHITECTURES = {"sm_80": 108, "sm_90": 132, "sm_100": 148, "gfx942": 304}

_WIDE_LOAD = re.compile(
    r"ld\.global\S*\.(v8\.\w(16|32)|v4\.\w(32|64)|v2\.\w64|b128)\b"
    r"|cp\.async\.cg\.shared\.global"  # .cg copies 16 bytes only
    r"|(global|buffer|flat)_load_dwordx4"
)


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int
    wide_loads: bool


def _find(pattern: str, text: str) -> str:
    if not (found := re.search(pattern, text)):
        raise RuntimeError(f"the compiler's output has no {pattern}")
    return found[1]


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def _nvidia_usage(arch: str, stages: Mapping[str, Any]) -> tuple[int, int]:
    """Registers and spilled bytes."""
    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
        cubin.write_bytes(stages["cubin"])
        usage = _output(triton_gpu.cuobjdump_path(), "--dump-resource-usage", cubin)
        spilled = 0
        # The stack also holds arrays, as in sin and cos. Only ptxas can tell those from spills.
        if int(_find(r"STACK:(\d+)", usage)):
            ptx.write_text(stages["ptx"])
            gpu = _find(r"\.target (\w+)", stages["ptx"])
            log = _output(triton_gpu.ptxas_path(arch), "-v", f"--gpu-name={gpu}", ptx, "-o", cubin)
            spilled = int(_find(r"(\d+) bytes spill stores", log))
    return int(_find(r"REG:(\d+)", usage)), spilled


def inspect(arch: str, stages: Mapping[str, Any]) -> Binary:
    if arch.startswith("sm_"):
        code, (registers, spilled) = stages["ptx"], _nvidia_usage(arch, stages)
    else:
        code = stages["amdgcn"]
        registers = int(_find(r"\.vgpr_count:\s*(\d+)", code))
        spilled = 4 * int(_find(r"\.vgpr_spill_count:\s*(\d+)", code))
    return Binary(registers, spilled, bool(_WIDE_LOAD.search(code)))


def _stand_in(argument: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """What the GPU runtime would pass. AMD's back end specialises on a tensor's size too."""
    if isinstance(argument, TensorSpec) and argument.slot >= len(tensors):  # a result
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
    if isinstance(argument, TensorSpec):
        tensor = tensors[argument.slot]
        same = tensor.dtype == argument.dtype
        return tensor if same else triton_gpu.Pointer(tensor.data_ptr(), argument.dtype)
    if isinstance(argument, Scratch | AddressTable):
        shape = argument.shape if isinstance(argument, Scratch) else (argument.count,)
        return torch.empty(shape, dtype=argument.dtype, device="meta")
    return argument


def kernels(
    op: Op, shape: Shape, dtype: torch.dtype, arch: str
) -> Iterator[tuple[int, triton_gpu.OfflineKernel]]:
    """What a call launches, each with its amount of work."""
    if not op.runner.plans:
        with triton_launch.on_cpu(), triton_gpu.recording_launches(arch) as launched:
            op.runner.call(*op.cases.make(Inputs(dtype), **shape))
        yield from ((0, kernel) for kernel in launched)
        return
    arguments = op.cases.make(Inputs(dtype, "meta"), **shape)
    steps, _ = op.runner.launches(arguments, Target(arch, True, ARCHITECTURES[arch]))
    tensors = tensors_in(arguments)
    for launch in steps:
        if isinstance(launch, Launch):
            values = launch.bound(lambda argument: _stand_in(argument, tensors))
            yield launch.work, triton_gpu.OfflineKernel(arch, launch.kernel, launch.options, values)
