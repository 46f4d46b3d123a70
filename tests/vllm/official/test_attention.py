"""Families whose attention is unusual: sinks, wide heads, and caches that layers share."""

from types import SimpleNamespace

import torch
from tiny_engines import TOKENS, Engine

from flagops.vllm.cpu import attention

STEPS = TOKENS + 1  # the prompts take two


def check(engine, **each_step):
    replies, calls = engine.generate()
    assert engine.error(replies) < 1e-3
    assert {name: calls[name] for name in each_step} == {
        name: count * STEPS for name, count in each_step.items()
    }
    assert not [name for name in engine.newly_loaded if "attention" in name]


def test_gpt_oss_whose_sinks_follow_a_reload(forked):
    each_step = {"paged_attention": 2, "reshape_and_cache_flash": 2, "rotary_embedding": 2}
    each_step |= {"topk_softmax": 2, "fused_moe": 2}

    @forked
    def _():
        check(engine := Engine("gpt_oss"), **each_step)
        sinks = [(name, x.neg_()) for name, x in engine.model.named_parameters() if "sinks" in name]
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": sinks})
        check(engine, **each_step)


def test_gemma4_with_heads_of_256_and_512_and_shared_caches(forked):
    each_step = {"paged_attention": 4, "reshape_and_cache_flash": 2, "rotary_embedding": 4}

    @forked
    def _():
        engine = Engine("gemma4_text", {"head_dim": 256, "global_head_dim": 512})
        check(engine, grouped_topk=4, fused_moe=4, **each_step)


def test_only_a_query_inside_an_image_is_left_to_vllm():
    def is_causal(images):
        lengths, starts = torch.tensor([30, 20]), torch.tensor([0, 1, 11])
        batch = {"seq_lens": lengths, "query_start_loc": starts, "mm_prefix_range": images}
        return attention.is_causal(SimpleNamespace(causal=True, **batch))

    assert is_causal(None) and is_causal({0: [], 1: []}) and is_causal({0: [(2, 28)], 1: [(0, 9)]})
    assert not is_causal({0: [], 1: [(0, 4), (6, 10)]}) and not is_causal({0: [(2, 29)]})
