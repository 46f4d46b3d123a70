"""Inside a vLLM worker: compile before the first request, and log what is patched and called."""

from __future__ import annotations

import logging
import multiprocessing.util
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from flagops import registry
from flagops.patch import functions, verification
from flagops.patch.calls import Skip
from flagops.patch.report import Status
from flagops.vllm import warm_up

logger = logging.getLogger("vllm.flagops")  # under vLLM's logger, to share its handlers

_WRAPPERS = (
    "vllm.v1.worker.worker_base:WorkerWrapperBase",
    "vllm.worker.worker_base:WorkerWrapperBase",
)
_exit_logs: dict[int, Callable[[], Any]] = {}  # by process, since workers fork


def _log_calls(status: Status) -> None:
    used = {name: op for name, op in status().items() if op.patched or op.calls or op.fallbacks}
    called = [
        f"{name}={op.calls}" + f" (+{op.fallbacks} to the original)" * bool(op.fallbacks)
        for name, op in used.items()
        if op.calls or op.fallbacks
    ]
    idle = [name for name, op in used.items() if not (op.calls or op.fallbacks)]
    logger.info(
        "flagops worker %d called: %s; patched but never called: %s",
        *(os.getpid(), ", ".join(called) or "nothing", ", ".join(idle) or "nothing"),
    )


def _start(worker: Any, status: Status) -> None:
    before = status()
    warm_up.compile_kernels(worker, before)
    for name, op in registry.OPS.items():
        op.runner.calls = before[name].calls
    patched = [name for name, op in before.items() if op.patched]
    logger.info("flagops worker %d patched: %s", os.getpid(), ", ".join(patched) or "nothing")
    for name, record in before.items():
        for target, reason in record.skipped.items():
            logger.debug("flagops: %s: skipped %s: %s", name, target, reason)
    if os.getpid() not in _exit_logs:
        # Unlike atexit, this runs in multiprocessing's children too.
        _exit_logs[os.getpid()] = multiprocessing.util.Finalize(
            None, _log_calls, (status,), exitpriority=0
        )


def wrapper() -> Any:
    """The class through which every call reaches a worker, or None."""
    for name in _WRAPPERS:
        with suppress(Skip):
            return getattr(*functions.find(name))
    return None


def _original(owner: type, method: str) -> Callable[..., Any]:
    """The wrapper passes on to its worker whatever it does not define."""
    return getattr(owner, method, None) or (
        lambda self, *arguments, **keywords: getattr(self.worker, method)(*arguments, **keywords)
    )


def after(method: str, action: Callable[[Any], None], undo: ExitStack) -> None:
    """Run `action` on each worker, in its process, when its `method` has returned."""
    if (owner := wrapper()) is None:
        raise Skip("this release's workers are unknown")
    original = _original(owner, method)

    def call_and_act(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        action(self.worker)
        return result

    functions.replace(owner, method, call_and_act, undo)


def hook(status: Status, undo: ExitStack) -> None:
    """Run `_start` in each worker once its model and cache exist, before vLLM's own warm-up."""
    if (owner := wrapper()) is None:
        return
    its_warm_up = _original(owner, "compile_or_warm_up_model")
    shutdown = _original(owner, "shutdown")

    def start_and_warm_up(self: Any, *arguments: Any, **keywords: Any) -> Any:
        _start(self.worker, status)
        result = its_warm_up(self, *arguments, **keywords)
        # Dummy input proves little (position 0 rotates nothing), so real requests are checked too.
        verification.checked.clear()
        return result

    def log_and_shut_down(self: Any, *arguments: Any, **keywords: Any) -> Any:
        _exit_logs.pop(os.getpid(), lambda: None)()
        return shutdown(self, *arguments, **keywords)

    functions.replace(owner, "compile_or_warm_up_model", start_and_warm_up, undo)
    functions.replace(owner, "shutdown", log_and_shut_down, undo)
