"""The `tune` command."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from flagops.bench import outputs
from flagops.bench.ops import model_config, shapes
from flagops.bench.reports.text import say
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
        say(f"Note: these have no shape in this model, and stay as they are: {unused}")
    return chosen, dtype


def run(options: argparse.Namespace) -> int:
    shared.require_device(options)
    if options.model is None:
        chosen, dtype = shared.chosen_shapes(options), options.dtype
    else:
        chosen, dtype = _for_model(options)
    outputs.check([options.output], [options.shapes], options.model or "")
    before = tuned_config.read(options.output)
    found = search.tune(chosen, dtype, options.device, before, options.model or "")
    for note in tuned_config.write(options.output, found, options.device):
        say(f"Note: {note}")
    say(f"wrote {options.output}; use it as enable(config=...) or FLAGOPS_ENABLE")
    return 1 if found.wrong else 0


def add_options(parser: argparse.ArgumentParser) -> None:
    shared.add_ops(parser)
    shared.add_shapes(parser)
    add, output = parser.add_argument, "flagops.yaml"
    add("--model", help="tune at its sizes: a folder, a config.json or a hub name")
    add("--dtype", type=shared.dtype, help="the dtype that you serve (default: the model's)")
    add("-o", "--output", type=Path, default=output, metavar="FILE", help=f"default: {output}")
