"""From rows to scores with intervals, and to what they say."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flagops.bench import stats
from flagops.bench.stats import Estimate
from flagops.checks import counted
from flagops.evaluate.contenders import BASELINES, Contender
from flagops.evaluate.results import ResultRow, Results
from flagops.evaluate.tasks import Sample, Task

VERDICTS = {1: "better", 0: "unclear", -1: "worse"}


def budget_words(contender: Contender) -> str:
    size = contender.budget
    return counted(size, "token") if isinstance(size, int) else f"{size} of the prompt"


@dataclass
class Score:
    """Of one policy at one budget on one task."""

    contender: Contender
    rows: list[ResultRow]
    merits: list[float]  # of each context: its share of right answers, or minus its loss
    # The share of right answers, or the perplexity over the full cache's.
    estimate: Estimate = Estimate(math.nan)  # noqa: RUF009
    against: dict[str, int] = field(default_factory=dict)  # each baseline: a key of `VERDICTS`

    @property
    def replies(self) -> list[ResultRow]:
        return [reply for row in self.rows for reply in row.get("replies", ())]

    @property
    def merit(self) -> float:
        return statistics.fmean(self.merits)

    @property
    def kept(self) -> float:
        return statistics.fmean(row["kept_tokens"] / row["prompt_tokens"] for row in self.rows)

    @property
    def answer_kept(self) -> float | None:
        shares = [x["answer_kept"] for x in self.replies if x["answer_kept"] is not None]
        return statistics.fmean(shares) if shares else None

    @property
    def wins(self) -> bool:
        return set(self.against.values()) == {1}

    def __str__(self) -> str:
        if not self.replies:
            return f"{math.exp(-self.merit):.2f}"
        if len(self.replies) > len(self.merits):  # contexts weigh alike, so questions do not
            return f"{self.merit:.0%}"
        return f"{sum(reply['right'] for reply in self.replies):,} of {len(self.replies):,}"


def _merits(samples: Sequence[Sample], rows: Sequence[ResultRow]) -> list[float]:
    contexts: dict[str, list[float]] = {}
    for sample, row in zip(samples, rows, strict=True):
        own = [x["right"] for x in row["replies"]] if "replies" in row else [-row["loss"]]
        contexts.setdefault(sample.context, []).extend(own)
    return list(map(statistics.fmean, contexts.values()))


def _gains(score: Score, other: Score) -> list[float]:
    return [ours - theirs for ours, theirs in zip(score.merits, other.merits, strict=True)]


class Standings:
    """Of one task, over the samples that every contender has finished."""

    def __init__(self, task: Task, contenders: Sequence[Contender], results: Results) -> None:
        self.task, self.scores = task, list[Score]()
        self.samples = [
            sample
            for sample in task.samples
            if all(results.row(task.name, sample.name, x) for x in contenders)
        ]
        for contender in contenders if self.samples else ():
            rows = [results.row(task.name, x.name, contender) or {} for x in self.samples]
            self.scores.append(Score(contender, rows, _merits(self.samples, rows)))
        for score in self.scores:
            self._judge(score)

    @property
    def full(self) -> Score:
        return self.scores[0]

    def budgets(self) -> list[list[Score]]:
        """The scores of each budget, best first."""
        groups: dict[Any, list[Score]] = {}
        for score in self.scores[1:]:
            groups.setdefault(score.contender.budget, []).append(score)
        return [sorted(group, key=lambda score: -score.merit) for group in groups.values()]

    def _judge(self, score: Score) -> None:
        if self.task.reply_tokens:
            score.estimate, sign = stats.wilson(score.merits), stats.sign_by_count
        else:
            score.estimate, sign = stats.student(_gains(self.full, score)).exp(), stats.sign_by_mean
        for other in self.scores if score.contender.policy not in BASELINES else ():
            baseline = other.contender
            if baseline.policy in BASELINES and baseline.budget == score.contender.budget:
                score.against[baseline.policy] = sign(_gains(score, other))

    def finding(self) -> str:
        """At the smallest budget, where policies differ most."""
        if self.task.reply_tokens and not self.full.merit:
            return "even the full cache gets no answer right, so this says nothing of eviction."
        group = min(self.budgets(), key=lambda scores: sum(score.kept for score in scores))
        if all(score.kept >= self.full.kept for score in group):
            return "every prompt fits in every budget, so none was compressed."
        first, *others = [x for x in group if x.against][:1] + [x for x in group if not x.against]
        tied = (x for x in group if x.against and x is not first and x.merit == first.merit)
        others = [*tied, *others]
        rest = ", ".join(f"{score.contender.policy} {score}" for score in others)
        own = f"gets {first} right" if self.task.reply_tokens else f"has a perplexity of {first}"
        return (
            f"keeping {budget_words(first.contender)}, {first.contender.policy} {own}; {rest}, "
            f"and the full cache {self.full}."
        )


class Findings:
    def __init__(
        self, tasks: Sequence[Task], contenders: Sequence[Contender], results: Results
    ) -> None:
        everything = [Standings(task, contenders, results) for task in tasks]
        self.setup, self.standings = results.setup, [x for x in everything if x.samples]
        self.done = sum(len(x.samples) for x in everything)
        self.planned = sum(len(task.samples) for task in tasks)

    def verdict(self) -> str:
        tried: dict[str, list[bool]] = {}
        for score in (score for x in self.standings for score in x.scores if score.against):
            tried.setdefault(score.contender.policy, []).append(score.wins)
        if not tried:
            return "Only the baselines ran." if self.standings else "No sample is finished yet."
        winners = sorted((x for x in tried if any(tried[x])), key=lambda x: -sum(tried[x]))
        if not winners:
            few = max(len(x.full.merits) for x in self.standings) < 10
            who = f"{next(iter(tried))} does not beat" if len(tried) == 1 else "No policy beats"
            caveat = ", on so few samples" if few else ""
            return f"{who} both recent and random beyond chance{caveat}."
        first, *others = winners
        return (
            f"{first} beats both recent and random beyond chance in {sum(tried[first])} of "
            + counted(len(tried[first]), "comparison")
            + "".join(f", {name} in {sum(tried[name])}" for name in others)
            + "."
        )

    def summary(self) -> list[ResultRow]:
        rows = []
        for standings in self.standings:
            for score in standings.scores:
                row: ResultRow = {"task": standings.task.name, "policy": score.contender.policy}
                row |= {"budget": score.contender.budget, "contexts": len(score.merits)}
                if standings.task.reply_tokens:
                    row["right"] = score.estimate._asdict()
                else:
                    row["perplexity"] = math.exp(-score.merit)
                    row["over_full"] = score.estimate._asdict()
                against = {name: VERDICTS[sign] for name, sign in score.against.items()}
                rows.append(row | {"kept": score.kept, "against": against})
        return rows
