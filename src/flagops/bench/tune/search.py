"""Finds each op's best tiles on this device, and whether it beats what it would replace."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from flagops import registry
from flagops.bench import peers, timing
from flagops.bench.ops.accuracy import Expectation
from flagops.bench.ops.measure import measure, restorer, too_large
from flagops.bench.ops.shapes import Shapes, described
from flagops.bench.reports import text
from flagops.bench.results import describe_machine
from flagops.cases import Arguments, Inputs, Shape
from flagops.checks import printable, shortened
from flagops.errors import UnsupportedError
from flagops.patch.config import Config
from flagops.registry import Op
from flagops.runtime import runner, settings
from flagops.runtime.spec import dtype_name

_SECONDS = 0.15
_WORTHWHILE = 1.03  # a smaller gain is within the noise, and the default stays
_TOLERABLE = 0.95  # no shape may be slower than this, against the original
_RECORDED = 20  # shapes of an op in its evidence; the worst, if there are more


class _Verdict(NamedTuple):
    wins: bool | None  # None if the measurements do not say
    words: str
    wrong: bool = False
    original: str = ""
    ratios: Mapping[str, float] = {}  # its time over ours, by described shape


class Tuning(NamedTuple):
    """By op. What was not measured is absent."""

    wins: dict[str, bool]
    tiles: dict[str, dict[str, int | None]]  # None where the default is as good as any
    wrong: list[str]
    evidence: Mapping[str, Mapping[str, Any]] = {}


def _gains(op: Op, arguments: Arguments, device: torch.device) -> dict[tuple[str, int], float]:
    """Of each other choice of each tile, one at a time, over the defaults."""
    expectation, restore = Expectation(op, arguments), restorer(op, arguments)
    op.runner.launches(arguments, target := op.runner.target(device))
    choices = [(name, size) for name, sizes in target.choices.items() for size in sizes[1:]]
    if not choices:
        return {}
    watches = {}
    for choice in (None, *choices):
        trial = runner.Runner(op.name, op.schema, op.launcher, op.mixed_devices)
        trial.tiles = dict([choice] if choice else [])
        try:
            if not expectation.compare(trial.call).passed:
                continue
        except Exception:  # such as a tile that needs more shared memory than this GPU has
            continue
        call = functools.partial(trial.call, *arguments)
        if device.type == "cuda" and (graph := timing.captured(call)):
            watches[str(trial.tiles)] = timing.replayed(graph, restore, device)
        else:
            watches[str(trial.tiles)] = timing.eager(call, restore, device)
    timings = timing.interleaved(watches, _SECONDS)
    default, others = timings.get("{}"), {x: timings.get(str(dict([x]))) for x in choices}
    return {x: default.median / t.median if default and t else 1e-9 for x, t in others.items()}


def best_tiles(
    op: Op, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device
) -> dict[str, int | None]:
    """For each tile that `shapes` use, the size that beats its default by the geometric mean."""
    if not op.runner.plans:
        return {}
    gains: dict[tuple[str, int], list[float]] = {}
    for shape in shapes.values():
        with suppress(UnsupportedError):
            if not too_large(op, shape, dtype, device):
                found = _gains(op, op.cases.make(Inputs(dtype, device), **shape), device)
                for choice, gain in found.items():
                    gains.setdefault(choice, []).append(gain)
    means = {choice: statistics.geometric_mean(values) for choice, values in gains.items()}
    return {
        name: size if means[name, size] > _WORTHWHILE else None
        for name, size in sorted(means, key=means.__getitem__)
    }


def _judge(
    op: Op, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device
) -> _Verdict:
    """Against vLLM's own code where that runs here, and otherwise against plain PyTorch."""
    # Where its dispatcher target stays off anyway, the op replaces only layers written in PyTorch.
    only_layers = device.type in op.default and not op.replaces_native(device.type)
    originals = (peers.EAGER,) if only_layers else (peers.VLLM, peers.EAGER)
    left_out = {name: "not needed" for name in peers.names(op) if name not in originals}
    ratios, original = dict[str, float](), peers.EAGER
    for label, shape in shapes.items():
        # On a GPU the last result is the graph replay, which is how vLLM decodes.
        result = measure(op, label, shape, dtype, device, seconds=_SECONDS, left_out=left_out)[-1]
        if result.wrong:
            return _Verdict(False, result.skipped, wrong=True)
        original = peers.VLLM if peers.VLLM in result.speedups else original
        if result.rival:
            ratios[described(shape)] = result.speedups.get(original, result.speedup)
    if not ratios:
        return _Verdict(None, "not measured")
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios.values())
    words = f"{text.times(mean)} {original}, at worst {text.times(worst)}"
    wins = mean >= 1 and worst >= _TOLERABLE
    if wins and original != peers.VLLM and device.type not in op.default:
        # It is off because it lost to vLLM, and beating plain PyTorch does not answer that.
        return _Verdict(None, f"{words}; vLLM did not run", False, original, ratios)
    return _Verdict(wins, words, False, original, ratios)


def _evidence(verdict: _Verdict) -> dict[str, Any]:
    if verdict.wrong:
        return {}
    ratios = verdict.ratios
    worst = sorted(ratios, key=ratios.__getitem__)[:_RECORDED]
    return {
        "against": verdict.original,
        "mean": round(statistics.geometric_mean(ratios.values()), 3),
        "shapes": len(ratios),
        "ratios": {shortened(s, 300): round(ratios[s], 3) for s in ratios if s in worst},
    }


def tune(
    shapes: Shapes, dtype: torch.dtype | None, device: torch.device, before: Config, model: str = ""
) -> Tuning:
    """`dtype` is the model's, and `model` only its name in the evidence."""
    evidence: dict[str, dict[str, Any]] = {}
    found, setting = Tuning({}, {}, [], evidence), describe_machine(device)
    if model:
        setting["model"] = printable(shortened(model, 300))
    for number, (name, op_shapes) in enumerate(shapes.items(), 1):
        op = registry.OPS[name]
        served = op.cases.served_dtype or dtype
        op_dtype = served if served is not None and served in op.dtypes else op.dtypes[0]
        text.say(f"[{number}/{len(shapes)}] {name}", end="")
        found.tiles[name] = best_tiles(op, op_shapes, op_dtype, device)
        merged = {**before.tiles.get(name, {}), **found.tiles[name]}
        tiles = {tile: size for tile, size in merged.items() if size is not None}
        with settings.configured(tiles={name: tiles}):
            verdict = _judge(op, op_shapes, op_dtype, device)
        if verdict.wins is not None:
            found.wins[name] = verdict.wins
        if verdict.wrong:
            found.wrong.append(name)
        state = {True: "wins", False: "off", None: "stays as it was"}[verdict.wins]
        outcome = f"{state} ({verdict.words})"
        if verdict.ratios or verdict.wrong:
            head = {"outcome": outcome, "dtype": dtype_name(op_dtype)}
            evidence[name] = head | _evidence(verdict) | {"setting": dict(setting)}
        text.say(f": {outcome}; tiles: {tiles or 'the defaults'}")
    return found
