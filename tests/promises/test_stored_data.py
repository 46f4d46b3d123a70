"""Files of version 1 keep opening, whole. The files in tests/data are never rewritten.

Release 0.1.0 wrote the tuned config, the saved caches and the files in folders, each of which is
named after its commit. The other files are as users write them.
"""

import codecs
import dataclasses
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import stored_evaluation
import torch
import yaml
from safetensors.torch import load_file
from tiny_models import GREEDY, batch, same_generation, tiny

import flagops
from flagops import hf, registry
from flagops.bench import results
from flagops.bench.ops import shapes
from flagops.cli import main
from flagops.eviction import Eviction
from flagops.kv import KVCache, Rope
from flagops.patch.config import choose, device_types

DATA = Path(__file__).parents[1] / "data"
ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with BOM, CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
CODE = """
from flagops.authoring import Cases

def silu_and_mul(out, input):
    gate, up = input.chunk(2, -1)
    out.copy_(gate * gate.sigmoid() * up)

def apply_repetition_penalties(logits, prompt, output, penalties): ...

apply_repetition_penalties_ref = adapter = warm_up = apply_repetition_penalties
cases = Cases(make=print, accuracy=[{"tokens": 3}], benchmark={})
"""


def text(name):
    return (DATA / name).read_text(encoding="utf-8")


@pytest.fixture(params=ENCODINGS)
def stored(request, tmp_path):
    """A folder with the text files in one encoding. Ops registered from it are taken back."""
    for path in (*DATA.glob("*-v1.yaml"), *DATA.glob("*-v1.json")):
        (tmp_path / path.name).write_bytes(ENCODINGS[request.param](text(path.name)))
    (tmp_path / "promised_code.py").write_text(CODE)
    with suppress(InterruptedError), registry.all_or_nothing():
        yield tmp_path
        raise InterruptedError
    sys.modules.pop("promised_code", None)


def test_a_config(stored):
    chosen = choose(None, None, stored / "config-v1.yaml", False)
    assert list(chosen.devices) == ["swap_blocks", "promised_penalties"]
    assert chosen.verify and chosen.tiles == {"swap_blocks": {"BLOCK": 4096}}


def test_a_tuned_config(stored):
    chosen = choose(None, None, stored / "tuned-v1.yaml", False)
    written = yaml.safe_load(text("tuned-v1.yaml"))
    # It lists all the ops of its release. Later ones keep their defaults.
    defaults = choose(None, None, None, False).devices
    assert chosen.devices == defaults | dict.fromkeys(written["include"], device_types())
    assert not chosen.named
    assert (chosen.tiles, chosen.tuned_for) == (written["tiles"], written["device"])


def test_a_users_ops(stored):
    names = flagops.register(stored / "ops-v1.yaml")
    assert names == ["promised_silu", "promised_penalties"]
    silu, op = (registry.OPS[name] for name in names)
    assert silu.cases is registry.OPS["silu_and_mul"].cases
    out, x = torch.empty(3, 8), torch.linspace(-2, 2, 48).view(3, 16)
    torch.ops.flagops.promised_silu(out, x)
    torch.testing.assert_close(out, torch.nn.functional.silu(x[:, :8]) * x[:, 8:])

    assert (op.family, op.summary) == ("promised", "Pénalités, with every field.")
    assert (op.dtypes, op.default, op.mixed_devices) == ((torch.float32,), {"cpu"}, True)
    assert op.reference is op.peers["plain"].value and op.cases.accuracy
    dispatcher, function, layer = op.targets
    assert dispatcher.name == "promised::penalties" and dispatcher.define
    assert dispatcher.extras == {"fast": False}
    assert not op.is_on("cpu", function) and callable(function.warm_up.value)
    assert layer.compiled == {"cpu"} and callable(layer.adapter.value)


def test_shapes(stored):
    heads = {"heads": 9, "kv_heads": 3, "head_size": 64}
    assert shapes.load(stored / "shapes-v1.yaml") == {
        "swap_blocks": {"small": {"tokens": 48, "kv_heads": 3, "head_size": 64}},
        "rotary_embedding": {
            "decode": {"tokens": 5, **heads, "neox": False},
            "tokens=2, heads=9, kv_heads=3, head_size=64": {"tokens": 2, **heads},
        },
    }


def test_benchmark_results(stored):
    report, written = results.load(stored / "results-v1.json"), json.loads(text("results-v1.json"))
    assert (report.machine, report.complete) == (written["machine"], written["complete"])
    for result, row in zip(report.results, written["results"], strict=True):
        loaded = dataclasses.asdict(result)
        assert {key: loaded[key] for key in row} == row


