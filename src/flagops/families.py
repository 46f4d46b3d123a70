"""The model types that the tests run. `flagops doctor --model` and docs/models.md read it too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]

OFFICIAL, VLLM_CPU, HF, FUSED = "official", "vllm-cpu", "hf", "fused"

LINEAR, ATTENTION, LATENT, EXPERTS = "linear layers", "attention", "latent attention", "experts"
DELTA, MAMBA2, CONVOLUTION = "delta net", "Mamba2", "short convolution"
_CONVOLVING, _NORM = ("causal_conv1d_fn", "causal_conv1d_update"), "rms_norm_gated"
# The ops that each kind of layer calls with the official wheel on a CPU. With none, it is vLLM's.
LAYERS: dict[str, tuple[str, ...]] = {
    LINEAR: ("linear",),
    ATTENTION: ("paged_attention", "reshape_and_cache_flash"),
    LATENT: (),
    EXPERTS: ("fused_moe",),
    DELTA: (*_CONVOLVING, "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", _NORM),
    MAMBA2: (*_CONVOLVING, "mamba_chunk_scan_combined_varlen", "selective_state_update", _NORM),
    CONVOLUTION: _CONVOLVING,
}
_RECURRENT = (DELTA, MAMBA2, CONVOLUTION)
# How configs name these.
_ATTENDING = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_CODES = {"M": "mamba", "E": "moe", "*": "attention"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Family(NamedTuple):
    title: str
    layers: tuple[str, ...]  # beside linear layers, norms, rotations and activations
    tested: tuple[str, ...]  # in which vLLMs, in `flagops.hf`, and with its `fused=True`


_DENSE, _ROUTED = (ATTENTION,), (ATTENTION, EXPERTS)

# By the `model_type` of the text config.
FAMILIES = {
    "cohere": Family("Command R", _DENSE, (HF,)),
    "deepseek_v3": Family("DeepSeek-V3", (LATENT, EXPERTS), (OFFICIAL,)),
    "gemma": Family("Gemma", _DENSE, (HF,)),
    "gemma2": Family("Gemma 2", _DENSE, (OFFICIAL, VLLM_CPU, HF)),
    "gemma3_text": Family("Gemma 3", _DENSE, (OFFICIAL, HF, FUSED)),
    "gemma4_text": Family("Gemma 4", _ROUTED, (OFFICIAL, HF)),
    "glm4": Family("GLM-4", _DENSE, (HF,)),
    "gpt2": Family("GPT-2", _DENSE, (VLLM_CPU, HF)),
    "gpt_neox": Family("GPT-NeoX", _DENSE, (HF,)),
    "gpt_oss": Family("gpt-oss", _ROUTED, (OFFICIAL, HF)),
    "granite": Family("Granite 3", _DENSE, (HF,)),
    "granitemoehybrid": Family("Granite 4", (MAMBA2, *_ROUTED), (OFFICIAL, HF)),
    "lfm2": Family("LFM2", (CONVOLUTION, ATTENTION), (OFFICIAL, HF)),
    "lfm2_moe": Family("LFM2-MoE", (CONVOLUTION, *_ROUTED), (HF,)),
    "llama": Family("Llama", _DENSE, (OFFICIAL, VLLM_CPU, HF, FUSED)),
    "ministral": Family("Ministral", _DENSE, (HF, FUSED)),
    "mistral": Family("Mistral", _DENSE, (OFFICIAL, VLLM_CPU, HF, FUSED)),
    "mixtral": Family("Mixtral", _ROUTED, (HF,)),
    "nanochat": Family("nanochat", _DENSE, (HF,)),
    "nemotron_h": Family("Nemotron-H", (MAMBA2, *_ROUTED), (OFFICIAL, HF)),
    "olmo2": Family("OLMo 2", _DENSE, (HF,)),
    "olmo3": Family("OLMo 3", _DENSE, (HF,)),
    "phi": Family("Phi-2", _DENSE, (HF,)),
    "phi3": Family("Phi-3", _DENSE, (HF, FUSED)),
    "qwen2": Family("Qwen2", _DENSE, (OFFICIAL, HF, FUSED)),
    "qwen2_moe": Family("Qwen2-MoE", _ROUTED, (OFFICIAL, VLLM_CPU, HF)),
    "qwen3": Family("Qwen3", _DENSE, (OFFICIAL, HF, FUSED)),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", (DELTA, *_ROUTED), (OFFICIAL, HF, FUSED)),
    "qwen3_5_text": Family("Qwen3.5", (DELTA, ATTENTION), (OFFICIAL, HF, FUSED)),
    "qwen3_moe": Family("Qwen3-MoE", _ROUTED, (OFFICIAL, HF, FUSED)),
    "qwen3_next": Family("Qwen3-Next", (DELTA, *_ROUTED), (OFFICIAL, HF, FUSED)),
    "smollm3": Family("SmolLM3", _DENSE, (HF, FUSED)),
    "stablelm": Family("StableLM", _DENSE, (HF,)),
    "starcoder2": Family("StarCoder2", _DENSE, (HF,)),
}


def tested(where: str, *layers: str) -> list[str]:
    """The types that run there; with `layers`, those that have one of them."""
    return [
        kind
        for kind, family in FAMILIES.items()
        if where in family.tested and (not layers or {*layers} & {*family.layers})
    ]


def text_part(config: Config) -> Config:
    """Of a config.json. A multimodal model nests its text model's."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(key), Mapping):
            return text_part({"model_type": f"{config.get('model_type')}_text", **inner})
    return config


def listed(value: Any) -> list[str]:
    """A config's list, or the keys of its table. Nobody has checked that it is one."""
    return list(map(str, value)) if isinstance(value, list | tuple | Mapping) else []


def _kinds(text: Config) -> set[str]:
    pattern = text.get("hybrid_override_pattern")
    coded = [_CODES.get(code, "mlp") for code in pattern] if isinstance(pattern, str) else []
    return {*(listed(text.get("layer_types") or text.get("layers_block_type")) or coded)}


def _has_experts(text: Config) -> bool:
    """Several families give a number of experts even if no layer has them."""
    if not any(text.get(name) for name in _EXPERT_COUNTS):
        return False
    if text.get("model_type") == "nemotron_h":
        return "moe" in _kinds(text)
    if kinds := listed(text.get("mlp_layer_types")):
        return any(kind != "dense" for kind in kinds)
    first = text.get("first_k_dense_replace") or text.get("num_dense_layers")
    dense = first if isinstance(first, int) else len(listed(text.get("mlp_only_layers")))
    return not (isinstance(count := text.get("num_hidden_layers"), int) and dense >= count)


def layers_of(text: Config) -> list[str]:
    """Keys of `LAYERS`, and the config's own names for layers of an untested type."""
    family, kinds = FAMILIES.get(str(text.get("model_type"))), _kinds(text)
    others = sorted(kinds - _ATTENDING - {"mlp", "moe"})
    if family:
        others = [x for x in family.layers if x in _RECURRENT and (others or not kinds)]
    attends = kinds & _ATTENDING if kinds else family or text.get("num_attention_heads")
    attention = LATENT if text.get("kv_lora_rank") else ATTENTION
    return [*others, *[attention] * bool(attends), *[EXPERTS] * _has_experts(text)]
