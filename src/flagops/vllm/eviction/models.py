"""What a shift or TriAttention needs to know of a model.

The front end has only its config, so that must tell.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flagops.errors import UnsupportedError
from flagops.kv import Rope

# Those that rotate the halves of every layer's keys, after all else that they do to them.
SHIFTABLE = (
    "gemma", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo", "olmo2", "phi", "phi3",
    "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "starcoder2",
)  # fmt: skip
# Those too whose layers without a window rotate that way, or not at all.
_KNOWN = (
    *SHIFTABLE, "gemma2", "gemma3_text", "gpt_oss", "granitemoe", "granitemoehybrid", "lfm2",
    "lfm2_moe", "nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next",
)  # fmt: skip
_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate"),
}
# Angles are float32: off by 0.004 radians at the usual length, and by 0.03 at the limit.
USUAL_POSITIONS, MOST_POSITIONS = 2**17, 2**20
_TRAINED = "flagops_trained_length"


def rope_of(config: Any) -> Rope | None:
    """Of the layers without a window, from a transformers config. None is no rotation."""
    given = getattr(config, "rope_parameters", None) or {}
    given, family = given.get("full_attention", given), config.model_type
    if family not in _KNOWN:
        raise UnsupportedError(f"expected a model of the type {', '.join(_KNOWN)}, got {family!r}")
    is_granite = family == "granitemoehybrid"
    if family == "nemotron_h" or (is_granite and config.position_embedding_type != "rope"):
        return None
    if (kind := given.get("rope_type")) not in _SCALINGS:
        raise UnsupportedError(f"expected the rope type {', '.join(_SCALINGS)}, got {kind!r}")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Rope.from_base(
        given["rope_theta"],
        int(size * given.get("partial_rotary_factor", 1)),
        scaling=None if kind == "default" else kind,
        original_context=given.get("original_max_position_embeddings"),
        **{x: given[x] for x in _SCALINGS[kind] if given.get(x) is not None},
    )


def check_shiftable(config: Any) -> None:
    given = getattr(config, "rope_parameters", None) or {}
    if config.model_type not in SHIFTABLE:
        wanted, got = f"a model of the type {', '.join(SHIFTABLE)}", repr(config.model_type)
    elif (kind := given.get("rope_type")) not in ("default", "llama3") or "mrope_section" in given:
        wanted, got = "one plain or Llama-3 RoPE", f"the rope type {kind!r}"
    else:
        return
    raise UnsupportedError(f"a shift, or rerotate: expected {wanted}, got {got}")


def trained_length(model: Any) -> int:
    return getattr(model.hf_text_config, _TRAINED, model.max_model_len)


def lengthened(original: Callable[..., int], model: Any, wanted: int | None) -> int:
    """Stands in for vLLM's choice of `max_model_len`, and extends the table of angles to it."""
    config = model.hf_text_config
    check_shiftable(config)
    trained = getattr(config, _TRAINED, None) or original(model, None)
    if wanted in (None, -1):
        wanted = min(max(USUAL_POSITIONS, 2 * trained), MOST_POSITIONS)
    if wanted > MOST_POSITIONS:
        raise UnsupportedError(
            f"a shift, or rerotate: max_model_len: expected at most {MOST_POSITIONS:,}, beyond "
            f"which float32 angles fail, got {wanted:,}"
        )
    setattr(config, _TRAINED, min(trained, wanted))
    config.max_position_embeddings = max(wanted, config.max_position_embeddings)
    return wanted
