"""Small calls that the tests share."""

import torch

import flagops
from flagops import registry
from flagops.bench.ops.accuracy import Expectation
from flagops.cases import Inputs
from flagops.lowering.triton_gpu import OfflineKernel, Pointer
from flagops.runtime.plan import AddressTable, Scratch
from flagops.runtime.spec import TensorSpec


def arguments_of(name):
    cases = registry.OPS[name].cases
    return cases.make(Inputs(torch.float32), **cases.accuracy[0])


def resolve(target):
    namespace, name = target.split("::")
    return getattr(getattr(torch.ops, namespace), name)


def is_served(name, function):
    """Whether `function` gives the reference's result, through one call of our kernel."""
    op = registry.OPS[name]
    before = op.runner.calls
    right = Expectation(op, arguments_of(name)).compare(function).passed
    return right and op.runner.calls == before + 1


def binary_key(launch):
    """Equal for launches that share one binary on an H100."""

    def value(argument):
        if isinstance(argument, TensorSpec):
            return Pointer(0 if argument.aligned else 4, argument.dtype)
        return (
            Pointer(0, argument.dtype) if isinstance(argument, Scratch | AddressTable) else argument
        )

    return OfflineKernel("sm_90", launch.kernel, launch.options, launch.bound(value)).key


def patched():
    return {name for name, op in flagops.status().items() if op.patched}


def top_two(mask):
    return mask(torch.tensor([[1.0, 4.0, 3.0, 2.0]]), torch.tensor([2], dtype=torch.int32)).tolist()


TOP_TWO = [[-torch.inf, 4.0, 3.0, -torch.inf]]
