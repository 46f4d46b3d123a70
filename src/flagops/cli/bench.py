"""The `bench` command."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from flagops.bench.ops import suite
from flagops.bench.outputs import check
from flagops.bench.reports import text
from flagops.cli import bench_model
from flagops.cli import options as shared
from flagops.errors import ArgumentError

_REPORTS = ("json", "markdown", "html")


def _run(options: argparse.Namespace) -> int:
    outputs = {kind: getattr(options, kind) for kind in _REPORTS if getattr(options, kind)}
    if options.model is not None:
        return bench_model.run(options, outputs)
    if given := [name for name in bench_model.OPTIONS if getattr(options, name) is not None]:
        raise ArgumentError(f"--{given[0].replace('_', '-')} needs --model")
    shared.require_device(options)
    shapes = shared.chosen_shapes(options)
    check(outputs.values(), [options.shapes])
    report = suite.run(shapes, options.dtype or (), options.device, outputs, options.quick)
    print(text.terminal(report))
    return 130 if not report.complete else 1 if any(r.wrong for r in report.results) else 0


def add_command(commands: Any) -> None:
    purpose = "time each op beside its peers, or a model in vLLM with and without flagops"
    parser = shared.command(commands, "bench", _run, purpose)
    shared.add_ops(parser)
    shared.add_shapes(parser)
    shared.add_dtypes(parser)
    for kind in _REPORTS:
        parser.add_argument(
            f"--{kind}", type=Path, metavar="FILE", help=f"write the report as {kind}"
        )
    bench_model.add_options(parser)
