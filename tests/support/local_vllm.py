"""What every test that starts vLLM shares."""

import functools
import gc
import inspect
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager, suppress

PATIENCE = 400  # seconds
_reserved = []


def stay_local(**more):
    """Call it before vLLM is imported. Every process that the tests start inherits it."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_CPU_KVCACHE_SPACE="1",
        TORCHINDUCTOR_VEC_ISA_OK="1",  # it would build and load a probe for each instruction set
        **more,
    )
    os.environ.pop("VLLM_PLUGINS", None)


def download(model):
    """A folder, since vLLM's own download fails with some mirrors of the hub."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def free_port():
    """It stays bound, so no other test is given it. A server can still listen there."""
    _reserved.append(probe := socket.socket())
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    probe.bind(("127.0.0.1", 0))
    return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@contextmanager
def running(command, log, **variables):
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())  # shown on failure


@functools.cache
def forking():
    """What calls a function in a child, since an engine never leaves a process as it found it."""
    import vllm.v1.worker.cpu_worker  # noqa: I001 (it patches torch for the others)
    import vllm.entrypoints.llm
    import vllm.model_executor.models.transformers  # noqa: F401
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again
    sampler = sys.modules.get("vllm.v1.sample.sampler")  # only the CPU build has it
    if ranks := getattr(sampler, "batched_count_greater_than", None):
        sampler.batched_count_greater_than = inspect.unwrap(ranks)  # each child would compile it

    def call(function):
        def run():
            try:
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

        gc.freeze()  # or the child's collections would copy every page
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        try:
            child.join(2 * PATIENCE)
            assert child.exitcode == 0, "the child failed, or hung: see its output"
        finally:
            child.kill()

    return call
