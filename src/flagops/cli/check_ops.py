"""The `check` command."""

from __future__ import annotations

import argparse
from typing import Any

from flagops.bench.ops import gpu_builds, verdicts
from flagops.cli import options as shared
from flagops.errors import UnsupportedError
from flagops.runtime import hardware, settings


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
                verdicts.compiled(op, dtypes, options.arch)
                if options.arch
                else verdicts.executed(op, dtypes, options.device)
            )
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
