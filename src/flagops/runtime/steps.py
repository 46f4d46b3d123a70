"""Runs a launcher to its end: its steps, and the tensors that it returns."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any, NamedTuple

import torch

from flagops.checks import expected
from flagops.runtime.plan import HostStep, Launch, Scratch, Target
from flagops.runtime.spec import TensorSpec


class Planned(NamedTuple):
    steps: list[Launch | HostStep]
    device: torch.device
    results: list[TensorSpec]  # allocated for each call, in the slots after its arguments'


def _config(target: Target, launch: Launch, count: int) -> int:
    """An autotuned kernel's configs are choices for `flagops tune`, as tiles are."""
    choices = tuple(range(count))
    name = f"{launch.kernel.__name__.strip('_').upper()}_CONFIG"
    return target.tile(name, cpu=choices, gpu=choices)


def planned(
    launcher: Generator[Any, None, Any],
    target: Target,
    device: torch.device,
    slots: int,
    returns: int,
) -> Planned:
    """The call has so many tensors in `slots`, and its schema so many `returns`."""
    steps = []
    try:
        while True:
            steps.append(next(launcher))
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
    for launch in (step for step in steps if isinstance(step, Launch)):
        if launch.is_autotuned:
            launch.configure(functools.partial(_config, target, launch))
        for name, value in launch.arguments.items():
            if isinstance(value, Scratch) and value in specs:
                launch.arguments[name] = specs[value]
    return Planned([s for s in steps if isinstance(s, HostStep) or all(s.grid)], device, results)
