"""Graphs for a CPU: torch code that is captured once, and replayed as native launches."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from flagops.checks import expected
from flagops.errors import ArgumentError, UnsupportedError
from flagops.graphs import memory
from flagops.graphs.capture import Capture
from flagops.graphs.memory import Buffer, Pool
from flagops.graphs.steps import Callback, Called, Launched, Run
from flagops.runtime import recording

__all__ = ["Graph", "graph"]

_capturing = threading.Lock()  # a capture changes torch's Tensor class


class NoCaptureError(ArgumentError):
    """A graph is empty, or memory that it uses has been freed or moved. Nothing has run."""


class Graph:
    """What `flagops.graph` captures into."""

    def __init__(self) -> None:
        self._pool = Pool()
        self.reset()

    def reset(self) -> None:
        """Forgets the capture, and frees its memory."""
        self.launches = 0  # calls that are replayed natively
        self.callbacks: Counter[str] = Counter()  # those that go back to torch, by op
        self._actions: list[Callable[[], None]] | None = None
        self._witnesses: list[weakref.ref[Any]] = []  # of memory that is not the graph's own
        self._addresses: list[int] = []  # where each of them was
        self._written: list[weakref.ref[torch.Tensor]] = []
        self._kept: list[Any] = []
        self._steps: list[Any] = []
        self._lasting: list[Buffer] = []  # all but scratch
        self._scratch = 0, 0  # the launches' own: its address and its bytes

    def pool(self) -> Pool:
        """For `flagops.graph(other, pool=...)`, so that both use the same scratch memory."""
        return self._pool

    def _take(self, capture: Capture, pool: Pool) -> None:
        if capture.obstacle:
            raise UnsupportedError(f"graph: cannot capture {capture.obstacle}")
        uses = [
            [view.buffer for view in step.views if 0 not in view.shape] for step in capture.steps
        ]
        buffers = {buffer: buffer.storage() for buffer in itertools.chain(*uses)}
        if any(x.is_new and x.nbytes and not x.is_written for x in capture.buffers.values()):
            raise UnsupportedError(
                "graph: cannot capture a result that nothing in sight has written"
            )
        if any(storage is None and not buffer.is_new for buffer, storage in buffers.items()):
            raise UnsupportedError("graph: cannot capture a block that frees one of its inputs")
        launched = [step for step in capture.steps if isinstance(step, Launched)]
        scratch = max((step.encoded.scratch_bytes for step in launched), default=0)
        room = memory.place(
            [[x for x in used if buffers[x] is None] for used in uses], scratch, pool
        )
        lasting = [buffer for buffer, storage in buffers.items() if storage is not None]
        self._kept = [buffers[x] for x in lasting if x.is_new]
        self._kept += room, capture.kept, capture.rules.constants
        self._written = list(map(weakref.ref, capture.written.values()))
        self._pool, self._scratch = pool, (room.data_ptr(), scratch)
        self._link(capture.steps, lasting)

    def _link(self, steps: list[Any], lasting: list[Buffer]) -> None:
        actions: list[Callable[[], None]] = []
        for kind, group in itertools.groupby(steps, type):
            run: list[Any] = list(group)
            actions += [Run(run, self._scratch[0])] if kind is Launched else map(Callback, run)
        for buffer in lasting:
            alive: list[Any] = [x for x in buffer.parameters.values() if x[0]() is not None]
            for witness, address in alive or [(buffer.storage, buffer.address)]:
                self._witnesses.append(witness)
                self._addresses.append(address)
        self.callbacks = Counter(step.name for step in steps if isinstance(step, Called))
        self.launches = len(steps) - self.callbacks.total()
        self._steps, self._lasting, self._actions = steps, lasting, actions

    def replay(self) -> None:
        """Does the captured work again, on whatever its tensors now hold."""
        if self._actions is None:
            raise NoCaptureError("Graph.replay: expected a captured graph, got an empty one")
        held: list[Any] = [witness() for witness in self._witnesses]
        if [x is not None and x.data_ptr() for x in held] != self._addresses:
            raise NoCaptureError(
                "Graph.replay: expected each tensor where it was in the capture, got one that has "
                "been freed, resized or replaced; capture again"
            )
        recording.refuse("a replay of another graph")
        with self._pool.lock, torch.no_grad():
            for action in self._actions:
                action()
        written = (x() for x in self._written)
        torch.autograd.graph.increment_version([x for x in written if x is not None])


@contextmanager
def graph(graph: Graph, pool: Pool | None = None) -> Iterator[None]:
    """Runs the block, and captures its work on CPU tensors into `graph`.

    If that work cannot be replayed, the block still runs to its end. Then `UnsupportedError` says
    why, and `graph` is empty.
    """
    if not isinstance(graph, Graph):
        raise expected("graph: graph", "a flagops.Graph", type(graph).__name__)
    if not isinstance(pool, Pool | None):
        raise expected("graph: pool", "a Graph's pool() or None", type(pool).__name__)
    if recording.thread.listener:
        raise expected("graph", "one capture at a time", "one inside another")
    graph.reset()
    capture = Capture()
    with _capturing, capture.listening():
        yield
    graph._take(capture, pool or graph.pool())  # noqa: SLF001 (this is its constructor)
