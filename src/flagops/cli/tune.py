"""The `tune` command."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from flagops.bench import outputs
from flagops.bench.ops import model_config, shapes
from flagops.bench.tune import config as tuned_config
from flagops.bench.tune import search
from flagops.cli import options as shared
from flagops.errors import ArgumentError


def _for_model(options: argparse.Namespace) -> tuple[shapes.Shapes, torch.dtype | None]:
    if options.shapes:
        raise ArgumentError("expected either --model or --shapes, got both")
    ops = shared.chosen_ops(options)
    model, dtype = model_config.read(options.model, options.dtype)
    chosen = shapes.of_model(ops, model, options.quick)
    unused = ", ".join(op.name for op in ops if op.name not in chosen)
    if not chosen:
        raise ArgumentError(f"--model: expected an op that this model can use, got {unused}")
    if unused:
        print(
            f"Note: these have no shape in this model, and stay as they are: {unused}",
            file=sys.stderr,
        )
    return chosen, dtype


def _run(options: argparse.Namespace) -> int:
    shared.require_device(options)
    if options.model is None:
        chosen, dtype = shared.chosen_shapes(options), options.dtype
    else:
        chosen, dtype = _for_model(options)
    outputs.check([options.output], [options.shapes], options.model or "")
    before = tuned_config.read(options.output)
    found = search.tune(chosen, dtype, options.device, before, options.model or "")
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
    parser.add_argument("--model", help="tune at its sizes: a folder, a config.json or a hub name")
    parser.add_argument(
        "--dtype", type=shared.dtype, help="the dtype that you serve (default: the model's)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("flagops.yaml"),
        metavar="FILE",
        help="default: %(default)s",
    )
