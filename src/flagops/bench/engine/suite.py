"""Runs the engines in turn, and writes the reports."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from flagops.bench import child, timing
from flagops.bench.engine import process, report
from flagops.bench.engine.findings import LEAST_ROUNDS, Comparison, Latency, Setting, divergence
from flagops.bench.ops.suite import terminate_as_interrupt
from flagops.bench.reports.text import say
from flagops.errors import ArgumentError, UnsupportedError
from flagops.files import write_text

_COMPARED = 16  # replies
_PAUSE = 0.3  # seconds
_SHOWN_OPS = 7
_FAR_BEHIND = {"later_token": 3, "whole": 2}  # in the warm-up, which is noisy, and in a round
_Engines = Sequence[tuple[Setting, child.Call]]


def _start(found: Comparison, setting: Setting, call: child.Call, prompts: Sequence[str]) -> bool:
    try:
        facts = call("start", found.model, setting.arguments, setting.enabling, prompts)
    except UnsupportedError:
        if setting not in found.stocks[1:]:
            raise
        found.notes.append(f"The engine {setting.name!r} did not start, and is left out.")
        return False  # some formats of weights need 16 bits
    found.machine |= facts["machine"]
    setting.dtype, setting.mode = facts["dtype"], facts["mode"]
    if facts["room"] <= max(found.tokens, 32):
        raise ArgumentError(
            f"the longest prompt leaves room for {facts['room']} tokens, and over "
            f"{max(found.tokens, 32)} are needed; shorten it, or raise --max-model-len"
        )
    return True


def _drop_slow_stock(engines: _Engines, figure: str) -> None:
    """A dtype that is far behind would only take up the time."""
    stocks = [setting.runs for setting, _ in engines if setting.enabling is None]
    for label in {label for runs in stocks for label in runs}:
        timed = [(getattr(runs[label][0], figure), runs) for runs in stocks if label in runs]
        for seconds, runs in timed:
            if seconds > _FAR_BEHIND[figure] * min(each for each, _ in timed):
                del runs[label]


def _time(found: Comparison, engines: _Engines, is_late: Callable[[], bool]) -> None:
    for setting, call in engines:
        for label, batch, sampling in found.workloads:
            setting.runs[label] = [Latency(*call("time", batch, 4, sampling))]
        call("replayed")
    _drop_slow_stock(engines, "later_token")
    for setting, _ in engines:
        setting.runs = {label: [] for label in setting.runs}
    for number in range(found.rounds):
        if number >= LEAST_ROUNDS and is_late():
            found.rounds = number
            break
        say(f"round {number + 1} of {found.rounds}")
        for label, batch, sampling in found.workloads:
            for setting, call in timing.turns(engines, number, _PAUSE):
                if label in setting.runs:
                    run = Latency(*call("time", batch, found.tokens, sampling))
                    setting.runs[label].append(run)
        if not number:
            _drop_slow_stock(engines, "whole")
    for setting, call in engines:
        setting.replayed = call("replayed")


def _compare(found: Comparison, setting: Setting, call: child.Call, stock: dict[str, Any]) -> None:
    """The first call, which is stock's, leaves its answers in `stock`."""
    say(f"{setting.name}: comparing replies, and profiling a step")
    _, batch, sampling = found.workloads[0]
    replies = call("replies", _COMPARED, found.tokens, sampling)
    likeliest = call("likeliest", stock.setdefault("replies", replies))
    found.compared = len(replies)
    setting.equal = sum(map(list.__eq__, replies, stock["replies"])) / len(replies)
    setting.divergence = divergence(stock.setdefault("likeliest", likeliest), likeliest)
    setting.profile = _shortened(call("profile", batch, sampling))


def _shortened(profile: dict[str, Any]) -> dict[str, Any]:
    ops = sorted(profile["ops"].items(), key=lambda item: -item[1])
    shown = dict(ops[:_SHOWN_OPS]) | {"other ops": sum(x for _, x in ops[_SHOWN_OPS:])}
    shown["Python, and waiting"] = max(profile["seconds"] - sum(shown.values()), 0)
    return profile | {"ops": {name: round(seconds, 6) for name, seconds in shown.items()}}


def run(
    found: Comparison,
    prompts: Sequence[str],
    outputs: Mapping[str, Path],
    together: bool,
    seconds: float = math.inf,  # after which no round starts that can be left out
) -> None:
    """Fills `found`. The logs are kept only if an engine fails."""
    stock: dict[str, Any] = {}
    elapsed = timing.clock()

    def is_late() -> bool:
        return together and elapsed() > seconds  # apart, all must run as many rounds as the first

    for settings in [found.settings] if together else [[x] for x in found.settings]:
        with terminate_as_interrupt(), ExitStack() as stack:  # these live at once, and take turns
            engines = []
            for setting in settings:
                log = stack.enter_context(child.temporary_log())
                call = stack.enter_context(process.started(setting.name, log))
                say(f"{setting.name}: starting; its log is {log}")
                engines.append((setting, call))
            started = process.at_once([partial(_start, found, *x, prompts) for x in engines])
            failed = [x for (x, _), runs in zip(engines, started, strict=True) if not runs]
            found.settings = [x for x in found.settings if x not in failed]
            if engines := [engine for engine in engines if engine[0] not in failed]:
                _time(found, engines, is_late)
            for setting, call in engines:
                _compare(found, setting, call, stock)
    for kind, path in outputs.items():
        write_text(path, report.RENDERERS[kind](found))
        say(f"wrote {path}")
