"""A graph's work on other tensors. Planning a few calls again costs far less than a capture."""

# ruff: noqa: SLF001 (it is another constructor of `Graph`)

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flagops.graphs import Graph
from flagops.graphs.memory import Buffer, View
from flagops.graphs.steps import Launched


class Template:
    """Of a `graph` that has just captured work on `tensors`. It does not keep those alive."""

    def __init__(self, graph: Graph, tensors: Sequence[Tensor]) -> None:
        storages = {x.untyped_storage() for x in tensors}
        self._graph = graph
        self._leaving = {x for x in graph._lasting if x.storage() in storages}
        self._slots: dict[tuple[Any, ...], int] = {
            (x.data_ptr(), x.dtype, x.shape, x.stride()): i for i, x in enumerate(tensors)
        }
        self._staying: dict[View, Tensor] = {}

    def _argument(self, view: Any, tensors: Sequence[Tensor]) -> Any:
        if not isinstance(view, View):
            return view
        if view.buffer in self._leaving:
            return tensors[self._slots[view.address, *view[2:]]]
        if view not in self._staying:
            self._staying[view] = view.tensor()
        return self._staying[view]

    def on(self, tensors: Sequence[Tensor]) -> Graph:
        """With these in their places, of any sizes. The results are those of the first graph.

        It is empty unless only our ops met the old ones, each as a whole.
        """
        first, graph, steps = self._graph, Graph(), []
        buffers = {x: Buffer(x, False) for x in {x.untyped_storage() for x in tensors}}
        for step in first._steps:
            if self._leaving.isdisjoint(view.buffer for view in step.views):
                steps.append(step)
                continue
            if not (isinstance(step, Launched) and step.runner and step.arguments):
                return graph
            try:
                arguments = tuple(self._argument(x, tensors) for x in step.arguments)
            except KeyError:
                return graph
            encoded, given = step.runner.recorded(arguments)
            if not encoded or encoded.scratch_bytes > first._scratch[1]:
                return graph
            views = [
                View.of(x, buffers[x.untyped_storage()]) if view.buffer in self._leaving else view
                for view, x in zip(step.views, given, strict=True)
            ]
            steps.append(Launched(encoded, views, step.runner))
        graph._pool, graph._scratch, graph._kept = first._pool, first._scratch, first._kept
        bases = {id(x): x for x in (x if x._base is None else x._base for x in tensors)}
        graph._written = [weakref.ref(x) for x in bases.values() if not x.is_inference()]
        graph._written += first._written
        staying = [x for x in first._lasting if x not in self._leaving]
        graph._link(steps, [*staying, *buffers.values()])
        return graph
