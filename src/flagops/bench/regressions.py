"""Compares two benchmark runs."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from flagops.bench.reports import text
from flagops.bench.results import CORE_CACHE_BYTES, DIRECT, OURS, OneThread, Report, Result

# Between processes, memory placement alone moves a median by more than the spread within one.
NOISE_FLOOR = 0.25
_SPREADS = 2
_BEYOND_PLACEMENT = 4  # no placing of a CPU's threads has slowed an op this many times
# Threads that take this many times as long as one thread have waited for a core: a scheduler's
# time slice is milliseconds, whatever the op.
_STARVED = 2
# The floor's factor for an op whose data lies in the shared cache or in memory, and for one that
# was not also timed against a pass through that data.
_LARGE, _LARGE_WITHOUT_READS = 2, 4


@dataclass(frozen=True)
class Change:
    result: Result
    words: str
    regressed: bool = False
    paired: bool = True


def _slowdown(old: Result, new: Result) -> float:
    """Of the interleaved medians."""
    ratios = {
        n: new.timings[n].median / t.median for n, t in old.timings.items() if n in new.timings
    }
    # A slower kernel slows both ways of calling it; a busier machine slows the others too.
    ours = min(ratios.pop(name) for name in (OURS, DIRECT) if name in ratios)
    return ours / max(statistics.median_low(ratios.values() or [1]), 1)


def _slowdown_on_one_thread(old: OneThread, new: OneThread) -> float:
    return min(new.seconds / old.seconds, new.yardsticks / old.yardsticks)


def _change(old: Result, new: Result, floor: float) -> Change:
    if not (old.timings and new.timings):
        return Change(new, new.skipped or "not timed in both runs", new.wrong)
    before, after = old.timings[OURS], new.timings[OURS]
    slowdown = _slowdown(old, new)
    words = (
        f"{text.duration(before.median)} -> {text.duration(after.median)} (net {slowdown - 1:+.0%}"
    )
    if not (old.one_thread and new.one_thread):
        noise = max(floor, _SPREADS * (before.spread + after.spread))
        return Change(new, f"{words}, noise {noise:.0%})", slowdown > 1 + noise)
    alone = _slowdown_on_one_thread(old.one_thread, new.one_thread)
    if old.reads and new.reads:
        alone, floor = min(alone, new.reads / old.reads), floor * _LARGE
    elif new.reads or new.traffic > CORE_CACHE_BYTES:
        floor *= _LARGE_WITHOUT_READS
    noise = math.hypot(floor, old.one_thread.spread + new.one_thread.spread)  # independent causes
    starved = after.median > _STARVED * new.one_thread.seconds
    lost_threads = not starved and slowdown > max(_BEYOND_PLACEMENT, 1 + noise)
    words += ", but slower than one thread, so not judged" * starved
    words += f"; on one thread {alone - 1:+.0%}, noise {noise:.0%})"
    return Change(new, words, alone > 1 + noise or lost_threads)


def changes(old: Report, new: Report, floor: float = NOISE_FLOOR) -> list[Change]:
    """One for each result that both runs have, and for each other wrong one of `new`."""
    before, found = {result.key: result for result in old.results}, []
    for result in new.results:
        if result.key in before and before[result.key].shape == result.shape:
            found.append(_change(before[result.key], result, floor))
        elif result.wrong:
            found.append(Change(result, result.skipped, regressed=True, paired=False))
    return found
