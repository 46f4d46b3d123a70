"""What a family says of an op's inputs and results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flagops.runtime import tensors

Shape = Mapping[str, Any]  # keyword arguments of `Cases.make`
Arguments = tuple[Any, ...]


def tensors_in(arguments: Sequence[Any]) -> list[torch.Tensor]:
    return list(tensors.each(arguments))


def each_tensor_once(*arguments: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(arguments))


def with_sizes_of(base: Callable[..., Any]) -> Callable[[Any], Any]:
    """For a `make` that passes `**shape` on. Its signature says what a shapes file may hold."""

    def declare(make: Any) -> Any:
        inputs, *own, _ = inspect.signature(make).parameters.values()
        _, *shared = inspect.signature(base).parameters.values()
        sizes = {parameter.name: parameter for parameter in (*shared, *own)}
        make.__signature__ = inspect.Signature([inputs, *sizes.values()])
        make.__annotations__ |= {name: size.annotation for name, size in sizes.items()}
        return make

    return declare


@dataclass(frozen=True)
class Cases:
    """Every function here but `make` takes the op's arguments."""

    # (inputs, **shape) -> arguments. The `tokens` of a shape is its batch-like size, and may be 0.
    make: Callable[..., Arguments]
    accuracy: Sequence[Shape]  # small and awkward; the first is the plainest
    benchmark: Mapping[str, Shape]  # by label; the first is the one that --quick runs
    ranges: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # for property tests
    traffic: Callable[..., int] = each_tensor_once  # the fewest bytes that must be read and written
    exact: bool = False  # results match bit for bit
    # Results are sums whose weights a GPU's dot rounds to the narrow dtype. Terms cancel, so the
    # error is relative to the largest result of the row.
    averages: bool = False
    # {argument name: index} for outputs of which the op writes only a part.
    touched: Callable[..., Mapping[str, Any]] | None = None
    # (*arguments, ties) -> {argument name: mask} of results that rounding, or with `ties` another
    # implementation's rule for ties and for input that is not finite, may change beyond tolerance.
    undecided: Callable[..., Mapping[str, torch.Tensor]] | None = None
    streams: bool = True  # bound by memory, so a GPU should use 128-bit loads
    # {argument name: tensor} of a finished call's results, in the one form that all correct
    # implementations share, where the op leaves an order or some padding open.
    canonical: Callable[..., Mapping[str, torch.Tensor]] | None = None
    flops: Callable[..., int] | None = None  # multiplications and additions, if they bound the op
    served_dtype: torch.dtype | None = None  # what an engine passes, whatever the model's dtype
