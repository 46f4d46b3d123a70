"""The report as one self-contained page. Its layout is in `templates/`."""

from __future__ import annotations

from collections.abc import Sequence

from flagops.bench.reports import plots, text
from flagops.bench.reports.pages import TEMPLATES
from flagops.bench.results import Report, Result, geometric_mean

Cell = tuple[str, float | None]  # the text, and the number that it sorts by
_OPS_IN_ONE_PLOT = 4

TEMPLATES.globals.update(plots=plots, text=text, geometric_mean=geometric_mean)
TEMPLATES.filters["cells"] = text.cells


def by_op(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {op: [r for r in results if r.op == op] for op in dict.fromkeys(r.op for r in results)}


def _overview(compared: Sequence[Result]) -> list[plots.Figure]:
    ops = sorted(by_op(compared).items(), key=lambda item: -geometric_mean(item[1]))
    half = len(ops) if len(ops) <= _OPS_IN_ONE_PLOT else (len(ops) + 1) // 2
    span = [result.speedup for result in compared]
    return [plots.overview(dict(part), span) for part in (ops[:half], ops[half:]) if part]


def _peers(compared: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(peer for result in compared for peer in result.speedups))


def _index(report: Report) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    groups = text.by_mode(report)
    for mode, compared in groups.items():
        for op, results in by_op(compared).items():
            ratios = [result.speedup for result in results]
            row: list[Cell] = [(op, None), (mode if len(groups) > 1 else "", None)]
            row += [(text.times(x), x) for x in (geometric_mean(results), min(ratios), max(ratios))]
            row += [(str(n), n) for n in (len(ratios), sum(ratio < 1 for ratio in ratios))]
            rows.append([*row, (text.default_state(report, results[0]), None)])
    return rows


def page(report: Report) -> str:
    groups = text.by_mode(report)
    return TEMPLATES.get_template("report.html").render(
        report=report,
        groups=groups,
        compared=[result for results in groups.values() for result in results],
        index=_index(report),
        ops=by_op(report.results),
        overview=_overview,
        peers=_peers,
    )
