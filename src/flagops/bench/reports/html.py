"""The report as one self-contained page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from flagops.bench import plots, text
from flagops.bench.results import Report, Result, geometric_mean

Cell = tuple[str, float | None]  # the text, and the number that it sorts by
_OPS_IN_ONE_PLOT = 4
_DETAILS = ("Direct", "Share of copy")  # columns that only an op's own table has

_STYLE = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1d232b; max-width: 1120px;
       margin: 2em auto; padding: 0 1em; background: #fff; overflow-wrap: anywhere }}
h1 {{ margin-bottom: 0 }} h2 {{ margin: 1.8em 0 .3em; border-bottom: 1px solid #dde1e7 }}
h3 {{ margin: 2em 0 .2em }} section h3 {{ font-family: ui-monospace, monospace }}
h3 small, .quiet {{ color: #5d6875; font: 13px/1.5 system-ui, sans-serif }}
a {{ color: #1f5bb5; text-decoration: none }} a:hover {{ text-decoration: underline }}
.cards {{ display: flex; flex-wrap: wrap; gap: .8em; margin: 1.2em 0 }}
.card {{ flex: 1; min-width: 8em; padding: .7em 1em; background: #f4f6f8; border-radius: 8px }}
.card b {{ display: block; font-size: 2em; line-height: 1.2 }}
.win {{ color: {plots.WIN} }} .loss {{ color: {plots.LOSS} }} td.loss {{ font-weight: 600 }}
.alert {{ padding: .6em 1em; background: #fbecea; border-left: 4px solid {plots.LOSS} }}
.plots {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
         gap: 0 1em; align-items: start }}
svg {{ width: 100%; max-width: 560px; height: auto }}
svg text {{ font-family: system-ui, sans-serif !important }}
.scroll {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100%; font-size: 13px; white-space: nowrap }}
th, td {{ padding: .25em .6em; text-align: left; border-bottom: 1px solid #e6e9ee }}
td.shape {{ white-space: normal; min-width: 11em }}
tbody tr:hover {{ background: #f4f6f8 }}
.number {{ text-align: right; font-variant-numeric: tabular-nums }}
th button {{ all: unset; cursor: pointer }} th button:focus-visible {{ outline: auto }}
th[aria-sort=ascending]::after {{ content: " ▲" }}
th[aria-sort=descending]::after {{ content: " ▼" }}
"""
_SORTING = """
for (const heading of document.querySelectorAll("th")) heading.onclick = () => {
  const sign = heading.getAttribute("aria-sort") == "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0], cell = row => row.cells[heading.cellIndex];
  const order = (a, b) => "value" in a.dataset ? a.dataset.value - b.dataset.value
    : a.textContent.localeCompare(b.textContent, "en", {numeric: true});
  body.append(...[...body.rows].sort((a, b) => sign * order(cell(a), cell(b))));
};
"""


def _cell(column: str, words: str, value: float | None) -> str:
    if column == "Op":
        return f'<td><a href="#op-{escape(words)}">{escape(words)}</a></td>'
    if column == "Shape":
        return f'<td class="shape">{escape(words)}</td>'
    if value is None:
        return f"<td>{escape(words)}</td>"
    loss = " loss" * (words.endswith("x") and value < 1)
    return f'<td class="number{loss}" data-value="{value:g}">{escape(words)}</td>'


