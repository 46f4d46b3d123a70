"""Runs the engines in turn, and writes the reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flagops.bench import child, timing
from flagops.bench.engine import process, report
from flagops.bench.engine.findings import Comparison, Latency, Setting, divergence
from flagops.bench.ops.suite import terminate_as_interrupt
from flagops.bench.reports.text import say
from flagops.errors import ArgumentError
from flagops.files import write_text

_COMPARED = 16  # replies
_PAUSE = 0.3  # seconds
_SHOWN_OPS = 7


def _start(found: Comparison, setting: Setting, call: child.Call, prompts: Sequence[str]) -> None:
    facts = call("start", found.model, setting.arguments, setting.enabling, prompts)
    found.machine |= facts["machine"]
    setting.dtype, setting.mode = facts["dtype"], facts["mode"]
    if facts["room"] <= max(found.tokens, 32):
        raise ArgumentError(
            f"the longest prompt leaves room for {facts['room']} tokens, and over "
            f"{max(found.tokens, 32)} are needed; shorten it, or raise --max-model-len"
        )
    for _, batch, sampling in found.workloads:
        call("time", batch, 4, sampling)


def _time(found: Comparison, engines: Sequence[tuple[Setting, child.Call]]) -> None:
    for number in range(found.rounds):
        say(f"round {number + 1} of {found.rounds}")
        for label, batch, sampling in found.workloads:
            for setting, call in timing.turns(engines, number, _PAUSE):
                run = Latency(*call("time", batch, found.tokens, sampling))
                setting.runs.setdefault(label, []).append(run)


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
    hosts: Mapping[str, process.Host] = {},  # by a setting's name, if it runs elsewhere
) -> None:
    """Fills `found`. The logs are kept only if an engine fails."""
    stock: dict[str, Any] = {}
    for settings in [found.settings] if together else [[x] for x in found.settings]:
        with terminate_as_interrupt(), ExitStack() as stack:  # these live at once, and take turns
            engines = []
            for setting in settings:
                log = stack.enter_context(child.temporary_log())
                host = hosts.get(setting.name, process.HERE)
                call = stack.enter_context(process.started(setting.name, log, host))
                say(f"{setting.name}: starting; its log is {log}")
                _start(found, setting, call, prompts)
                engines.append((setting, call))
            _time(found, engines)
            for setting, call in engines:
                _compare(found, setting, call, stock)
    for kind, path in outputs.items():
        write_text(path, report.RENDERERS[kind](found))
        say(f"wrote {path}")
