"""The `bench` command."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from flagops.bench import suite
from flagops.bench.reports import text
from flagops.cli import options as shared

_REPORTS = ("json", "markdown", "html")


def _run(options: argparse.Namespace) -> int:
    shared.require_device(options)
    outputs = {kind: getattr(options, kind) for kind in _REPORTS if getattr(options, kind)}
    report = suite.run(
        shared.chosen_shapes(options), options.dtype or (), options.device, outputs, options.quick
    )
    print(text.terminal(report))
    return 130 if not report.complete else 1 if any(r.wrong for r in report.results) else 0


def add_command(commands: Any) -> None:
    purpose = "time each op beside its peers"
    parser = shared.command(commands, "bench", _run, purpose)
    shared.add_ops(parser)
    shared.add_shapes(parser)
    shared.add_dtypes(parser)
    for kind in _REPORTS:
        parser.add_argument(
            f"--{kind}", type=Path, metavar="FILE", help=f"write the report as {kind}"
        )
