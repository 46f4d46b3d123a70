"""From the rows of quantised weights to what each width costs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from flagops.bench import stats
from flagops.evaluate.contenders import Contender
from flagops.evaluate.results import ResultRow, Results
from flagops.evaluate.tasks import Task


def _cost(rows: Sequence[ResultRow], plain: Sequence[ResultRow]) -> ResultRow:
    rises = [ours["loss"] - theirs["loss"] for ours, theirs in zip(rows, plain, strict=True)]
    return {name: rows[0][name] for name in ("task", "policy", "weight_bytes")} | {
        "contexts": len(rows),
        "kl": stats.student([row["kl"] for row in rows])._asdict(),
        "perplexity": math.exp(statistics.fmean(row["loss"] for row in rows)),
        "over_plain": stats.student(rises).exp()._asdict(),
    }


class Costs:
    """Over the passages that every contender has finished. The first is the plain model."""

    def __init__(
        self, tasks: Sequence[Task], contenders: Sequence[Contender], results: Results
    ) -> None:
        self.setup, self._rows = results.setup, list[ResultRow]()
        self.done, self.planned = 0, sum(len(task.samples) for task in tasks)
        for task in tasks:
            rows = ([results.row(task.name, x.name, c) for c in contenders] for x in task.samples)
            passages = [list(filter(None, own)) for own in rows if all(own)]
            each = list(zip(*passages, strict=True))
            self._rows += [_cost(own, each[0]) for own in each]
            self.done += len(passages)

    def summary(self) -> list[ResultRow]:
        return self._rows
