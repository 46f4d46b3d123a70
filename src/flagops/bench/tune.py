"""Finds each op's best tiles on this device, and whether it beats what it would replace."""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import yaml

from flagops import registry
from flagops.bench import peers, timing
from flagops.bench.accuracy import Expectation
from flagops.bench.measure import measure, restorer, too_large
from flagops.bench.reports import text
from flagops.bench.shapes import Shapes
from flagops.cases import Arguments, Inputs, Shape
from flagops.errors import UnsupportedError
from flagops.patch.config import CONFIG_VERSION
from flagops.registry import Op
from flagops.runtime import hardware, runner

_SECONDS = 0.15
_WORTHWHILE = 1.03  # a smaller gain is within the noise, and the default stays
_TOLERABLE = 0.95  # no shape may be slower than this, against the original

Tiles = dict[str, int]


class _Verdict(NamedTuple):
    wins: bool
    words: str
    wrong: bool = False


def _alternatives(op: Op, arguments: Arguments, device: torch.device) -> Iterator[Tiles]:
    """Each other choice of each tile, one at a time."""
    target = op.runner.target(device)
    op.runner.steps(arguments, target)
    return ({name: size} for name, sizes in target.choices.items() for size in sizes[1:])


def _gains(op: Op, arguments: Arguments, device: torch.device) -> dict[tuple[str, int], float]:
    expectation, restore = Expectation(op, arguments), restorer(op, arguments)
    watches, choices = {}, {}
    for tiles in ({}, *_alternatives(op, arguments, device)):
        trial = runner.Runner(op.name, op.schema, lambda: op.implementation.value, op.mixed_devices)
        trial.tiles = tiles
        try:
            works = expectation.compare(trial.call).passed
        except Exception:  # such as a tile that needs more shared memory than this GPU has
            works = False
        call = functools.partial(trial.call, *arguments)
        graph = timing.captured(call) if works and device.type == "cuda" else None
        if works:
            watch = (
                timing.replayed(graph, restore, device)
                if graph
                else timing.eager(call, restore, device)
            )
            watches[str(tiles)] = watch
        choices.update(dict.fromkeys(tiles.items(), str(tiles)))
    if not choices:
        return {}
    timings = timing.interleaved(watches, _SECONDS)
    return {
        choice: timings["{}"].median / timings[name].median
        if {"{}", name} <= timings.keys()
        else 1e-9
        for choice, name in choices.items()
    }


def best_tiles(
    op: Op, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device
) -> Tiles:
    """The choices that beat the defaults, by the geometric mean over `shapes`."""
    if not op.runner.plans:
        return {}
    gains: dict[tuple[str, int], list[float]] = {}
    for shape in shapes.values():
        try:
            if too_large(op, shape, dtype, device):
                continue
            for choice, gain in _gains(
                op, op.cases.make(Inputs(dtype, device), **shape), device
            ).items():
                gains.setdefault(choice, []).append(gain)
        except UnsupportedError:
            continue
    means = {choice: statistics.geometric_mean(values) for choice, values in gains.items()}
    return dict(
        choice for choice in sorted(means, key=means.__getitem__) if means[choice] > _WORTHWHILE
    )


def _judge(
    op: Op, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device
) -> _Verdict:
    """Against vLLM's own code where that runs here, and otherwise against plain PyTorch."""
    # Where its dispatcher target stays off anyway, the op replaces only layers written in PyTorch.
    only_layers = device.type in op.default and not op.replaces_native(device.type)
    originals = (peers.EAGER,) if only_layers else (peers.VLLM, peers.EAGER)
    left_out = {name: "not needed" for name in peers.names(op) if name not in originals}
    ratios, original = [], peers.EAGER
    for label, shape in shapes.items():
        # On a GPU the last result is the graph replay, which is how vLLM decodes.
        result = measure(op, label, shape, dtype, device, seconds=_SECONDS, left_out=left_out)[-1]
        if result.wrong:
            return _Verdict(False, result.skipped, wrong=True)
        original = peers.VLLM if peers.VLLM in result.speedups else original
        ratios += [result.speedups.get(original, result.speedup)] if result.rival else []
    if not ratios:
        return _Verdict(device.type in op.default, "not measured; the default stays")
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    words = f"{text.times(mean)} {original}, at worst {text.times(worst)}"
    wins = mean >= 1 and worst >= _TOLERABLE
    if wins and original != peers.VLLM and device.type not in op.default:
        # It is off because it lost to vLLM, and beating plain PyTorch does not answer that.
        return _Verdict(False, f"{words}; vLLM did not run, so the default stays")
    return _Verdict(wins, words)


def tune(shapes: Shapes, dtype: torch.dtype | None, device: torch.device) -> tuple[str, bool]:
    """The text of a config file, and whether an op was wrong. Other ops keep their defaults."""
    any_wrong = False
    tiles: dict[str, Tiles] = {}
    include = {name: device.type in op.default for name, op in registry.OPS.items()}
    for number, (name, op_shapes) in enumerate(shapes.items(), 1):
        op = registry.OPS[name]
        op_dtype = dtype if dtype is not None and dtype in op.dtypes else op.dtypes[0]
        print(f"[{number}/{len(shapes)}] {name}", end="", file=sys.stderr, flush=True)
        if best := best_tiles(op, op_shapes, op_dtype, device):
            tiles[name] = best
        with runner.configured(tiles=dict(tiles)):
            include[name], words, wrong = _judge(op, op_shapes, op_dtype, device)
        any_wrong |= wrong
        state = "on" if include[name] else "off"
        print(f": {state} ({words}); tiles: {best or 'the defaults'}", file=sys.stderr)
    config = {
        "version": CONFIG_VERSION,
        "device": hardware.name(device),
        **({"register": list(registry.FILES)} if registry.FILES else {}),
        "include": [name for name, wins in include.items() if wins],
        "tiles": tiles,
    }
    return yaml.safe_dump(config, sort_keys=False), any_wrong
