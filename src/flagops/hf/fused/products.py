"""Packed copies of linear layers' and experts' weights. The model keeps its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function
from transformers.integrations.moe import ExpertsInterface

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.hf.fingerprint.values import is_plain
from flagops.hf.fused.weights import Linear
from flagops.kernels.matmul.rounding import for_serving
from flagops.kv.guard import finishing
from flagops.weights import Quantised, pack

_IMPLEMENTATION = "flagops"
Wanted = tuple[Sequence[Linear], int | None, Sequence[Linear]]  # the arguments of a Product


def _joined(linears: Sequence[Linear]) -> Tensor:
    weights = [weight.detach() for weight, _ in linears]
    return torch.cat(weights) if len(weights) > 1 else weights[0]


class Product:
    """Linear layers with one input, side by side; or one matrix of each expert.

    If they are a part of `whole`, they are rounded as they would be in that.
    """

    @torch.inference_mode(False)
    def __init__(
        self, linears: Sequence[Linear], bits: int | None, whole: Sequence[Linear]
    ) -> None:
        weight = _joined(linears)
        self.outputs, self.dtype = weight.shape[-2], weight.dtype
        self.weight: Quantised | Tensor
        if bits:
            source = _joined(whole) if whole else None
            self.weight, self.input_scales = for_serving(weight, bits, source)
        else:
            self.weight, self.input_scales = pack(weight), None
        self.bias = None
        if any(bias is not None for _, bias in linears):
            biases = [x.new_zeros(len(x)) if bias is None else bias for x, bias in linears]
            self.bias = torch.cat(biases).detach()

    @property
    def nbytes(self) -> int:
        parts = self.weight if isinstance(self.weight, Quantised) else [self.weight]
        return sum(x.nbytes for x in (*parts, self.input_scales) if isinstance(x, Tensor))

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if isinstance(self.weight, Quantised):
            ops.weight_only_linear(out, x, *self.weight, self.bias, True, self.input_scales)
        else:
            ops.linear(out, x, self.weight, self.bias)

    def mix(self, down: Product, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """Each token's experts, of which these are the gates and values."""
        out, first, second = torch.empty_like(x), self.weight, down.weight
        routes = shares, ids, self.outputs // 2
        if isinstance(first, Quantised) and isinstance(second, Quantised):
            parts = first.scales, second.scales, first.zeros, second.zeros
            ops.fused_moe(
                out, x, first.codes, second.codes, *routes, *parts, first.group_size, True,
                w13_input_scales=self.input_scales, w2_input_scales=down.input_scales,
            )  # fmt: skip
        else:
            ops.fused_moe(out, x, first, second, *routes)
        return out

    def of_expert(self, expert: int, x: Tensor) -> Tensor:
        assert isinstance(self.weight, Quantised)
        out, (*stacks, group_size) = x.new_empty(len(x), self.outputs), self.weight
        *own, scales = (y if y is None else y[expert] for y in (*stacks, self.input_scales))
        ops.weight_only_linear(out, x, *own, group_size, None, True, scales)
        return out


class Products:
    """Known by their weights' values, so that only what has changed is packed again."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Product] = {}

    @property
    def nbytes(self) -> int:
        return sum(product.nbytes for product in self._known.values())

    def of(self, wanted: Sequence[Wanted], digests: dict[int, int]) -> list[Product]:
        """All others are dropped first, to make room."""

        def known_by(linears: Sequence[Linear]) -> Hashable:
            tensors = (x for pair in linears for x in pair if x is not None)
            return tuple((digests[id(x)], x.device) for x in tensors)

        keys = [(known_by(linears), bits, known_by(whole)) for linears, bits, whole in wanted]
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


def experts(module: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """An implementation for transformers. It is one call, for a mode to answer."""
    return handle_torch_function(experts, (x,), module, x, ids, shares)


ExpertsInterface.register(_IMPLEMENTATION, experts)


def other_experts(config: Any) -> str | None:
    """What computes them, if the user has registered that."""
    name = config._experts_implementation  # noqa: SLF001
    home = getattr(ExpertsInterface().get(name), "__module__", "transformers.")
    is_known = name == _IMPLEMENTATION or home.startswith("transformers.")
    return None if is_known else f"the experts_implementation {name!r}"


def with_experts(config: Any, work: Callable[[], Any]) -> Any:
    """In `work`, layers of experts call `experts`."""
    stock = config._experts_implementation  # noqa: SLF001
    switch = partial(setattr, config, "_experts_implementation")

    def switched() -> Any:
        switch(_IMPLEMENTATION)
        return work()

    return finishing(switched, partial(switch, stock))


class Substituting(TorchFunctionMode):
    """The model's own code runs, but reads the packed copies of these weights, by their ids."""

    def __init__(self, products: dict[int, Product], quantised: set[torch.Size]) -> None:
        self._products, self._quantised = products, quantised

    def _product(self, weight: Tensor) -> Product | None:
        product = self._products.get(id(weight))
        if not product and (weight.shape[-2:] in self._quantised or weight.ndim == 3):
            what = "computed in the call" if is_plain(weight) else f"a {type(weight).__name__}"
            raise UnsupportedError(
                f"a linear layer's weight cannot be quantised as enable was asked to: it is"
                f" {what}; make it a plain parameter, or call enable without weights"
            )
        return product

    def _experts(self, module: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """One by one, since the module's own activation lies between their products."""
        gate_up, down = map(self._product, (module.gate_up_proj, module.down_proj))
        assert gate_up and down
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, ranks = torch.where(ids == expert)
            hidden = module._apply_gate(gate_up.of_expert(expert, x[tokens].to(down.dtype)))  # noqa: SLF001
            result = down.of_expert(expert, hidden).float()
            out.index_add_(0, tokens, result * shares[tokens, ranks, None])
        return out.to(x.dtype)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is experts:
            return self._experts(*args)
        if given := linear_arguments(function, args, kwargs):
            x, weight, bias = given
            if product := self._product(weight):
                out = x.new_empty(*x.shape[:-1], product.outputs, dtype=product.dtype)
                rows = x.reshape(-1, x.shape[-1]).to(product.dtype).contiguous()
                product(out.view(-1, product.outputs), rows)
                return out if bias is None else out.add_(bias)
        return function(*args, **kwargs or {})
