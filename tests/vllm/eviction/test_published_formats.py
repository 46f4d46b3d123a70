"""Whole quantised models with experts, in an engine. Each test has a process to itself."""

import json

import pytest
import quantised_checkpoints as checkpoints
import torch
from quantised_layers import WRITTEN, Loaded, in_a_child
from safetensors.torch import save_file
from tiny_engines import LAYERS, check_replayed, random_model, steps

import flagops


@pytest.mark.parametrize("name", sorted(x.name for x in WRITTEN.iterdir() if x.is_dir()))
@in_a_child
def test_what_a_formats_own_tool_wrote(name):
    from vllm import SamplingParams

    flagops.enable()
    llm = Loaded(None, WRITTEN / name, dtype="float16").llm
    answer, before = torch.load(WRITTEN / name / "answer.pt"), flagops.status()["fused_moe"].calls
    tokens = answer["tokens"].tolist()
    asked = SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False, prompt_logprobs=0)
    (reply,) = llm.generate([{"prompt_token_ids": tokens}], asked, use_tqdm=False)
    found = torch.tensor([x.logprob for own in reply.prompt_logprobs[1:] for x in own.values()])
    errors = (found - answer["logits"].log_softmax(1)[range(len(found)), tokens[1:]]).abs()
    # Some tools dequantise to bfloat16. With a scale for each channel, inputs become fp8.
    assert errors.median() < (0.1 if "channel" in name else 0.01), errors
    assert flagops.status()["fused_moe"].calls == before + 8
    assert not any(op.fallbacks for op in flagops.status().values())
    check_replayed(steps(llm))


@in_a_child
def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # Each token takes every expert, so that bfloat16 cannot change its choice.
    model = random_model("gpt_oss", intermediate_size=96, num_local_experts=2)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith("_proj")]:
        experts, inputs, outputs = (weight := state.pop(name)).shape
        tensors, _ = checkpoints.mxfp4(experts * outputs, inputs)
        state[f"{name}_blocks"] = blocks = tensors["weight_packed"].view(experts, outputs, -1, 16)
        scales = tensors["weight_scale"].view(experts, outputs, -1) + (-3 if "down" in name else 1)
        state[f"{name}_scales"] = scales
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(state, tmp_path / "model.safetensors")
    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = model.config.to_dict() | {"architectures": ["GptOssForCausalLM"]}
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": left_out}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flagops.enable()
    Loaded(model, tmp_path, dtype="bfloat16").check(0.5, fused_moe=LAYERS)


@in_a_child
def test_latent_attention_in_fp8_blocks(tmp_path):
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": None}
    sizes |= {"num_key_value_heads": 4, "first_k_dense_replace": LAYERS, "n_group": 1}
    model = random_model("deepseek_v3", **sizes)

    def make(_, *shape):
        return checkpoints.fp8(*shape, (64, 128), "weight_scale_inv")

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 128]}
    checkpoints.write(tmp_path, model, config, make)
    flagops.enable()
    engine = Loaded(model, tmp_path, dtype="bfloat16", block_size=16)
    engine.replays = False
    engine.check(0.3, weight_only_linear=5 * LAYERS)
