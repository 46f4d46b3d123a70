"""An engine's process, from outside. Whatever happens, it ends with all that it has started."""

from __future__ import annotations

import importlib.util
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from flagops import patch
from flagops.errors import UnsupportedError

LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
Call = Callable[..., Any]  # of a method of `peers.vllm_engine.Engine`, by its name


def _environment() -> dict[str, str]:
    if not (vllm := importlib.util.find_spec("vllm")) or not vllm.origin:
        raise UnsupportedError("bench --model needs vLLM in this environment: pip install vllm")
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "1"}  # GiB; by itself one engine takes all the memory
    # The CPU build preloads these into the workers that it spawns, and this engine may spawn none.
    libraries = [
        *Path(vllm.origin).parent.glob("libs/libtcmalloc*"),
        Path(sys.prefix, "lib/libiomp5.so"),
    ]
    if found := [str(path) for path in libraries if path.exists()]:
        defaults["LD_PRELOAD"] = ":".join(found)
    # With the inherited choice empty, only the process's own `enable()` patches anything.
    fixed = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "FLAGOPS_ENABLE": "1", patch.INHERITED: ""}
    return defaults | dict(os.environ) | LOCAL_ONLY | fixed


@contextmanager
def started(name: str, log: Path) -> Iterator[Call]:
    environment, (ours, theirs) = _environment(), socket.socketpair()
    with theirs, log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "flagops.bench.peers.vllm_engine", str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    connection = Connection(ours.detach())

    def call(method: str, *arguments: Any) -> Any:
        try:
            connection.send((method, arguments))
            while not connection.poll(1):  # its workers may keep the socket open
                if process.poll() is not None:
                    raise EOFError
            result, problem = connection.recv()
        except (EOFError, OSError):
            problem = "its process ended"
        if problem:
            line = " ".join(problem.split())[:300]
            raise UnsupportedError(f"the engine {name!r} failed: {line} (its log: {log})")
        return result

    try:
        yield call
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        connection.close()
