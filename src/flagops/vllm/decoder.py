"""Llama and Qwen2 where vLLM runs them through transformers' modelling code.

vLLM swaps its own norms, projections and activation into those models, but they rotate and add
residuals in plain torch. In eager mode their decoder layers get a `forward` that calls our rotary
embedding, and hands the residual to the norm. Models outside vLLM are left alone.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from flagops.patch import functions
from flagops.patch.calls import Request, Skip, alone
from flagops.vllm.worker import lifecycle

_ROUTED = "vllm.model_executor.models.registry:_TRANSFORMERS_SUPPORTED_MODELS"
_LAYERS = {
    "transformers.models.llama.modeling_llama": "LlamaDecoderLayer",
    "transformers.models.qwen2.modeling_qwen2": "Qwen2DecoderLayer",
}
_PARTS = ("input_layernorm", "post_attention_layernorm", "mlp")
_ATTENTION_PARTS = ("qkv_proj", "attn", "o_proj")


def _parts(layer: Any) -> tuple[Any, ...]:
    """What `_step` calls, if vLLM has rebuilt the layer from those and no others."""
    if (parts := vars(layer).get("flagops_parts")) is None:
        outer, inner = dict(layer.named_children()), dict(layer.self_attn.named_children())
        is_known = (
            outer.keys() == {"self_attn", *_PARTS}
            and inner.keys() == set(_ATTENTION_PARTS)
            and hasattr(layer.post_attention_layernorm, "forward_native")
        )
        parts = (*map(outer.get, _PARTS), *map(inner.get, _ATTENTION_PARTS)) if is_known else ()
        layer.flagops_parts = parts
    return parts


def _table(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Positions, and a table for them. transformers gives each token's angles twice over."""
    if (found := getattr(cos, "flagops_table", None)) is None:
        _, tokens, width = cos.shape
        table = torch.cat([cos[0, :, : width // 2], sin[0, :, : width // 2]], 1)
        found = vars(cos)["flagops_table"] = torch.arange(tokens, device=cos.device), table
    return found


def _step(rotate: Callable[..., Any], parts: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first_norm, second_norm, mlp, project_in, attention, project_out = parts
    x, size = x[0], attention.head_size
    widths = attention.num_heads * size, *[attention.num_kv_heads * size] * 2
    query, key, value = project_in(first_norm(x)).split_with_sizes(widths, -1)
    positions, table = _table(cos, sin)
    rotate(positions, query, key, size, table, True)
    attended = project_out(attention(query, key, value))
    # The norm overwrites both, and the caller may keep `x`.
    normed, residual = second_norm(attended, x.clone())
    return residual.add_(mlp(normed))[None]


def _forward(original: Callable[..., Any], request: Request) -> Callable[..., Any]:
    rotate = request.wrap(request.op, None, request.op.reference)

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Any, *more: Any, **keywords: Any) -> Any:
        if (
            not torch.compiler.is_compiling()
            and functions.device_type((hidden_states,), {}) in request.devices
            and (angles := keywords.get("position_embeddings"))
            and hidden_states.shape[0] == 1
            and (parts := _parts(self))
        ):
            return _step(rotate, parts, hidden_states, *angles)
        return original(self, hidden_states, *more, **keywords)

    return forward


def reach(request: Request, undo: ExitStack) -> None:
    """Patches the layers that vLLM has loaded, now or later: importing them takes seconds."""
    if "LlamaForCausalLM" not in functions.value(_ROUTED):
        raise Skip("this release has a Llama of its own")
    waiting, late = dict(_LAYERS), undo.enter_context(ExitStack())

    def patch_loaded(_: Any = None) -> None:
        if request.variants[0].name.partition(":")[0] in sys.modules:
            for module in waiting.keys() & sys.modules.keys():
                with alone(f"{request.op.name} in {waiting[module]}"):
                    layer = functions.value(f"{module}:{waiting.pop(module)}")
                    functions.replace(layer, "forward", _forward(layer.forward, request), late)

    patch_loaded()
    lifecycle.after("load_model", patch_loaded, undo)
