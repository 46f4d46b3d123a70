"""A case takes a dtype, and yields pairs of a package's result and PyTorch's."""

import functools

import torch

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The largest error in an output, over the largest value that PyTorch gives it.
TOLERANCES = {F32: 1e-5, F16: 2**-9, BF16: 2**-6}
CASES: dict[str, functools.partial[float]] = {}


def case(*dtypes):
    def register(function):
        for dtype in dtypes:
            name = f"{function.__module__.partition('_')[0]}.{function.__name__}"
            CASES[f"{name}:{str(dtype).removeprefix('torch.')}"] = functools.partial(
                _worst_error, function, dtype
            )
        return function

    return register


def randn(dtype, *shapes, scale=1.0):
    return [(scale * torch.randn(shape)).to(dtype) for shape in shapes]


def _listed(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def forward(function, reference, *inputs):
    """The reference gets the inputs in float64. Kernels get copies, since many work in place."""
    results = function(*(x.clone() for x in inputs))
    return zip(_listed(results), _listed(reference(*(x.double() for x in inputs))), strict=True)


def both_ways(function, reference, *inputs):
    """The outputs, and then every input's gradient for random gradients of the outputs."""
    ours = [x.clone().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    results, expected = _listed(function(*(x.clone() for x in ours))), _listed(reference(*exact))
    yield from zip(results, expected, strict=True)
    seeds = [torch.randn(x.shape).to(x.dtype) for x in results]
    expected = torch.autograd.grad(expected, exact, [x.double() for x in seeds])
    yield from zip(torch.autograd.grad(results, ours, seeds), expected, strict=True)


def _worst_error(function, dtype):
    """As a share of the tolerance. Raises AssertionError at the first output that disagrees."""
    torch.manual_seed(0)
    shares = []
    for index, (result, expected) in enumerate(function(dtype)):
        assert result.shape == expected.shape, f"output {index} has the shape {result.shape}"
        size = expected.detach().double().abs().max().item()
        assert size > 0, f"output {index} is all zeros in the reference, which proves nothing"
        error = (result.detach().double() - expected.detach().double()).abs().max().item() / size
        allowed = TOLERANCES[dtype] if result.dtype in TOLERANCES else 0
        assert error <= allowed, f"output {index} is off by {error:.2g}, and {allowed:.2g} passes"
        shares.append(error / allowed if allowed else 0.0)
    return max(shares)
