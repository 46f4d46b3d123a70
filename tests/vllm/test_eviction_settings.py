"""What vLLM's eviction accepts and refuses, as far as that needs no vLLM."""

import json
from functools import reduce
from types import SimpleNamespace as Fields

import pytest
import torch
import transformers
from eviction_oracles import ShortKeys
from tiny_engines import SIZES
from tiny_models import tiny

import flagops
import flagops.hf
from flagops.errors import ArgumentError, FileFormatError, UnsupportedError
from flagops.eviction import Eviction, Policy, Traits
from flagops.patch.config import Selection, choose
from flagops.vllm.eviction import models, settings
from flagops.vllm.eviction.rules import Rules


def engine_config(changes=()):
    absent = "use_mla is_hybrid is_attention_free is_encoder_decoder is_mm_prefix_lm is_diffusion"
    model = Fields(**dict.fromkeys([*absent.split(), "rswa_window", "uses_alibi", "quantization"]))
    model.__dict__.update(runner_type="generate", dtype=torch.float32, max_model_len=2048)
    model.hf_text_config = transformers.LlamaConfig()
    sizes = (
        "decode_context_parallel_size",
        "prefill_context_parallel_size",
        "pipeline_parallel_size",
    )
    config = Fields(
        model_config=model,
        cache_config=Fields(
            cache_dtype="auto", kv_offloading_size=None, block_size=32, num_gpu_blocks=99
        ),
        parallel_config=Fields(use_ubatching=False, **dict.fromkeys(sizes, 1)),
        scheduler_config=Fields(async_scheduling=True),
        compilation_config=Fields(cudagraph_mode=None),
        kv_transfer_config=None,
        speculative_config=None,
        num_speculative_tokens=0,
        max_concurrent_batches=1,
    )
    for path, value in dict(changes).items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, config), name, value)
    return config


def request(keys, new=1500):
    return Fields(
        extra_args={f"flagops_{k}": v for k, v in keys.items()}, max_tokens=new, min_tokens=0
    )


def timetable(engine, keys=()):
    return Rules(engine_config(), settings.restored(settings.check(engine))).timetable(
        request(dict(keys)), 9
    )


@pytest.mark.parametrize(
    ("engine", "keys", "expected"),
    [
        (True, {}, Eviction.preset()),
        ({"policy": "h2o"}, {}, Eviction.preset("h2o")),
        ({"policy": "tova", "during_decode": True}, {}, Eviction.preset("tova")),
        ({}, {}, None),
        ({}, {"budget": 256}, Eviction.preset(budget=256)),
        ({"budget": 256}, {"policy": "None"}, None),
        ({"policy": "none", "budget": 256}, {}, None),
        ({"policy": "none", "budget": 256}, {"policy": "rkv"}, Eviction.preset("rkv", 256)),
        ({"budget": 128}, {}, Eviction.preset(budget=128, recent_tokens=32)),
        ({"budget": 1600}, {}, None),  # it is never reached
        ({"window_size": 16}, {"policy": "h2o"}, Eviction.preset("h2o")),
        ({"policy": ShortKeys}, {"policy": "rkv"}, Eviction.preset("rkv")),
        ({"Policy": " Adaptive_RKV", "BUDGET": "256"}, {}, Eviction.preset(budget=256)),
        (True, {"keep_prompt": 1, "budget": 256.0}, Eviction.preset(budget=256, keep_prompt=True)),
        (True, {"refined_algorithm": "none"}, Eviction.preset("rkv")),
    ],
)
def test_what_settings_mean(engine, keys, expected):
    table = timetable(engine, keys)
    assert (table and table.eviction) == expected


@pytest.mark.parametrize(
    "given", [{"budget": "25%"}, {"budget": " 25 % "}, {"ratio": "0.25"}], ids=str
)
def test_a_share_is_of_each_prompt_and_leaves_a_reply_the_default_budget(given):
    for engine, keys in (given, {}), ({"budget": 320}, given):
        rules = Rules(engine_config(), settings.check(engine))
        for prompt, most, later in (1000, 224, 672), (100, 96, 672), (1400, 320, 672):
            table = rules.timetable(request(keys, new=600), prompt)
            assert (table.most, table.most_later) == (most, later)
    assert timetable(given, {"budget": 256}).eviction == Eviction.preset(budget=256)
    with pytest.raises(ArgumentError, match="ratio: expected none beside a budget"):
        settings.check({"budget": 256, "ratio": 0.5})


