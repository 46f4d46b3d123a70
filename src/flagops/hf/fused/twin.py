"""A decoder's twin: its own code, in which registry ops stand in for the modules that compute.

The model is not changed. A stand-in is chosen by its class's name, and `comparing` checks it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from flagops import ops
from flagops.hf import mixers
from flagops.hf.fused.weights import GATES, Group, activation, is_a, own_groups

Angles = dict[str | None, Tensor]  # by type of layer: each token's cosines, then its sines
_KEPT = (torch.nn.Dropout, torch.nn.Conv1d)  # one is idle, and a mixer reads the other's weight


class UnknownModuleError(Exception):
    """It names a module that nothing stands in for."""


class _Copy:
    """A module with other children. Every other attribute is its own."""

    def __init__(self, module: Any, forward: Callable[..., Any], children: dict[str, Any]) -> None:
        vars(self).update(children)
        self._module, self._forward = module, forward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(self, *args, **kwargs)


def _linear(product: Any, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    out = rows.new_empty(rows.shape[0], product.outputs)
    product(out, rows)
    return out if rows is x else out.view(*x.shape[:-1], -1)


class _SideBySide:
    """Linear layers that are called in turn on one input. The first call computes for all."""

    def __init__(self, product: Any, sizes: list[int]) -> None:
        self._product, self._sizes = product, sizes
        self._input: Tensor | None = None
        self._left: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._left:
            self._left = dict(enumerate(_linear(self._product, x).split(self._sizes, -1)))
        self._input = x if len(self._left) > 1 else None
        return self._left.pop(index)


def _norm(op: str, weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    getattr(ops, op)(out, x, weight, epsilon)
    return out


def _gated_norm(weight: Tensor, epsilon: float, x: Tensor, gate: Tensor) -> Tensor:
    out = torch.empty_like(x)
    ops.rms_norm_gated(out, x, gate, weight, epsilon)
    return out


def _gated(op: str, gate_up: Any, down: Any, x: Tensor) -> Tensor:
    both = _linear(gate_up, x.flatten(0, -2))
    hidden = both.new_empty(both.shape[0], gate_up.outputs // 2)
    getattr(ops, op)(hidden, both)
    return _linear(down, hidden).view(x.shape)


def _route(product: Any, count: int, renormalise: bool, x: Tensor) -> tuple[Tensor, ...]:
    logits = _linear(product, x.flatten(0, -2))
    kinds = torch.float32, torch.int32, torch.int32
    shares, ids, sources = (logits.new_empty(len(logits), count, dtype=kind) for kind in kinds)
    ops.topk_softmax(shares, ids, sources, logits, renormalise)
    return logits, shares, ids


def _rotate(query: Tensor, key: Tensor, angles: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """In place, on [1, heads, tokens, head_size]."""
    heads = query.transpose(1, 2), key.transpose(1, 2)
    ops.rotary_embedding(rows, *heads, query.shape[-1], angles, True)
    return query, key


def _own_forward(kind: type[Any]) -> Callable[..., Any]:
    """Without its decorators, which rename arguments and collect outputs, and with our rotation."""
    stock = inspect.unwrap(kind.forward)
    scope = stock.__globals__ | {"apply_rotary_pos_emb": _rotate}
    forward = FunctionType(stock.__code__, scope, None, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return forward


def angles(decoder: Any, positions: Tensor) -> Angles:
    """By the model's own module, which may look at the positions, and so cannot be recorded."""
    rotary, like, found = decoder.rotary_emb, positions.new_empty(0, dtype=torch.float32), {}
    for kind in vars(rotary).get("layer_types", [None]):
        cos, sin = rotary(like, positions, *filter(None, [kind]))
        pairs = cos.shape[-1] // 2  # each comes twice
        found[kind] = torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], 1)
    return found


class Twin:
    """`product` gives that of a group. Norms' weights are the model's own, unless in `dtype`."""

    def __init__(
        self, model: Any, product: Callable[[Group], Any], dtype: torch.dtype | None = None
    ) -> None:
        self.decoder = decoder = model.base_model
        self._gate, self._dtype = GATES[activation(model.config)], dtype
        self._forwards: dict[type, Callable[..., Any]] = {}
        self._forward = _own_forward(type(decoder))
        self._children = {
            "layers": [self._stand_in(layer, product) for layer in decoder.layers],
            "norm": self._stand_in(decoder.norm, product),
        }

    def _stand_in(self, module: Any, product: Callable[[Group], Any]) -> Any:
        groups, kind = list(own_groups(module)), type(module)
        if is_a(module, "RMSNorm"):
            weight = module.weight.detach().to(self._dtype)
            if hasattr(module, "variance_epsilon"):
                return partial(_norm, "rms_norm", weight, module.variance_epsilon)
            return partial(_norm, "gemma_rms_norm", weight, module.eps)
        if is_a(module, "RMSNormGated"):
            weight = module.weight.detach().to(self._dtype)
            return partial(_gated_norm, weight, module.variance_epsilon)
        if is_a(module, "MLP") and len(groups) == 2:
            return partial(_gated, self._gate, *map(product, groups))
        if is_a(module, "Experts") and len(groups) == 2:
            gate_up, down = map(product, groups)
            return partial(gate_up.mix, down)
        if isinstance(module, _KEPT):
            return module
        if not (left := dict(module.named_children())):
            raise UnknownModuleError(f"a {kind.__name__}, which no op stands in for")
        children: dict[str, Any] = {}
        for group in groups:
            children |= self._linears(group, product(group))
        for name in left.keys() - children.keys():
            children[name] = self._stand_in(left[name], product)
        if kind not in self._forwards:
            self._forwards[kind] = mixers.forward_of(kind) or _own_forward(kind)
        return _Copy(module, self._forwards[kind], children)

    @staticmethod
    def _linears(group: Group, product: Any) -> dict[str, Any]:
        (name, *others), first = group.names, group.members[0]
        if is_a(first, "TopKRouter"):
            renormalise = bool(getattr(first, "norm_topk_prob", True))
            return {name: partial(_route, product, first.top_k, renormalise)}
        if not others:
            return {name: partial(_linear, product)}
        joined = _SideBySide(product, [len(weight) for weight, _ in group.linears])
        return {name: partial(joined.part, index) for index, name in enumerate(group.names)}

    def __call__(self, embedded: Tensor, positions: Tensor, angles: Angles) -> Tensor:
        """From [1, tokens, hidden] embeddings to the last norm's result."""
        rows = torch.arange(positions.shape[1], device=positions.device)[None]

        def rotary(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
            return angles[layer_type], rows  # in place of cosines and sines, for `_rotate`

        decoder = _Copy(self.decoder, self._forward, self._children | {"rotary_emb": rotary})
        return decoder(inputs_embeds=embedded, position_ids=positions, use_cache=False)[0]
