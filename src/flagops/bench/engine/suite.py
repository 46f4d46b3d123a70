"""Runs the engines in turn, and writes the reports."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flagops.bench import child, timing
from flagops.bench.engine import process, report
from flagops.bench.engine.findings import Comparison, Latency, Setting, divergence
from flagops.bench.ops.suite import terminate_as_interrupt
from flagops.errors import ArgumentError
from flagops.files import write_text

_COMPARED = 16  # replies
_PAUSE = 0.3  # seconds
_SHOWN_OPS = 7
Hosts = Mapping[str, process.Host]  # by a setting's name, if it runs elsewhere


def _say(words: str) -> None:
    print(words, file=sys.stderr, flush=True)


class _Session:
    def __init__(self, found: Comparison, prompts: Sequence[str], logs: Path, hosts: Hosts) -> None:
        self._found, self._prompts, self._logs, self._hosts = found, prompts, logs, hosts
        self._replies: list[list[int]] = []  # stock's
        self._likeliest: list[dict[int, float]] = []

    def measure(self, settings: Sequence[Setting]) -> None:
        """These engines live at once, and take turns."""
        with ExitStack() as stack:
            calls = [(setting, self._start(setting, stack)) for setting in settings]
            for number in range(self._found.rounds):
                _say(f"round {number + 1} of {self._found.rounds}")
                for label, batch, sampling in self._found.workloads:
                    for setting, call in timing.turns(calls, number, _PAUSE):
                        run = Latency(*call("time", batch, self._found.tokens, sampling))
                        setting.runs.setdefault(label, []).append(run)
            for setting, call in calls:
                _say(f"{setting.name}: comparing replies, and profiling a step")
                self._compare(setting, call)
                setting.profile = _shortened(call("profile", *self._found.workloads[0][1:]))

    def _start(self, setting: Setting, stack: ExitStack) -> child.Call:
        found, log = self._found, self._logs / f"engine-{self._found.settings.index(setting)}.log"
        host = self._hosts.get(setting.name, process.HERE)
        call = stack.enter_context(process.started(setting.name, log, host))
        _say(f"{setting.name}: starting; its log is {log}")
        facts = call("start", found.model, setting.arguments, setting.enabling, self._prompts)
        found.machine |= facts["machine"]
        setting.dtype, setting.mode = facts["dtype"], facts["mode"]
        if facts["room"] <= max(found.tokens, 32):
            raise ArgumentError(
                f"the longest prompt leaves room for {facts['room']} tokens, and over "
                f"{max(found.tokens, 32)} are needed; shorten it, or raise --max-model-len"
            )
        for _, batch, sampling in found.workloads:
            call("time", batch, 4, sampling)
        return call

    def _compare(self, setting: Setting, call: child.Call) -> None:
        found = self._found
        replies = call("replies", _COMPARED, found.tokens, found.workloads[0].sampling)
        self._replies, found.compared = self._replies or replies, len(replies)
        likeliest = call("likeliest", self._replies)
        self._likeliest = self._likeliest or likeliest
        setting.equal = sum(map(list.__eq__, replies, self._replies)) / len(replies)
        setting.divergence = divergence(self._likeliest, likeliest)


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
    hosts: Hosts | None = None,
) -> None:
    """Fills `found`. The logs are kept only if an engine fails."""
    logs = Path(tempfile.mkdtemp(prefix="flagops-bench-"))
    session = _Session(found, prompts, logs, hosts or {})
    try:
        with terminate_as_interrupt():
            for settings in [found.settings] if together else [[x] for x in found.settings]:
                session.measure(settings)
    finally:
        if isinstance(sys.exception(), KeyboardInterrupt | None) or not any(logs.iterdir()):
            shutil.rmtree(logs)
    for kind, path in outputs.items():
        write_text(path, report.RENDERERS[kind](found))
        _say(f"wrote {path}")
