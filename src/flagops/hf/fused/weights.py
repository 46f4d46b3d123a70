"""Which models can be fused, and which of their weights make one product."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops import families
from flagops.hf.fingerprint.values import is_plain
from flagops.runtime.spec import FLOATS

BITS = {"int8": 8, "int4": 4}
# By the activation's name in a config, the op that gates with it.
GATES = {"silu": "silu_and_mul", "swish": "silu_and_mul", "gelu_pytorch_tanh": "gelu_tanh_and_mul"}
_LARGE = (  # those that read one input together
    ("q_proj", "k_proj", "v_proj", "qkv_proj"),
    ("gate_proj", "up_proj", "gate_up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
    ("o_proj",),
    ("out_proj",),
    ("down_proj",),
)
# They steer states and experts, and are too small for rounding them to gain anything.
_SMALL = (("in_proj_b", "in_proj_a", "in_proj_ba"), ("gate",), ("shared_expert_gate",))
_EXPERTS = ("gate_up_proj", "down_proj")

Linear = tuple[Tensor, Tensor | None]  # a weight and its bias


class Group(NamedTuple):
    """Of a module's children, or one stack of its experts' matrices."""

    owner: Any
    names: tuple[str, ...]
    is_large: bool

    @property
    def members(self) -> list[Any]:
        return [getattr(self.owner, name) for name in self.names]

    @property
    def linears(self) -> list[Linear]:
        return [
            (x, None) if isinstance(x, Tensor) else (x.weight, getattr(x, "bias", None))
            for x in self.members
        ]


def is_a(module: Any, kind: str) -> bool:
    """transformers copies its classes for each family, under that family's prefix."""
    return type(module).__name__.endswith(kind)


def own_groups(module: Any) -> Iterator[Group]:
    if is_a(module, "Experts"):
        yield from (Group(module, (name,), True) for name in _EXPERTS if hasattr(module, name))
        return
    children = vars(module)["_modules"]
    for names in (*_LARGE, *_SMALL) if children else ():
        if found := tuple(name for name in names if children.get(name) is not None):
            yield Group(module, found, names in _LARGE)


def groups(model: Any) -> list[Group]:
    """In a model that is built otherwise, a member is whatever stands in a linear layer's place."""
    return [group for module in model.base_model.modules() for group in own_groups(module)]


def main_weight(member: Any) -> Tensor | None:
    """Its largest, not an adapter's."""
    own = [member] if isinstance(member, Tensor) else member.parameters()
    largest = max(own, key=Tensor.numel, default=None)
    return largest if largest is not None and largest.ndim in (2, 3) else None


def activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def obstacle(config: Any) -> str | None:
    """What a config already shows that cannot be fused."""
    if config.model_type not in (known := families.tested(families.FUSED)):
        return f"the model type {config.model_type!r}, only {', '.join(known)}"
    if activation(config) not in GATES:
        return f"the activation {activation(config)!r}, only {', '.join(GATES)}"
    if getattr(config, "quantization_config", None):
        return "a quantised checkpoint"
    return None


def obstacle_in(model: Any) -> str | None:
    """What its modules show. What they do is for `comparing` to find."""
    if what := obstacle(model.config):
        return what
    members = (x for group in groups(model) for x in group.members if not isinstance(x, Tensor))
    for linear in (*members, model.lm_head):
        if type(linear) is not torch.nn.Linear and not is_a(linear, "TopKRouter"):
            kind = f"{type(linear).__module__}.{type(linear).__name__}"
            return f"a {kind} in place of a linear layer (an adapter must be merged first)"
        if "weight" not in dict(linear.named_parameters()):
            return "a linear layer whose weight is computed, as by pruning"
    family = model.config.model_type.removesuffix("_text")
    known = f"transformers.models.{family}.", "torch.nn.", "transformers.activ"
    for name, module in model.base_model.named_modules():
        if not type(module).__module__.startswith(known):
            return f"the {type(module).__name__} at {name!r}, which is not transformers' own"
    for name, x in model.named_parameters():
        if not is_plain(x):
            return f"the {type(x).__name__} at {name!r}, which is not a plain tensor"
    if (dtypes := {x.dtype for x in model.parameters()}) not in [{x} for x in FLOATS]:
        return f"weights of {' and '.join(sorted(map(str, dtypes)))}, only of one float dtype"
    return None