def _table(
    columns: Sequence[str], rows: Sequence[Sequence[Cell]], without: Sequence[str] = ()
) -> str:
    """A sortable table of the columns that have something to show."""
    shown = [
        i for i, name in enumerate(columns) if name not in without and any(r[i][0] for r in rows)
    ]
    head = "".join(
        f'<th class="{"" if rows[0][i][1] is None else "number"}">'
        f"<button>{columns[i]}</button></th>"
        for i in shown
    )
    body = "".join(f"<tr>{''.join(_cell(columns[i], *r[i]) for i in shown)}</tr>" for r in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _card(figure: str, caption: str, tone: str = "") -> str:
    words = escape(caption).replace("_", "_<wbr>")
    return f'<div class="card"><b class="{tone}">{escape(figure)}</b>{words}</div>'


def _plots(figures: Iterable[plots.Figure]) -> str:
    return f'<div class="plots">{"".join(map(plots.svg, figures))}</div>'


def by_op(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {op: [r for r in results if r.op == op] for op in dict.fromkeys(r.op for r in results)}


def _summary(compared: Sequence[Result]) -> list[str]:
    losses, mean = sum(r.speedup < 1 for r in compared), geometric_mean(compared)
    worst, tone = min(compared, key=lambda result: result.speedup), "loss" if losses else ""
    cards = [
        _card(text.times(mean), "the fastest peer, geometric mean", "win" if mean >= 1 else "loss"),
        _card(str(len(compared) - losses), "shapes faster", "win"),
        _card(str(losses), "shapes slower", tone),
        _card(text.times(worst.speedup), f"at worst: {worst.op}", tone),
    ]
    ops = sorted(by_op(compared).items(), key=lambda item: -geometric_mean(item[1]))
    half = len(ops) if len(ops) <= _OPS_IN_ONE_PLOT else (len(ops) + 1) // 2
    span = [result.speedup for result in compared]
    peers = ", ".join(dict.fromkeys(peer for result in compared for peer in result.speedups))
    return [
        f'<div class="cards">{"".join(cards)}</div>',
        _plots(plots.overview(dict(part), span) for part in (ops[:half], ops[half:]) if part),
        f'<p class="quiet">Peers: {escape(peers)}. A dot is a shape, and a bar is the op\'s '
        "geometric mean. In the red area flagops is slower.</p>",
    ]


def _index(report: Report) -> str:
    rows: list[list[Cell]] = []
    groups = text.by_mode(report)
    for mode, compared in groups.items():
        for op, results in by_op(compared).items():
            ratios = [result.speedup for result in results]
            row: list[Cell] = [(op, None), (mode * (len(groups) > 1), None)]
            row += [(text.times(x), x) for x in (geometric_mean(results), min(ratios), max(ratios))]
            row += [(str(n), n) for n in (len(ratios), sum(ratio < 1 for ratio in ratios))]
            rows.append([*row, ("" if results[0].default else "off", None)])
    return _table(("Op", "Mode", "Mean", "Worst", "Best", "Shapes", "Slower", "Default"), rows)


def _section(op: str, results: Sequence[Result], peers: Sequence[str]) -> str:
    state = "" if results[0].default else "off by default"
    parts = [f'<section id="op-{escape(op)}"><h3>{escape(op)} <small>{state}</small></h3>']
    if timed := [result for result in results if result.timings]:
        if any(result.rival for result in timed):
            parts.append(_plots([plots.speedups(timed, peers), plots.bandwidth(timed)]))
        parts.append(_table(text.COLUMNS, [text.cells(result) for result in timed], without=["Op"]))
    parts += [
        f'<p class="{"loss" if r.wrong else "quiet"}">'
        f"{escape(f'{text.label(r)}, {r.dtype}: {r.skipped}')}</p>"
        for r in results
        if r.skipped
    ]
    return "\n".join([*parts, "</section>"])


def page(report: Report) -> str:
    groups = text.by_mode(report)
    compared = [result for results in groups.values() for result in results]
    parts = [f'<h1>flagops benchmark</h1><p class="quiet">{escape(text.machine(report))}</p>']
    if wrong := dict.fromkeys(result.op for result in report.results if result.wrong):
        parts.append(f'<p class="alert"><b>Wrong results:</b> {escape(", ".join(wrong))}</p>')
    if not report.complete:
        parts.append('<p class="alert">The run was interrupted. These are its results so far.</p>')
    for title, results in groups.items():
        parts += [f"<h2>{title}</h2>" * (len(groups) > 1), *_summary(results)]
    if compared:
        losses = sorted((r for r in compared if r.speedup < 1), key=lambda result: result.speedup)
        table = _table(text.COLUMNS, [text.cells(result) for result in losses], _DETAILS)
        parts += [
            "<h2>Where flagops is slower</h2>",
            table if losses else "<p>Nowhere in this run.</p>",
        ]
    else:
        parts.append("<p>Nothing was timed against a peer.</p>")
    if notes := text.notes(report):
        parts.append(f"<h2>Notes</h2><ul>{''.join(f'<li>{escape(n)}</li>' for n in notes)}</ul>")
    parts.append(
        f'<h2>Each op</h2><p class="quiet">{escape(text.LEGEND)} Click a heading to sort.</p>'
    )
    peers = list(dict.fromkeys(peer for result in compared for peer in result.speedups))
    parts.append(_index(report))
    parts += [_section(op, results, peers) for op, results in by_op(report.results).items()]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>flagops benchmark</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>\n'
        + "\n".join(parts)
        + f"\n<script>{_SORTING}</script></html>\n"
    )
