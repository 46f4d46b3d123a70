"""Compiles the kernels for GPUs that this machine need not have, and inspects the binaries.

Exits with 1 on a compile error, a register spill, a memory-bound kernel without 128-bit loads, or
a kernel that a new batch size would compile again.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from flagops import registry
from flagops.bench.ops import gpu_builds
from flagops.bench.ops.gpu_builds import ARCHITECTURES, Binary
from flagops.cases import Shape
from flagops.cli import options as shared
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import Op
from flagops.runtime.spec import dtype_name

BATCH_SIZES = (1, 3, 16, 17)


@dataclass
class Findings:
    binaries: dict[str, Binary] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # and the first shape that shows each
    refusals: set[str] = field(default_factory=set)  # the launcher's own: such calls fall back


def _shape_faults(
    op: Op, shape: Shape, dtype: torch.dtype, arch: str, binaries: dict[str, Binary]
) -> Iterator[str]:
    kernels = list(gpu_builds.kernels(op, shape, dtype, arch))
    if not kernels:
        yield "no kernel is launched"
    for work, kernel in kernels:
        if kernel.key not in binaries:
            binaries[kernel.key] = gpu_builds.inspect(arch, kernel.compile())
        binary, name = binaries[kernel.key], kernel.name
        if binary.spilled_bytes:
            yield f"{name} spills {binary.spilled_bytes} bytes of registers"
        # A lesser launch, such as one that merges partial results, is not bound by memory.
        is_main = work == max(other for other, _ in kernels)
        if op.cases.streams and is_main and not binary.wide_loads:
            yield f"{name} has no 128-bit loads"


def _recompiles(op: Op, shape: Shape, dtype: torch.dtype, arch: str) -> Iterator[str]:
    def keys(tokens: int) -> dict[str, str]:
        kernels = gpu_builds.kernels(op, {**shape, "tokens": tokens}, dtype, arch)
        return {kernel.key: kernel.name for _, kernel in kernels}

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
