"""The `compare` command."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from flagops.bench import regressions, results
from flagops.bench.reports import text
from flagops.cli import options as shared
from flagops.errors import ArgumentError


def _run(options: argparse.Namespace) -> int:
    if not 0 <= options.noise < math.inf:
        raise ArgumentError(f"--noise: expected a share such as 0.25, got {options.noise}")
    old, new = results.load(options.old), results.load(options.new)
    changes = regressions.changes(old, new, options.noise)
    if not changes:
        raise ArgumentError(
            f"{options.old} and {options.new} have no op, shape and dtype in common"
        )
    for key in ("device", "threads"):
        if old.machine.get(key) != new.machine.get(key):
            print(f"Note: {key} differs: {old.machine.get(key)} -> {new.machine.get(key)}")
    rows = [
        (c.result.op, text.label(c.result), c.result.dtype, c.words, "REGRESSION" * c.regressed)
        for c in changes
    ]
    print(text.aligned(rows))
    for path, report in ((options.old, old), (options.new, new)):
        if not report.complete:
            print(f"Note: {path} is from an interrupted run")
    if absent := len(old.results) - sum(change.paired for change in changes):
        print(f"Note: {absent} results of {options.old} are not in {options.new}")
    count = sum(change.regressed for change in changes)
    print(f"{count or 'No'} regression{'s' * (count != 1)} in {len(changes)} results.")
    return 1 if count else 0


def add_command(commands: Any) -> None:
    purpose = "flag regressions between two results of bench --json"
    parser = shared.command(commands, "compare", _run, purpose)
    parser.add_argument("old", type=Path, metavar="OLD.json")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    parser.add_argument(
        "--noise",
        type=float,
        default=regressions.NOISE_FLOOR,
        help="the least slowdown that counts (default: %(default)s)",
    )
