"""Compiles the kernels for GPUs that this machine need not have, and inspects the binaries.

Exits with 1 on a compile error, a register spill, a memory-bound kernel without 128-bit loads, or
a kernel that a new batch size would compile again.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from flagops import registry
from flagops.cases import Inputs, Shape, tensors_in
from flagops.cli import options as shared
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.lowering.triton_gpu import OfflineKernel, Pointer, cuobjdump_path, ptxas_path
from flagops.registry import Op
from flagops.runtime.plan import AddressTable, Launch, Scratch, Target
from flagops.runtime.spec import TensorSpec, dtype_name

# The multiprocessors of an A100, H100, B200 and MI300X.
ARCHITECTURES = {"sm_80": 108, "sm_90": 132, "sm_100": 148, "gfx942": 304}
BATCH_SIZES = (1, 3, 16, 17)

_WIDE_LOAD = re.compile(
    r"ld\.global\S*\.(v8\.\w(16|32)|v4\.\w(32|64)|v2\.\w64|b128)\b"
    r"|cp\.async\.cg\.shared\.global"  # .cg copies 16 bytes only
    r"|(global|buffer|flat)_load_dwordx4"
)


@dataclass(frozen=True)
class Binary:
    registers: int
    spilled_bytes: int
    wide_loads: bool


@dataclass
class Findings:
    binaries: dict[str, Binary] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # and the first shape that shows each
    refusals: set[str] = field(default_factory=set)  # the launcher's own: such calls fall back


def _find(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    if not found:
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
        usage = _output(cuobjdump_path(), "--dump-resource-usage", cubin)
        spilled = 0
        # The stack also holds arrays, as in sin and cos. Only ptxas can tell those from spills.
        if int(_find(r"STACK:(\d+)", usage)):
            ptx.write_text(stages["ptx"])
            gpu = _find(r"\.target (\w+)", stages["ptx"])
            log = _output(ptxas_path(arch), "-v", f"--gpu-name={gpu}", ptx, "-o", cubin)
            spilled = int(_find(r"(\d+) bytes spill stores", log))
    return int(_find(r"REG:(\d+)", usage)), spilled


def _inspect(arch: str, stages: Mapping[str, Any]) -> Binary:
    if arch.startswith("sm_"):
        code, (registers, spilled) = stages["ptx"], _nvidia_usage(arch, stages)
    else:
        code = stages["amdgcn"]
        registers = int(_find(r"\.vgpr_count:\s*(\d+)", code))
        spilled = 4 * int(_find(r"\.vgpr_spill_count:\s*(\d+)", code))
    return Binary(registers, spilled, bool(_WIDE_LOAD.search(code)))


def _stand_in(argument: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """What the GPU runtime would pass. AMD's back end specialises on a tensor's size too."""
    if isinstance(argument, TensorSpec):
        tensor = tensors[argument.slot]
        same = tensor.dtype == argument.dtype
        return tensor if same else Pointer(tensor.data_ptr(), argument.dtype)
    if isinstance(argument, Scratch | AddressTable):
        shape = argument.shape if isinstance(argument, Scratch) else (argument.count,)
        return torch.empty(shape, dtype=argument.dtype, device="meta")
    return argument


def _kernels(
    op: Op, shape: Shape, dtype: torch.dtype, arch: str
) -> Iterator[tuple[Launch, OfflineKernel]]:
    arguments = op.cases.make(Inputs(dtype, "meta"), **shape)
    steps, _ = op.runner.steps(arguments, Target(arch, True, ARCHITECTURES[arch]))
    tensors = tensors_in(arguments)
    for launch in steps:
        if isinstance(launch, Launch):
            values = [_stand_in(argument, tensors) for argument in launch.arguments.values()]
            yield launch, OfflineKernel(arch, launch.kernel, launch.options, values)


def _shape_faults(
    op: Op, shape: Shape, dtype: torch.dtype, arch: str, binaries: dict[str, Binary]
) -> Iterator[str]:
    kernels = list(_kernels(op, shape, dtype, arch))
    if not kernels:
        yield "no kernel is launched"
    for launch, kernel in kernels:
        if kernel.key not in binaries:
            binaries[kernel.key] = _inspect(arch, kernel.compile())
        binary, name = binaries[kernel.key], launch.kernel.__name__
        if binary.spilled_bytes:
            yield f"{name} spills {binary.spilled_bytes} bytes of registers"
        # A lesser launch, such as one that merges partial results, is not bound by memory.
        is_main = launch.work == max(other.work for other, _ in kernels)
        if op.cases.streams and is_main and not binary.wide_loads:
            yield f"{name} has no 128-bit loads"


def _recompiles(op: Op, shape: Shape, dtype: torch.dtype, arch: str) -> Iterator[str]:
    def keys(tokens: int) -> dict[str, str]:
        kernels = _kernels(op, {**shape, "tokens": tokens}, dtype, arch)
        return {kernel.key: launch.kernel.__name__ for launch, kernel in kernels}

    warm = keys(BATCH_SIZES[0])
    for tokens in BATCH_SIZES[1:]:
        for name in {name for key, name in keys(tokens).items() if key not in warm}:
            yield f"{name} compiles again for a batch of {tokens}"


def examine(op: Op, arch: str, dtypes: Sequence[torch.dtype]) -> Findings:
    """Compile what the op's launcher picks for its benchmark shapes."""
    findings = Findings()
    for dtype in dtypes:
        for number, (label, shape) in enumerate(op.cases.benchmark.items()):
            faults: list[str] = []
            try:
                faults += _shape_faults(op, shape, dtype, arch, findings.binaries)
                faults += _recompiles(op, shape, dtype, arch) if number == 0 else ()
            except LoweringError as error:
                faults.append(str(error))
            except UnsupportedError as error:
                findings.refusals.add(str(error))
            place = f"{dtype_name(dtype)}, {label}"
            for fault in faults:
                findings.faults.setdefault(fault, place)
    return findings


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="ops or families (default: all)")
    parser.add_argument("--arch", choices=ARCHITECTURES, action="append", help="may be repeated")
    parser.add_argument("--dtype", type=shared.dtype, action="append", help="may be repeated")
    options = parser.parse_args(arguments)
    try:
        ops = registry.select(options.ops or registry.OPS)
    except ValueError as error:
        parser.error(str(error))
    faults = 0
    for op in ops:
        dtypes = [dtype for dtype in op.dtypes if dtype in (options.dtype or op.dtypes)]
        for arch in options.arch or ARCHITECTURES:
            findings = examine(op, arch, dtypes)
            registers = max((binary.registers for binary in findings.binaries.values()), default=0)
            print(f"{op.name}, {arch}: {len(findings.binaries)} compiled, {registers} registers")
            for refusal in sorted(findings.refusals):
                print(f"    falls back: {refusal}")
            for fault, place in findings.faults.items():
                print(f"    FAULT: {fault} ({place})")
            sys.stdout.flush()
            faults += len(findings.faults)
    print(f"{faults or 'No'} fault{'s' * (faults != 1)}.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
