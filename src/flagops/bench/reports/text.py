"""Results in words and tables, for the terminal, Markdown and the HTML page."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

from tabulate import tabulate

from flagops import registry
from flagops.bench.peers import VLLM
from flagops.bench.results import COPY, DIRECT, OURS, Report, Result, geometric_mean
from flagops.checks import counted

COLUMNS = (
    *("Op", "Shape", "dtype", "Speed-up", "flagops", "Spread", "Direct", "Fastest peer"),
    *("Its time", "Against vLLM", "Share of copy", "FLOP/s"),
)
LEGEND = (
    "Times are medians of interleaved rounds, through torch's dispatcher; Direct is flagops.ops, "
    "which skips it. Spread is the interquartile range. Speed-up is the fastest peer's time over "
    "ours. Share of copy compares with a plain copy of the bytes that the op must move."
)
_OFF = "off by default"
_IN_LAYERS = "on in layers, off by default in the dispatcher"
_ADVICE = {
    _OFF: "Off by default on this device: {}. 'flagops tune' turns on those that win here.",
    _IN_LAYERS: "These already run by default through vLLM's layers in eager mode, though its "
    "dispatcher keeps its own kernels: {}.",
}
_MARKDOWN = str.maketrans(
    {"<": "&lt;", "&": "&amp;", "\n": " ", "\r": " "} | {mark: f"\\{mark}" for mark in "\\|[*`"}
)


def say(words: str, end: str = "\n") -> None:
    """Progress and notes, which stay out of a report that is piped."""
    print(words, end=end, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{number(seconds * scale)} {unit}"


def number(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def times(ratio: float) -> str:
    return f"{number(ratio)}x"


def rate(per_second: float) -> str:
    scale, unit = (1e12, "T") if per_second >= 1e12 else (1e9, "G")
    return f"{number(per_second / scale)} {unit}"


def verdict(result: Result) -> str:
    ours = duration(result.timings[OURS].median) if result.timings else ""
    if not result.rival:
        return result.skipped or ours
    slower = " (slower)" if result.speedup < 1 else ""
    return f"{ours}, {times(result.speedup)} {result.rival}{slower}"


def label(result: Result) -> str:
    return f"{result.label}, graph replay" if result.mode == "graph" else result.label


def cells(result: Result) -> list[tuple[str, float | None]]:
    """One row under COLUMNS: each cell's text, and the number that it sorts by."""
    timings, rival, vllm = result.timings, result.rival, result.speedups.get(VLLM)

    def time_of(name: str | None) -> tuple[str, float | None]:
        timing = timings.get(name or "")
        return (duration(timing.median), timing.median) if timing else ("", 0)

    return [
        *((words, None) for words in (result.op, label(result), result.dtype)),
        (times(result.speedup), result.speedup) if rival else ("", 0),
        time_of(OURS),
        (f"{timings[OURS].spread:.0%}", timings[OURS].spread),
        time_of(DIRECT),
        (rival or "", None),
        time_of(rival),
        (times(vllm), vllm) if vllm else ("", 0),
        (f"{result.bandwidth_share:.0%}", result.bandwidth_share) if COPY in timings else ("", 0),
        (rate(result.flops_per_second) if result.flops else "", result.flops_per_second),
    ]


def by_mode(report: Report) -> dict[str, list[Result]]:
    """The results that have a peer, under their mode's title. Modes are never averaged together."""
    modes = {"eager": "Eager calls", "graph": "Graph replays"}
    groups = {
        title: [result for result in report.results if result.rival and result.mode == mode]
        for mode, title in modes.items()
    }
    return {title: results for title, results in groups.items() if results}


def headline(report: Report) -> str:
    groups, sentences = by_mode(report), []
    for title, results in groups.items():
        losses, count = sum(result.speedup < 1 for result in results), len(results)
        mode = f"{title}: " if len(groups) > 1 else ""
        sentences.append(
            f"{mode}{times(geometric_mean(results))} the fastest peer, as the geometric mean of "
            f"{counted(count, 'shape')}: faster on {count - losses}, slower on {losses}."
        )
    sentences = sentences or ["Nothing was timed against a peer."]
    if wrong := dict.fromkeys(result.op for result in report.results if result.wrong):
        sentences.append(f"WRONG RESULTS: {', '.join(wrong)}.")
    return " ".join(sentences if report.complete else [*sentences, "The run was interrupted."])


def default_state(report: Report, result: Result) -> str:
    """Nothing, if enable() replaces what the op was timed against."""
    if result.default:
        return ""
    kind, op = "cpu" if "threads" in report.machine else "cuda", registry.OPS.get(result.op)
    in_layers = op and any(t.kind == "layer" and op.is_on(kind, t) for t in op.targets)
    return _IN_LAYERS if in_layers else _OFF


def notes(report: Report) -> list[str]:
    """What was not timed and why, and which ops are off by default."""
    lines = [f"{r.op} ({label(r)}, {r.dtype}): {r.skipped}" for r in report.results if r.skipped]
    for state, advice in _ADVICE.items():
        ops = (result.op for result in report.results if default_state(report, result) == state)
        if names := dict.fromkeys(ops):
            lines.append(advice.format(", ".join(names)))
    missing: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in report.results:
        for peer_and_reason in result.unavailable.items():
            missing[peer_and_reason][result.op] = None
    ran = {peer for result in report.results for peer in result.timings}
    reasons = Counter(peer for peer, _ in missing)
    for (peer, reason), names in sorted(missing.items()):
        where = f" for {', '.join(names)}" if peer in ran or reasons[peer] > 1 else ""
        lines.append(f"{peer} did not run{where}: {reason}")
    return lines


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Cells are text: a name such as 1.10 is not a number to be formatted."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def escaped(words: str) -> str:
    return words.translate(_MARKDOWN)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[escaped(cell) for cell in row] for row in rows]
    return tabulate(cells[1:], cells[0], tablefmt="github", disable_numparse=True)


def _rows(report: Report) -> list[Sequence[str]]:
    """The last column is there only if an op fills it."""
    timed = [result for result in report.results if result.timings]
    end = None if any(result.flops for result in timed) else -1
    return [COLUMNS[:end], *([words for words, _ in cells(result)][:end] for result in timed)]


def machine(report: Report) -> str:
    return "; ".join(f"{name}: {value}" for name, value in report.machine.items())


def terminal(report: Report) -> str:
    narrow = [[*(row[i] for i in (0, 1, 2, 4, 5, 3, 7)), *row[10:]] for row in _rows(report)]
    return "\n".join([machine(report), "", aligned(narrow), "", *notes(report), headline(report)])


def markdown(report: Report) -> str:
    listed = "\n".join(f"- {escaped(note)}" for note in notes(report))
    parts = ["# flagops benchmark", escaped(machine(report)), escaped(headline(report)), LEGEND]
    return "\n\n".join([*parts, markdown_table(_rows(report)), listed]).rstrip() + "\n"
