"""`compare` on recorded times: seven `bench --quick sampling cache` runs of the same kernels.

They are from two cores of an AMD EPYC (AVX-512), which other programs kept busy. The yardstick
was chosen with these runs in view, so they guard the rule and do not prove it.
"""

import csv
import itertools
from dataclasses import replace
from pathlib import Path

import pytest

from flagops.bench.ops import one_thread, regressions
from flagops.bench.results import COPY, DIRECT, OURS, OneThread, Report, Result
from flagops.bench.timing import Timing


def runs(slowed=1):
    reports = {}
    with Path(__file__).with_name("identical_runs.csv").open() as stream:
        for row in csv.DictReader(stream):
            ours = {
                name: slowed * float(row[name])
                for name in (OURS, DIRECT, "seconds", "yardsticks", "reads")
            }
            timings = {name: Timing(ours.pop(name), 0) for name in (OURS, DIRECT)}
            timings |= {name: Timing(float(row[name]), 0) for name in ("PyTorch", COPY)}
            result = Result(row["op"], "", {}, "", True, "eager", int(row["traffic"]), timings)
            result.reads = ours.pop("reads")
            result.one_thread = OneThread(spread=float(row["spread"]), **ours)
            reports.setdefault(row["run"], Report({})).results.append(result)
    return list(reports.values())


def test_at_most_one_pair_of_identical_runs_in_twenty_alarms():
    pairs = list(itertools.permutations(runs(), 2))
    alarms = sum(any(c.regressed for c in regressions.changes(*pair)) for pair in pairs)
    assert len(pairs) == 42 and alarms <= len(pairs) // 20


@pytest.mark.parametrize("slowed, small, large", [(2, 0.85, 0.4), (3, 0.99, 0.75)])
def test_a_real_slowdown_is_caught_in_the_same_noise(slowed, small, large):
    """The least shares that are caught, of ops with small and with large arguments."""
    pairs = itertools.permutations(zip(runs(), runs(slowed), strict=True), 2)
    changes = [c for (old, _), (_, new) in pairs for c in regressions.changes(old, new)]
    for is_large, share in enumerate((small, large)):
        caught = [c.regressed for c in changes if bool(c.result.reads) == is_large]
        assert sum(caught) >= share * len(caught) > 0


@pytest.mark.parametrize("slowed", [2, 3])
def test_a_slowdown_that_the_noise_hides_is_not_passed_as_none(slowed):
    pairs = itertools.permutations(zip(runs(), runs(slowed), strict=True), 2)
    changes = [c for (old, _), (_, new) in pairs for c in regressions.changes(old, new)]
    assert changes and all(c.regressed or c.unsure for c in changes)


def test_steady_runs_are_sure():
    steady = OneThread(1, 1, 0.05)
    assert not change(steady, steady).unsure and not change(steady, steady, reads=(3, 3)).unsure


def change(old, new, threaded=1e-3, reads=(0, 0)):
    before = Result("op", "", {}, "", True, timings={OURS: Timing(1e-3, 0)}, one_thread=old)
    after = replace(before, timings={OURS: Timing(threaded, 0)}, one_thread=new)
    before.reads, after.reads = reads
    return regressions.changes(Report({}, [before]), Report({}, [after]))[0]


def test_waiting_for_a_core_is_told_from_losing_threads():
    alone = OneThread(6e-3, 1, 0)
    assert change(alone, alone, threaded=6e-3).regressed
    starved = change(alone, alone, threaded=16e-3)
    assert not starved.regressed and "not judged" in starved.words


def test_slower_memory_is_told_from_a_slower_kernel():
    old, new = OneThread(1, 1, 0), OneThread(2, 2, 0)
    assert not change(old, new, reads=(3, 3)).regressed
    assert change(old, new, reads=(3, 6)).regressed


def test_only_large_arguments_are_timed_against_a_read(monkeypatch):
    monkeypatch.setattr(one_thread, "_VISITS", 3)
    shapes = [{"tokens": tokens, "kv_heads": 8, "head_size": 128} for tokens in (16, 2048)]
    small, large = (Result("swap_blocks", "", shape, "bfloat16", True) for shape in shapes)
    one_thread.add_to([small, large])
    assert small.reads == 0 < large.reads


def test_disturbed_visits_do_not_count():
    visits = [(8, 4, 4), (4, 2, 2), (5, 9, 1), (4.5, 3, 2.25), (90, 1.6, 45)]
    assert one_thread.summary(visits) == OneThread(4, 2, 0.25)
