"""These tests need vLLM's official wheel, which flagops runs on a CPU: `make vllm-test`."""

import pytest
from local_vllm import download, forking, stay_local

stay_local(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    FLAGOPS_TRITON="1",
    FLAGOPS_ENABLE="1",
    OMP_NUM_THREADS="1",  # a child cannot use the threads of the process that it was forked from
)


@pytest.fixture(scope="session")
def forked():
    return forking()


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")
