"""These tests need vLLM's official wheel, which flagops runs on a CPU: `make vllm-test`."""

import multiprocessing
import os
import traceback

import pytest

# Set before vLLM is imported, and inherited by every process that the tests start.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    FLAGOPS_TRITON="1",
    FLAGOPS_ENABLE="1",
    OMP_NUM_THREADS="1",  # a child cannot use the threads of the process that it was forked from
)
os.environ.pop("VLLM_PLUGINS", None)
PATIENCE = 900  # seconds


@pytest.fixture(scope="session")
def forked():
    """Calls a function in a child, since an engine never leaves a process as it found it."""
    import vllm.v1.worker.cpu_worker  # noqa: I001 (it patches torch for the others)
    import vllm.entrypoints.llm
    import vllm.model_executor.models.transformers  # noqa: F401
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again

    def call(function):
        def run():
            try:
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        try:
            child.join(PATIENCE)
            assert child.exitcode == 0, "the child failed, or hung: see its output"
        finally:
            child.kill()

    return call


@pytest.fixture(scope="session")
def smollm():
    """A folder, since vLLM's own download fails with some mirrors of the hub."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
