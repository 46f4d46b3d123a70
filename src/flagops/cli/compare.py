"""The `compare` command."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from flagops import registry
from flagops.bench import results
from flagops.bench.ops import regressions
from flagops.bench.reports import text
from flagops.checks import counted
from flagops.errors import ArgumentError


def _chosen(words: list[str], present: set[str]) -> set[str]:
    """A file may hold ops that are not registered here."""
    names = [word.strip() for word in ",".join(words).split(",")]
    others = registry.select(name for name in names if name not in present)
    return {*names, *(op.name for op in others)}


def run(options: argparse.Namespace) -> int:
    if not 0 <= options.noise < math.inf:
        raise ArgumentError(f"--noise: expected a share such as 0.25, got {options.noise}")
    old, new = results.load(options.old), results.load(options.new)
    if options.ops:
        names = _chosen(options.ops, {result.op for result in old.results + new.results})
        old.results, new.results = ([x for x in r.results if x.op in names] for r in (old, new))
    if not regressions.in_common(old, new):
        raise ArgumentError(
            f"{options.old} and {options.new} have no op, shape and dtype in common"
        )
    for key in ("device", "threads"):
        if old.machine.get(key) != new.machine.get(key):
            print(f"Note: {key} differs: {old.machine.get(key)} -> {new.machine.get(key)}")
    changes, rows = regressions.changes(old, new, options.noise), []
    for c in changes:
        verdict = "REGRESSION" if c.regressed else "UNSURE" if c.unsure else ""
        rows.append((c.result.op, text.label(c.result), c.result.dtype, c.words, verdict))
    print(text.aligned(rows))
    for path, report in ((options.old, old), (options.new, new)):
        if not report.complete:
            print(f"Note: {path} is from an interrupted run")
    count = sum(change.regressed for change in changes)
    unsure = sum(change.unsure for change in changes)
    found = counted(count, "regression") if count else "No regressions"
    print(f"{found} in {len(changes) - unsure} results.")
    if unsure:
        print(f"{unsure} more are too noisy to judge: time those ops again, on a quieter machine.")
    return 1 if count else 0


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    parser.add_argument("ops", nargs="*", metavar="OP", help="ops or families (default: all)")
    about = "the least slowdown that counts (default: %(default)s)"
    parser.add_argument("--noise", type=float, default=regressions.NOISE_FLOOR, help=about)
