"""The `check` command: it runs each op here, or compiles it for a GPU."""

from __future__ import annotations

import argparse
import itertools
from dataclasses import dataclass, field

import torch

from flagops.bench.ops import accuracy, gpu_builds
from flagops.cli import options as shared
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import Op
from flagops.runtime import hardware, settings
from flagops.runtime.spec import dtype_name


@dataclass
class _Verdict:
    """Of one op."""

    cells: list[str] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    checked: bool = False
    missed: bool = False
    declined: bool = False  # some of its cases
    not_run: list[str] = field(default_factory=list)  # dtypes


def _executed(op: Op, dtypes: list[torch.dtype], device: torch.device) -> _Verdict:
    verdict = _Verdict()
    for dtype in dtypes:
        calls, name = op.runner.calls, dtype_name(dtype)
        try:
            worst, unsupported = accuracy.check(op, dtype, device)
            passed, words, miss = worst.passed, f"{worst.error:.1e}", worst.miss
        except Exception as error:  # one broken kernel must not hide the others' results
            passed, words, miss, unsupported = False, "failed ", "", []
            verdict.notes[f"failed: {type(error).__name__}: {error}"] = None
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


def _compiled(op: Op, dtypes: list[torch.dtype], arch: str) -> _Verdict:
    verdict, binaries = _Verdict(), {}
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


def run(options: argparse.Namespace) -> int:
    if options.arch:
        print(f"Compiled for {options.arch}, and not run")
    else:
        shared.require_device(options)
        print(f"Worst absolute error against the reference, on {hardware.name(options.device)}")
    ops, checked = shared.chosen_ops(options), False
    missed, left_out, in_part = list[str](), list[str](), list[str]()
    for op in ops:
        dtypes = [dtype for dtype in op.dtypes if dtype in (options.dtype or op.dtypes)]
        with settings.configured(checked=True):
            if options.arch:
                row = _compiled(op, dtypes, options.arch)
            else:
                row = _executed(op, dtypes, options.device)
        name = op.name.ljust(max(len(op.name) for op in ops))
        print("  ".join([name, *(row.cells if dtypes else ["does not take this dtype"])]).rstrip())
        print("".join(f"    {note}\n" for note in row.notes), end="", flush=True)
        if row.missed:
            missed.append(op.name)
        checked |= row.checked
        if not row.checked:
            left_out.append(op.name)
        elif row.not_run:
            left_out.append(f"{op.name} ({', '.join(row.not_run)})")
        elif row.declined:
            in_part.append(op.name)
    if not checked:
        raise UnsupportedError("nothing could be checked")
    verb, done = ("compile", "compiled") if options.arch else ("match", "run")
    groups = {f"Not {done}": left_out, f"Only partly {done}": in_part, "MISSED": missed}
    for words, names in groups.items():
        if names:
            print(f"{words}: {', '.join(names)}")
    if not missed:
        limit = f", in the cases that were {done}" if in_part else ""
        print(f"{'The others' if left_out else 'All'} {verb}{limit}.")
    return 1 if missed else 0


def add_options(parser: argparse.ArgumentParser) -> None:
    shared.add_ops(parser)
    shared.add_dtypes(parser)
    about = "instead compile for this GPU, which need not be here, and report spills"
    parser.add_argument("--arch", choices=gpu_builds.ARCHITECTURES, help=about)
