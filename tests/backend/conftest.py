import pytest

import flagops


@pytest.fixture(params=[False, True], ids=["plain", "checked"])
def on_cpu(request):
    with flagops.on_cpu(checked=request.param):
        yield
