"""The `bench` command."""

from __future__ import annotations

import argparse
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from flagops.bench.engine import process, prompts, report
from flagops.bench.engine import suite as engines
from flagops.bench.engine.findings import LEAST_ROUNDS, STOCK, Comparison, Setting, Workload
from flagops.bench.ops import suite
from flagops.bench.outputs import check
from flagops.bench.reports import text
from flagops.checks import expected, whole
from flagops.cli import options as shared
from flagops.errors import ArgumentError
from flagops.patch.config import choose
from flagops.runtime.spec import dtype_name

_REPORTS = ("json", "markdown", "html")
_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "seed": int}
_SAMPLING |= dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float)
_USUAL = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
_OF_MODES = ("-O", "-cc", "--compil", "--optimization", "--enforce", "--no-enforce")
_NOT_COMPILED = '--compilation-config={"mode": 0}'
_QUICK_SECONDS = 200  # a last round and the comparison of replies follow
_MOST_REQUESTS = 1 << 16
_OF_MODEL = ("config", "also", "prompts", "batch", "tokens", "rounds", "one_at_a_time", *_SAMPLING)


def _workloads(options: argparse.Namespace) -> list[Workload]:
    batches = [whole("--batch", size, 1) for size in dict.fromkeys(options.batch or (1, 8, 32))]
    if max(batches) > _MOST_REQUESTS:
        raise expected("--batch", f"at most {_MOST_REQUESTS:,}", f"{max(batches):,}")
    given = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    kind = "greedy" if not given or given.get("temperature") == 0 else "sampled"
    workloads = [Workload(f"{kind}, batch {n}", n, given or {"temperature": 0}) for n in batches]
    usual = Workload(f"sampled, batch {max(batches)}", max(batches), _USUAL)
    return workloads if given else [*workloads, usual]


def _settings(options: argparse.Namespace) -> list[Setting]:
    dtypes = [f"--dtype={dtype_name(dtype)}" for dtype in options.dtype or ()]
    if len(dtypes) > 1 or options.shapes or options.register:
        raise ArgumentError("--model takes one --dtype, no --shapes, and your own ops by --config")
    arguments, include = [*dtypes, *options.passed_on], ",".join(options.ops) or None
    settings = [Setting(STOCK, "stock vLLM", None, arguments)]
    for config in dict.fromkeys(options.config or [None]):
        choose(include, None, config, False)  # so that a mistake is found before any engine starts
        use = f"FLAGOPS_ENABLE={shlex.quote(config or include or '1')}"
        name = f"flagops with {config}" if config else "flagops"
        settings.append(Setting(name, use, {"include": include, "config": config}, arguments))
    first = settings[1]
    for words in dict.fromkeys(options.also or ()):
        try:
            more = [*arguments, *shlex.split(words)]
        except ValueError as error:
            raise expected("--also", "vLLM's arguments", f"{words!r} ({error})") from None
        name, use = f"{first.name} {words}", f"{first.use} with {words}"
        settings.append(Setting(name, use, first.enabling, more))
    has_dtype = any(word.startswith(("--dtype", "--config")) for word in arguments)
    if not (has_dtype or torch.cuda.device_count() or process.has_bfloat16()):
        wider = [*arguments, "--dtype=float32"]
        settings.insert(1, Setting(f"{STOCK} in float32", "stock vLLM", None, wider))
    return settings


def _without_compiling(found: Comparison) -> None:
    """It takes minutes on a CPU. flagops does without it by default, and still records."""
    for setting in found.settings:
        if not any(word.startswith(_OF_MODES) for word in setting.arguments):
            setting.arguments = [_NOT_COMPILED, *setting.arguments]
    if _NOT_COMPILED in found.settings[0].arguments:
        found.notes.append("To save time stock ran eagerly; without --quick it is compiled.")


def _run_model(options: argparse.Namespace, outputs: Mapping[str, Path]) -> int:
    tokens, rounds = (16, 5) if options.quick else (64, 9)
    found = Comparison(
        options.model,
        whole("--tokens", tokens if options.tokens is None else options.tokens, 2),
        whole("--rounds", rounds if options.rounds is None else options.rounds, LEAST_ROUNDS),
        _workloads(options),
        _settings(options),
    )
    asked = prompts.read(options.prompts) if options.prompts else prompts.BUILT_IN
    check(outputs.values(), [options.prompts, *(options.config or ())], options.model)
    # Each engine takes most of a GPU's memory.
    together = not (options.one_at_a_time or torch.cuda.device_count())
    if options.quick and not torch.cuda.device_count():
        _without_compiling(found)
    is_hurried = options.quick and options.rounds is None
    engines.run(found, asked, outputs, together, _QUICK_SECONDS if is_hurried else math.inf)
    print(report.terminal(found), end="")
    return 0


def run(options: argparse.Namespace) -> int:
    outputs = {kind: getattr(options, kind) for kind in _REPORTS if getattr(options, kind)}
    if options.model is not None:
        return _run_model(options, outputs)
    if given := [name for name in _OF_MODEL if getattr(options, name) is not None]:
        raise ArgumentError(f"--{given[0].replace('_', '-')} needs --model")
    shared.require_device(options)
    shapes = shared.chosen_shapes(options)
    check(outputs.values(), [options.shapes])
    found = suite.run(shapes, options.dtype or (), options.device, outputs, options.quick)
    print(text.terminal(found))
    return 130 if not found.complete else 1 if any(r.wrong for r in found.results) else 0


def add_options(parser: argparse.ArgumentParser) -> None:
    shared.add_ops(parser)
    shared.add_shapes(parser)
    shared.add_dtypes(parser)
    add: Any = parser.add_argument
    for kind in _REPORTS:
        add(f"--{kind}", type=Path, metavar="FILE", help=f"write the report as {kind}")

    about = "Times whole vLLM engines in place of ops. vLLM's own arguments follow a `--`."
    add = parser.add_argument_group("a model", about).add_argument
    add("--model", help="a folder, or a name on the hub")
    add("--config", action="append", metavar="FILE", help="of flagops; each is a setting to try")
    about = "one more setting, with these arguments of vLLM"
    add("--also", action="append", metavar="ARGS", help=about)
    add("--prompts", type=Path, metavar="FILE", help="one on each line, as text or JSON")
    about = "may be repeated (default: 1, 8 and 32)"
    add("--batch", type=int, action="append", metavar="N", help=about)
    add("--tokens", type=int, metavar="N", help="in each reply (default: 64; with --quick, 16)")
    add("--rounds", type=int, metavar="N", help="default: 9; with --quick, 3 to 5")
    about = "if the engines do not fit in memory together"
    add("--one-at-a-time", action="store_true", default=None, help=about)
    for name, parse in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=parse, metavar="X", help="as in vLLM")
