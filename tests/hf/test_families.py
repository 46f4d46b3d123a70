"""Models that are served, or refused, for what the probe finds. Stock is the oracle throughout."""

import copy

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation, tiny
from transformers.models.llama import modeling_llama

import flagops.hf
from flagops import families
from flagops.errors import UnsupportedError
from flagops.eviction import Eviction
from flagops.families import CONVOLUTION, DELTA, HF, MAMBA2
from flagops.hf import PagedCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = {"sliding_window": 9, "layer_types": [SLIDING, FULL]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "gemma": {},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gemma3_text": MIXED,
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo2": {},
    "olmo3": MIXED,
    "granite": {"attention_multiplier": 0.1, "residual_multiplier": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "ministral": MIXED,
    "cohere": {"logit_scale": 1.0},
    "glm4": {},
    "starcoder2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS,
    "stablelm": {"partial_rotary_factor": 0.5},  # its layers drop their keyword arguments
    "nanochat": {},  # it turns the other way
}
SMALL = {"group_size": 16, "start_tokens": 0, "recent_tokens": 16}


def family(name, device, **changes):
    """Of stock's attention functions, only the eager one applies a soft cap."""
    model = tiny(name, device, **FAMILIES.get(name, {}) | changes)
    model.config._attn_implementation = "eager"
    return model


ELSEWHERE = {"gpt_oss", "gemma4_text", *families.tested(HF, DELTA, MAMBA2, CONVOLUTION)}  # hybrids


@pytest.mark.parametrize("name", [kind for kind in families.tested(HF) if kind not in ELSEWHERE])
def test_a_padded_batch_matches_stock(name, device):
    model, inputs = family(name, device), batch([37, 5], device)
    settings = GREEDY | {"max_new_tokens": 4}
    wanted = model.generate(**inputs, **settings)
    flagops.hf.enable(model, chunk_size=20)
    actual = model.generate(**inputs, **settings)
    assert isinstance(actual.past_key_values, PagedCache)
    same_generation(actual, wanted)


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2"])
def test_eviction_equals_masking_what_it_dropped(name, device):
    model, ids = family(name, device), batch([65], device)["input_ids"]
    stock = copy.deepcopy(model)
    flagops.hf.enable(model, eviction=Eviction.preset("h2o", 32, **SMALL))
    cache = model(ids[:, :-1]).past_key_values
    layers = [x for x in stock.modules() if type(x).__name__.endswith("Attention")]
    kinds = FAMILIES.get(name, {}).get("layer_types", [FULL, FULL])
    for index, layer in enumerate(layers):
        if kinds[index] == FULL:
            kept = cache.kept_positions(layer=index)
            assert len(kept) == 32
            hidden = torch.zeros(65, 65, device=device)
            hidden[64, :64] = -torch.inf
            hidden[64, kept] = 0

            def hide(_, args, kwargs, hidden=hidden):
                return args, kwargs | {"attention_mask": kwargs["attention_mask"] + hidden}

            layer.register_forward_pre_hook(hide, with_kwargs=True)
    close(model(ids[:, -1:], past_key_values=cache).logits, stock(ids).logits[:, -1:])


def one_layer(name, device, **changes):
    """A key then depends on its token and position alone."""
    own = {"layer_types": [FULL]} if "layer_types" in FAMILIES[name] else {}
    return family(name, device, num_hidden_layers=1, **own | changes)


ONE_LAYER = [(name, {}) for name in FAMILIES] + [("smollm3", {"no_rope_layers": [0]})]


@pytest.mark.parametrize(("name", "changes"), ONE_LAYER)
def test_shift_and_rerotate_equal_a_fresh_run_of_the_kept_tokens(name, changes, device):
    stock, ids = one_layer(name, device, **changes), batch([65], device)["input_ids"]
    flagops.hf.enable(model := copy.deepcopy(stock))
    cache = PagedCache(model, context=64, overflow="shift", keep=4)
    wanted = stock(torch.cat([ids[:, :4], ids[:, 4 + 30 :]], 1)).logits[:, -1]
    close(model(ids, past_key_values=cache).logits[:, -1], wanted)
    cache = PagedCache(model, eviction=Eviction.preset("h2o", 32, rerotate=True, **SMALL))
    kept = model(ids[:, :-1], past_key_values=cache).past_key_values.kept_positions().tolist()
    wanted = stock(ids[:, [*kept, 64]]).logits[:, -1:]
    close(model(ids[:, -1:], past_key_values=cache).logits, wanted)


@pytest.mark.parametrize("name", ["gemma3_text", "olmo3", "smollm3"])
def test_each_layer_turns_by_its_own_rotary(name, device):
    """Rotary attention sees only distances, so moving every token changes nothing."""
    model, ids = family(name, device), batch([21], device)["input_ids"]
    wanted = model(ids).logits[:, -1:]
    flagops.hf.enable(model)
    cache = model(ids[:, :-1]).past_key_values
    cache.kv.seq_add(0, 0, -1, 50)
    close(model(ids[:, -1:], past_key_values=cache).logits, wanted)


SCALED = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": 200,
}