@pytest.mark.parametrize("name", ["b4143ed/results", "30c1d93/results", "30c1d93/engine"])
def test_results_that_a_commit_wrote(name, capsys):
    report, written = results.load(path := DATA / f"{name}.json"), json.loads(text(f"{name}.json"))
    assert (report.machine, report.engine) == (written["machine"], written.get("engine"))
    for result, row in zip(report.results, written["results"], strict=True):
        assert dataclasses.asdict(result).items() >= row.items()
    assert main(["compare", str(path), str(path)]) == 0
    assert f"No regressions in {len(written['results'])} results" in capsys.readouterr().out


def test_an_evaluation_is_reported_and_never_mixed_with_todays(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stored_evaluation.prepare()
    file = Path(shutil.copy(DATA / "30c1d93/evaluation.json", tmp_path))
    page = Path(shutil.copy(DATA / "30c1d93/evaluation-head.html", "evaluation.html"))

    def run(*flags):
        before, status = file.read_bytes(), main([*stored_evaluation.COMMAND, *flags])
        assert file.read_bytes() == before
        return status, "".join(capsys.readouterr())

    status, said = run()
    assert status == 0 and "flagops: 0.1.0" in page.read_text()
    for row in json.loads(file.read_text())["summary"]:
        assert f"{row.get('perplexity', 0):.2f}" in said or f"{row['task']}: even the full" in said
    for flags in (["--policy=h2o"], ["--again", "snapkv"], ["--task=late-passkey"]):
        status, said = run(*flags)
        assert status == 2 and f"flagops was '0.1.0', and is now '{flagops.__version__}'" in said
    assert "during_decode was True" in run("--evict-prompt-only")[1]
    file.write_text(
        file.read_text().replace('"w43 w74 w74 w74", "right": false', '"-5", "right": true')
    )
    assert "rules judge 3 of its replies otherwise" in run()[1]
    assert main([*stored_evaluation.COMMAND, "--again"]) == 0
    assert json.loads(file.read_text())["setup"]["flagops"] == flagops.__version__


def test_a_tuned_config_with_evidence():
    chosen = choose(None, None, DATA / "30c1d93/tuned.yaml", False)
    written = yaml.safe_load(text("30c1d93/tuned.yaml"))
    assert all(chosen.devices[name] == device_types() for name in written["include"])
    assert (chosen.tiles, chosen.tuned_for) == (written["tiles"], written["device"])


@pytest.mark.parametrize("name", ["state-v1.safetensors", "30c1d93/state.safetensors"])
def test_a_kv_cache(name):
    cache = KVCache(2, 2, 8, num_blocks=8, block_size=3, rope=Rope.from_base(100.0, 8))
    cache.load(5, DATA / name)
    written = load_file(DATA / name)
    for layer in range(2):
        for part, loaded in zip(("positions", "keys", "values"), cache.read(5, layer), strict=True):
            assert torch.equal(loaded, written[f"{layer}.{part}"])
    assert cache.seq_pos_max(5) == 2


REGIONS = {"granularity": "per_token", "start_tokens": 2, "recent_tokens": 2}
PAGED = {
    "plain": {},
    "self-extend": {"context": 16, "overflow": "self-extend", "group_size": 4},
    "h2o": {"eviction": Eviction.preset("h2o", 8, rerotate=True, **REGIONS)},
    "rkv-paper": {"eviction": Eviction.preset("rkv-paper", 8, window_size=4, buffer=3)},
    "expected": {"eviction": Eviction.preset("expected-attention", 8)},
}
SAVED = [(kind, f"paged-{kind}-v1.kv") for kind in PAGED if kind != "expected"]
SAVED += [(kind, f"30c1d93/paged-{kind}.kv") for kind in PAGED]


def first_turn(kind):
    """The model, cache and tokens of the conversation that was saved."""
    model = tiny("llama", num_hidden_layers=1)
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):  # so that transformers' init may change
        weight.data = torch.rand(weight.shape, generator=generator) - 0.5 * (weight.ndim > 1)
    hf.enable(model, **PAGED[kind])
    cache, prompts = hf.PagedCache(model), batch([11, 7])
    ids = model.generate(**prompts, past_key_values=cache, do_sample=False, max_new_tokens=3)
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 3), value=1)
    return model, cache, {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize(("kind", "name"), SAVED)
def test_a_paged_cache_goes_on_as_if_never_saved(kind, name):
    model, live, conversation = first_turn(kind)
    loaded = hf.PagedCache(model)
    loaded.load(DATA / name)
    assert [loaded.get_seq_length(), loaded.seen_tokens(0), loaded.seen_tokens(1)] == [13, 13, 9]
    for row in range(2):
        torch.testing.assert_close(loaded.kv.read(row), live.kv.read(row), atol=1e-4, rtol=1e-4)
    same_generation(
        *(model.generate(**conversation, past_key_values=x, **GREEDY) for x in (loaded, live))
    )
    for row in range(2):
        assert torch.equal(loaded.kept_positions(row), live.kept_positions(row))
