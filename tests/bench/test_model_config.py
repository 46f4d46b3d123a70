"""`tune --model`. The sizes are those of the models' published configs."""

import datetime
import json
from pathlib import Path

import pytest
import torch
import yaml

from flagops import registry
from flagops.bench.ops import model_config, shapes
from flagops.cases import Sized

SMOL = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": None}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
GPT2 = {"vocab_size": 50257, "n_embd": 768, "n_head": 12, "n_layer": 6, "n_inner": None}
GPT2 |= {"activation_function": "gelu_new"}
LITE = SMOL | {"hidden_size": 2048, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
LITE |= {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shapes_of(config, names):
    Path("config.json").write_text(json.dumps(config))
    found = shapes.of_model(registry.select(names), model_config.read(".")[0], quick=True)
    return {name: list(by_label.values()) for name, by_label in found.items()}


def test_every_op_says_how_its_shapes_follow_a_model():
    own = {name for names in registry.FILES.values() for name in names}
    for op in (op for op in registry.OPS.values() if op.name not in own):
        assert all(isinstance(shape, Sized) for shape in op.cases.benchmark.values()), op.name


@pytest.mark.parametrize(
    ("config", "layers", "activation"),
    [
        (SMOL, {(960, 576), (576, 576), (3072, 576), (576, 1536), (49152, 576)}, "silu_and_mul"),
        (
            {"hidden_size": 1, "text_config": GPT2 | {"hidden_size": 768}},
            {(2304, 768), (768, 768), (3072, 768), (768, 3072), (50257, 768)},
            "gelu_new",
        ),
    ],
)
def test_a_dense_model(config, layers, activation):
    found = shapes_of(
        config, "linear,silu_and_mul,gelu_new,moe,fused_moe,mrope,concat_and_cache_mla"
    )
    assert set(found) == {"linear", activation}
    assert {(shape["outputs"], shape["inputs"]) for shape in found["linear"]} == layers


def test_experts_and_latent_attention():
    assert shapes_of(LITE, "fused_moe,topk_softmax,concat_and_cache_mla") == {
        "fused_moe": [{"tokens": 1, "hidden": 2048, "width": 1408, "experts": 64, "top_k": 6}],
        "topk_softmax": [{"tokens": 32, "experts": 64, "k": 6}],
        "concat_and_cache_mla": [{"tokens": 32, "latent": 512, "rotary": 64}],
    }


@pytest.mark.parametrize(("more", "dtype"), [((), "float16"), (("--dtype", "bf16"), "bfloat16")])
def test_the_evidence_has_the_models_sizes_and_dtype(
    flagops_command, medians, monkeypatch, more, dtype
):
    monkeypatch.setattr("flagops.bench.tune.search.best_tiles", lambda *_: {})
    medians["PyTorch"] = 2e-3
    Path("no").write_text(json.dumps(SMOL | {"vocab_size": 1000, "torch_dtype": "float16"}))
    ops = ("rms_norm", "apply_min_p", "moe_sum", "--quick", "--device", "cpu")
    status, output = flagops_command("tune", *ops, "--model", "no", *more)
    assert status == 0 and "stay as they are: moe_sum" in output
    file = yaml.safe_load(Path("flagops.yaml").read_text())
    assert "moe_sum" in file["include"]
    assert {op: (e["dtype"], e["ratios"]) for op, e in file["evidence"].items()} == {
        "rms_norm": (dtype, {"tokens=32, hidden=576": 2}),
        "apply_min_p": ("float32", {"tokens=32, vocab=1000": 2}),
    }
    setting = file["evidence"]["rms_norm"]["setting"]
    assert setting["model"] == "no" and torch.__version__.startswith(setting["torch"])
    assert datetime.date.fromisoformat(setting["date"]) <= datetime.date.today()


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        (SMOL, ["--model", "./absent"], "'./absent', which does not exist"),
        (SMOL, ["--model", ""], "which does not exist"),
        (SMOL, ["--model", "not a/hub/name"], "got 'not a/hub/name': "),
        (SMOL, ["--shapes", "a.yaml"], "got both"),
        (SMOL, ["moe_sum"], "an op that this model can use, got moe_sum"),
        ([], [], "expected a mapping"),
        ({}, [], "hidden_size: expected this size"),
        (SMOL | {"num_attention_heads": 0}, [], "num_attention_heads: expected a size from 1"),
        (SMOL | {"vocab_size": "big"}, [], "vocab_size: expected a whole number"),
        (SMOL | {"num_hidden_layers": 10**9}, [], "from 1 to 1,024"),
        (SMOL | {"num_experts": 4, "num_experts_per_tok": 5}, [], "from 1 to 4"),
        (SMOL | {"dtype": "int8"}, [], "dtype: unknown name 'int8'"),
    ],
)
def test_bad_input_gives_one_line(flagops_command, config, arguments, words):
    Path("config.json").write_text(json.dumps(config))
    status, output = flagops_command("tune", "--model", ".", *arguments)
    assert status == 2 and words in output and len(output.splitlines()) == 1
    assert not Path("flagops.yaml").exists()
