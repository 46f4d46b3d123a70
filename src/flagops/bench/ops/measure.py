"""Checks and times one op at one shape, beside its peers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from flagops import ops
from flagops.bench import peers, timing
from flagops.bench.ops.accuracy import Expectation
from flagops.bench.results import COPY, DIRECT, OURS, Result
from flagops.cases import Arguments, Inputs, Shape, each_tensor_once, tensors_in
from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import Op
from flagops.registry.load import BASE_PEER
from flagops.runtime.spec import dtype_name

_Contender = tuple[timing.Call, timing.Call]  # the call, and what restores its inputs
# The arguments, the reference's copy, a contender's copy, and the temporaries of a PyTorch peer.
_COPIES_IN_MEMORY = 12


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
    free = 1024 * int(available[1]) if available else float("inf")
    file = Path("/sys/fs/cgroup/memory.max")
    limit = file.read_text() if file.exists() else "max"
    return free if "max" in limit else min(free, int(limit))


def too_large(op: Op, shape: Shape, dtype: torch.dtype, device: torch.device) -> str:
    """Why the shape cannot be timed in this device's memory, or nothing."""
    try:
        size = each_tensor_once(*op.cases.make(Inputs(dtype, "meta"), **shape))
    except (RuntimeError, OverflowError, TypeError, ValueError) as error:
        if not re.search("overflow|allocate memory|too (big|large)", str(error), re.IGNORECASE):
            raise
        return "too large for memory: its tensors cannot be allocated"
    needed, free = _COPIES_IN_MEMORY * size, _free_bytes(device)
    if needed <= free:
        return ""
    return f"too large for memory: needs about {needed / 2**30:.1f} GiB of {free / 2**30:.1f} free"


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def restorer(op: Op, arguments: Arguments) -> timing.Call:
    """Puts back what the op overwrites, so that every run does the same work."""
    written = [
        value for p, value in zip(op.schema.parameters, arguments, strict=False) if p.mutated
    ]
    saved = [(tensor, tensor.clone()) for tensor in tensors_in(written)]
    return lambda: [tensor.copy_(original) for tensor, original in saved]


def _peer(op: Op, name: str, expectation: Expectation, device: torch.device) -> peers.Run:
    """Raises unless it runs here, and gives the right result."""
    function = peers.load(op, name, device)
    if name != peers.EAGER:
        with nullcontext() if name == BASE_PEER else peers.unpatched():
            miss = expectation.compare(function, foreign=True)
        if not miss.passed:
            raise UnsupportedError(f"its result is off by {miss.error:.3g}")
    return function


def _copy_of(traffic: int, device: torch.device) -> _Contender:
    """A copy that moves `traffic` bytes, and a restore that leaves the caches as an op's does."""
    source, spare, destination = (torch.ones(traffic // 8 + 1, device=device) for _ in range(3))
    copy = functools.partial(destination.copy_, source)
    if device.type == "cuda":  # a kernel outruns the driver's copy
        copy = functools.partial(torch.neg, source, out=destination)
    return copy, functools.partial(destination.copy_, spare)


def measure(
    op: Op,
    label: str,
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    *,
    seconds: float = 0.4,
    left_out: Mapping[str, str] = {},
    ours: Callable[..., Any] | None = None,
) -> list[Result]:
    """One result per mode. A contender gets about `seconds`; `left_out` maps peers to reasons."""
    result = Result(op.name, label, dict(shape), dtype_name(dtype), op.replaces_native(device.type))
    functions = {OURS: ours or getattr(torch.ops.flagops, op.name), DIRECT: getattr(ops, op.name)}
    try:
        if reason := too_large(op, shape, dtype, device):
            return [replace(result, skipped=reason)]
        arguments = op.cases.make(Inputs(dtype, device), **shape)
        expectation = Expectation(op, arguments)
        if not (miss := expectation.compare(functions[OURS])).passed:
            return [replace(result, wrong=True, skipped=f"WRONG: off by {miss.error:.3g}")]
        for name in peers.names(op):
            try:
                if name in left_out:
                    raise UnsupportedError(left_out[name])
                functions[name] = _peer(op, name, expectation, device)
            except Exception as error:  # foreign code may raise anything
                result.unavailable[name] = _first_line(error)
        del expectation
        result.traffic = op.cases.traffic(*arguments)
        result.flops = op.cases.flops(*arguments) if op.cases.flops else 0
        restore = restorer(op, arguments)
        contenders: dict[str, _Contender] = {
            name: (functools.partial(function, *arguments), restore)
            for name, function in functions.items()
        }
        contenders[COPY] = _copy_of(result.traffic, device)
        return _timed(result, contenders, device, seconds)
    except Exception as error:  # one broken kernel must not cost the others' results
        return [_failed(result, error)]


def _failed(result: Result, error: Exception) -> Result:
    reason = _first_line(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return replace(result, timings={}, skipped=f"too large for memory: {reason}")
    if isinstance(error, UnsupportedError) and not isinstance(error, LoweringError):
        return replace(result, timings={}, skipped=reason)
    return replace(result, timings={}, wrong=True, skipped=f"FAILED: {reason}")


def _timed(
    result: Result, contenders: Mapping[str, _Contender], device: torch.device, seconds: float
) -> list[Result]:
    watches = {name: timing.eager(*contender, device) for name, contender in contenders.items()}
    result.timings = timing.interleaved(watches, seconds)
    if device.type != "cuda":
        return [result]
    graphs = {
        name: timing.captured(call) for name, (call, _) in contenders.items() if name != DIRECT
    }
    watches = {
        n: timing.replayed(graph, contenders[n][1], device) for n, graph in graphs.items() if graph
    }
    uncaptured = graphs.keys() - watches.keys()
    if OURS in uncaptured:
        return [result, replace(result, mode="graph", timings={}, skipped="cannot be captured")]
    unavailable = result.unavailable | dict.fromkeys(uncaptured, "cannot be captured in a graph")
    replays = timing.interleaved(watches, seconds)
    return [result, replace(result, mode="graph", timings=replays, unavailable=unavailable)]
