import pytest
import torch
from hypothesis import HealthCheck, settings

from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError
from flagops.registry import OPS

pytest_plugins = ["bench_fixtures", "patch_fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--soak", type=int, default=2000, help="requests in the soak of vLLM's eviction"
    )
    parser.addoption(
        "--recorded-soak", type=int, default=120, help="requests in the soak of recorded steps"
    )
    parser.addoption("--device", default="cpu", help="where the ops run: cpu, cuda or cuda:N")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(params=OPS)
def op(request):
    """Each op of the registry in turn."""
    return OPS[request.param]


def _on_gpu(config):
    return torch.device(config.getoption("--device")).type == "cuda"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; deselected unless --device names one")


def pytest_collection_modifyitems(config, items):
    if not _on_gpu(config):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Some GPUs lack a format, such as e4m3 before sm_89. A CPU has no such excuse."""
    try:
        return (yield)
    except UnsupportedError as error:
        if _on_gpu(item.config) and "fp8" in str(error) and not isinstance(error, LoweringError):
            pytest.skip(str(error))
        raise
