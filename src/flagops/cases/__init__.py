"""How a family describes its ops to the tests, `check`, `bench` and `verify`."""

from flagops.cases.description import (
    Arguments,
    Cases,
    Shape,
    each_tensor_once,
    tensors_in,
    with_sizes_of,
)
from flagops.cases.inputs import LAYOUTS, Inputs, slot_index
from flagops.cases.models import MODELS, Model, Sized, at_sizes, sized

__all__ = [
    "LAYOUTS",
    "MODELS",
    "Arguments",
    "Cases",
    "Inputs",
    "Model",
    "Shape",
    "Sized",
    "at_sizes",
    "each_tensor_once",
    "sized",
    "slot_index",
    "tensors_in",
    "with_sizes_of",
]
