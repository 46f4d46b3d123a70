"""Packed copies of linear layers' weights. The model keeps its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.hf.fingerprint.values import is_plain
from flagops.weights import Quantised, pack, quantise

_Linear = tuple[Tensor, Tensor | None]  # a weight and its bias


class Product:
    """Linear layers with one input, side by side."""

    @torch.inference_mode(False)
    def __init__(self, linears: Sequence[_Linear], bits: int | None) -> None:
        weights = [weight.detach() for weight, _ in linears]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.outputs, self.dtype = len(weight), weight.dtype
        self.weight = quantise(weight, bits) if bits else pack(weight)
        self.bias = None
        if any(bias is not None for _, bias in linears):
            biases = [x.new_zeros(len(x)) if bias is None else bias for x, bias in linears]
            self.bias = torch.cat(biases).detach()

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if isinstance(self.weight, Quantised):
            ops.weight_only_linear(out, x, *self.weight, self.bias, True)
        else:
            ops.linear(out, x, self.weight, self.bias)


class Products:
    """Known by their weights' values, so that only what has changed is packed again."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Product] = {}

    def of(
        self, wanted: Sequence[tuple[Sequence[_Linear], int | None]], digests: dict[int, int]
    ) -> list[Product]:
        """For these layers and bits. All others are dropped first, to make room."""
        keys = [
            (bits, *((digests[id(x)], x.device) for pair in linears for x in pair if x is not None))
            for linears, bits in wanted
        ]
        self._known = {key: self._known[key] for key in keys if key in self._known}
        for key, arguments in zip(keys, wanted, strict=True):
            if key not in self._known:
                self._known[key] = Product(*arguments)
        return [self._known[key] for key in keys]


def linear_arguments(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The input, weight and bias, if this is a call of `torch.nn.functional.linear`."""
    if function is not torch._C._nn.linear:  # noqa: SLF001
        return None
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
    return given["input"], given["weight"], given.get("bias")


class Substituting(TorchFunctionMode):
    """The model's own code runs, but reads the packed copies of these weights, by their ids."""

    def __init__(self, products: dict[int, Product], quantised: set[torch.Size]) -> None:
        self._products, self._quantised = products, quantised

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if given := linear_arguments(function, args, kwargs):
            x, weight, bias = given
            if product := self._products.get(id(weight)):
                out = x.new_empty(*x.shape[:-1], product.outputs, dtype=product.dtype)
                rows = x.reshape(-1, x.shape[-1]).to(product.dtype).contiguous()
                product(out.view(-1, product.outputs), rows)
                return out if bias is None else out.add_(bias)
            if weight.shape in self._quantised:
                what = "computed in the call" if is_plain(weight) else f"a {type(weight).__name__}"
                raise UnsupportedError(
                    f"a linear layer's weight cannot be quantised as enable was asked to: it is"
                    f" {what}; make it a plain parameter, or call enable without weights"
                )
        return function(*args, **kwargs or {})
