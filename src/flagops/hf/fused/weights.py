"""Packed copies of a Llama-shaped model's weights. The model keeps its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.runtime.spec import FLOATS
from flagops.weights import Quantised, pack, quantise

BITS = {"int8": 8, "int4": 4}
# Others have modules of these names too, but scale or rotate in ways that no module shows.
_LLAMA_SHAPED = ("llama", "ministral", "mistral", "phi3", "qwen2", "qwen3", "smollm3")


class Product:
    """Linear layers with one input, side by side."""

    def __init__(self, linears: list[Any], bits: int | None) -> None:
        def joined(parts: list[Tensor]) -> Tensor:
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).detach()

        weight = joined([linear.weight for linear in linears])
        self.outputs = len(weight)
        self.weight = quantise(weight, bits) if bits else pack(weight)
        self.bias = None
        if any(linear.bias is not None for linear in linears):
            self.bias = joined(
                [weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in linears]
            )

    def __call__(self, calls: Any, out: Tensor, x: Tensor) -> None:
        if isinstance(self.weight, Quantised):
            calls.weight_only_linear(out, x, *self.weight, self.bias, True)
        else:
            calls.linear(out, x, self.weight, self.bias)


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    @staticmethod
    def of(module: Any) -> Norm:
        return Norm(module.weight.detach(), module.variance_epsilon)


@dataclass
class Layer:
    first_norm: Norm
    qkv: Product
    head_norms: list[Norm]  # of queries and of keys, or none
    rotates: bool
    scale: float
    output: Product
    second_norm: Norm
    gate_up: Product
    down: Product


def _children(module: Any, *names: str) -> list[Any]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


def _linears(layer: Any) -> list[list[Any]]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = _children(attention, "q_proj", "k_proj", "v_proj", "qkv_proj")
    gate_up = _children(mlp, "gate_proj", "up_proj", "gate_up_proj")
    return [qkv, [attention.o_proj], gate_up, [mlp.down_proj]]


def _layers(model: Any) -> list[Any]:
    return list(model.base_model.layers)[: model.config.num_hidden_layers]


def obstacle(config: Any) -> str | None:
    """What a config already shows that cannot be fused."""
    if config.model_type not in _LLAMA_SHAPED:
        return f"the model type {config.model_type!r}, only {', '.join(_LLAMA_SHAPED)}"
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {config.hidden_act!r}, only SiLU"
    if getattr(config, "quantization_config", None):
        return "a quantised checkpoint"
    return None


def _check(model: Any) -> None:
    def refuse(what: str) -> None:
        raise UnsupportedError(f"fused=True cannot serve {what}; leave out fused and weights")

    if what := obstacle(model.config):
        refuse(what)
    linears = [x for layer in _layers(model) for group in _linears(layer) for x in group]
    for linear in (*linears, model.lm_head):
        if type(linear) is not torch.nn.Linear:
            kind = f"{type(linear).__module__}.{type(linear).__name__}"
            refuse(f"a {kind} in place of a linear layer (an adapter must be merged first)")
    known = f"transformers.models.{model.config.model_type}.", "torch.nn.", "transformers.activ"
    for name, module in model.base_model.named_modules():
        if not type(module).__module__.startswith(known):
            refuse(f"the {type(module).__name__} at {name!r}, which is not transformers' own")
    if (dtypes := {x.dtype for x in model.parameters()}) not in [{x} for x in FLOATS]:
        refuse(f"weights of {' and '.join(sorted(map(str, dtypes)))}, only of one float dtype")


def _layer(module: Any, bits: int | None) -> Layer:
    attention = module.self_attn
    qkv, output, gate_up, down = (Product(group, bits) for group in _linears(module))
    return Layer(
        Norm.of(module.input_layernorm), qkv,
        [Norm.of(norm) for norm in _children(attention, "q_norm", "k_norm")],
        bool(getattr(attention, "use_rope", True)), attention.scaling, output,
        Norm.of(module.post_attention_layernorm), gate_up, down,
    )  # fmt: skip


class Weights:
    @torch.inference_mode(False)
    def __init__(self, model: Any, bits: int | None) -> None:
        _check(model)
        decoder = model.base_model
        self.layers = [_layer(layer, bits) for layer in _layers(model)]
        self.norm = Norm.of(decoder.norm)
        self.head = Product([model.lm_head], bits and 8)  # at 4 bits it would cost most quality
        self.heads = model.config.num_attention_heads
        self.head_size = decoder.layers[0].self_attn.head_dim
        self.dtype, self.device = self.norm.weight.dtype, self.norm.weight.device
