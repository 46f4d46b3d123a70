"""What `flagops check` finds of an op: by running it here, or by compiling it for a GPU."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import torch

from flagops.bench.ops import accuracy, gpu_builds
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import Op
from flagops.runtime.spec import dtype_name


@dataclass
class Verdict:
    """Of one op."""

    cells: list[str] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    checked: bool = False
    missed: bool = False
    declined: bool = False  # some of its cases
    not_run: list[str] = field(default_factory=list)  # dtypes


def executed(op: Op, dtypes: list[torch.dtype], device: torch.device) -> Verdict:
    verdict = Verdict()
    for dtype in dtypes:
        calls, name = op.runner.calls, dtype_name(dtype)
        try:
            worst, unsupported = accuracy.check(op, dtype, device)
            passed, words, miss = worst.passed, f"{worst.error:.1e}", worst.miss
        except Exception as error:  # one broken kernel must not hide the others' results
            passed, words, unsupported = False, "failed ", []
            verdict.notes[f"failed: {type(error).__name__}: {error}"] = None
            miss = ""
        if passed and op.runner.calls == calls:
            verdict.cells.append(f"{name} not run     ")
            verdict.not_run.append(name)
        else:
            verdict.cells.append(f"{name} {words} {'ok  ' if passed else 'MISS'}")
            verdict.checked = True
        if miss:
            verdict.notes[f"{name}, {miss}"] = None
        verdict.notes |= dict.fromkeys(f"not run: {x}" for x in unsupported)
        verdict.missed |= not passed
        verdict.declined |= bool(unsupported)
    return verdict


def compiled(op: Op, dtypes: list[torch.dtype], arch: str) -> Verdict:
    verdict, binaries = Verdict(), {}
    shapes = [*op.cases.benchmark.values()] if op.runner.plans else []
    for dtype, shape in itertools.product(dtypes, shapes or op.cases.accuracy):
        try:
            for _, kernel in gpu_builds.kernels(op, shape, dtype, arch):
                if kernel.key not in binaries:
                    binary = binaries[kernel.key] = gpu_builds.inspect(arch, kernel.compile())
                    if spilled := binary.spilled_bytes:
                        note = f"{dtype_name(dtype)}: {kernel.name} spills {spilled} bytes"
                        verdict.notes[note] = None
        except Exception as error:
            refused = isinstance(error, UnsupportedError) and not isinstance(error, LoweringError)
            verdict.notes[f"{'not compiled' if refused else 'failed'}: {error}"] = None
            verdict.missed |= not refused
            verdict.declined |= refused
    verdict.checked = bool(binaries) or verdict.missed
    registers = max((binary.registers for binary in binaries.values()), default=0)
    spills = sum(bool(binary.spilled_bytes) for binary in binaries.values())
    verdict.cells = [
        f"{len(binaries)} compiled, up to {registers} registers, {spills or 'none'} with spills"
    ]
    return verdict
