"""Times ops on one CPU thread, in a way that another run on a shared machine can reproduce.

A hypervisor puts two virtual cores behind one cache or behind two, for minutes on end, and that
changes a threaded copy's time threefold. One thread does not feel it. Other tenants also halve a
core's speed for seconds on end: hence a yardstick, and visits that lie far apart. They
also take the shared cache, for minutes: hence a second yardstick for large arguments.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence

import torch

from flagops import registry
from flagops.bench import timing
from flagops.bench.ops.measure import restorer
from flagops.bench.results import CORE_CACHE_BYTES, OneThread, Result
from flagops.cases import Arguments, Inputs, each_tensor_once, tensors_in

_VISITS = 8
_SECONDS = 0.012
_CALLS = 4  # the least, unless they would outlast _LONG_SECONDS
_LONG_SECONDS = 0.1
_YARDSTICK_CALLS = 20
_YARDSTICK_FLOATS = 1 << 15


def _yardstick() -> float:
    negate = torch.ones(_YARDSTICK_FLOATS).neg_
    stopwatch = timing.eager(negate, negate)
    return statistics.median(stopwatch() for _ in range(_YARDSTICK_CALLS))


def _read(arguments: Arguments, restore: timing.Call) -> float:
    """The seconds of a plain pass over the arguments, or 0 if a core's own cache holds them."""
    if each_tensor_once(*arguments) <= CORE_CACHE_BYTES:
        return 0
    words = [
        torch.empty(0, dtype=torch.float32).set_(tensor.untyped_storage())
        for tensor in tensors_in(arguments)
    ]
    stopwatch = timing.eager(lambda: [x.sum() for x in words], restore)
    return min(stopwatch() for _ in range(_CALLS))


def _visit(result: Result) -> tuple[float, float, float]:
    """The seconds of the op's fastest call on fresh inputs, and of both yardsticks just after."""
    op = registry.OPS[result.op]
    arguments = op.cases.make(Inputs(getattr(torch, result.dtype), timing.CPU), **result.shape)
    call = functools.partial(getattr(torch.ops.flagops, op.name), *arguments)
    restore = restorer(op, arguments)
    stopwatch = timing.eager(call, restore)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the plan stays the one that was made for all threads
    try:
        elapsed, calls = timing.clock(), [stopwatch()]
        while elapsed() < (_SECONDS if len(calls) >= _CALLS else _LONG_SECONDS):
            calls.append(stopwatch())
        return min(calls), _yardstick(), _read(arguments, restore)
    finally:
        torch.set_num_threads(threads)


def summary(visits: Sequence[tuple[float, float, float]]) -> OneThread:
    """Disturbances only add time, so the fastest visits are those that another run repeats."""
    best, _, third, *_ = sorted(seconds for seconds, _, _ in visits)
    yardsticks = statistics.median(seconds / yardstick for seconds, yardstick, _ in visits)
    return OneThread(best, yardsticks, third / best - 1)


def add_to(results: Sequence[Result]) -> None:
    """Visit the results' shapes in turns, and fill in `one_thread` and `reads`."""
    rounds = [[_visit(result) for result in results] for _ in range(_VISITS)]
    for result, *visits in zip(results, *rounds, strict=True):
        result.one_thread = summary(visits)
        reads = [seconds / read for seconds, _, read in visits if read]
        result.reads = round(statistics.median(reads or [0]), 4)
