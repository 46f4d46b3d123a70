"""How a family describes its ops to the tests, `check`, `bench` and `verify`."""

from flagops.cases.description import Arguments, Cases, Shape, each_tensor_once, tensors_in
from flagops.cases.inputs import LAYOUTS, Inputs, slot_index
from flagops.cases.models import MODELS, Model, at_sizes

__all__ = [
    "LAYOUTS",
    "MODELS",
    "Arguments",
    "Cases",
    "Inputs",
    "Model",
    "Shape",
    "at_sizes",
    "each_tensor_once",
    "slot_index",
    "tensors_in",
]
