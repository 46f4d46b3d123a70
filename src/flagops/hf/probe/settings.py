"""Features that show without a call. Some act only on more tokens than a probe has."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from flagops.errors import UnsupportedError

_RECURRENT = "state-space, recurrent or linear-attention layers"
_SETTINGS = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi position biases",
    "kv_lora_rank": "multi-head latent attention (MLA)",
    "num_kv_shared_layers": "layers that share keys and values",
    "attn_temperature_tuning": "attention that is scaled by the cache's length",
}
_SERVED_LAYERS = ("full_attention", "sliding_attention")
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


def _check_declared(config: Any) -> None:
    if config.get_text_config(decoder=True) is not config and not config.is_encoder_decoder:
        refuse(config, "parts other than a text decoder; load its text model's ForCausalLM class")
    if getattr(config, "is_causal", None) is False:
        refuse(config, "is_causal=False")
    for kind in _field(config, "layer_types") or ():
        if kind not in _SERVED_LAYERS:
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


def check_config(config: Any) -> None:
    _check_declared(config)
    if not getattr(config, "max_position_embeddings", None):
        refuse(config, "no max_position_embeddings, as with ALiBi or recurrent layers")


def check_modules(model: Any) -> None:
    config = model.config
    _check_declared(config)
    if any("alibi" in name for name in dir(type(model.base_model))):
        refuse(config, _SETTINGS["alibi"])
    if getattr(model, "_is_stateful", False):
        refuse(config, _RECURRENT)
    if model.base_model is model:
        refuse(config, "no decoder at base_model")
    for name, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Conv1d) and module.kernel_size != (1,):
            refuse(config, f"a convolution over tokens, as in state-space layers ({name})")
    check_config(config)