@pytest.mark.parametrize(
    ("name", "changes", "feature"),
    [
        ("gemma2", {}, "sliding window"),
        ("gpt2", {}, "absolute positions"),
        ("gptj", {"rotary_dim": 8}, "not simply rotated|of its own"),
        ("ministral3", {"rope_parameters": SCALED}, "scaled by their position"),
    ],
)
def test_what_cannot_be_shifted_is_named(name, changes, feature):
    model = family(name, "cpu", **changes)
    for options in ({"overflow": "shift"}, {"eviction": Eviction.preset(rerotate=True)}):
        with pytest.raises(UnsupportedError, match=feature):
            flagops.hf.enable(model, **options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("name", "changes", "feature"),
    [
        ("deepseek_v2", {"n_routed_experts": 4}, "MLA"),
        ("mamba", {}, "state-space"),
        ("bamba", {"mamba_n_heads": 4}, "state-space"),
        ("mpt", {}, "ALiBi"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 8}, "chunked attention"),
        ("roberta", {"is_decoder": True}, "absolute positions that do not count from 0"),
        ("bert", {}, "bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional|is_causal"),
        ("opt", {"ffn_dim": 8}, "base_model"),
    ],
)
def test_what_cannot_be_served_is_named(name, changes, feature):
    model = tiny(name, **changes)
    for call in (flagops.hf.enable, PagedCache):
        with pytest.raises(UnsupportedError, match=rf"'{name}' model.*({feature})"):
            call(model)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_known_type_that_mixes_tokens_is_refused(stock, dtype):
    class Smear(torch.nn.Module):
        def forward(self, x):
            return x + x.roll(1, 1)

    flagops.hf.enable(stock.to(dtype), overflow="shift")
    stock.model.layers[1].mlp = Smear()
    with pytest.raises(UnsupportedError, match="mix tokens outside attention"):
        PagedCache(stock)


def test_a_sink_that_no_argument_shows_is_refused(stock, monkeypatch):
    plain = modeling_llama.eager_attention_forward

    def with_sink(module, query, key, value, mask, **arguments):
        key, value = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
        return plain(module, query, key, value, None, **arguments)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", with_sink)
    with pytest.raises(UnsupportedError, match="not a plain softmax"):
        flagops.hf.enable(stock)


def test_the_probe_runs_once_and_leaves_no_trace(device):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = tiny("llama", device, rope_parameters=rope, attention_dropout=0.5)
    model(**batch([300], device))
    model.train()
    before, random, calls = model.model.rotary_emb.inv_freq.clone(), torch.get_rng_state(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    flagops.hf.enable(model)
    count = len(calls)
    flagops.hf.enable(model, chunk_size=4)
    PagedCache(model)
    assert len(calls) == count and all(module.training for module in model.modules())
    assert torch.equal(model.model.rotary_emb.inv_freq, before)
    assert torch.equal(torch.get_rng_state(), random)


def test_router_logits_and_the_loss_on_them_match_stock(device):
    model, inputs = family("mixtral", device, output_router_logits=True), batch([9, 4], device)
    wanted, real = model(**inputs), inputs["attention_mask"].flatten().bool()
    flagops.hf.enable(model, chunk_size=4)
    actual = model(**inputs)
    close([x[real] for x in actual.router_logits], [x[real] for x in wanted.router_logits])
    close(actual.aux_loss, wanted.aux_loss)


def test_another_input_for_each_token_is_refused(device):
    flagops.hf.enable(model := family("gpt2", device))
    inputs = batch([9, 4], device)
    with pytest.raises(UnsupportedError, match="token_type_ids"):
        model(**inputs, token_type_ids=inputs["attention_mask"])


@pytest.mark.parametrize("prompt", [30, 40])
@pytest.mark.parametrize("long", [False, True])
def test_phi3_keeps_its_cache_beyond_its_original_context(long, prompt, device):
    """With longrope, every key is computed again there."""
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_theta": 1e4, **(factors if long else {"rope_type": "default"})}
    stock = tiny("phi3", device, rope_parameters=rope, original_max_position_embeddings=32)
    flagops.hf.enable(model := copy.deepcopy(stock))
    cache, settings = PagedCache(model), GREEDY | {"max_new_tokens": 6}
    actual = model.generate(**batch([prompt], device), past_key_values=cache, **settings)
    assert actual.past_key_values is cache and cache.seen_tokens() == prompt + 5
    wanted = [stock(actual.sequences[:, : prompt + i]).logits[:, -1] for i in range(6)]
    close(list(actual.logits), wanted)


def test_a_gemma_checkpoints_hybrid_cache_is_replaced(device):
    model = family("gemma2", device)
    model.generation_config.cache_implementation = "hybrid"
    flagops.hf.enable(model)
    assert isinstance(model.generate(**batch([5], device), **GREEDY).past_key_values, PagedCache)
