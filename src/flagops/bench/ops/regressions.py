"""Compares two benchmark runs."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from flagops.bench.reports import text
from flagops.bench.results import CORE_CACHE_BYTES, DIRECT, OURS, Report, Result

# Between processes, memory placement alone moves a median by more than the spread within one.
NOISE_FLOOR = 0.25
_SPREADS = 2
_HIDDEN = 4  # times the floor: a slowdown that a pass must rule out. By default, twofold.
_BEYOND_PLACEMENT = 4  # no placing of a CPU's threads has slowed an op this many times
# Threads that take this many times as long as one thread have waited for a core: a scheduler's
# time slice is milliseconds, whatever the op.
_STARVED = 2
# The floor's factor for an op whose data lies in the shared cache or in memory, and for one that
# was not also timed against a pass through that data.
_LARGE, _LARGE_WITHOUT_READS = 2, 4


class Change(NamedTuple):
    result: Result
    words: str
    regressed: bool = False
    unsure: bool = False  # it passes, but the noise could hide a slowdown to half the speed


def _slowdown(old: Result, new: Result) -> float:
    """Of the interleaved medians."""
    ratios = {
        n: new.timings[n].median / t.median for n, t in old.timings.items() if n in new.timings
    }
    # A slower kernel slows both ways of calling it; a busier machine slows the others too.
    ours = min(ratios.pop(name) for name in (OURS, DIRECT) if name in ratios)
    return ours / max(statistics.median_low(ratios.values() or [1]), 1)


def _judged(new: Result, words: str, slowdowns: list[float], noise: float, floor: float) -> Change:
    """It regresses if every measure says so. It is sure to be fine only if none leaves a doubt."""
    regressed = min(slowdowns) > 1 + noise
    could_hide = max(slowdowns) * (1 + noise) > 1 + _HIDDEN * max(floor, NOISE_FLOOR)
    return Change(new, words, regressed, could_hide and not regressed)


def _change(old: Result, new: Result, floor: float) -> Change:
    if not (old.timings and new.timings):
        return Change(new, new.skipped or "not timed in both runs", new.wrong or bool(old.timings))
    before, after = old.timings[OURS], new.timings[OURS]
    slowdown = _slowdown(old, new)
    times = f"{text.duration(before.median)} -> {text.duration(after.median)}"
    words = f"{times} (net {slowdown - 1:+.0%}"
    if not (old.one_thread and new.one_thread):
        noise = max(floor, _SPREADS * (before.spread + after.spread))
        return _judged(new, f"{words}, noise {noise:.0%})", [slowdown], noise, floor)
    was, now = old.one_thread, new.one_thread
    alone, least = [now.seconds / was.seconds, now.yardsticks / was.yardsticks], floor
    if old.reads and new.reads:
        alone, least = [*alone, new.reads / old.reads], floor * _LARGE
    elif new.reads or new.traffic > CORE_CACHE_BYTES:
        least *= _LARGE_WITHOUT_READS
    noise = math.hypot(least, was.spread + now.spread)  # independent causes
    starved = after.median > _STARVED * now.seconds
    lost_threads = not starved and slowdown > max(_BEYOND_PLACEMENT, 1 + noise)
    if starved:
        words += ", but slower than one thread, so not judged"
    words += f"; on one thread {min(alone) - 1:+.0%}, noise {noise:.0%})"
    return Change(new, words, True) if lost_threads else _judged(new, words, alone, noise, floor)


def changes(old: Report, new: Report, floor: float = NOISE_FLOOR) -> list[Change]:
    """One for each result that both runs have, each that has gone, and each other wrong one."""
    before, found = {result.key: result for result in old.results}, []
    for result in new.results:
        if result.key in before and before[result.key].shape == result.shape:
            found.append(_change(before.pop(result.key), result, floor))
        elif result.wrong:
            found.append(Change(result, result.skipped, regressed=True))
    gone = (result for result in before.values() if result.timings)
    return found + [Change(result, "not in the new run", regressed=True) for result in gone]


def in_common(old: Report, new: Report) -> bool:
    """Whether there is anything to judge."""
    shapes = {result.key: result.shape for result in old.results}
    return any(x.wrong or shapes.get(x.key) == x.shape for x in new.results)
