"""The `check` command."""

from __future__ import annotations

import argparse
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from flagops.bench.ops import accuracy, gpu_builds
from flagops.cli import options as shared
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import Op
from flagops.runtime import hardware, settings
from flagops.runtime.spec import dtype_name


@dataclass
class _Row:
    cells: list[str] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    checked: bool = False
    missed: bool = False
    declined: bool = False  # some of its cases
    not_run: list[str] = field(default_factory=list)  # dtypes


def _row(op: Op, dtypes: list[torch.dtype], device: torch.device) -> _Row:
    row = _Row()
    for dtype in dtypes:
        calls, name = op.runner.calls, dtype_name(dtype)
        try:
            worst, unsupported = accuracy.check(op, dtype, device)
            passed, words, miss = worst.passed, f"{worst.error:.1e}", worst.miss
        except Exception as error:  # one broken kernel must not hide the others' results
            passed, words, unsupported = False, "failed ", []
            row.notes[f"failed: {type(error).__name__}: {error}"] = None
            miss = ""
        if passed and op.runner.calls == calls:
            row.cells.append(f"{name} not run     ")
            row.not_run.append(name)
        else:
            row.cells.append(f"{name} {words} {'ok  ' if passed else 'MISS'}")
            row.checked = True
        row.notes |= dict.fromkeys(
            [f"{name}, {miss}"] * bool(miss) + [f"not run: {x}" for x in unsupported]
        )
        row.missed |= not passed
        row.declined |= bool(unsupported)
    return row


def _compiled_row(op: Op, dtypes: list[torch.dtype], arch: str) -> _Row:
    row, binaries = _Row(), {}
    shapes = [*op.cases.benchmark.values()] if op.runner.plans else []
    for dtype, shape in itertools.product(dtypes, shapes or op.cases.accuracy):
        try:
            for _, kernel in gpu_builds.kernels(op, shape, dtype, arch):
                if kernel.key not in binaries:
                    binary = binaries[kernel.key] = gpu_builds.inspect(arch, kernel.compile())
                    if spilled := binary.spilled_bytes:
                        row.notes[f"{dtype_name(dtype)}: {kernel.name} spills {spilled} bytes"] = (
                            None
                        )
        except Exception as error:
            refused = isinstance(error, UnsupportedError) and not isinstance(error, LoweringError)
            row.notes[f"{'not compiled' if refused else 'failed'}: {error}"] = None
            row.missed |= not refused
            row.declined |= refused
    row.checked = bool(binaries) or row.missed
    registers = max((binary.registers for binary in binaries.values()), default=0)
    spills = sum(bool(binary.spilled_bytes) for binary in binaries.values())
    row.cells = [
        f"{len(binaries)} compiled, up to {registers} registers, {spills or 'none'} with spills"
    ]
    return row


def _run(options: argparse.Namespace) -> int:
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
            row = (
                _compiled_row(op, dtypes, options.arch)
                if options.arch
                else _row(op, dtypes, options.device)
            )
        name = op.name.ljust(max(len(op.name) for op in ops))
        print("  ".join([name, *(row.cells if dtypes else ["does not take this dtype"])]).rstrip())
        print("".join(f"    {note}\n" for note in row.notes), end="", flush=True)
        missed += [op.name] * row.missed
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


def add_command(commands: Any) -> None:
    purpose = "run each op against its reference on this device"
    parser = shared.command(commands, "check", _run, purpose)
    shared.add_ops(parser)
    shared.add_dtypes(parser)
    parser.add_argument(
        "--arch",
        choices=gpu_builds.ARCHITECTURES,
        help="instead compile for this GPU, which need not be here, and report spills",
    )
