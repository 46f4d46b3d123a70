"""An engine's process, from outside."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flagops import patch
from flagops.bench import child
from flagops.errors import UnsupportedError

WORKER = "flagops.bench.engine.worker:Engine"
_LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# vLLM's arguments for an engine whose model a script can reach.
_IN_PROCESS = ["--distributed-executor-backend=uni", "--no-enable-prefix-caching"]
EAGER_IN_PROCESS = ["--enforce-eager", *_IN_PROCESS]


class Host(NamedTuple):
    """Where an engine runs."""

    python: Path | None = None  # another environment's, with vLLM and flagops
    variables: Mapping[str, str] = {}


HERE = Host()


def _preloaded(python: Path | None) -> list[Path]:
    """The CPU build preloads these into the workers that it spawns, and ours may spawn none."""
    if python:
        prefix = python.absolute().parents[1]
        allocators = prefix.glob("lib/*/site-packages/vllm/libs/libtcmalloc*")
    elif (vllm := importlib.util.find_spec("vllm")) and vllm.origin:
        prefix, allocators = Path(sys.prefix), Path(vllm.origin).parent.glob("libs/libtcmalloc*")
    else:
        raise UnsupportedError("bench --model needs vLLM in this environment: pip install vllm")
    return [*allocators, *prefix.glob("lib/libiomp5.so")]


def started(name: str, log: Path, host: Host = HERE) -> AbstractContextManager[child.Call]:
    """A process for a `worker.Engine`, whose methods the result calls."""
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "1"}  # GiB; by itself one engine takes all the memory
    if libraries := _preloaded(host.python):
        defaults["LD_PRELOAD"] = ":".join(map(str, libraries))
    # With the inherited choice empty, only the process's own `enable()` patches anything.
    fixed = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "FLAGOPS_ENABLE": "1", patch.INHERITED: ""}
    environment = {**defaults, **os.environ, **host.variables, **_LOCAL_ONLY, **fixed}
    return child.started(f"the engine {name!r}", WORKER, log, host.python, environment)


def at_once(starts: Sequence[Callable[[], Any]], most: int = 2) -> list[Any]:
    """Their results. Most of a start keeps only one core busy."""
    pool = ThreadPoolExecutor(most)
    try:
        return list(pool.map(lambda start: start(), starts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a thread ends with its engine's process


def has_bfloat16() -> bool:
    """Whether torch and oneDNN multiply bfloat16 with this CPU's instructions for it."""
    cpu, limit = torch.cpu.get_capabilities(), os.environ.get("ONEDNN_MAX_CPU_ISA", "BF16").upper()
    is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512" and "BF16" in limit
    return bool(cpu.get("bf16") or (cpu.get("avx512_bf16") and is_allowed))


@contextmanager
def reachable(model: str, *arguments: str, enabling: Any = None) -> Iterator[child.Call]:
    """A running engine. The result takes a function of a `worker.Engine`, and calls it there."""
    with child.temporary_log() as log, started(" ".join(arguments), log) as call:
        call("start", model, [*_IN_PROCESS, *arguments], enabling)
        yield lambda function, *given: call("apply", function, *given)


def eager(model: str, *arguments: str, enabling: Any = None) -> AbstractContextManager[child.Call]:
    return reachable(model, "--enforce-eager", *arguments, enabling=enabling)
