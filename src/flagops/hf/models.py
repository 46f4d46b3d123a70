"""Which models are supported, and the shape of each one's cache."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kv import KVCache, Rope

# These mix tokens only in attention, take positions only through half-split rotary embeddings,
# and hand their keyword arguments down to the attention function.
_MODEL_TYPES = ("gpt_neox", "llama", "mistral", "qwen2", "qwen3")
# The frequencies of other types change with the length, so a stored key's are unknown.
_SHIFTABLE_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_config(config: Any) -> None:
    if config.model_type not in _MODEL_TYPES:
        raise UnsupportedError(
            f"the model type {config.model_type!r} is not supported; "
            f"these are: {', '.join(_MODEL_TYPES)}"
        )
    if getattr(config, "is_causal", None) is False:
        raise UnsupportedError("a model with is_causal=False is not supported")


def uncompiled(model: Any) -> Any:
    """The model inside `torch.compile(model)`, which forwards `generate` to it."""
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def check_model(model: Any) -> None:
    name = type(model).__name__
    if not hasattr(model, "base_model"):
        raise expected("model", "a transformers model", name)
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedError(
            f"{name} is a wrapper, such as PEFT's for LoRA adapters: pass the transformers model "
            "inside it. With PEFT that is model.get_base_model(); its adapters stay in effect"
        )
    check_config(model.config)
    if not hasattr(model, "generate") or not hasattr(model.base_model, "rotary_emb"):
        raise UnsupportedError(f"{name} is not supported: load it with AutoModelForCausalLM")
    devices = sorted({str(weight.device) for weight in model.base_model.parameters()})
    if "meta" in devices:
        raise UnsupportedError(
            "an offloaded model is not supported: weights on the meta device are offloaded to the "
            "CPU or a disk, or were never loaded; load the whole model onto one device"
        )
    if len(devices) > 1:
        raise UnsupportedError(f"a model spread over devices ({', '.join(devices)}) is unsupported")


def check_shiftable(config: Any, feature: str) -> None:
    if rope_type := unshiftable(config):
        raise UnsupportedError(
            f"{feature} re-rotates cached keys, which the rope type {rope_type!r} does not allow"
        )
    if any(windows(config)):
        raise UnsupportedError(f"{feature} is not supported with a sliding window")


def unshiftable(config: Any) -> str | None:
    rope_type = config.rope_parameters["rope_type"]
    return None if rope_type in _SHIFTABLE_ROPE_TYPES else rope_type


def chunk_size(config: Any, device: torch.device) -> int:
    """The default. Frequencies that follow the length must see the whole prompt's."""
    if unshiftable(config):
        return sys.maxsize
    return 512 if device.type == "cpu" else 4096


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    if config.model_type in ("qwen2", "qwen3"):
        return [
            config.sliding_window if kind == "sliding_attention" else None
            for kind in config.layer_types
        ]
    window = config.sliding_window if config.model_type == "mistral" else None
    return [window] * config.num_hidden_layers


class Layout(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


def layout(decoder: Any) -> Layout:
    config, heads = decoder.config, decoder.config.num_attention_heads
    kv_heads, head_size = heads, config.hidden_size // heads
    if config.model_type != "gpt_neox":  # whose attention reads neither field, if a file has them
        kv_heads = config.num_key_value_heads or kv_heads
        head_size = getattr(config, "head_dim", None) or head_size
    return Layout(config.num_hidden_layers, kv_heads, head_size, decoder.dtype, decoder.device)


def rope(model: Any, present: bool = False) -> Rope:
    """Frequencies that follow the length are the last call's. Its first ones identify a model."""
    rotary, rope_type = model.base_model.rotary_emb, unshiftable(model.config)
    inv_freq = rotary.original_inv_freq if rope_type and not present else rotary.inv_freq
    return Rope(inv_freq, is_neox=True, unshiftable=rope_type)


def new_kv_cache(
    model: Any, num_blocks: int, block_size: int, dtype: torch.dtype | None
) -> KVCache:
    shape = layout(model.base_model)
    return KVCache(
        num_layers=shape.layers,
        num_kv_heads=shape.kv_heads,
        head_size=shape.head_size,
        num_blocks=num_blocks,
        block_size=block_size,
        dtype=dtype or shape.dtype,
        rope=rope(model),
        device=shape.device,
        window=windows(model.config),
    )


def cache_argument(forward: Callable[..., Any]) -> str:
    """The name under which this version of transformers takes a cache without a warning."""
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
