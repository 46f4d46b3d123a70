"""The `check` command."""

from __future__ import annotations

import argparse
from typing import Any

from flagops.bench import accuracy
from flagops.cli import options as shared
from flagops.errors import UnsupportedError
from flagops.runtime import hardware
from flagops.runtime.spec import dtype_name


def _run(options: argparse.Namespace) -> int:
    shared.require_device(options)
    ops, missed, checked = shared.chosen_ops(options), [], 0
    print(f"Worst absolute error against the reference, on {hardware.name(options.device)}")
    for op in ops:
        cells, notes = [], {}
        for dtype in (dtype for dtype in op.dtypes if dtype in (options.dtype or op.dtypes)):
            calls = op.runner.calls
            try:
                worst, unsupported = accuracy.check(op, dtype, options.device)
                passed, words = worst.passed, f"{worst.error:.1e}"
            except Exception as error:  # one broken kernel must not hide the others' results
                passed, words, unsupported = False, "failed ", [f"{type(error).__name__}: {error}"]
            if passed and op.runner.calls == calls:
                cells.append(f"{dtype_name(dtype)} not run     ")
            else:
                cells.append(f"{dtype_name(dtype)} {words} {'ok  ' if passed else 'MISS'}")
                checked += 1
            notes.update(dict.fromkeys(unsupported))
            missed += [op.name] * (not passed)
        name = op.name.ljust(max(len(op.name) for op in ops))
        print("  ".join([name, *(cells or ["does not take this dtype"])]).rstrip(), flush=True)
        for note in notes:
            print(f"    not run: {note}")
    if not checked:
        raise UnsupportedError("nothing could be checked")
    print(f"MISSED: {', '.join(dict.fromkeys(missed))}" if missed else "All match.")
    return 1 if missed else 0


def add_command(commands: Any) -> None:
    purpose = "run each op against its reference on this device"
    parser = shared.command(commands, "check", _run, purpose)
    shared.add_ops(parser)
    shared.add_dtypes(parser)
