"""These tests need vLLM's CPU build: `make vllm-test`."""

import os

import pytest

# Set before vLLM is imported, and inherited by every process that the tests start.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_LOGGING_LEVEL="INFO",
)
os.environ.pop("FLAGOPS_ENABLE", None)
os.environ.pop("VLLM_PLUGINS", None)


def _download(model):
    """A folder, since vLLM's own download fails with some mirrors of the hub."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])


@pytest.fixture(scope="session")
def smollm():
    return _download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def distilgpt2():
    return _download("distilbert/distilgpt2")
