"""A function of fixed tensors that is called again and again, on a CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flagops import graphs
from flagops.registry import OPS


class _OnCpu:
    def __init__(self, pool: graphs.Pool) -> None:
        self._graph, self._pool, self._result = graphs.Graph(), pool, None

    def __call__(self, function: Callable[[], Any]) -> Any:
        try:
            self._graph.replay()
        except graphs.NoCaptureError:
            with graphs.graph(self._graph, self._pool):
                self._result = function()
        return self._result


class _OnGpu:
    """The first run compiles the kernels, and the second captures them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_warm, self._result = device, False, None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls: list[tuple[Any, int]] = []  # each runner's in one run

    def __call__(self, function: Callable[[], Any]) -> Any:
        if not self._is_warm:
            self._is_warm = True
            return function()
        with torch.cuda.device(self._device):
            if self._graph is None:
                graph, before = (
                    torch.cuda.CUDAGraph(),
                    [(x.runner, x.runner.calls) for x in OPS.values()],
                )
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    self._result = function()
                self._graph, self._calls = (
                    graph,
                    [(x, x.calls - n) for x, n in before if x.calls > n],
                )
            else:
                for runner, count in self._calls:
                    runner.calls += count
            self._graph.replay()
        return self._result


def repeater(device: torch.device, pool: graphs.Pool) -> Callable[[Callable[[], Any]], Any]:
    """It takes one function, anew each time so as not to keep it. A result overwrites the last."""
    return _OnGpu(device) if device.type == "cuda" else _OnCpu(pool)
