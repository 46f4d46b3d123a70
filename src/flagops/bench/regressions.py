"""Compares two benchmark runs."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from flagops.bench import text
from flagops.bench.results import DIRECT, OURS, Report, Result

# Between processes, memory placement alone moves a median by more than the spread within one.
NOISE_FLOOR = 0.25
_SPREADS = 2


@dataclass(frozen=True)
class Change:
    result: Result
    words: str
    regressed: bool = False


def _change(old: Result, new: Result, floor: float) -> Change:
    if not (old.timings and new.timings):
        return Change(new, new.skipped or "not timed in both runs", new.wrong)
    ratios = {
        n: new.timings[n].median / t.median for n, t in old.timings.items() if n in new.timings
    }
    # A slower kernel slows both ways of calling it; a busier machine slows the others too.
    ours = min(ratios.pop(name) for name in (OURS, DIRECT) if name in ratios)
    machine = max(statistics.median(ratios.values() or [1]), 1)
    noise = max(floor, _SPREADS * (old.timings[OURS].spread + new.timings[OURS].spread))
    before, after = (text.duration(result.timings[OURS].median) for result in (old, new))
    words = f"{before} -> {after} (others {machine - 1:+.0%}, noise {noise:.0%})"
    return Change(new, words, ours / machine > 1 + noise)


def changes(old: Report, new: Report, floor: float = NOISE_FLOOR) -> list[Change]:
    """One for each result that both runs have."""
    before = {result.key: result for result in old.results}
    return [
        _change(before[result.key], result, floor)
        for result in new.results
        if result.key in before and before[result.key].shape == result.shape
    ]
