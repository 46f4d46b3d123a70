"""What `evaluate` found, for the terminal and as a page."""

from __future__ import annotations

import itertools
import math
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from flagops.bench.reports import text
from flagops.bench.reports.pages import TEMPLATES
from flagops.checks import counted, printable
from flagops.evaluate import findings
from flagops.evaluate.contenders import BASELINES, PLAIN
from flagops.evaluate.costs import Costs
from flagops.evaluate.findings import VERDICTS, Findings, Score, Standings
from flagops.evaluate.tasks import Sample

LEGEND = (
    "Intervals hold 95%, and count each context once however many questions it has. Better and "
    "worse are paired tests at that level against a baseline with the same budget, with no "
    "allowance for their number. Answers need at least six contexts on which the two differ."
)
_COSTS_LEGEND = (
    "KL is the divergence from the plain model's predictions, in nats a token. Megabytes are those "
    "of the linear layers, experts and head. Intervals hold 95%, and count each passage once."
)
_STRIP_CELLS = 256
_MOST_WORDS = 400_000  # tokens of text that one task shows, over all its policies


def _rise(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _spread(
    show: Callable[[float], str], value: float, low: float | None, high: float | None
) -> str:
    return show(value) + ("" if low is None or high is None else f" ({show(low)} to {show(high)})")


def interval(standings: Standings, score: Score) -> str:
    if standings.task.reply_tokens:
        return f"{score.estimate.low:.0%} to {score.estimate.high:.0%}"
    return "" if score is standings.full else _spread(_rise, *score.estimate)


def _headings(standings: Standings) -> tuple[str, str]:
    return ("Right", "Interval") if standings.task.reply_tokens else ("Perplexity", "Over full")


def _unfinished(found: Findings | Costs) -> str:
    if found.done == found.planned:
        return ""
    done = f"{found.done:,} of {found.planned:,} samples"
    return f"Incomplete: {done}. The same command, less any --again, measures the rest."


def _cost_table(found: Costs) -> list[list[str]]:
    rows = [["Text", "Weights", "Megabytes", "Perplexity", "Over plain", "KL"]]
    for x in found.summary():
        row = [x["task"], x["policy"], f"{x['weight_bytes'] / 1e6:,.1f}", f"{x['perplexity']:.2f}"]
        costs = [_spread(_rise, **x["over_plain"]), _spread("{:.4f}".format, **x["kl"])]
        rows.append(row + (["", ""] if x["policy"] == PLAIN.policy else costs))
    return rows


def terminal(found: Findings | Costs) -> str:
    if isinstance(found, Costs):
        return "\n\n".join(filter(None, (_unfinished(found), text.aligned(_cost_table(found)))))
    parts = [" ".join(filter(None, (_unfinished(found), found.verdict())))]
    for standings in found.standings:
        rows = [["Policy", "Budget", "Kept", *_headings(standings)]]
        rows[0] += [f"Against {name}" for name in BASELINES]
        for score in itertools.chain([standings.full], *standings.budgets()):
            row = [score.contender.policy, str(score.contender.budget or ""), f"{score.kept:.0%}"]
            row += [str(score), interval(standings, score)]
            rows.append(row + [VERDICTS.get(score.against.get(x, 2), "") for x in BASELINES])
        parts += [f"{standings.task.name}: {standings.finding()}", text.aligned(rows)]
    return "\n".join(map(printable, "\n\n".join(parts).split("\n")))


class _Bar(NamedTuple):
    """An estimate's places along a cell, in percent."""

    zero: float
    value: float
    low: float
    high: float


def _bar(standings: Standings, score: Score) -> _Bar:
    least, most, zero = 0.0, 1.0, 0.0
    if not standings.task.reply_tokens:
        ends = [end for x in standings.scores for end in x.estimate if end is not None]
        least, most, zero = min(ends), max(ends), 1.0
    points = (zero, *(score.estimate.value if x is None else x for x in score.estimate))
    return _Bar(*(round(100 * (x - least) / (most - least or 1), 1) for x in points))


def _level(percent: float) -> int:
    """0 if no layer kept a token, 4 if all did, and thirds in between."""
    return 4 if percent >= 100 else math.ceil(percent * 3 / 100)


def _words(sample: Sample, kept: Sequence[int]) -> list[tuple[int, bool, str]]:
    """Stretches of one level, and whether they spell the first question's answer."""
    evidence = set(sample.questions[0].evidence if sample.questions else ())
    tokens = enumerate(zip(kept, sample.pieces, strict=False))
    runs = itertools.groupby(tokens, lambda x: (_level(x[1][0]), x[0] in evidence))
    return [(*kind, "".join(piece for _, (_, piece) in run)) for kind, run in runs]


def _strip(kept: Sequence[int]) -> list[tuple[int, int]]:
    """The whole prompt at a glance: each stretch's level, and its number of tokens."""
    width = -(-len(kept) // _STRIP_CELLS)
    cells = [kept[start : start + width] for start in range(0, len(kept), width)]
    runs = itertools.groupby(cells, lambda cell: _level(sum(cell) / len(cell)))
    return [(level, sum(map(len, run))) for level, run in runs]


class _Picture(NamedTuple):
    score: Score
    reply: dict | None
    strip: list[tuple[int, int]]
    words: list[tuple[int, bool, str]]  # none if the page would be too large


def _pictures(standings: Standings) -> list[list[_Picture]]:
    """For each budget."""
    sample = standings.task.samples[standings.task.pictured]
    if sample not in standings.samples:
        return []
    index, groups, room = standings.samples.index(sample), [], _MOST_WORDS
    for scores in standings.budgets():
        group = []
        for score in scores:
            if kept := (row := score.rows[index]).get("kept_percent"):
                words = _words(sample, kept) if (room := room - len(kept)) >= 0 else []
                reply = next(iter(row.get("replies", ())), None)
                group.append(_Picture(score, reply, _strip(kept), words))
        groups.append(group)
    return [group for group in groups if group]


def is_page_of(page: Path, results: Path) -> bool:
    """Whether `page` is the report of these results. Those of release 0.1.0 do not say whose."""
    with page.open("rb") as stream:
        head = stream.read(1 << 14).decode(errors="replace")
    if source := re.search(r'<meta name="flagops-results" content="(.*)">', head):
        return urllib.parse.unquote(source[1], errors="surrogateescape") == results.name
    opening = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Eviction on '
    return results.exists() and head.lstrip().startswith(opening)


def page(found: Findings | Costs, source: str = "") -> str:
    """`source` is the name of the results file."""
    source = urllib.parse.quote(source, errors="surrogateescape")
    shared = {"source": source, "unfinished": _unfinished(found)}
    if isinstance(found, Costs):
        return TEMPLATES.get_template("quantising.html").render(
            shared, setup=found.setup, rows=_cost_table(found), legend=_COSTS_LEGEND
        )
    return TEMPLATES.get_template("evaluation.html").render(
        shared,
        found=found,
        legend=LEGEND,
        baselines=BASELINES,
        verdicts=VERDICTS,
        budget_words=findings.budget_words,
        counted=counted,
        headings=_headings,
        interval=interval,
        bar=_bar,
        pictures=_pictures,
    )
