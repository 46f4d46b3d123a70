"""`flagops generate` on a tiny local model, whose tokens are the words w0 to w95."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import attention_calls, tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from flagops.cli import main
from flagops.eviction import Eviction


def words(tokens):
    return " ".join(f"w{token % 95 + 1}" for token in tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w95"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "w7 {{ messages[0].content }}{% if add_generation_prompt %} w8{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(
        folder
    )
    model = tiny("llama")
    model.generation_config.do_sample = True  # the command stays greedy all the same
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def run(folder, capsys, device):
    def run(*flags, model=folder):
        capsys.readouterr()
        try:
            status = main(["generate", f"--model={model}", f"--device={device}", *map(str, flags)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def stock_text(tokens, count):
    ids = tiny("llama").generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return " ".join(f"w{token}" for token in ids[0, len(tokens) :].tolist())


@pytest.mark.filterwarnings("error::FutureWarning")
def test_streams_stock_greedy_text(run):
    before = attention_calls()
    status, out, err = run("--prompt", "w1 w2 w3", "--max-new-tokens", 9)
    assert (status, out, err) == (0, stock_text([1, 2, 3], 9) + "\n", "")
    assert attention_calls() - before == 2 * 9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_with_chat_and_a_prompt_file(run, tmp_path, encoding):
    (tmp_path / "prompt").write_text("w1 w2\r\nw3\n", encoding=encoding)
    _, out, _ = run("--prompt-file", tmp_path / "prompt", "--chat", "--max-new-tokens=5", "--json")
    report = json.loads(out)
    assert report.pop("prefill_seconds") > 0
    assert report.pop("decode_seconds") > 0
    assert report == {
        "text": stock_text([7, 1, 2, 3, 8], 5),
        "prompt_tokens": 5,
        "new_tokens": 5,
        "cached_tokens": 9,
        "peak_cache_bytes": 2
        * 2
        * 16
        * 2
        * 16
        * 4,  # layers, K and V, slots, heads, head size, bytes
    }


def test_dtype_sets_the_size_of_the_cache(run):
    _, out, _ = run("--prompt=w1", "--max-new-tokens=2", "--dtype=bf16", "--json")
    assert json.loads(out)["peak_cache_bytes"] == 2 * 2 * 16 * 2 * 16 * 2


def test_kvzip_and_an_int8_cache(run):
    flags = "--prompt", words(range(100)), "--max-new-tokens=4", "--json", "--cache-dtype=int8"
    whole, zipped = (
        json.loads(run(*flags, *more)[1]) for more in ([], ["--evict=kvzip", "--budget=30%"])
    )
    assert whole["peak_cache_bytes"] == 2 * 2 * 2 * (16 + 4) * 112
    assert 33 <= zipped["cached_tokens"] < whole["cached_tokens"] == 103


def test_shift_keeps_memory_flat(run):
    flags = ("--prompt", words(range(50)), "--context=32", "--overflow=shift", "--json")
    short, long = (json.loads(run(*flags, "--max-new-tokens", n)[1]) for n in (60, 300))
    assert long["new_tokens"] == 300
    assert long["cached_tokens"] <= 32
    assert long["peak_cache_bytes"] == short["peak_cache_bytes"]


def test_self_extend_keeps_every_token_and_shows_progress(run):
    flags = ("--overflow=self-extend", "--max-new-tokens=3", "--json")
    _, out, err = run("--prompt", words(range(700)), *flags)
    assert json.loads(out)["cached_tokens"] == 702
    assert err.splitlines()[-1] == "prefill: 700 of 700 tokens"


def test_generation_stops_when_the_context_is_full(run):
    status, out, err = run("--prompt", words(range(10)), "--context=16", "--json")
    assert (status, json.loads(out)["cached_tokens"]) == (0, 16)
    assert "--overflow shift" in err


def test_sampling_follows_the_seed(run):
    flags = ("--prompt=w1", "--max-new-tokens=10", "--temperature=2", "--top-p=0.95")
    first, again, other = (run(*flags, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other
    assert run(*flags, "--top-k=1")[1] == stock_text([1], 10) + "\n"


def test_refusals_come_before_the_weights_are_read(run, folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    status, out, err = run("--prompt", words(range(300)), model=bare)
    assert (status, out) == (2, "")
    for part in ("300 tokens", "256", "--overflow shift", "--overflow self-extend"):
        assert part in err
    tiny("mamba").config.save_pretrained(bare)
    status, _, err = run("--prompt=w1", model=bare)
    assert status == 2
    assert "cannot serve this 'mamba' model" in err


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text", "gemma4_text", "lfm2"])
def test_newer_families_and_the_text_of_multimodal_checkpoints(
    kind, run, folder, tmp_path, monkeypatch
):
    # For some types, transformers would not take our tokenizer as it is.
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", PreTrainedTokenizerFast.from_pretrained)
    saved, model = shutil.copytree(folder, tmp_path / "m"), tiny(kind)
    model.save_pretrained(saved)
    if kind.endswith("_text"):  # with the names that each is published under
        prefix = "language_model.model." if kind == "gemma3_text" else "model.language_model."
        weights = load_file(saved / "model.safetensors")
        weights = {re.sub(r"^model\.", prefix, name): x for name, x in weights.items()}
        save_file(weights, saved / "model.safetensors")
        whole = AutoConfig.for_model(kind.removesuffix("_text"), text_config=model.config.to_dict())
        whole.save_pretrained(saved)
    before, ids = attention_calls(), model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4)
    status, out, err = run("--prompt", "w1 w2 w3", "--max-new-tokens", 4, model=saved)
    assert (status, out.split(), err) == (0, [f"w{x}" for x in ids[0, 3:].tolist()], "")
    assert attention_calls() > before


def test_a_saved_generation_config_does_not_get_in_the_way(run, folder, tmp_path):
    saved = shutil.copytree(folder, tmp_path / "m")
    settings = {"use_cache": False, "cache_implementation": "static", "do_sample": True}
    settings |= {"num_return_sequences": 2, "return_dict_in_generate": True}
    (saved / "generation_config.json").write_text(json.dumps(settings))
    status, out, _ = run("--prompt", "w1 w2 w3", "--max-new-tokens", 9, model=saved)
    assert (status, out) == (0, stock_text([1, 2, 3], 9) + "\n")


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_eviction_without_effect_is_noted_once(run):
    status, _, err = run("--prompt=w1", "--max-new-tokens=2", "--budget=256")
    (line,) = err.splitlines()
    assert status == 0 and line.startswith("flagops: eviction has no effect: its budget of 256")


def test_truncated_weights(run, folder, tmp_path):
    weights = shutil.copytree(folder, tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    status, _, err = run("--prompt=w1", model=weights.parent)
    assert status == 2
    assert "truncated" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--prompt"),
        (["--prompt="], "empty"),
        (["--prompt= "], "no tokens"),
        (["--prompt=w1", "--prompt-file=x"], "not allowed"),
        (["--prompt-file=missing.txt"], "missing.txt"),
        (["--prompt=w1", "--model=./missing"], "config.json"),
        (["--prompt=w1", "--max-new-tokens=0"], "at least 1"),
        (["--prompt=w1", "--temperature=nan"], "0, or at least 1e-6"),
        (["--prompt=w1", "--temperature=1e-40"], "0, or at least 1e-6"),
        (["--prompt=w1", "--top-p=0.5"], "--temperature"),
        (["--prompt=w1", "--dtype=int3"], "int3"),
        (["--prompt=w1", "--context=4", "--overflow=shift"], "context: expected"),
        (["--prompt=w1", "--context=8", "--overflow=self-extend"], "cannot fit"),
    ],
)
def test_bad_input(run, flags, message):
    status, out, err = run(*flags)
    assert (status, out) == (2, "")
    assert message in err


def test_transformers_is_optional():
    script = """
