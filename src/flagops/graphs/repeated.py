"""A function of fixed tensors that is called again and again, on a CPU or a GPU.

Some of the tensors belong to an *owner*, such as a cache, and each call may be for another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from flagops import graphs
from flagops.graphs.template import Template
from flagops.registry import OPS

_Tensors = Callable[[], Sequence[torch.Tensor]]


class _OnCpu:
    """One capture serves every owner."""

    def __init__(self, pool: graphs.Pool) -> None:
        self._pool, self._result = pool, None
        self._template: Template | None = None
        self._graphs: WeakKeyDictionary[Any, graphs.Graph] = WeakKeyDictionary()

    def __call__(self, function: Callable[[], Any], owner: Any, tensors: _Tensors) -> Any:
        if self._template:
            if owner not in self._graphs:
                self._graphs[owner] = self._template.on(tensors())
            with suppress(graphs.NoCaptureError):
                self._graphs[owner].replay()
                return self._result
        self._template, graph = None, graphs.Graph()
        with graphs.graph(graph, self._pool):
            self._result = function()
        self._graphs = WeakKeyDictionary({owner: graph})
        self._template = Template(graph, tensors())
        return self._result


class _CudaGraph:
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


class _OnGpu:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: WeakKeyDictionary[Any, _CudaGraph] = WeakKeyDictionary()

    def __call__(self, function: Callable[[], Any], owner: Any, tensors: _Tensors) -> Any:
        return self._graphs.setdefault(owner, _CudaGraph(self._device))(function)


def repeater(device: torch.device, pool: graphs.Pool) -> _OnCpu | _OnGpu:
    """It takes one function, anew each time so as not to keep it, then its owner and its tensors.

    Those stay where they are while the owner lives. A result overwrites the last.
    """
    return _OnGpu(device) if device.type == "cuda" else _OnCpu(pool)