def test_a_refiner_that_compares_keys_has_a_stride_of_an_eighth_of_its_places():
    strides = [timetable({"budget": x}).stride for x in (256, 672, 1184)]
    assert strides == [32, 64, 128] and timetable({"policy": "rkv"}).stride == 32
    assert timetable(True, {"stride": 32}).stride == 32
    assert timetable(True, {"refined_tokens": 480}).stride == 32


def test_triattention_evicts_seldom_and_needs_a_known_rotation():
    assert timetable({"policy": "triattention"}).stride == 128
    with pytest.raises(ArgumentError, match="rerotate: expected false with triattention"):
        settings.check({"policy": "triattention", "rerotate": True})
    config = engine_config({"model_config.hf_text_config": transformers.GPT2Config()})
    with pytest.raises(UnsupportedError, match=r"triattention: expected a model of .*got 'gpt2'"):
        Rules(config, {"policy": "triattention"})


@pytest.mark.parametrize("kind", models._KNOWN[len(models.SHIFTABLE) :])
def test_the_rotation_of_each_other_known_model_is_the_one_that_it_shows(kind):
    model = tiny(
        kind, **{"layer_types": ["sliding_attention", "full_attention"]} if kind == "gemma2" else {}
    )
    flagops.hf.enable(model)
    layers, ours = flagops.hf.PagedCache(model)._batch.layers, models.rope_of(model.config)
    for shown in (layers.ropes[layer] for layer in layers.unbounded):
        if ours is None:
            assert not shown.inv_freq.any()
        else:
            torch.testing.assert_close(ours.inv_freq, shown.inv_freq)
            assert shown.is_neox


def test_a_shift_discards_half_of_the_models_context():
    table = Rules(engine_config(), {"policy": "shift"}).usual()
    assert (table.most, table.stride, table.prefill_step) == (2016, 992, 1)


@pytest.mark.parametrize("more", [{}, {"start_tokens": 0}, {"granularity": "per_token"}], ids=str)
def test_a_shift_that_keeps_its_prompt_has_the_rest_of_the_context(more):
    config = engine_config({"model_config.max_model_len": 2**17})
    setattr(config.model_config.hf_text_config, models._TRAINED, 2048)
    rules = Rules(config, {"policy": "shift", "keep_prompt": True} | more)
    for prompt in (1, 31, 32, 512, 1025, 1900):
        assert 2048 - 32 < rules.timetable(request({}, new=9000), prompt).longest <= 2048
    rules.check_request(request({}, new=8), 2040, streams=False)  # no room, and no need of any
    with pytest.raises(ArgumentError, match="where a kept prompt leaves room"):
        rules.check_request(request({}, new=9), 2040, streams=False)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            ("budget", bad)
            for bad in (100, 0, -32, "x", True, 1e30, 10**30, float("nan"), [64], 64.5)
        ),
        *(("policy", bad) for bad in ("nope", 7, "rkv-paper", "os:getcwd", ["rkv"])),
        *(("policy", bad) for bad in ("keydiff", "knorm", "expected-attention", "pyramidkv")),
        ("algorithm", "knorm"),
        *(("ratio", bad) for bad in (0, 1.5, "nan")),
        *(("budget", bad) for bad in ("0%", "101%", "x%")),
        ("policy", "kvzip"),
        ("during_decode", "false"),
        *(("stride", bad) for bad in (0, 48)),
        *(("algorithm", bad) for bad in ("rkv_paper", "os:getcwd")),
        ("prefill_step", -1),
        ("group_size", 0),
        ("start_tokens", 16),
        ("window_size", 33),
        ("intermediate_tokens", 64),
        ("attention_mass", "nan"),
        ("keep_prompt", "perhaps"),
        ("what", 1),
    ],
    ids=str,
)
def test_a_bad_key_is_named(key, value):
    with pytest.raises(ArgumentError, match=f"^flagops_{key}: "):
        timetable({"budget": 256}, {key: value})


def test_a_clash_with_the_engines_settings_names_the_requests_key():
    with pytest.raises(ArgumentError, match=r"at least 1056 .*the request set flagops_stride"):
        timetable({"budget": 256}, {"stride": 1024})