import sys
sys.modules["transformers"] = None
from flagops.cli import main
sys.exit(main(["generate", "--model=m", "--prompt=p"]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 2
    assert "pip install transformers" in result.stderr


def test_passkey_example_reports_a_miss(folder):
    example = Path(__file__).parents[2] / "examples" / "passkey.py"
    command = [sys.executable, example, "--model", folder, "--length=400", "--depths=0.5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr  # a random model knows nothing
    assert result.stdout.startswith("depth 0.5: MISSED")
    assert abs(int(result.stdout.split(" in ")[1].split()[0]) - 400) < 10


@pytest.mark.parametrize(
    ("flags", "length", "cached"),
    [
        (["--budget=192"], 230, 167),
        (["--evict=rkv-paper", "--budget=50"], 230, 51),
        (["--evict=h2o"], 230, 231),
        (["--budget=50%", "--evict-prompt-only"], 230, 116),
        (["--evict=tova", "--budget=77"], 230, 77),
        (["--budget=160", "--rerotate", "--evict-during-prefill"], 400, 145),
        (["--evict=random", "--budget=192"], 230, 167),
        (["--budget=160", "--keep-prompt"], 230, 231),
    ],
)
def test_eviction(run, flags, length, cached):
    status, out, _ = run("--prompt", words(range(length)), "--max-new-tokens=2", "--json", *flags)
    assert (status, json.loads(out)["cached_tokens"]) == (0, cached)


def test_the_seed_draws_the_survivors_of_random_alone(run, monkeypatch):
    seeds, preset = [], Eviction.preset

    def noting(**settings):
        seeds.append((eviction := preset(**settings)).seed)
        return eviction

    monkeypatch.setattr(Eviction, "preset", noting)
    for flags in (["--evict=random", "--seed=5"], ["--evict=random"], ["--seed=5"]):
        assert run("--prompt=w1", "--max-new-tokens=1", "--budget=192", *flags)[::2] == (0, "")
    assert seeds == [5, 0, 0]


@pytest.mark.parametrize(("context", "new", "cached"), [(193, 170, 177), (192, 153, 192)])
def test_rerotation_goes_on_only_if_the_kept_prompt_leaves_room(run, context, new, cached):
    flags = ["--budget=160", "--keep-prompt", "--rerotate", "--max-new-tokens=170", "--json"]
    status, out, err = run("--prompt", words(range(40)), f"--context={context}", *flags)
    report = json.loads(out)
    assert (status, report["new_tokens"], report["cached_tokens"]) == (0, new, cached)
    assert ("the kept prompt and the budget come to 192 tokens" in err) == (new < 170)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--evict=rkv-paper", "--budget=8"], "nearest valid: 9"),
        (["--rerotate"], "need --evict or --budget"),
        (["--budget=192", "--overflow=shift"], "cannot be combined"),
        (["--budget=192"], "use --rerotate"),
        (["--budget=192", "--rerotate"], "add --evict-during-prefill"),
        (["--keep-prompt"], "need --evict or --budget"),
        (["--budget=160", "--keep-prompt", "--rerotate", "--evict-during-prefill"], "that fits"),
    ],
)
def test_bad_eviction(run, flags, message):
    status, out, err = run("--prompt", words(range(300)), *flags)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    "flags", ["", "--chat", "--budget 64", "--budget 50% --rerotate --evict-during-prefill"]
)
def test_a_prompt_far_past_the_context_is_not_tokenised_whole(run, tmp_path, tokenised, flags):
    (tmp_path / "prompt").write_text("w1 w2 " * 1_000_000)
    status, _, err = run("--prompt-file", tmp_path / "prompt", *flags.split())
    assert status == 2 and "the prompt has over " in err and 0 < sum(tokenised) < 100_000


@pytest.mark.parametrize(
    ("kind", "name", "shape", "message"),
    [
        ("llama", "model.norm.weight", None, "lacks model.norm.weight"),
        ("llama", "model.norm.weight", (3,), "other shapes of model.norm.weight ([3], not"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w1.weight", None, "experts.gate_up"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w2.weight", None, "experts.down"),
        ("llama", "value_head.weight", (3,), "has no use for value_head.weight"),
    ],
)
def test_weights_that_do_not_fit_are_named(run, folder, tmp_path, kind, name, shape, message):
    model = shutil.copytree(folder, tmp_path / "model")
    tiny(kind).save_pretrained(model)
    weights = {key: x.clone() for key, x in load_file(model / "model.safetensors").items()}
    weights.update({name: torch.ones(shape)}) if shape else weights.pop(name)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    status, out, err = run("--prompt", "w1 w2 w3", "--max-new-tokens", 2, model=model)
    assert (status, out) == (
        (0, stock_text([1, 2, 3], 2) + "\n") if "no use" in message else (2, "")
    )
    assert message in err
