"""The other implementations that an op is timed against."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from flagops._errors import FileFormatError
from flagops.patch import engine
from flagops.registry import Op

EAGER, INDUCTOR, VLLM = "PyTorch", "Inductor", "vLLM"


class Unavailable(Exception):
    """A peer cannot run; the message says why."""


def names(op: Op) -> list[str]:
    return [EAGER, INDUCTOR, *op.peers]


def load(op: Op, name: str, device: torch.device) -> Callable[..., Any]:
    if name == EAGER:
        return op.reference
    if name == INDUCTOR:
        torch.compiler.reset()  # each shape gets code of its own, and no limit on recompiles bites
        return torch.compile(op.reference, dynamic=False)
    code = op.peers[name]
    if name == VLLM:
        if not engine.is_installed():
            raise Unavailable("not installed")
        engine.load_extension()
    elif code.name.startswith("flagops.kernels.peer_adapters:") and device.type == "cpu":
        raise Unavailable("needs a GPU")
    elif not importlib.util.find_spec(code.name.partition(":")[0].partition(".")[0]):
        raise Unavailable("not installed")
    try:
        return code.value
    except FileFormatError:
        raise Unavailable("this build lacks the op") from None
