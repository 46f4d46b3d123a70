"""Calls of ops on fixed tensors, replayed as one: natively on a CPU, and in a graph on a GPU."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flagops.runtime import driver
from flagops.runtime.runner import Runner

Call = tuple[Runner, tuple[Any, ...]]  # with all its arguments


def recorded(calls: Sequence[Call], device: torch.device) -> Callable[[], None]:
    """A function that makes these calls, on whatever their tensors then hold."""
    every = (x for runner, arguments in calls for x in runner.schema.outputs(arguments))
    written = list({id(x): x for x in every if not x.is_inference()}.values())
    if device.type == "cuda":
        return _Graph(calls, device, written)
    found = [runner.program(arguments) for runner, arguments in calls]
    if all(program for program, _ in found):
        return _Native(calls, found, written)
    return lambda: _one_by_one(calls)  # as in the checked mode


def _one_by_one(calls: Sequence[Call]) -> None:
    for runner, arguments in calls:
        runner.call(*arguments)


def _count(runners: Counter[Runner]) -> None:
    for runner, count in runners.items():
        runner.calls += count


class _Native:
    def __init__(
        self,
        calls: Sequence[Call],
        found: list[tuple[Any, list[torch.Tensor]]],
        written: list[torch.Tensor],
    ) -> None:
        self._written = written
        self._runners = Counter(runner for runner, _ in calls)
        self._found = found  # it owns all that the addresses below point to
        size = max((program.scratch_bytes for program, _ in found), default=0)
        self._scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
        addresses = [x.data_ptr() for _, tensors in found for x in tensors]
        self._addresses = (ctypes.c_int64 * len(addresses))(*addresses)
        words: list[Any] = []
        at = ctypes.addressof(self._addresses)
        for program, tensors in found:
            words += ctypes.cast(program.encoded, ctypes.c_void_p).value, at
            at += 8 * len(tensors)
        self._calls = (ctypes.c_int64 * len(words))(*words)

    def __call__(self) -> None:
        scratch, threads = self._scratch.data_ptr(), torch.get_num_threads()
        if failure := driver.library().run_calls(self._calls, len(self._found), scratch, threads):
            program, tensors = self._found[failure >> 32]
            raise program.failure(failure % 2**32, tensors)
        torch.autograd.graph.increment_version(self._written)
        _count(self._runners)


class _Graph:
    """The first run compiles the kernels, and the second captures them."""

    def __init__(
        self, calls: Sequence[Call], device: torch.device, written: list[torch.Tensor]
    ) -> None:
        self._calls, self._device, self._written = calls, device, written
        self._runners = Counter(runner for runner, _ in calls)
        self._is_warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._is_warm:
            _one_by_one(self._calls)
            self._is_warm = True
            return
        with torch.cuda.device(self._device):
            if self._graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    _one_by_one(self._calls)
                self._graph = graph
            else:
                _count(self._runners)
            self._graph.replay()
        torch.autograd.graph.increment_version(self._written)
