"""A Llama-shaped model's parts, as a fused step reads them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from flagops.hf.fingerprint.values import is_plain
from flagops.runtime.spec import FLOATS

BITS = {"int8": 8, "int4": 4}
# Others have modules of these names too, but scale or rotate in ways that no module shows.
_LLAMA_SHAPED = ("llama", "ministral", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
_LINEARS = (  # those of one product together
    ("q_proj", "k_proj", "v_proj", "qkv_proj"),
    ("o_proj",),
    ("gate_proj", "up_proj", "gate_up_proj"),
    ("down_proj",),
)


class AnyProduct(Protocol):
    outputs: int

    def __call__(self, out: Tensor, x: Tensor) -> None: ...


_Maker = Callable[[list[Any]], AnyProduct]


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


def _children(module: Any, *names: str) -> list[Any]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


def _linears(layer: Any) -> list[list[Any]]:
    owners = layer.self_attn, layer.self_attn, layer.mlp, layer.mlp
    return [_children(owner, *names) for owner, names in zip(owners, _LINEARS, strict=True)]


def linears(model: Any) -> list[list[Any]]:
    """Those of each product, in the order in which `Weights` asks for them."""
    return [group for layer in model.base_model.layers for group in _linears(layer)]


def slots(model: Any) -> list[Any]:
    """Whatever stands in the linear layers' places, in a model that is built otherwise too."""
    names = tuple(f".{name}" for group in _LINEARS for name in group)
    return [x for path, x in model.base_model.named_modules() if path.endswith(names)]


def main_weights(modules: list[Any]) -> tuple[list[Tensor], set[torch.Size]]:
    """Each one's largest, not an adapter's, if it can be packed. Then the shapes of all."""
    largest = (max(x.parameters(), key=Tensor.numel, default=None) for x in modules)
    matrices = [x for x in largest if x is not None and x.ndim == 2]
    return [x for x in matrices if is_plain(x) and x.dtype in FLOATS], {x.shape for x in matrices}


def obstacle(config: Any) -> str | None:
    """What a config already shows that cannot be fused."""
    if config.model_type not in _LLAMA_SHAPED:
        return f"the model type {config.model_type!r}, only {', '.join(_LLAMA_SHAPED)}"
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {config.hidden_act!r}, only SiLU"
    if getattr(config, "quantization_config", None):
        return "a quantised checkpoint"
    return None


def obstacle_in(model: Any) -> str | None:
    """What its modules show. What they do is for `comparing` to find."""
    if what := obstacle(model.config):
        return what
    for linear in (*slots(model), model.lm_head):
        if type(linear) is not torch.nn.Linear:
            kind = f"{type(linear).__module__}.{type(linear).__name__}"
            return f"a {kind} in place of a linear layer (an adapter must be merged first)"
    known = f"transformers.models.{model.config.model_type}.", "torch.nn.", "transformers.activ"
    for name, module in model.base_model.named_modules():
        if not type(module).__module__.startswith(known):
            return f"the {type(module).__name__} at {name!r}, which is not transformers' own"
    for name, x in model.named_parameters():
        if not is_plain(x):
            return f"the {type(x).__name__} at {name!r}, which is not a plain tensor"
    if (dtypes := {x.dtype for x in model.parameters()}) not in [{x} for x in FLOATS]:
        return f"weights of {' and '.join(sorted(map(str, dtypes)))}, only of one float dtype"
    try:
        for linear in (x for group in linears(model) for x in group):
            if "weight" not in dict(linear.named_parameters()):
                return "a linear layer whose weight is computed, as by pruning"
        Weights(model, lambda group: group[0])
    except (AttributeError, IndexError) as error:
        return f"a layer that is not built like a Llama's ({error})"
    return None


def _norm(module: Any, dtype: torch.dtype | None) -> Norm:
    return Norm(module.weight.detach().to(dtype), module.variance_epsilon)


class Layer:
    def __init__(self, module: Any, product: _Maker, dtype: torch.dtype | None) -> None:
        attention = module.self_attn
        self.qkv, self.output, self.gate_up, self.down = map(product, _linears(module))
        self.first_norm = _norm(module.input_layernorm, dtype)
        self.head_norms = [_norm(x, dtype) for x in _children(attention, "q_norm", "k_norm")]
        self.rotates, self.scale = bool(getattr(attention, "use_rope", True)), attention.scaling
        self.second_norm = _norm(module.post_attention_layernorm, dtype)


class Weights:
    """`product` makes one of some linear layers. Norms are the model's own, unless in `dtype`."""

    def __init__(self, model: Any, product: _Maker, dtype: torch.dtype | None = None) -> None:
        decoder = model.base_model
        self.layers = [Layer(module, product, dtype) for module in decoder.layers]
        self.norm = _norm(decoder.norm, dtype)
        self.heads = model.config.num_attention_heads
        self.head_size = decoder.layers[0].self_attn.head_dim
        self.dtype, self.device = self.norm.weight.dtype, self.norm.weight.device

    def first(self, layers: int) -> Weights:
        """For an early exit."""
        if layers == len(self.layers):
            return self
        other = copy.copy(self)
        other.layers = self.layers[:layers]
        return other
