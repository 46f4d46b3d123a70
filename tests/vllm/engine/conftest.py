"""These tests need vLLM's CPU build: `make vllm-test`."""

import os

import pytest
from local_vllm import download, stay_local

stay_local(VLLM_LOGGING_LEVEL="INFO")
os.environ.pop("FLAGOPS_ENABLE", None)


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def distilgpt2():
    return download("distilbert/distilgpt2")
