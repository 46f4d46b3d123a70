"""Tiny random models, against transformers' log-probabilities. Each has an engine to itself."""

from collections import Counter

import pytest
import torch
from tiny_engines import COMPILED, LAYERS, TOKENS, Engine, logits_along, prompts
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

import flagops
from flagops.patch import verification

CLOSE = 1e-4
STEPS = TOKENS + 1  # the prompts take two
ATTENTION = dict.fromkeys(("reshape_and_cache_flash", "paged_attention"), LAYERS)
LINEAR = {"linear": 4 * LAYERS + 1}
BLOCKS = LINEAR | dict.fromkeys(("rotary_embedding", "silu_and_mul"), LAYERS)
LLAMA = ATTENTION | BLOCKS | {"rms_norm": LAYERS + 1, "fused_add_rms_norm": LAYERS}
QWEN3 = ATTENTION | BLOCKS | {"rms_norm": 2 * LAYERS + 1, "fused_add_rms_norm": 2 * LAYERS}


def check(engine, each_step, steps=STEPS, close=CLOSE):
    replies, calls = engine.generate()
    assert engine.error(replies) < close
    assert calls == {name: count * steps for name, count in each_step.items()}


def check_mostly_replayed(engine):
    counts = Counter()
    for _ in range(5):
        assert engine.error(engine.generate()[0]) < CLOSE
        counts += engine.steps
    assert counts["replayed"] > 0.95 * counts.total()


def without(calls, names):
    return {name: count for name, count in calls.items() if name not in names}


def test_llama_with_penalties_and_switched_on_and_off(forked):
    @forked
    def _():
        engine = Engine("llama")
        engine.generate(logprobs=None)
        assert not engine.newly_loaded  # every kernel was ready, vLLM's own too
        check(engine, LLAMA)
        assert engine.held() == 1
        engine.reload()
        check(engine, LLAMA)
        check_mostly_replayed(engine)

        penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3}
        replies, calls = engine.generate(**penalties)
        assert calls["apply_packed_penalties"] == STEPS
        for prompt, reply in zip(prompts(), replies, strict=True):
            made = list(reply.token_ids)
            for step, row in enumerate(logits_along(engine.model, prompt, made)):
                for token in {*prompt, *made[:step]}:
                    row[token] *= 1 / 1.5 if row[token] > 0 else 1.5
                for token in set(made[:step]):
                    row[token] -= 0.3 + 0.4 * made[:step].count(token)
                assert row.argmax() == made[step]

        flagops.enable(verify=True)
        engine.replays = False
        _, calls = engine.generate(temperature=0.8, top_k=40, min_p=0.01, seed=1, **penalties)
        assert {"apply_top_k_top_p", "apply_min_p", *LLAMA} <= calls.keys()
        assert not verification.retired

        engine.generate()
        assert engine.steps["replayed"] > TOKENS / 2  # once each op has been checked

        flagops.disable()
        check(engine, {})
        assert not engine.steps
        flagops.enable(exclude="paged_attention")
        engine.replays = True
        check(engine, without(LLAMA, ["paged_attention", "linear"]))  # its layers have gone back


def test_qwen2_with_ngram_speculation(forked):
    @forked
    def _():
        drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
        drafts["prompt_lookup_max"] = 2
        engine = Engine("qwen2", speculative_config=drafts, disable_log_stats=False)
        replies, calls = engine.generate()
        assert engine.error(replies) < CLOSE
        steps = calls["paged_attention"] // LAYERS
        assert calls == {name: count * steps for name, count in LLAMA.items()}
        metrics = {metric.name: metric for metric in engine.llm.get_metrics()}
        assert metrics["vllm:spec_decode_num_draft_tokens"].value > 0


def test_qwen3_with_a_tied_head_and_layers_that_stay_with_the_original(forked):
    sizes, each_step = {"tie_word_embeddings": True}, without(QWEN3, LINEAR)

    @forked
    def _():
        check(engine := Engine("qwen3", sizes, is_left=True), each_step)
        check_mostly_replayed(engine)


