"""`flagops evaluate` on a tiny local model."""

import json
import shutil
import sys

import pytest
import torch
from tiny_models import attention_calls, tiny
from word_model import VOCABULARY, save_word_model, words

import flagops.hf
from flagops.cli import main

CONTEXT = [7 * i % 80 for i in range(48)]
TEXT = [11 * i % 79 for i in range(200)]
PERPLEXITY = (
    "--task=perplexity",
    "--text=text",
    "--tokens=48",
    "--samples=2",
    "--scored-tokens=40",
)
POLICY = """
import pathlib
from flagops.eviction import Eviction, Policy

class Oldest(Policy):
    calls = 0

    def scores(self, tokens):
        self.calls += 1
        if self.calls > 3 and pathlib.Path("interrupt").exists():
            raise KeyboardInterrupt
        return -tokens.positions.float()

def only_oldest(**size):
    return Eviction(Oldest(), granularity="per_token", start_tokens=0, recent_tokens=0, **size)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_word_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "text").write_text(words(TEXT))
    (tmp_path / "mine.py").write_text(POLICY)

    def run(*flags, model=folder):
        capsys.readouterr()
        try:
            status = main(["evaluate", f"--model={model}", f"--device={device}", *flags])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def saved(name="evaluation.json"):
    with open(name) as file:
        return json.load(file)


def stock_loss(ids, prompt, hidden=()):
    """Of all tokens but the first after the prompt, which cannot see the `hidden` ones."""
    mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    mask[prompt:, list(hidden)] = -torch.inf
    logits = tiny("llama")(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[prompt:-1], torch.tensor(ids[prompt + 1 :]))
    return pytest.approx(loss.item(), abs=1e-4)


def test_perplexity_is_that_of_stock_with_the_evicted_tokens_masked(run):
    flags = "--policy=mine.py:only_oldest", "--budget", "25%", "20", "--evict-prompt-only"
    assert run(*PERPLEXITY, *flags)[0] == 0
    rows = {(x["sample"], x["policy"], x["budget"]): x for x in saved()["rows"]}
    assert {key[1] for key in rows} == {"full", "recent", "random", "mine.py:only_oldest"}
    for sample, ids in (("passage 1", TEXT[:89]), ("passage 2", TEXT[89:178])):
        assert rows[sample, "full", None]["loss"] == stock_loss(ids, 48)
        for budget, kept in (("25%", 12), (20, 20)):
            row = rows[sample, "mine.py:only_oldest", budget]
            assert (row["kept_tokens"], row["loss"]) == (kept, stock_loss(ids, 48, range(kept, 48)))
    assert rows["passage 1", "mine.py:only_oldest", 20]["kept_percent"] == [100] * 20 + [0] * 28


@pytest.mark.parametrize("order", ["before", "after"])
def test_each_question_gets_the_reply_of_stock_as_if_it_were_alone(run, tmp_path, order):
    model, wanted = tiny("llama"), []
    for question in (1, 2):
        ids = torch.tensor([[7, *CONTEXT, question, VOCABULARY.index("<end>"), 8]])
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)
        wanted.append(words(ids[0, -4:]))
    line = {"context": words(CONTEXT), "questions": ["w1", "w2"], "answers": [wanted[0], "none"]}
    (tmp_path / "q.jsonl").write_text(json.dumps(line))
    flags = "--task=q.jsonl", "--chat", "--max-new-tokens=4", f"--question={order}"
    status, out, _ = run(*flags, "--policy=recent", "--budget=50%")
    replies = [x for row in saved()["rows"] if row["policy"] == "full" for x in row["replies"]]
    assert [(x["text"], x["right"]) for x in replies] == [(wanted[0], True), (wanted[1], False)]
    assert status == 0 and "the full cache 50%" in out
    assert saved()["summary"][0]["contexts"] == 1
    assert "The words that each policy kept" in (tmp_path / "evaluation.html").read_text()


def test_a_passkey_is_compressed_with_or_without_its_question(run):
    flags = "--task", "passkey", "late-passkey", "--tokens=100", "--samples=1", "--budget=50%"
    status, out, err = run(*flags, "--policy=snapkv")
    early, late = (x for x in saved()["rows"] if x["policy"] == "snapkv")
    assert early["prompt_tokens"] - late["prompt_tokens"] == 10  # the question's words
    assert late["kept_tokens"] == late["prompt_tokens"] // 2
    assert status == 0 and "even the full cache gets no answer right" in out
    assert "8 of 8 runs" in err


def test_facts_are_asked_of_a_cache_that_kvzip_has_thinned_in_int8(run, tmp_path):
    (tmp_path / "prose").write_text(". ".join(words(TEXT[i:][:9]) for i in range(60)))
    flags = "--task=facts", "--text=prose", "--tokens=150", "--samples=2", "--budget=30%"
    assert run(*flags, "--policy", "kvzip", "triattention", "--cache-dtype=int8")[0] == 0
    rows = json.loads((tmp_path / "evaluation.json").read_text())["rows"]
    full, zipped = (next(x for x in rows if x["policy"] == name) for name in ("full", "kvzip"))
    assert full["prompt_bytes"] == 2 * 2 * 2 * (16 + 4) * -(-full["prompt_tokens"] // 16) * 16
    assert zipped["kept_tokens"] == int(0.3 * full["prompt_tokens"]) and len(zipped["replies"]) == 6
    status, _, said = run(*flags, "--policy=kvzip")
    assert status and "cache_dtype was 'int8'" in said


def test_an_interrupted_run_goes_on_to_the_same_results(run, tmp_path):
    flags = *PERPLEXITY, "--policy=mine.py", "--budget=16"
    assert run(*flags, "--json=whole.json")[0] == 0
    (tmp_path / "interrupt").touch()
    status, out, _ = run(*flags)
    assert (status, len(saved()["rows"])) == (130, 5) and "Incomplete: 1 of 2" in out
    (tmp_path / "interrupt").unlink()
    status, _, err = run(*flags)
    assert status == 0 and "has 5 of the runs already" in err and "3 of 3 runs" in err
    assert saved() == saved("whole.json")
    before = attention_calls()
    assert run(*flags)[0] == 0 and attention_calls() == before


def test_results_of_other_settings_are_never_mixed_in(run, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    flags = *PERPLEXITY, "--samples=1", "--policy=mine.py:Oldest", "--budget=16"
    run(*flags, model=model)
    first = saved()

    def refusal(*more):
        status, _, err = run(*flags, *more, model=model)
        assert status == 2 and saved() == first
        return err

    assert "--again perplexity" in refusal("--tokens=47")
    assert "during_decode was True, and is now False" in refusal("--evict-prompt-only")
    assert "dtype was 'float32', and is now 'bfloat16'" in refusal("--dtype=bf16")
    tiny("llama", initializer_range=0.1).save_pretrained(model)
    shutil.copy(folder / "config.json", model)
    assert "weights was" in refusal()
    shutil.copytree(folder, model, dirs_exist_ok=True)
    (tmp_path / "mine.py").write_text(POLICY.replace("-tokens", "tokens"))
    assert "--again mine.py:Oldest" in refusal()
    assert "1 of 1 runs" in run(*flags, "--again", "mine.py:Oldest", model=model)[2]
    assert saved()["rows"][-1]["loss"] != first["rows"][1]["loss"]
    assert "4 of 4 runs" in run(*flags, "--tokens=47", "--again", model=model)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy snapvk", "did you mean 'snapkv'"),
        ("--policy missing:Policy", "ModuleNotFoundError"),
        ("--policy mine.py:Nothing", "mine.py:Nothing"),
        ("--policy math:pi", "expected a Policy, or a function"),
        ("--policy builtins:max", "--policy builtins:max with --budget 25%"),
        ("--budget 0.5", "such as 512 or 50%"),
        ("--budget 100%", "below 100%"),
        ("--task paskey", "did you mean 'passkey'"),
        ("--task none.jsonl", "none.jsonl"),
        ("--task text", "text: line 1: expected an object"),
        ("--task long.jsonl", "long.jsonl: line 2: expected at most the model's 256 tokens"),
        ("--task long.jsonl --samples 3", "--samples applies only to the built-in tasks"),
        ("--task long.jsonl --html long.jsonl", "--html: expected a file of its own"),
        ("--chat", "--chat applies only to task files"),
        ("--weights int3", "invalid choice: 'int3'"),
        ("--weights int4 --budget 25%", "--budget applies to eviction, not to --weights"),
        ("--weights int4", "--scored-tokens: expected fewer than the model's 256, got 256"),
        ("--weights int4 --scored-tokens 40 --text text", "lower --scored-tokens or --samples"),
        ("--tokens 5", "--tokens: expected at least"),
        ("--json text --again", "text: expected the results of `flagops evaluate`"),
        ("--json newer.json", "expected a format version up to 2"),
        ("--json cut.json", "cut.json: not valid JSON: Expecting ',' delimiter: line 1"),
        ("--json nowhere/x.json", "does not exist"),
        ("--again snapvk", "did you mean 'snapkv'"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(run, tmp_path, flags, message):
    lines = ({"context": words([1] * n), "question": "w1", "answer": "w2"} for n in (5, 250))
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "cut.json").write_text('{"format": "flagops evaluate"')
    (tmp_path / "newer.json").write_text('{"format": "flagops evaluate", "version": 3}')
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    status, _, err = run(*flags.split())
    assert status == 2 and message in err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_weights_are_compared_with_stock_and_a_wider_run_goes_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr("flagops.evaluate.quantising._STEP", 16)
    flags = "--text=text", "--samples=2", "--scored-tokens=40", "--weights", "int4"
    assert run(*flags)[0] == 0
    status, out, err = run(*flags, "int8")
    assert status == 0 and "has 8 of the runs already" in err
    found = {(x["task"], x["policy"]): x for x in saved()["summary"]}
    assert found.keys() == {(x, y) for x in ("prose", "code") for y in ("plain", "int8", "int4")}
    stock, rounded, ids = tiny("llama"), tiny("llama"), torch.tensor(TEXT[:82]).view(2, 41)
    flagops.hf.enable(rounded, weights="int4")
    with torch.no_grad():
        exact, moved = (
            x(ids[:, :-1]).logits.flatten(0, 1).log_softmax(1) for x in (stock, rounded)
        )
    kl = torch.nn.functional.kl_div(moved, exact, reduction="batchmean", log_target=True)
    plain, int8, int4 = (found["prose", name] for name in ("plain", "int8", "int4"))
    assert int4["kl"]["value"] == pytest.approx(kl.item(), rel=0.02)
    assert 0 == plain["kl"]["value"] < int8["kl"]["value"] < int4["kl"]["value"]
    for row, logits in ((plain, exact), (int4, moved)):
        loss = torch.nn.functional.nll_loss(logits, ids[:, 1:].flatten())
        assert row["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    linears = [x.weight for x in stock.modules() if isinstance(x, torch.nn.Linear)]
    assert plain["weight_bytes"] == sum(x.nbytes for x in linears)
    assert plain["weight_bytes"] / 3 > int8["weight_bytes"] > int4["weight_bytes"]
    assert all(
        f"{int4['kl']['value']:.4f}" in x for x in (out, (tmp_path / "evaluation.html").read_text())
    )


def test_a_policy_that_fails_is_named_and_costs_no_results(run, tmp_path):
    (tmp_path / "broken_policy.py").write_text(POLICY.replace(".float()", ".float() * 0 / 0"))
    status, _, err = run(*PERPLEXITY, "--policy=broken_policy:Oldest")
    assert status == 2 and "Oldest.scores: expected numbers, got NaN" in err
    assert [row["policy"] for row in saved()["rows"]] == ["full"]


@pytest.mark.parametrize("first", [(), ("--json=other.json", "--html=notes.html")])
def test_a_page_that_was_not_named_is_not_overwritten(run, tmp_path, first):
    flags, page = (
        (*PERPLEXITY, "--samples=1", "--policy=recent", "--budget=16"),
        tmp_path / "notes.html",
    )
    run(*flags, *first) if first else page.write_text("<p>Mine</p>")
    before = page.read_bytes()
    status, _, err = run(*flags, "--json=notes.json")
    assert status == 2 and "notes.html exists" in err and page.read_bytes() == before
    assert not (tmp_path / "notes.json").exists()
    assert run(*flags, "--json=notes.json", "--html=notes.html")[0] == 0
    (tmp_path / "notes.json").unlink()
    assert run(*flags, "--json=notes.json")[0] == 0  # the page is now its own


def test_no_input_is_overwritten(run, folder, tmp_path):
    for path in (tmp_path / "mine.py", folder / "config.json", folder / "model.safetensors"):
        before = path.read_bytes()
        status, _, err = run(*PERPLEXITY, "--policy=mine.py", f"--html={path}")
        assert status == 2 and "a file of its own" in err and path.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task context.jsonl", "context.jsonl: line 2: expected at most the model's 256"),
        ("--task question.jsonl", "question.jsonl: line 2: expected at most the model's 256"),
        ("--task passkey --tokens 1000000 --samples 1000", "at most the model's 256"),
        ("--task perplexity --text long --tokens 9 --samples 2 --scored-tokens 8", ""),
    ],
)
def test_little_of_a_long_text_is_tokenised(run, tmp_path, tokenised, flags, message):
    short, long = {"context": "w1", "question": "w2", "answer": "w3"}, "w1 w2 " * 1_000_000
    for key in ("context", "question"):
        (tmp_path / f"{key}.jsonl").write_text(
            f"{json.dumps(short)}\n{json.dumps(short | {key: long})}"
        )
    (tmp_path / "long").write_text(long)
    status, _, err = run(*flags.split(), "--policy=recent", "--budget=8")
    assert status == 2 * bool(message) and message in err
    assert sum(tokenised) < 100_000


def test_a_long_text_that_is_too_short_is_only_counted(run, tmp_path, tokenised):
    (tmp_path / "long").write_text("w1 w2 " * 50_000)
    status, _, err = run(*PERPLEXITY, "--text=long", "--samples=1000", "--tokens=60")
    assert status == 2 and "at least 101,000 tokens" in err and max(tokenised) < 100_000


def test_weights_that_the_checkpoint_lacks_are_refused(run, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    tiny("llama", num_hidden_layers=1).save_pretrained(model)
    shutil.copy(folder / "config.json", model)
    status, _, err = run(*PERPLEXITY, model=model)
    assert status == 2 and "lacks model.layers.1.input_layernorm.weight" in err
    assert not (tmp_path / "evaluation.json").exists()
