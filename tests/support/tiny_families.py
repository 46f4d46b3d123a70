"""The one builder of tiny random models, scaled so that every part of each family matters."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SLIDING, FULL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"
STATE = 32  # the width of every state and of its heads, so that families share compiled kernels


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def own_sizes(kind, common):
    """What a type needs beside the `common` sizes."""
    hidden, head = common["hidden_size"], common.get("head_dim", 16)
    routed = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
    delta = _layers(RECURRENT, FULL, RECURRENT)
    delta |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    delta |= {"linear_key_head_dim": STATE, "linear_value_head_dim": STATE}
    shared = {"num_experts": 8, "shared_expert_intermediate_size": 64}
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "truncate": False}
    yarn |= {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 64}
    return {
        "qwen3_moe": routed | {"num_experts": 8},
        "gemma3_text": _layers(SLIDING, FULL)
        | {"sliding_window": 20, "query_pre_attn_scalar": head},
        "qwen3_5_text": delta,
        "qwen3_5_moe_text": delta | routed | shared,
        "qwen3_next": delta | routed | shared | {"mlp_only_layers": [0]},
        "granitemoehybrid": _layers(RECURRENT, FULL, RECURRENT)
        | {"mamba_n_heads": 2 * hidden // STATE, "mamba_d_state": STATE, "mamba_chunk_size": 32}
        | {"num_local_experts": 8, "intermediate_size": 64, "shared_intermediate_size": 64}
        | {"attention_multiplier": 0.125, "residual_multiplier": 0.5, "embedding_multiplier": 2.0}
        | {"position_embedding_type": "nope"},
        "nemotron_h": routed
        | {"num_hidden_layers": 5}
        | {"layers_block_type": [RECURRENT, "moe", FULL, RECURRENT, "mlp"]}
        | {"mamba_num_heads": 2 * hidden // STATE, "mamba_head_dim": STATE, "n_groups": 2}
        | {"ssm_state_size": STATE, "chunk_size": 32, "rescale_prenorm_residual": False}
        | {"moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5},
        "lfm2": _layers("conv", FULL, "conv")
        | {"block_auto_adjust_ff_dim": False, "block_dim": hidden, "conv_dim": hidden},
        "lfm2_moe": _layers("conv", FULL, "conv")
        | routed
        | {"num_experts": 8, "num_dense_layers": 1},
        "gpt_oss": _layers(SLIDING, FULL)
        | {"sliding_window": 20, "rope_parameters": yarn}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
        "gemma4_text": _layers(SLIDING, FULL, SLIDING, FULL)
        | {"sliding_window": 20, "num_kv_shared_layers": 2, "final_logit_softcapping": 5.0}
        | {"global_head_dim": 2 * head, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"vocab_size_per_layer_input": common["vocab_size"], "hidden_size_per_layer_input": 32}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
        | {"moe_intermediate_size": 64},
    }.get(kind, {})


def _enliven(kind, name, weight):
    last = name.rpartition(".")[2]
    if last == "A_log":  # a state that is remembered for tens of tokens
        weight.uniform_(0.02, 0.3).log_()
    elif last == "dt_bias":
        weight.normal_(-1, 0.5)
    elif last == "sinks":  # as heavy as a handful of keys
        weight.normal_(3, 1.5)
    elif weight.ndim == 3 and "conv" in name:
        weight.normal_(0, 0.5)
    elif last in ("gate_up_proj_bias", "down_proj_bias"):
        weight.normal_(0, 0.5)
    elif last in ("layer_scalar", "e_score_correction_bias"):
        weight += 0.1 * torch.randn_like(weight)
    elif kind == "gpt_oss" and last == "gate_up_proj":  # a sixth pass the clamp at 7
        weight.normal_(0, 5 * weight.shape[1] ** -0.5)
    elif kind == "gpt_oss" and last == "down_proj":
        weight /= 10
    elif kind == "gemma4_text" and name.endswith("q_norm.weight"):  # its logits have no scale
        weight *= 2 * len(weight) ** -0.5


def build(kind, common, changes, seed=0, attention=None, is_plain=False):
    """Unless `is_plain`, norms and biases are random too, or they would prove nothing."""
    torch.manual_seed(seed)
    sizes = common | own_sizes(kind, common) | changes
    config = AutoConfig.for_model(kind, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    if not is_plain:
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim == 1:
                    parameter += 0.1 * torch.randn_like(parameter)
            for name, weight in model.state_dict().items():
                _enliven(kind, name, weight)
    return model