def test_an_fp8_cache(forked):
    def rounding(module, query, key, value, *more, **keywords):
        key, value = (x.to(torch.float8_e4m3fn).float() for x in (key, value))
        return eager_attention_forward(module, query, key, value, *more, **keywords)

    @forked
    def _():
        engine = Engine("qwen3", kv_cache_dtype="fp8")
        AttentionInterface.register("rounding", rounding)
        AttentionMaskInterface.register("rounding", eager_mask)
        engine.model.set_attn_implementation("rounding")
        # A value next to a tie may round the other way. Not rounding at all is off by 0.18.
        check(engine, QWEN3, close=0.02)


def test_gemma2_with_its_window_and_soft_cap(forked):
    sizes = {"sliding_window": 32, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}
    each_step = ATTENTION | LINEAR | {"gemma_rms_norm": 4 * LAYERS + 1}
    each_step |= dict.fromkeys(("rotary_embedding", "gelu_tanh_and_mul"), LAYERS)
    forked(lambda: check(Engine("gemma2", sizes), each_step))


def test_qwen3_moe(forked):
    @forked
    def _():
        sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        engine = Engine("qwen3_moe", sizes)
        replies, calls = engine.generate()
        assert engine.error(replies) < CLOSE
        each_step = QWEN3 | dict.fromkeys(("topk_softmax", "fused_moe"), LAYERS)
        each_step["linear"] = 3 * LAYERS + 1  # with the router's
        del each_step["silu_and_mul"]
        assert calls == {name: count * STEPS for name, count in each_step.items()}
        check_mostly_replayed(engine)
        recorders = engine.llm.collective_rpc(lambda x: x.model_runner.flagops_recorder)
        assert not recorders[0].counts["callbacks"]
        engine.reload()
        check(engine, each_step)
        flagops.enable(verify=True)
        engine.replays = False
        assert engine.error(engine.generate()[0]) < CLOSE
        assert "fused_moe" in verification.passed and not verification.retired
        flagops.disable()
        check(engine, {})


def test_gemma3_with_windowed_and_full_layers(forked):
    sizes = {"sliding_window": 32, "query_pre_attn_scalar": 32}
    sizes["layer_types"] = ["sliding_attention", "full_attention"]
    forked(lambda: check_mostly_replayed(Engine("gemma3_text", sizes)))


def test_deepseeks_latent_attention(forked):
    sizes = {"head_dim": None, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    sizes |= {"n_group": 2, "topk_group": 1, "n_shared_experts": 1}
    sizes |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    sizes |= {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    sizes |= {"qk_nope_head_dim": 128, "v_head_dim": 128}

    @forked
    def _():
        engine = Engine("deepseek_v3", sizes)
        _, calls = engine.generate()
        # On a CPU, vLLM takes such a model's prompts in one step.
        assert calls["concat_and_cache_mla"] == LAYERS * TOKENS and calls["fused_moe"] == TOKENS
        assert calls["linear"] >= (5 * LAYERS + 1) * TOKENS
        check_mostly_replayed(engine)


def test_the_users_choice_of_attention_wins(forked):
    choice = {"attention_backend": "TRITON_ATTN"}
    forked(lambda: check(Engine("llama", **choice), without(LLAMA, ATTENTION)))


def test_a_compiled_model(forked):
    @forked
    def _():
        engine = Engine("llama", **COMPILED)
        check(engine, ATTENTION | LINEAR)
        assert engine.held() == 1
        engine.reload()
        check(engine, ATTENTION | LINEAR)
        flagops.disable()
        check(engine, {})


def test_attention_that_needs_a_gpu_is_refused(forked):
    @forked
    def _():
        with pytest.raises(NotImplementedError, match="expected TRITON_ATTN or none, got FLASH_"):
            Engine("llama", attention_backend="FLASH_ATTN")
