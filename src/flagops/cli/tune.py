"""The `tune` command."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from flagops.bench import tune, tuned_config
from flagops.cli import options as shared
from flagops.files import writable


def _run(options: argparse.Namespace) -> int:
    shared.require_device(options)
    chosen = shared.chosen_shapes(options)
    writable(options.output)
    found = tune.tune(chosen, options.dtype, options.device, tuned_config.read(options.output))
    for note in tuned_config.write(options.output, found, options.device):
        print(f"Note: {note}", file=sys.stderr)
    print(
        f"wrote {options.output}; use it as enable(config=...) or FLAGOPS_ENABLE", file=sys.stderr
    )
    return 1 if found.wrong else 0


def add_command(commands: Any) -> None:
    purpose = "write or update a config with the best tiles and the ops that win here"
    parser = shared.command(commands, "tune", _run, purpose)
    shared.add_ops(parser)
    shared.add_shapes(parser)
    parser.add_argument("--dtype", type=shared.dtype, help="the dtype that you serve")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("flagops.yaml"),
        metavar="FILE",
        help="default: %(default)s",
    )
