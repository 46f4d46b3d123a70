"""The `list` command."""

from __future__ import annotations

import argparse

from flagops.bench.reports import text
from flagops.cli import options as shared
from flagops.runtime import hardware, runner
from flagops.runtime.spec import dtype_name


def run(options: argparse.Namespace) -> int:
    ops = shared.chosen_ops(options)
    if options.code:
        named = [(op.name, field, code.name) for op in ops for field, code in op.code.items()]
        print(text.aligned([("Op", "Field", "Code"), *named]))
        return 0
    reason = runner.unavailable(options.device)
    rows = [("Op", "Family", "Runs here", "Default", "Replaces")]
    for op in ops:
        states: dict[str, str] = {}
        for target in op.targets:
            states.setdefault(target.name, "on" if op.is_on(options.device.type, target) else "off")
        first, *others = [(state, name) for name, state in states.items()] or [("-", "-")]
        runs = "no" if reason else " ".join(map(dtype_name, op.dtypes))
        rows += [(op.name, op.family, runs, *first), *(("", "", "", *other) for other in others)]
    warning = f"; no kernel can run: {reason}" if reason else ""
    print(f"Device: {hardware.name(options.device)}{warning}")
    print(text.aligned(rows))
    return 0


def add_options(parser: argparse.ArgumentParser) -> None:
    shared.add_ops(parser)
    parser.add_argument("--code", action="store_true", help="instead show the code that each names")
