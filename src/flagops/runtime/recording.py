"""How a graph that is being captured hears of what torch's dispatcher never sees."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

# Custom ops that do nothing but call torch, our ops and Triton, so a capture may look inside.
transparent: set[str] = set()


class Encoded(NamedTuple):
    """Launches as the driver replays them."""

    plan: bytes
    scratch_bytes: int
    failure: Callable[[int, Sequence[torch.Tensor]], Exception]  # from the driver's code


class Counted(Protocol):
    """An op or a kernel, whose replays count as calls."""

    calls: int


class Listener(Protocol):
    def call_op(self, runner: Any, arguments: tuple[Any, ...]) -> Any:
        """Makes this call of a registry op, and notes it."""

    def note_launch(
        self, encoded: Encoded, tensors: Sequence[torch.Tensor], count: Counted
    ) -> None:
        """Triton has launched a kernel, which may have written any of these."""

    def refuse(self, obstacle: str) -> None:
        """What is happening cannot be replayed."""


class _Thread(threading.local):
    listener: Listener | None = None


thread = _Thread()


def refuse(obstacle: str) -> None:
    if thread.listener:
        thread.listener.refuse(obstacle)
