"""A worker in a child process, which may run another environment's Python."""

from __future__ import annotations

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle

from flagops.errors import UnsupportedError
from flagops.files import PathLike

Call = Callable[..., Any]  # of one of a worker's functions, by its name
# By its path, since that environment may lack flagops.
_LOOP = Path(__file__).with_name("child_loop.py")
_SERVE = "import runpy, sys; runpy.run_path(sys.argv[1])['serve'](*sys.argv[2:])"


@contextmanager
def temporary_log() -> Iterator[Path]:
    """It is kept only if the block fails."""
    with tempfile.NamedTemporaryFile(prefix="flagops-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    try:
        yield log
    finally:
        if isinstance(sys.exception(), KeyboardInterrupt | None) or not log.stat().st_size:
            log.unlink()


@contextmanager
def started(
    name: str,
    worker: PathLike,
    log: Path,
    python: PathLike | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Call]:
    """`worker` is a file of functions, or MODULE:CLASS. It ends with all that it has started."""
    ours, theirs = multiprocessing.Pipe()
    with theirs, log.open("ab") as output:
        process = subprocess.Popen(
            [python or sys.executable, "-c", _SERVE, _LOOP, worker, str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )

    def call(function: str, *arguments: Any) -> Any:
        try:
            ours.send_bytes(cloudpickle.dumps((function, arguments)))  # a script's functions too
            while not ours.poll(1):  # its own children may keep the pipe open
                if process.poll() is not None:
                    raise EOFError
            result, problem = ours.recv()
        except (EOFError, OSError):
            problem = "its process ended"
        if problem:
            line = " ".join(problem.split())[:300]
            raise UnsupportedError(f"{name} failed: {line} (its log: {log})")
        return result

    try:
        yield call
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ours.close()
