"""Features that show without a call. Some act only on more tokens than a probe has."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from flagops import families
from flagops.errors import UnsupportedError
from flagops.hf import mixers

_RECURRENT = "state-space, recurrent or linear-attention layers"
_SETTINGS = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi position biases",
    "kv_lora_rank": "multi-head latent attention (MLA)",
    "attn_temperature_tuning": "attention that is scaled by the cache's length",
}
_SERVED_LAYERS = ("full_attention", "sliding_attention")
_BY_TOKEN = ("mlp", "moe")  # layers in which no tokens meet
_HYBRID_LAYERS = ("attention", "conv", "linear_attention", "mamba", *_BY_TOKEN)
_LAYERS = {
    "chunked_attention": "chunked attention",
    "conv": "convolution layers",
    "compressed_sparse_attention": "compressed attention",
    "heavily_compressed_attention": "compressed attention",
    "hybrid": _RECURRENT,
    "hybrid_sliding": _RECURRENT,
    "indexed_attention": "sparse attention",
    "linear_attention": _RECURRENT,
    "mamba": _RECURRENT,
}


def refuse(config: Any, feature: str) -> NoReturn:
    raise UnsupportedError(
        f"the paged cache cannot serve this {config.model_type!r} model: it has {feature}"
    )


def _is_hybrid(config: Any) -> bool:
    """Of a family whose recurrent layers `mixers` knows."""
    kinds = families.DELTA, families.MAMBA2, families.CONVOLUTION
    return config.model_type in families.tested(families.HF, *kinds)


def _check_declared(config: Any) -> None:
    if config.get_text_config(decoder=True) is not config and not config.is_encoder_decoder:
        refuse(config, "parts other than a text decoder; load its text model's ForCausalLM class")
    if getattr(config, "is_causal", None) is False:
        refuse(config, "is_causal=False")
    for kind in _field(config, "layer_types") or ():
        if kind not in _SERVED_LAYERS and not (kind in _HYBRID_LAYERS and _is_hybrid(config)):
            refuse(config, f"{_LAYERS.get(kind, 'layers of another kind')} (layer type {kind!r})")
    for name, feature in _SETTINGS.items():
        if _field(config, name):
            refuse(config, f"{feature} ({name})")


def _field(config: Any, name: str) -> Any:
    """None for a field that only the checkpoint has: no layer reads it."""
    return getattr(config, name, None) if hasattr(type(config), name) else None


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, as far as the config tells. A cache follows the probe."""
    window = _field(config, "sliding_window") or None
    if kinds := _field(config, "layer_types"):
        kinds = kinds[: config.num_hidden_layers]
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window] * config.num_hidden_layers


def mixing(config: Any) -> list[int]:
    """The layers in which tokens meet."""
    kinds = _field(config, "layer_types") or _field(config, "layers_block_type")
    return [x for x in range(config.num_hidden_layers) if not (kinds and kinds[x] in _BY_TOKEN)]


def check_config(config: Any) -> None:
    _check_declared(config)
    if not getattr(config, "max_position_embeddings", None):
        refuse(config, "no max_position_embeddings, as with ALiBi or recurrent layers")


def check_modules(model: Any) -> None:
    config = model.config
    _check_declared(config)
    if any("alibi" in name for name in dir(type(model.base_model))):
        refuse(config, _SETTINGS["alibi"])
    if getattr(model, "_is_stateful", False) and not _is_hybrid(config):
        refuse(config, _RECURRENT)
    if model.base_model is model:
        refuse(config, "no decoder at base_model")
    for name, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Conv1d) and module.kernel_size != (1,):
            if not mixers.forward_of(type(model.base_model.get_submodule(name.rpartition(".")[0]))):
                refuse(config, f"a convolution over tokens, as in state-space layers ({name})")
    check_config(config)
