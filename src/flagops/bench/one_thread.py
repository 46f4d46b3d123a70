"""Times ops on one CPU thread, in a way that another run on a shared machine can reproduce.

A hypervisor puts two virtual cores behind one cache or behind two, for minutes on end, and that
changes a threaded copy's time threefold. One thread does not feel it. Other tenants also halve a
core's speed for seconds on end: hence a yardstick, and visits that lie far apart.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from flagops import registry
from flagops.bench import timing
from flagops.bench.measure import restorer
from flagops.bench.results import OneThread, Result
from flagops.cases import Inputs

_VISITS = 8
_SECONDS = 0.012
_CALLS = 4  # the least, unless they would outlast _LONG_SECONDS
_LONG_SECONDS = 0.1
_YARDSTICK_CALLS = 20
_YARDSTICK_FLOATS = 1 << 15
_CPU = torch.device("cpu")


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _yardstick() -> float:
    negate = torch.ones(_YARDSTICK_FLOATS).neg_
    stopwatch = timing.eager(negate, negate, _CPU)
    return statistics.median(stopwatch() for _ in range(_YARDSTICK_CALLS))


def _visit(result: Result) -> tuple[float, float]:
    """The seconds of the op's fastest call on fresh inputs, and of the yardstick just after."""
    op = registry.OPS[result.op]
    arguments = op.cases.make(Inputs(getattr(torch, result.dtype), _CPU), **result.shape)
    call = functools.partial(getattr(torch.ops.flagops, op.name), *arguments)
    stopwatch = timing.eager(call, restorer(op, arguments), _CPU)
    with _one_thread():  # the plan stays the one that was made for all threads
        start, calls = time.perf_counter(), [stopwatch()]
        while time.perf_counter() - start < (_SECONDS if len(calls) >= _CALLS else _LONG_SECONDS):
            calls.append(stopwatch())
        return min(calls), _yardstick()


def add_to(results: Sequence[Result]) -> None:
    """Visit the results' shapes in turns, and fill in `one_thread`."""
    rounds = [[_visit(result) for result in results] for _ in range(_VISITS)]
    for result, *visits in zip(results, *rounds, strict=True):
        cost = timing.summary([seconds / yardstick for seconds, yardstick in visits])
        result.one_thread = OneThread(min(visits)[0], cost.median, cost.spread)
