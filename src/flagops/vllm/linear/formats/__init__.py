"""Quantised checkpoints. Each format is a module with a function `offer(request, undo)`.

`ops.yaml` names that as `offer_<module>` of this package. The module extends vLLM's classes, so it
loads only for an engine on a CPU, and a name that vLLM has moved costs one format.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack

from flagops.patch import functions
from flagops.patch.calls import Request, Skip
from flagops.vllm import graphs, installed
from flagops.vllm.linear import products


def _offer(name: str, request: Request, undo: ExitStack) -> None:
    if "cpu" not in request.devices or not installed.runs_on_cpu():
        raise Skip("quantised checkpoints are served in engines on a CPU")
    functions.value(f"{__name__}.{name}:offer")(request, undo)
    op, has_amx = request.op, installed.has_amx_kernels  # one cache may serve several CPUs
    graphs.mark_cache_key(lambda: f"{name} {op.name}{op.schema.text} {has_amx()}", undo)
    products.route(op.name, request.wrap(op, None, op.reference), undo)


def __getattr__(name: str) -> Callable[[Request, ExitStack], None]:
    if not name.startswith("offer_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return functools.partial(_offer, name.removeprefix("offer_"))


def go_first(kernel: type, kernels: dict[object, list[type]], undo: ExitStack) -> None:
    """vLLM takes the first of a list that can serve, and `register_linear_kernel` only appends."""
    on_cpu = kernels.setdefault(functions.value("vllm.platforms:PlatformEnum.CPU"), [])
    on_cpu.insert(0, kernel)
    undo.callback(on_cpu.remove, kernel)
