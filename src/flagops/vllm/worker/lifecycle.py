"""Inside a vLLM worker: compile before the first request, and log what is patched and called."""

from __future__ import annotations

import multiprocessing.util
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from flagops import registry
from flagops.patch import functions, verification
from flagops.patch.calls import alone
from flagops.patch.host import Status
from flagops.vllm import logger
from flagops.vllm.worker import progress, warm_up

_BASE = "vllm.v1.worker.worker_base"
_exit_logs: dict[int, Callable[[], Any]] = {}  # by process, since workers fork


def _log_calls(status: Status) -> None:
    used = {name: op for name, op in status().items() if op.patched or op.calls or op.fallbacks}
    called = [
        f"{name}={op.calls}" + (f" (+{op.fallbacks} to the original)" if op.fallbacks else "")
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
    """The class through which every call reaches a worker."""
    return functions.value(f"{_BASE}:WorkerWrapperBase")


def around(method: str, action: Callable[[Any, Callable[[], Any]], Any], undo: ExitStack) -> None:
    """In each worker's process, `action` gets the worker and makes its call of `method`."""
    functions.find(f"{_BASE}:WorkerBase.{method}")
    # The wrapper passes on to its worker whatever it does not define.
    own = getattr(wrapper(), method, None)

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        original = partial(own, self) if own else getattr(self.worker, method)
        return action(self.worker, partial(original, *arguments, **keywords))

    functions.replace(wrapper(), method, call, undo)


def after(method: str, action: Callable[[Any], None], undo: ExitStack) -> None:
    """Run `action` on each worker, in its process, when its `method` has returned."""

    def call_and_act(worker: Any, call: Callable[[], Any]) -> Any:
        result = call()
        action(worker)
        return result

    around(method, call_and_act, undo)


def hook(status: Status, undo: ExitStack) -> None:
    """Run `_start` in each worker once its model and cache exist, before vLLM's own warm-up."""

    def start(worker: Any, its_warm_up: Callable[[], Any]) -> Any:
        with progress.reported("compiling kernels, which later starts reuse"):
            _start(worker, status)
            result = its_warm_up()
        # Dummy input proves little (position 0 rotates nothing), so real requests are checked too.
        verification.checked.clear()
        return result

    def end(_: Any, shut_down: Callable[[], Any]) -> Any:
        _exit_logs.pop(os.getpid(), lambda: None)()
        return shut_down()

    with alone("the workers' warm-up", undo) as own:
        around("compile_or_warm_up_model", start, own)
    with alone("the workers' last log line", undo) as own:
        around("shutdown", end, own)
