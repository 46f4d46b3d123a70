"""Our counts in the server's /metrics. The front end asks the workers, so a call pays nothing."""

from __future__ import annotations

import asyncio
import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from flagops.patch import functions, verification
from flagops.patch.host import Status
from flagops.runtime.cpu import triton_launch
from flagops.vllm import logger
from flagops.vllm.worker.lifecycle import wrapper

_SECONDS = 2.0
_METHOD = "flagops_counts"
_BY_OP = {
    "flagops_calls_total": "Calls that a flagops kernel served.",
    "flagops_fallbacks_total": "Patched calls that went to the original.",
    "flagops_retired": "Workers in which verify has retired the op.",
}
_LAUNCHES = "flagops_triton_launches_total"
_BY_KERNEL = {_LAUNCHES: "Launches of vLLM's own Triton kernels on a CPU."}
_EVICTED = {
    "flagops_evicted_tokens_total": "Tokens that eviction dropped from the KV cache.",
    "flagops_freed_blocks_total": "KV blocks that eviction gave back to the pool.",
    "flagops_policy_failures_total": "Evictions in which a user's policy failed.",
}
_STEPS = {
    "flagops_replayed_steps_total": "Decode steps that a graph replayed.",
    "flagops_recorded_steps_total": "Decode steps that ran while a graph was captured.",
    "flagops_eager_steps_total": "Decode steps that could not be recorded.",
    "flagops_graph_callbacks_total": "Calls back into torch during replays.",
}
Counts = list[tuple[str, str, int]]  # the metric, the op or kernel or "", and the value


def _count(status: Status, owner: Any) -> Counts:
    """In a worker."""
    counts: Counts = []
    for name, op in status().items():
        values = op.calls, op.fallbacks, int(name in verification.retired)
        if op.patched or any(values):
            counts += [(metric, name, value) for metric, value in zip(_BY_OP, values, strict=True)]
    counts += [(_LAUNCHES, name, x.calls) for name, x in triton_launch.counts.items()]
    evicting = getattr(owner.worker.model_runner, "flagops_eviction", None)
    if evicting and owner.worker.rank == 0:  # every rank drops the same tokens
        counts += [(x, "", value) for x, value in zip(_EVICTED, evicting.totals(), strict=True)]
    recorder = getattr(owner.worker.model_runner, "flagops_recorder", None)
    if recorder and owner.worker.rank == 0:
        counts += [(x, "", value) for x, value in zip(_STEPS, recorder.totals(), strict=True)]
    return counts


@functools.cache
def _metric(name: str) -> Any:
    import prometheus_client  # late, since vLLM first settles whether processes share metrics

    if not name.endswith("_total"):
        return prometheus_client.Gauge(name, _BY_OP[name], ["op"], multiprocess_mode="livesum")
    labels = ["op"] if name in _BY_OP else ["kernel"] if name in _BY_KERNEL else []
    return prometheus_client.Counter(name, (_BY_OP | _BY_KERNEL | _EVICTED | _STEPS)[name], labels)


class Reporter:
    """Keeps one engine's share of the metrics current, for as long as the engine lives."""

    def __init__(self) -> None:
        self.totals: Counter[tuple[str, str]] = Counter()

    def update(self, workers: list[Counts]) -> None:
        totals: Counter[tuple[str, str]] = Counter()
        for name, op, value in (count for counts in workers for count in counts):
            totals[name, op] += value
        for (name, op), total in totals.items():
            metric, rise = _metric(name), total - self.totals[name, op]
            (metric.labels(op) if op else metric).inc(max(rise, 0) if "_total" in name else rise)
        self.totals = totals

    async def poll(self, client: weakref.ref[Any]) -> None:
        try:
            while client():
                self.update(await _ask(client()))
                await asyncio.sleep(_SECONDS)
        except Exception as error:  # as when the engine has ended
            logger.info("flagops: its metrics stop here: %r", error)

    def log(self) -> None:
        """By default a server kills its workers before they can log their own counts."""
        totals, self.totals = self.totals, Counter()
        called = [f"{op}={n}" for (name, op), n in totals.items() if n and "calls" in name]
        if totals:
            logger.info("flagops, over all workers, called: %s", ", ".join(called) or "nothing")


async def _ask(client: Any) -> list[Counts]:
    if not hasattr(client, "call_utility_all_async"):
        return await client.collective_rpc_async(_METHOD)
    engines = await client.call_utility_all_async("collective_rpc", _METHOD)  # data-parallel
    return [counts for workers in engines for counts in workers]


def _build_and_poll(
    build: Callable[..., None], self: Any, *arguments: Any, **keywords: Any
) -> None:
    build(self, *arguments, **keywords)
    given = inspect.signature(build).bind(self, *arguments, **keywords).arguments
    if not given.get("client_index"):  # several API servers share one set of metrics
        with suppress(RuntimeError):  # without a running loop, this is no server
            loop, reporter = asyncio.get_running_loop(), Reporter()
            task = loop.create_task(reporter.poll(weakref.ref(self.engine_core)))
            self.flagops_metrics = reporter, task


def _log_and_shut_down(shut_down: Callable[..., Any], self: Any, *more: Any, **named: Any) -> Any:
    if polling := vars(self).pop("flagops_metrics", None):
        reporter, task = polling
        with suppress(RuntimeError):  # the loop may have closed
            task.get_loop().call_soon_threadsafe(task.cancel)
        reporter.log()
    return shut_down(self, *more, **named)


def hook(status: Status, undo: ExitStack) -> None:
    functions.replace(wrapper(), _METHOD, lambda owner: _count(status, owner), undo)
    front_end = functions.value("vllm.v1.engine.async_llm:AsyncLLM")
    functions.wrap(front_end, "__init__", _build_and_poll, undo)
    functions.wrap(front_end, "shutdown", _log_and_shut_down, undo)
