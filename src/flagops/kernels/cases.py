"""The first release's home of `flagops.cases`, from which users' ops may import."""

from flagops.cases import MODELS, Arguments, Cases, Inputs, Model, Shape, at_sizes

__all__ = ["MODELS", "Arguments", "Cases", "Inputs", "Model", "Shape", "at_sizes"]
