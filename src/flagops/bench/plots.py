"""The report's plots."""

from __future__ import annotations

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from flagops.bench import text
from flagops.bench.results import Result, geometric_mean

WIN, LOSS, INK = "#1b7f5c", "#c8372d", "#333b45"
_PEER_STYLES = (
    ("#7a8594", "o"),
    ("#2f6fd0", "s"),
    ("#d98b12", "D"),
    ("#8a4fbf", "^"),
    ("#14919b", "v"),
)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "flagops",
    "text.parse_math": False,
    "font.size": 9,
}


def svg(figure: Figure) -> str:
    out = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return out.getvalue()[out.getvalue().index("<svg") :]


def _rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(color="#e6e9ee")
    axes.set_axisbelow(True)


def _speedup_axis(axes: Axes, ratios: Sequence[float], title: str) -> None:
    low, high = min([0.6, *ratios]) / 1.2, max([2.0, *ratios]) * 1.3
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvspan(low, 1, color=LOSS, alpha=0.07, linewidth=0)
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xlabel(title)


@matplotlib.rc_context(_STYLE)
def overview(by_op: dict[str, list[Result]]) -> Figure:
    """Every shape of every op against its fastest peer."""
    figure = Figure(figsize=(9, 0.8 + 0.24 * len(by_op)), layout="constrained")
    axes = figure.subplots()
    points = [(r.speedup, row) for row, results in enumerate(by_op.values()) for r in results]
    ratios, rows = zip(*points, strict=True)
    axes.scatter(
        ratios, rows, s=26, alpha=0.8, c=[WIN if x >= 1 else LOSS for x in ratios], linewidths=0
    )
    means = [geometric_mean(results) for results in by_op.values()]
    axes.scatter(means, range(len(by_op)), marker="|", s=130, color=INK)
    _rows(axes, list(by_op))
    _speedup_axis(
        axes,
        ratios,
        "Speed-up over the fastest peer (a dot per shape; the bar is the geometric mean)",
    )
    return figure


@matplotlib.rc_context(_STYLE)
def one_op(results: Sequence[Result], peers: Sequence[str]) -> Figure:
    """Speed-up over each peer, and share of a copy's bandwidth. `peers` fixes their colours."""
    figure = Figure(figsize=(11, 1.1 + 0.27 * len(results)), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for number, peer in enumerate(peers):
        if points := [
            (r.speedups[peer], row) for row, r in enumerate(results) if peer in r.speedups
        ]:
            colour, marker = _PEER_STYLES[number % len(_PEER_STYLES)]
            left.scatter(*zip(*points, strict=True), s=30, color=colour, marker=marker, label=peer)
    mixed = len({result.dtype for result in results}) > 1
    _rows(left, [text.label(result) + f", {result.dtype}" * mixed for result in results])
    _speedup_axis(
        left, [x for r in results for x in r.speedups.values()], "Speed-up over each peer"
    )
    left.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False, borderpad=0)
    shares = [result.bandwidth_share for result in results]
    bars = right.barh(range(len(results)), shares, height=0.55, color="#5b8fb9")
    right.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3)
    _rows(right, [""] * len(results))
    right.axvline(1, color=INK, linewidth=1, linestyle=":")
    right.set_xlim(0, 1.18 * max(1, *shares))
    right.xaxis.set_major_formatter(PercentFormatter(1))
    right.set_xlabel("Share of a plain copy's bandwidth")
    return figure
