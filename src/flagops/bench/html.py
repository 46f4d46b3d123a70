"""The report as one self-contained page."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from flagops.bench import plots, text
from flagops.bench.results import Report, Result, geometric_mean

_STYLE = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1d232b; max-width: 1120px; margin: 2em auto;
       padding: 0 1em; background: #fff }}
h1 {{ margin-bottom: 0 }} h2 {{ margin: 1.8em 0 .3em; border-bottom: 1px solid #dde1e7 }}
h3 {{ margin: 1.8em 0 .2em; font-family: ui-monospace, monospace }}
h3 small, .quiet {{ color: #5d6875; font: 13px/1.5 system-ui, sans-serif }}
.cards {{ display: flex; flex-wrap: wrap; gap: 1em; margin: 1.2em 0 }}
.card {{ flex: 1; min-width: 11em; padding: .7em 1em; background: #f4f6f8; border-radius: 8px }}
.card b {{ display: block; font-size: 2em; line-height: 1.2 }}
.win {{ color: {plots.WIN} }} .loss {{ color: {plots.LOSS} }} td.loss {{ font-weight: 600 }}
svg {{ width: 100%; height: auto }} .scroll {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100%; font-size: 13px; white-space: nowrap }}
th, td {{ padding: .25em .6em; text-align: left; border-bottom: 1px solid #e6e9ee }}
.number {{ text-align: right; font-variant-numeric: tabular-nums }}
th button {{ all: unset; cursor: pointer }} th button:focus-visible {{ outline: auto }}
th[aria-sort=ascending]::after {{ content: " ▲" }} th[aria-sort=descending]::after {{ content: " ▼" }}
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


def _cell(words: str, value: float | None) -> str:
    if value is None:
        return f"<td>{escape(words)}</td>"
    loss = " loss" * (words.endswith("x") and value < 1)
    return f'<td class="number{loss}" data-value="{value:g}">{escape(words)}</td>'


def _table(results: Sequence[Result], first_column: int = 0) -> str:
    rows = [text.cells(result)[first_column:] for result in results]
    head = "".join(
        f'<th class="{"" if value is None else "number"}"><button>{name}</button></th>'
        for name, (_, value) in zip(text.COLUMNS[first_column:], rows[0], strict=True)
    )
    body = "".join(f"<tr>{''.join(_cell(*cell) for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _card(figure: str, caption: str, tone: str = "") -> str:
    return f'<div class="card"><b class="{tone}">{escape(figure)}</b>{escape(caption)}</div>'


def by_op(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {op: [r for r in results if r.op == op] for op in dict.fromkeys(r.op for r in results)}


def _summary(compared: Sequence[Result]) -> list[str]:
    losses = sorted((r for r in compared if r.speedup < 1), key=lambda result: result.speedup)
    mean, worst = geometric_mean(compared), min(compared, key=lambda result: result.speedup)
    cards = [
        _card(text.times(mean), "the fastest peer, geometric mean", "win" if mean >= 1 else "loss"),
        _card(str(len(compared) - len(losses)), "shapes faster", "win"),
        _card(str(len(losses)), "shapes slower", "loss" if losses else ""),
        _card(text.times(worst.speedup), f"at worst: {worst.op}", "loss" if losses else ""),
    ]
    return [
        f'<div class="cards">{"".join(cards)}</div>',
        plots.svg(plots.overview(by_op(compared))),
        "<h2>Where flagops is slower</h2>",
        _table(losses) if losses else "<p>On none of these shapes.</p>",
    ]


def page(report: Report) -> str:
    compared = [result for result in report.results if result.rival]
    parts = [f'<h1>flagops benchmark</h1><p class="quiet">{escape(text.machine(report))}</p>']
    if wrong := dict.fromkeys(result.op for result in report.results if result.wrong):
        parts.append(f'<p class="loss"><b>Wrong results: {escape(", ".join(wrong))}</b></p>')
    if not (compared and report.complete):
        parts.append(f'<p class="loss">{escape(text.headline(report))}</p>')
    if compared:
        parts += _summary(compared)
    if notes := text.notes(report):
        parts.append(f"<h2>Notes</h2><ul>{''.join(f'<li>{escape(n)}</li>' for n in notes)}</ul>")
    parts.append(
        f'<h2>Each op</h2><p class="quiet">{escape(text.LEGEND)} Click a heading to sort.</p>'
    )
    peers = list(dict.fromkeys(peer for result in compared for peer in result.speedups))
    for op, results in by_op(compared).items():
        state = "" if results[0].default else ", off by default"
        parts.append(
            f"<h3>{escape(op)} <small>{text.times(geometric_mean(results))}{state}</small></h3>"
        )
        parts += [plots.svg(plots.one_op(results, peers)), _table(results, first_column=1)]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>flagops benchmark</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>\n'
        + "\n".join(parts)
        + f"\n<script>{_SORTING}</script></html>\n"
    )
