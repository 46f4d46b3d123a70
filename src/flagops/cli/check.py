"""The commands about ops: list, check, bench, compare and tune."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flagops import registry
from flagops._errors import UnsupportedError
from flagops._files import writable, write_text
from flagops.bench import accuracy, regressions, results, shapes, suite, text, tune
from flagops.cli import options as shared
from flagops.registry import Op
from flagops.runtime import hardware, runner
from flagops.runtime.spec import dtype_name

_REPORTS = ("json", "markdown", "html")


def _ops(options: argparse.Namespace) -> list[Op]:
    for file in options.register:
        registry.register(file)
    if ops := registry.select(",".join(options.ops or registry.OPS)):
        return ops
    raise ValueError("expected the name of an op or family, got an empty one")


def _require_device(options: argparse.Namespace) -> None:
    if reason := runner.unavailable(options.device):
        raise UnsupportedError(reason)


def _shapes(options: argparse.Namespace) -> shapes.Shapes:
    ops = _ops(options)
    if not options.shapes:
        return shapes.builtin(ops, options.quick)
    listed = shapes.load(options.shapes)
    if chosen := {op.name: listed[op.name] for op in ops if op.name in listed}:
        return chosen
    raise ValueError(f"{options.shapes}: shapes: has none for {', '.join(options.ops)}")


def _list(options: argparse.Namespace) -> int:
    reason = runner.unavailable(options.device)
    rows = [("Op", "Family", "Runs here", "Default", "Replaces")]
    for op in _ops(options):
        states: dict[str, str] = {}
        for target in op.targets:
            states.setdefault(target.name, "on" if op.is_on(options.device.type, target) else "off")
        first, *others = [(state, name) for name, state in states.items()] or [("-", "-")]
        runs = "no" if reason else " ".join(map(dtype_name, op.dtypes))
        rows += [(op.name, op.family, runs, *first), *(("", "", "", *other) for other in others)]
    print(
        f"Device: {hardware.name(options.device)}"
        + (f"; no kernel can run: {reason}" if reason else "")
    )
    print(text.aligned(rows))
    return 0


def _check(options: argparse.Namespace) -> int:
    _require_device(options)
    ops, missed, checked = _ops(options), [], 0
    print(f"Worst absolute error against the reference, on {hardware.name(options.device)}")
    for op in ops:
        cells, notes = [], {}
        for dtype in (dtype for dtype in op.dtypes if dtype in (options.dtype or op.dtypes)):
            calls = op.runner.calls
            try:
                worst, unsupported = accuracy.check(op, dtype, options.device)
                passed, words = worst.passed, f"{worst.error:.1e}"
            except Exception as error:  # one broken kernel must not hide the others' results
                passed, words, unsupported = False, "failed ", [f"{type(error).__name__}: {error}"]
            if passed and op.runner.calls == calls:
                cells.append(f"{dtype_name(dtype)} not run     ")
            else:
                cells.append(f"{dtype_name(dtype)} {words} {'ok  ' if passed else 'MISS'}")
                checked += 1
            notes.update(dict.fromkeys(unsupported))
            missed += [op.name] * (not passed)
        name = op.name.ljust(max(len(op.name) for op in ops))
        print("  ".join([name, *(cells or ["does not take this dtype"])]).rstrip(), flush=True)
        for note in notes:
            print(f"    not run: {note}")
    if not checked:
        raise UnsupportedError("nothing could be checked")
    print(f"MISSED: {', '.join(dict.fromkeys(missed))}" if missed else "All match.")
    return 1 if missed else 0


def _bench(options: argparse.Namespace) -> int:
    _require_device(options)
    outputs = {kind: getattr(options, kind) for kind in _REPORTS if getattr(options, kind)}
    report = suite.run(
        _shapes(options), options.dtype or (), options.device, outputs, options.quick
    )
    print(text.terminal(report))
    return 130 if not report.complete else 1 if any(r.wrong for r in report.results) else 0


def _compare(options: argparse.Namespace) -> int:
    if not 0 <= options.noise < math.inf:
        raise ValueError(f"--noise: expected a share such as 0.25, got {options.noise}")
    old, new = results.load(options.old), results.load(options.new)
    changes = regressions.changes(old, new, options.noise)
    if not changes:
        raise ValueError(f"{options.old} and {options.new} have no op, shape and dtype in common")
    for key in ("device", "threads"):
        if old.machine.get(key) != new.machine.get(key):
            print(f"Note: {key} differs: {old.machine.get(key)} -> {new.machine.get(key)}")
    rows = [
        (c.result.op, text.label(c.result), c.result.dtype, c.words, "REGRESSION" * c.regressed)
        for c in changes
    ]
    print(text.aligned(rows))
    for path, report in ((options.old, old), (options.new, new)):
        if not report.complete:
            print(f"Note: {path} is from an interrupted run")
    if absent := len(old.results) - sum(change.paired for change in changes):
        print(f"Note: {absent} results of {options.old} are not in {options.new}")
    count = sum(change.regressed for change in changes)
    print(f"{count or 'No'} regression{'s' * (count != 1)} in {len(changes)} results.")
    return 1 if count else 0


def _tune(options: argparse.Namespace) -> int:
    _require_device(options)
    chosen, output = _shapes(options), writable(options.output)
    config, any_wrong = tune.tune(chosen, options.dtype, options.device)
    write_text(output, config)
    print(
        f"wrote {options.output}; use it as enable(config=...) or FLAGOPS_ENABLE", file=sys.stderr
    )
    return 1 if any_wrong else 0


def add_commands(commands: Any) -> None:
    def command(name: str, run: Callable[[argparse.Namespace], int], purpose: str) -> Any:
        parser = commands.add_parser(name, help=purpose, description=purpose)
        parser.set_defaults(run=run)
        if run is not _compare:
            parser.add_argument(
                "ops", nargs="*", metavar="OP", help="ops or families (default: all)"
            )
            shared.add_device(parser)
            parser.add_argument(
                "--register",
                action="append",
                default=[],
                metavar="FILE",
                help="your own ops, as YAML",
            )
        if run in (_bench, _tune):
            parser.add_argument(
                "--quick", action="store_true", help="one shape per op, no Inductor"
            )
            parser.add_argument(
                "--shapes", type=Path, metavar="FILE", help="your own shapes, as YAML"
            )
        if run in (_check, _bench):
            parser.add_argument(
                "--dtype", type=shared.dtype, action="append", help="may be repeated"
            )
        return parser

    command("list", _list, "show the ops, what they replace, and what runs on this device")
    command("check", _check, "run each op against its reference on this device")
    bench = command("bench", _bench, "time each op beside its peers")
    for kind in _REPORTS:
        bench.add_argument(
            f"--{kind}", type=Path, metavar="FILE", help=f"write the report as {kind}"
        )
    compare = command("compare", _compare, "flag regressions between two results of bench --json")
    compare.add_argument("old", type=Path, metavar="OLD.json")
    compare.add_argument("new", type=Path, metavar="NEW.json")
    compare.add_argument(
        "--noise",
        type=float,
        default=regressions.NOISE_FLOOR,
        help="the least slowdown that counts (default: %(default)s)",
    )
    tuner = command("tune", _tune, "write a config with the best tiles and the ops that win here")
    tuner.add_argument("--dtype", type=shared.dtype, help="the dtype that you serve")
    tuner.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("flagops.yaml"),
        metavar="FILE",
        help="default: %(default)s",
    )
