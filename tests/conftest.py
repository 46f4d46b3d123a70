import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the ops run: cpu, cuda or cuda:N")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))
