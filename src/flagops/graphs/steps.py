"""What a capture notes, and how it runs again."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops.errors import KernelError
from flagops.graphs.memory import View
from flagops.runtime import driver
from flagops.runtime.recording import Encoded


def mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """With `function` applied to each `kind` in the lists, tuples and dicts of an op's call."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [mapped(function, kind, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(function, kind, item) for key, item in value.items()}
    return value


def leaves(kind: type, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(kind, item)


class Launched(NamedTuple):
    """Kernels, which the driver runs."""

    encoded: Encoded
    views: list[View]
    runner: Any = None  # an op's, or whatever else counts the call
    arguments: tuple[Any, ...] = ()  # of that call, with a View for each tensor


class Called(NamedTuple):
    """A call back into Python."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a View for each tensor
    results: list[View | None]  # where each returned tensor belongs; None if it is an argument

    @property
    def views(self) -> list[View]:
        return [*leaves(View, self.arguments), *filter(None, self.results)]


class Callback:
    def __init__(self, step: Called) -> None:
        self._name, self._function = step.name, step.function
        self._arguments, self._keywords = mapped(View.tensor, View, step.arguments)
        self._results = [view and view.tensor() for view in step.results]

    def __call__(self) -> None:
        returned = self._function(*self._arguments, **self._keywords)
        for room, result in zip(self._results, leaves(Tensor, returned), strict=True):
            if room is not None:
                if result.shape != room.shape:
                    raise KernelError(
                        f"Graph.replay: {self._name}: expected a result of shape "
                        f"{tuple(room.shape)}, as in the capture, got {tuple(result.shape)}"
                    )
                room.copy_(result)


class Run:
    """Neighbouring launches, as one call of the driver."""

    def __init__(self, steps: Sequence[Launched], scratch: int) -> None:
        self._steps, self._scratch = steps, scratch  # the steps own the plans
        self._runners = Counter(step.runner for step in steps if step.runner)
        addresses = [view.address for step in steps for view in step.views]
        self._addresses = (ctypes.c_int64 * len(addresses))(*addresses)
        words: list[Any] = []
        at = ctypes.addressof(self._addresses)
        for step in steps:
            words += ctypes.cast(step.encoded.plan, ctypes.c_void_p).value, at  # type: ignore[arg-type]
            at += 8 * len(step.views)
        self._calls = (ctypes.c_int64 * len(words))(*words)
        self._run = driver.library().run_calls

    def __call__(self) -> None:
        threads = torch.get_num_threads()
        if failure := self._run(self._calls, len(self._steps), self._scratch, threads):
            step = self._steps[failure >> 32]
            raise step.encoded.failure(failure % 2**32, [view.tensor() for view in step.views])
        for runner, count in self._runners.items():
            runner.calls += count
