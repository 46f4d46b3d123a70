"""Results in words and tables, for the terminal, Markdown and the HTML page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flagops.bench.peers import VLLM
from flagops.bench.results import DIRECT, OURS, Report, Result, geometric_mean

COLUMNS = ("Op", "Shape", "dtype", "flagops", "Spread", "Direct", "Fastest peer", "Its time")
COLUMNS += ("Speed-up", "Against vLLM", "Share of copy")  # type: ignore[assignment]
LEGEND = (
    "Times are medians of interleaved rounds, through torch's dispatcher; Direct is flagops.ops, "
    "which skips it. Spread is the interquartile range. Speed-up is the fastest peer's time over "
    "ours. Share of copy compares with a plain copy of the bytes that the op must move."
)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{number(seconds * scale)} {unit}"


def number(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def times(ratio: float) -> str:
    return f"{number(ratio)}x"


def verdict(result: Result) -> str:
    if not result.rival:
        return result.skipped or duration(result.timings[OURS].median)
    slower = " (slower)" * (result.speedup < 1)
    return (
        f"{duration(result.timings[OURS].median)}, {times(result.speedup)} {result.rival}{slower}"
    )


def label(result: Result) -> str:
    return result.label + ", graph replay" * (result.mode == "graph")


def cells(result: Result) -> list[tuple[str, float | None]]:
    """One row under COLUMNS: each cell's text, and the number that it sorts by."""
    timings, rival, vllm = result.timings, result.rival, result.speedups.get(VLLM)

    def time_of(name: str | None) -> tuple[str, float | None]:
        return (
            (duration(timings[name].median), timings[name].median) if name in timings else ("", 0)
        )

    return [
        *((words, None) for words in (result.op, label(result), result.dtype)),
        time_of(OURS),
        (f"{timings[OURS].spread:.0%}", timings[OURS].spread),
        time_of(DIRECT),
        (rival or "", None),
        time_of(rival),
        (times(result.speedup), result.speedup) if rival else ("", 0),
        (times(vllm), vllm) if vllm else ("", 0),
        (f"{result.bandwidth_share:.0%}", result.bandwidth_share),
    ]


def headline(report: Report) -> str:
    compared = [result for result in report.results if result.rival]
    unfinished = "" if report.complete else " The run was interrupted."
    if not compared:
        return "Nothing was timed against a peer." + unfinished
    losses = sum(result.speedup < 1 for result in compared)
    return (
        f"Geometric mean {times(geometric_mean(compared))} the fastest peer over {len(compared)} "
        f"shapes: faster on {len(compared) - losses}, slower on {losses}.{unfinished}"
    )


def notes(report: Report) -> list[str]:
    """What was not timed and why, and which ops are off by default."""
    lines = [f"{r.op}, {label(r)}: {r.skipped}" for r in report.results if r.skipped]
    if off := dict.fromkeys(r.op for r in report.results if not r.default):
        lines.append(
            f"Off by default on this device, so enable() needs include=: {', '.join(off)}."
        )
    missing: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in report.results:
        for peer_and_reason in result.unavailable.items():
            missing[peer_and_reason][result.op] = None
    everything = {result.op for result in report.results}
    for (peer, reason), ops in missing.items():
        where = "" if ops.keys() == everything else f" for {', '.join(ops)}"
        lines.append(f"{peer} did not run{where}: {reason}")
    return lines


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    escape = str.maketrans({"|": "\\|", "<": "&lt;", "\n": " "})
    lines = [f"| {' | '.join(cell.translate(escape) for cell in row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _rows(report: Report) -> list[Sequence[str]]:
    return [COLUMNS, *([words for words, _ in cells(r)] for r in report.results if r.timings)]


def machine(report: Report) -> str:
    return "; ".join(f"{name}: {value}" for name, value in report.machine.items())


def terminal(report: Report) -> str:
    narrow = [[row[i] for i in (0, 1, 2, 3, 4, 6, 8, 10)] for row in _rows(report)]
    return "\n".join([machine(report), "", aligned(narrow), "", *notes(report), headline(report)])


def markdown(report: Report) -> str:
    listed = "\n".join(f"- {note.replace('<', '&lt;')}" for note in notes(report))
    parts = ["# flagops benchmark", machine(report), headline(report), LEGEND]
    return "\n\n".join([*parts, markdown_table(_rows(report)), listed]).rstrip() + "\n"
