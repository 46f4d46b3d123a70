"""Whether a model can be served, and the shape of each one's cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.hf.probe.settings import check_modules, windows
from flagops.hf.probe.traits import ModelTraits, check_head, probe
from flagops.kv import Rope

# The frequencies of other types change with the length, so a stored key's are unknown.
_SHIFTABLE_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
# By decoder or model, then by the number of layers, which an early exit lowers for a while.
_TRAITS: WeakKeyDictionary[Any, dict[int, ModelTraits]] = WeakKeyDictionary()
_PROBED: WeakKeyDictionary[Any, dict[int, object]] = WeakKeyDictionary()  # `_build` at that time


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
    if not hasattr(model, "generate"):
        raise UnsupportedError(f"{name} is not supported: load it with AutoModelForCausalLM")
    devices = sorted({str(weight.device) for weight in model.base_model.parameters()})
    if "meta" in devices:
        raise UnsupportedError(
            "an offloaded model is not supported: weights on the meta device are offloaded to the "
            "CPU or a disk, or were never loaded; load the whole model onto one device"
        )
    if len(devices) > 1:
        raise UnsupportedError(f"a model spread over devices ({', '.join(devices)}) is unsupported")
    probed, layers = _PROBED.setdefault(model, {}), getattr(model.config, "num_hidden_layers", 0)
    if probed.get(layers) != (build := _build(model)):
        check_modules(model)
        found = probe(model.base_model, bool(unshiftable(model.config)))
        check_head(model, found, cache_argument(type(model).forward))
        _TRAITS.setdefault(model.base_model, {})[layers], probed[layers] = found, build


def _build(model: Any) -> object:
    """It changes with the model's settings and the classes of its parts."""
    settings = {name: x for name, x in vars(model.config).items() if not name.startswith("_")}
    return repr(settings), [type(module) for module in model.modules()]


def traits(decoder: Any) -> ModelTraits:
    known, layers = _TRAITS.setdefault(decoder, {}), decoder.config.num_hidden_layers
    if layers not in known:  # a copy of a model that was checked
        known[layers] = probe(decoder, bool(unshiftable(decoder.config)))
    return known[layers]


def check_shiftable(config: Any, feature: str, found: ModelTraits | None = None) -> None:
    """Without what a probe has `found`, it refuses only what the config shows."""
    if rope_type := unshiftable(config):
        raise UnsupportedError(
            f"{feature} re-rotates cached keys, which the rope type {rope_type!r} does not allow"
        )
    if any(found.windows if found else windows(config)):
        raise UnsupportedError(f"{feature} is not supported with a sliding window")
    if found and found.unshiftable:
        raise UnsupportedError(
            f"{feature} re-rotates cached keys, but this model has {found.unshiftable}"
        )


def unshiftable(config: Any) -> str | None:
    """The rope type, if its frequencies follow the length. Each layer type may have its own."""
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if (rope_type := own.get("rope_type", "default")) not in _SHIFTABLE_ROPE_TYPES:
            return rope_type
    return None


class Layout(NamedTuple):
    """The arguments of a `KVCache`. Heads are listed by layer where layers differ."""

    layers: int
    kv_heads: Any
    head_size: Any
    dtype: torch.dtype
    device: torch.device
    reads: list[int | None] | None = None
    states: list[Any] | None = None


def layout(decoder: Any) -> Layout:
    found = traits(decoder)
    shape = len(found.windows), found.kv_heads, found.head_size
    return Layout(*shape, decoder.dtype, decoder.device, found.reads, found.states)


def recurrent_layers(decoder: Any) -> list[Any]:
    """Whatever now stands in their places."""
    return list(map(decoder.get_submodule, traits(decoder).recurrent))


def ropes(model: Any, present: bool = False) -> list[Rope | None]:
    """Frequencies that follow the length are the last call's. Its first ones identify a model."""
    decoder, rope_type = model.base_model, unshiftable(model.config)
    found = traits(decoder)

    def rope(buffer: str | None, is_neox: bool, sign: int, head_size: int) -> Rope:
        # A `KVCache` takes no rope to mean that the rotation is unknown.
        inv_freq = torch.zeros(head_size // 2)
        if buffer:
            path, _, name = buffer.rpartition(".")
            inv_freq = getattr(owner := decoder.get_submodule(path), name)
            if rope_type and not present:
                inv_freq = getattr(owner, name.replace("inv_freq", "original_inv_freq"), inv_freq)
        return Rope(sign * inv_freq, is_neox, unshiftable=rope_type or found.unshiftable)

    distinct = {rotation: rope(*rotation) for rotation in set(found.rotations) if rotation}
    return [distinct[rotation] if rotation else None for rotation in found.rotations]


def cache_argument(forward: Callable[..., Any]) -> str:
    """The name under which this version of transformers takes a cache without a warning."""
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
