"""The report's plots. Each is as wide as a phone, so a wide page shows two side by side."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from flagops.bench.reports import text
from flagops.bench.reports.pages import INK, LOSS, WIN
from flagops.bench.results import Result, geometric_mean

_PEER_COLOURS, _PEER_MARKERS = ("#7a8594", "#2f6fd0", "#d98b12", "#8a4fbf", "#14919b"), "osD^v"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "flagops",
    "text.parse_math": False,
    "font.size": 9,
}
_WIDTH, _LETTER_WIDTH = 5.6, 0.072  # inches
_LABEL_LETTERS = 36  # on one line


def svg(figure: Figure) -> str:
    out = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return out.getvalue()[out.getvalue().index("<svg") :]


def _rows(labels: Sequence[str], title: str) -> tuple[Figure, Axes]:
    """A row per label. Margins are set by hand, since automatic layout draws everything twice."""
    lines = [textwrap.wrap(x, _LABEL_LETTERS, max_lines=2, placeholder="…") for x in labels]
    body = len(labels) * (0.36 if any(len(x) > 1 for x in lines) else 0.23) + 0.05
    top, bottom = 0.3, 0.5
    height = top + body + bottom
    figure = Figure(figsize=(_WIDTH, height))
    left = (0.2 + _LETTER_WIDTH * max([20, *(len(line) for x in lines for line in x)])) / _WIDTH
    axes = figure.add_axes((left, bottom / height, 0.97 - left, body / height))
    axes.set_yticks(range(len(labels)), ["\n".join(x) for x in lines])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(color="#e6e9ee")
    axes.set_axisbelow(True)
    axes.set_xlabel(title)
    return figure, axes


def _speedup_axis(axes: Axes, ratios: Sequence[float]) -> None:
    low, high = min([0.6, *ratios]) / 1.2, max([2.0, *ratios]) * 1.3
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    steps = (1, 2, 5) if high / low < 100 else (1, 3) if high / low < 2000 else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=9))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvspan(low, 1, color=LOSS, alpha=0.07, linewidth=0)
    axes.axvline(1, color=INK, linewidth=1)


def _labels(results: Sequence[Result]) -> list[str]:
    mixed = len({result.dtype for result in results}) > 1
    return [f"{text.label(x)}, {x.dtype}" if mixed else text.label(x) for x in results]


@matplotlib.rc_context(_STYLE)
def overview(by_op: Mapping[str, Sequence[Result]], span: Sequence[float] = ()) -> Figure:
    """Every shape of every op against its fastest peer. The axis also covers `span`."""
    figure, axes = _rows(list(by_op), "Speed-up over the fastest peer")
    points = [(r.speedup, row) for row, results in enumerate(by_op.values()) for r in results]
    ratios, rows = zip(*points, strict=True)
    colours = [WIN if ratio >= 1 else LOSS for ratio in ratios]
    axes.scatter(ratios, rows, s=26, alpha=0.8, c=colours, linewidths=0)
    means = [geometric_mean(results) for results in by_op.values()]
    axes.scatter(means, range(len(by_op)), marker="|", s=130, color=INK)
    _speedup_axis(axes, [*ratios, *span])
    return figure


@matplotlib.rc_context(_STYLE)
def speedups(results: Sequence[Result], peers: Sequence[str]) -> Figure:
    """One op's speed-up over each peer. `peers` fixes their colours across plots."""
    figure, axes = _rows(_labels(results), "Speed-up over each peer")
    for number, peer in enumerate(peers):
        points = [(r.speedups[peer], row) for row, r in enumerate(results) if peer in r.speedups]
        if points:
            style = number % len(_PEER_COLOURS)
            colour, marker = _PEER_COLOURS[style], _PEER_MARKERS[style]
            axes.scatter(*zip(*points, strict=True), s=30, color=colour, marker=marker, label=peer)
    _speedup_axis(axes, [x for result in results for x in result.speedups.values()])
    spacing = {"borderpad": 0, "handletextpad": 0, "columnspacing": 0.8}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, **spacing)
    return figure


@matplotlib.rc_context(_STYLE)
def bandwidth(results: Sequence[Result]) -> Figure:
    """One op's share of the bandwidth of a plain copy."""
    figure, axes = _rows(_labels(results), "Share of a plain copy's bandwidth")
    shares = [0 if math.isnan(r.bandwidth_share) else r.bandwidth_share for r in results]
    bars = axes.barh(range(len(results)), shares, height=0.55, color="#5b8fb9")
    axes.bar_label(bars, [f"{share:.0%}" if share else "" for share in shares], padding=3)
    axes.axvline(1, color=INK, linewidth=1, linestyle=":")
    axes.set_xlim(0, 1.18 * max(1, *shares))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=(1, 2.5, 5, 10)))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure
