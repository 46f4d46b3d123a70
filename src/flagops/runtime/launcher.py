"""Runs a launcher to its end: its launches, and the tensors that it returns."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import torch

from flagops.checks import expected
from flagops.runtime.plan import HostCall, Launch, Scratch, Target
from flagops.runtime.spec import TensorSpec


class Draft(NamedTuple):
    """A plan before it is compiled."""

    actions: list[Launch | HostCall]
    device: torch.device
    results: list[TensorSpec]  # allocated for each call, in the slots after its arguments'
    groups: Mapping[int, int] = {}  # of the slots that share memory

    @property
    def launches(self) -> list[Launch]:
        return [action for action in self.actions if isinstance(action, Launch)]


def _config(target: Target, launch: Launch, count: int) -> int:
    """An autotuned kernel's configs are choices for `flagops tune`, as tiles are."""
    choices = tuple(range(count))
    name = f"{launch.kernel.__name__.strip('_').upper()}_CONFIG"
    return target.tile(name, cpu=choices, gpu=choices)


def drafted(
    launcher: Generator[Any, None, Any],
    target: Target,
    device: torch.device,
    slots: int,
    returns: int,
) -> Draft:
    """The call has so many tensors in `slots`, and its schema so many `returns`."""
    actions = []
    try:
        while True:
            actions.append(next(launcher))
    except StopIteration as end:
        returned = list(end.value) if isinstance(end.value, list | tuple) else [end.value]
    if returns and [type(value) for value in returned] != [Scratch] * returns:
        got = ", ".join(type(value).__name__ for value in returned)
        raise expected("the launcher's return value", f"{returns} Scratch", got)
    results = [
        TensorSpec("result", slots + n, x.dtype, tuple(x.shape), x.strides, device, written=True)
        for n, x in enumerate(returned[:returns])
    ]
    specs = dict(zip(returned, results, strict=False))
    for launch in (action for action in actions if isinstance(action, Launch)):
        if launch.is_autotuned:
            launch.configure(functools.partial(_config, target, launch))
        for name, value in launch.arguments.items():
            if isinstance(value, Scratch) and value in specs:
                launch.arguments[name] = specs[value]
    return Draft([x for x in actions if isinstance(x, HostCall) or all(x.grid)], device, results)
