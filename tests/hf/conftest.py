import pytest
import torch
from tiny_models import tiny

import flagops.hf


@pytest.fixture
def stock(device):
    return tiny("llama", device)


@pytest.fixture
def model(device):
    """The same weights as `stock`, enabled."""
    model = tiny("llama", device)
    flagops.hf.enable(model)
    return model


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
