import pytest

from flagops.bench.ops.accuracy import duplicate, same_memory
from flagops.cases import Inputs
from flagops.registry import OPS
from flagops.runtime import settings


@pytest.fixture(params=["cpu_tiles", "gpu_tiles"])
def tiles(request):
    """Runs the test in the checked mode, with each kind of device's tiles."""
    with settings.configured(checked=True, gpu_tiles=request.param == "gpu_tiles"):
        yield request.param


@pytest.fixture
def sample(device):
    """An op's plainest case in its first dtype, with any sizes replaced."""

    def make(op, layout="contiguous", seed=0, device=device, **sizes):
        inputs = Inputs(op.dtypes[0], device, layout, seed)
        return op.cases.make(inputs, **{**op.cases.accuracy[0], **sizes})

    return make


@pytest.fixture
def refused():
    """Asserts that a call raises, names its op, matches `message`, and writes nothing."""

    def check(name, arguments, message, error=ValueError):
        before = duplicate(arguments)
        for _ in range(2):  # the second call may replay a stored plan
            with pytest.raises(error, match=f"^{name}: .*{message}"):
                OPS[name].runner.call(*arguments)
        assert same_memory(arguments, before)

    return check
