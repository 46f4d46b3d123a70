"""The benchmarks' only clock. Contenders take turns, so that drift in speed reaches all alike."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

Call = Callable[[], object]
Stopwatch = Callable[[], float]  # restores the inputs, runs once, and returns seconds
_Name = TypeVar("_Name")
_T = TypeVar("_T")

CPU = torch.device("cpu")
_ROUNDS = 9
_SLOW_ROUNDS = 3  # for a contender whose one call exceeds its whole budget
_LONGEST_BURST = 200


@dataclass(frozen=True)
class Timing:
    median: float  # seconds
    spread: float  # the interquartile range over rounds, as a share of the median


def summary(samples: Sequence[float]) -> Timing:
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return Timing(middle, (high - low) / middle)


def clock(device: torch.device = CPU) -> Callable[[], float]:
    """Gives the seconds from now to each of its calls, with a GPU's work finished at both ends."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    return lambda: now() - start


def turns(contenders: Sequence[_T], number: int, pause: float = 0) -> Iterator[_T]:
    """In that round's order. In the pause before each, the last one's threads stop spinning."""
    for contender in contenders[:: -1 if number % 2 else 1]:
        if pause:
            time.sleep(pause)
        yield contender


def in_turns(
    runs: Mapping[_Name, Callable[[], _T]], rounds: int, pause: float = 0
) -> dict[_Name, list[_T]]:
    """What each contender's run gave in each round. For work that is too long for bursts."""
    results: dict[_Name, list[_T]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in turns(list(runs), number, pause):
            results[name].append(runs[name]())
    return results


def interleaved(stopwatches: Mapping[str, Stopwatch], seconds: float) -> dict[str, Timing]:
    """Each round gives every contender a burst of calls, whose median is that round's sample."""
    samples: dict[str, list[float]] = {name: [] for name in stopwatches}
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(_ROUNDS):
            for name, stopwatch in stopwatches.items():
                if len(samples[name]) >= _SLOW_ROUNDS and min(samples[name]) > seconds:
                    continue
                deadline, burst = time.perf_counter() + seconds / _ROUNDS, [stopwatch()]
                while time.perf_counter() < deadline and len(burst) < _LONGEST_BURST:
                    burst.append(stopwatch())
                samples[name].append(statistics.median(burst))
    finally:
        if was_collecting:
            gc.enable()
    return {name: summary(rounds) for name, rounds in samples.items()}


def medians(calls: Mapping[str, Call], seconds: float, restore: Call = lambda: None) -> list[float]:
    """The seconds of each call on a CPU, interleaved, after one that builds its kernels."""
    stopwatches = {name: eager(call, restore) for name, call in calls.items()}
    for stopwatch in stopwatches.values():
        stopwatch()
    return [timing.median for timing in interleaved(stopwatches, seconds).values()]


def _cache_flusher(device: torch.device) -> Call:
    size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
    return torch.empty(size, dtype=torch.uint8, device=device).zero_


def eager(call: Call, restore: Call = lambda: None, device: torch.device = CPU) -> Stopwatch:
    """Wall time of a call from Python. On a GPU it starts with a cold L2 and waits for the end."""
    flush = _cache_flusher(device) if device.type == "cuda" else None

    def stopwatch() -> float:
        restore()
        if flush:
            flush()
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        call()
        if flush:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return stopwatch


def captured(call: Call) -> torch.cuda.CUDAGraph | None:
    """`call` as a graph, or None if it does what a graph cannot hold."""
    mode, graph = torch.cuda.get_sync_debug_mode(), torch.cuda.CUDAGraph()
    try:
        torch.cuda.set_sync_debug_mode("error")  # a read from the GPU would spoil the capture
        call()
        torch.cuda.set_sync_debug_mode(mode)
        # A failed capture does not put the stream back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            call()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return graph


def replayed(graph: torch.cuda.CUDAGraph, restore: Call, device: torch.device) -> Stopwatch:
    """GPU time of one replay, with a cold L2."""
    flush = _cache_flusher(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def stopwatch() -> float:
        restore()
        flush()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return stopwatch