def test_streaming_input_must_opt_out():
    rules = Rules(engine_config(), {"budget": 256})
    rules.check_request(request({"policy": "none"}), 9, streams=True)
    with pytest.raises(ArgumentError, match="streaming input"):
        rules.check_request(request({}, new=1), 9, streams=True)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("kv_transfer_config", Fields(), "KV connectors"),
        ("cache_config.kv_offloading_size", 4.0, "offloading"),
        ("speculative_config", Fields(method="eagle"), "EAGLE"),
        ("speculative_config", Fields(method="ngram"), "drafts with async scheduling"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.pipeline_parallel_size", 2, "pipeline parallelism"),
        ("parallel_config.use_ubatching", True, "micro-batching"),
        ("model_config.use_mla", True, "MLA"),
        ("model_config.is_attention_free", True, "without attention layers"),
        ("model_config.is_encoder_decoder", True, "encoder-decoder"),
        ("model_config.is_mm_prefix_lm", True, "prefix-LM"),
        ("model_config.uses_alibi", True, "ALiBi"),
        ("model_config.hf_text_config", transformers.GPT2Config(), "got 'gpt2'"),
        ("model_config.hf_text_config.rope_parameters", {"rope_type": "yarn"}, "'yarn'"),
    ],
)
def test_engines_that_cannot_shift_are_refused_by_name(path, value, words):
    with pytest.raises(UnsupportedError, match=words):
        Rules(engine_config({path: value}), {"policy": "shift"})


class Forgetful(Policy):
    traits = Traits(window=None)
    scores = None


class Watchful(ShortKeys):
    observe = None


class Tapering(ShortKeys):
    layer_budgets = None


def test_a_users_policy_reaches_workers_by_name_or_by_value(monkeypatch):
    mine = ShortKeys()
    assert timetable({"policy": mine}).eviction == Eviction(algorithm=mine)
    for given in (mine, ShortKeys, "eviction_oracles:ShortKeys"):
        sent = choose([], None, None, False, {"policy": given}).to_json()
        monkeypatch.setattr(settings, "_pickled", {})
        assert type(settings.restored(Selection.from_json(sent).eviction)["policy"]) is ShortKeys
    for given, words in [
        ("nowhere:Mine", "can be loaded"),
        (len, "a Policy"),
        (Forgetful, "traits"),
        (Watchful, "observe, got Watchful"),
        (Tapering, "layer_budgets, got Tapering"),
    ]:
        with pytest.raises(ArgumentError, match=f"eviction: policy: expected .*{words}"):
            settings.check({"policy": given})


def test_the_config_file_and_the_argument(tmp_path, pristine, caplog):
    path = tmp_path / "flagops.yaml"
    path.write_text("Eviction:\n  policy: snapkv\n  budget: 256\n  keep_prompt: yes\n")
    expected = {"policy": "snapkv", "budget": 256, "keep_prompt": True}
    for argument, chosen in [(None, expected), (False, None), ({"budget": 320}, {"budget": 320})]:
        assert json.loads(choose(None, None, path, False, argument).to_json())["eviction"] == chosen
    flagops.enable([], config=path)
    assert "eviction has no effect without vLLM" in caplog.text
    path.write_text("eviction: {budget: 100}")
    with pytest.raises(
        FileFormatError, match=r"flagops.yaml: eviction: budget: expected a multiple"
    ):
        flagops.enable(config=path)


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "more"),
    [*((kind, {}) for kind in models.SHIFTABLE), ("llama", {"rope_parameters": LLAMA_3})],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_each_shiftable_model_turns_its_keys_as_its_config_says(kind, more):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "shared_expert_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | more | (experts if "moe" in kind else {})
    )
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.tensor([[5, 9, 7]])
    here, there = (
        model(ids, position_ids=torch.arange(3)[None] + start, use_cache=True).past_key_values
        for start in (0, 100)
    )
    angles = 100 * models.rope_of(config).inv_freq
    for old, new in zip(here.layers, there.layers, strict=True):
        turned, wanted = (
            torch.complex(*x.keys[..., : 2 * len(angles)].chunk(2, -1)) for x in (old, new)
        )
        torch.testing.assert_close(turned * (1j * angles).exp(), wanted, atol=1e-3, rtol=0)
        rest = (x.keys[..., 2 * len(angles) :] for x in (old, new))
        torch.testing.assert_close(*rest, atol=1e-3, rtol=0)
