"""`bench --model` over engines that only pretend. tests/vllm/engine runs real ones."""

import json
import math
import random
from contextlib import contextmanager

import pytest
import torch

from flagops import cli
from flagops.bench import results
from flagops.bench.engine import findings, process, prompts, suite
from flagops.errors import FileFormatError, UnsupportedError

HOSTILE = "<script>alert(1)</script>|*x*"


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command. Each setting takes its given seconds, with 3% of noise."""

    def run(seconds, *arguments, has_bfloat16=True, quick=True):
        draw, log = random.Random(0), []

        @contextmanager
        def started(name, *_):
            def call(method, *given):
                log.append((name, method, given))
                if isinstance(taken := seconds[name], Exception):
                    raise taken
                if isinstance(taken, dict):  # by batch
                    taken = taken[given[0]] if method == "time" else 1
                whole = taken * draw.gauss(1, 0.03)
                return {
                    "start": {
                        "machine": {"device": "cpu"},
                        "dtype": "float32" if "float32" in name else "bfloat16",
                        "mode": "eager" if "stock" in name else "recorded",
                        "room": 99,
                    },
                    "replayed": None if "stock" in name else 0.98,
                    "time": (whole, whole / 4, whole / 40),
                    "replies": [[1, 2], [3, 4 + (name != "stock")]],
                    "likeliest": [{1: math.log(0.5 if name == "stock" else 0.25)}],
                    "profile": {
                        "seconds": 0.05,
                        "ops": {"aten::mm": 0.04},
                        "calls": {},
                        "fallbacks": {},
                    },
                }[method]

            yield call

        monkeypatch.setattr(process, "started", started)
        monkeypatch.setattr(suite, "_PAUSE", 0)
        monkeypatch.setattr(process, "has_bfloat16", lambda: has_bfloat16)
        assert cli.main(["bench", *["--quick"] * quick, *map(str, arguments)]) == 0
        return capsys.readouterr().out, log

    return run


@pytest.mark.parametrize(
    ("ours", "opening"),
    [
        (0.5, "Use FLAGOPS_ENABLE=1: it ran at "),
        (1, "No setting is clearly"),
        (1.5, "Keep stock"),
    ],
)
def test_the_report_opens_with_what_to_do(bench, ours, opening):
    out, _ = bench({"stock": 1, "flagops": ours}, "--model", "m")
    assert out.startswith(opening) and "It changes 1 of 2 replies" in out.splitlines()[0]
    assert float(out.split("ran at ")[1][:4]) == pytest.approx(1 / ours, rel=0.04)


def test_engines_take_turns_with_the_users_settings(bench, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("One\nTwo\n")
    seconds = {"stock": 1, "flagops": 0.8, "flagops -q x": 0.4}
    arguments = "--model m --batch 2 --top-k 5 --dtype fp32 --prompts".split()
    out, log = bench(seconds, *arguments, file, "--also=-q x", "--", "--enforce-eager")
    assert out.startswith("Use FLAGOPS_ENABLE=1 with -q x:")
    started = {name: given for name, method, given in log if method == "start"}
    assert started["stock"] == ("m", ["--dtype=float32", "--enforce-eager"], None, ["One", "Two"])
    assert started["flagops -q x"][1][-2:] == ["-q", "x"]
    timed = [name for name, method, given in log if given == (2, 16, {"top_k": 5})]
    assert timed[:6] == [*seconds, *reversed(seconds)] and len(timed) == 15


def test_stock_counts_in_its_faster_dtype_on_each_batch(bench, tmp_path):
    seconds = {"stock": {1: 1, 8: 8}, "stock in float32": {1: 1.5, 8: 3}, "flagops": {1: 1, 8: 1}}
    arguments = "--model m --batch 1 --batch 8 --temperature 0 --json".split()
    out, log = bench(seconds, *arguments, tmp_path / "out", has_bfloat16=False)
    report = results.load(tmp_path / "out")
    assert [x.speedup for x in report.results] == pytest.approx([1, 3], rel=0.1)
    assert list(report.engine["stock_dtypes"].values()) == ["bfloat16", "float32"]
    assert "It ran in bfloat16, and stock in bfloat16 or float32" in out
    slow = "stock", "time", (8, 16, {"temperature": 0})
    assert log.count(slow) == 1
    seconds["stock"][8], log[:] = 20, []
    assert slow not in bench(seconds, *arguments[:-1], has_bfloat16=False)[1]


def test_float32_yields_to_the_users_dtype_and_may_fail(bench):
    seconds = {"stock": 1, "flagops": 0.5}
    for dtype in (["--dtype=bf16"], ["--", "--dtype", "half"]):
        assert "float32" not in bench(seconds, "--model=m", *dtype, has_bfloat16=False)[0]
    seconds["stock in float32"] = UnsupportedError("no")
    for more in ([], ["--one-at-a-time"]):
        out, _ = bench(seconds, "--model=m", *more, has_bfloat16=False)
        assert "'stock in float32' did not start" in out


@pytest.mark.parametrize(
    ("quick", "passed", "is_eager"), [(True, [], True), (False, [], False), (True, ["-O3"], False)]
)
def test_only_a_quick_run_leaves_stock_uncompiled_and_says_so(bench, quick, passed, is_eager):
    out, log = bench({"stock": 1, "flagops": 0.5}, "--model=m", "--", *passed, quick=quick)
    assert all((given[1] != passed) == is_eager for _, method, given in log if method == "start")
    assert ("stock ran eagerly" in out) == is_eager
    assert "flagops: bfloat16, recorded, 98% of decode steps replayed" in out


def test_a_quick_run_that_is_late_stops_after_three_rounds(bench, monkeypatch):
    monkeypatch.setattr("flagops.cli.bench._QUICK_SECONDS", 0)
    assert "3 rounds" in bench({"stock": 1, "flagops": 0.5}, "--model=m")[0]
    assert "4 rounds" in bench({"stock": 1, "flagops": 0.5}, "--model=m", "--rounds=4")[0]


def test_reports_keep_names_as_text_and_compare_reads_them(bench, tmp_path):
    files = {kind: tmp_path / kind for kind in ("json", "html", "markdown")}
    bench(
        {"stock": 1, "flagops": 0.5}, "--model", HOSTILE, *(f"--{k}={v}" for k, v in files.items())
    )
    for kind in ("html", "markdown"):
        assert "<script>" not in files[kind].read_text() and "&lt;script" in files[kind].read_text()
    report = results.load(files["json"])
    assert report.engine["model"] == HOSTILE and len(report.results) == 4
    assert all(result.speedup == pytest.approx(2, rel=0.1) for result in report.results)
    assert cli.main(["compare", str(files["json"]), str(files["json"])]) == 0


def test_equal_engines_are_rarely_told_apart():
    draw = random.Random(0)

    def engine():
        runs = [findings.Latency(draw.lognormvariate(0, 0.2), 0, 0) for _ in range(5)]
        return findings.Setting("", "", None, [], runs={"work": runs})

    assert sum(not findings.gain(engine(), engine(), ["work"]).is_noise for _ in range(1000)) < 20


def test_the_divergence_is_torchs_when_all_tokens_are_listed():
    p, q = torch.randn(2, 5, 9, dtype=torch.float64).log_softmax(2)
    listed = ([dict(enumerate(row)) for row in side.tolist()] for side in (p, q))
    wanted = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert findings.divergence(*listed) == pytest.approx(wanted.item())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Ünï\r\n\r\n{x} y\u2028z"),
        ("a.jsonl", '"Ünï"\n\n{"id": 1, "Prompt": "{x} y\u2028z"}\n'),
        ("a.json", '[\n "Ünï",\n {"prompt": "{x} y\u2028z"}\n]'),
        ("a.txt", '{"text": "Ünï"}\r\n{"prompt": "{x} y\u2028z"}'),
    ],
)
def test_prompt_files(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert prompts.read(tmp_path / name) == ["Ünï", "{x} y\u2028z"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{oops", "line 3: not valid JSON"),
        ("```", "line 3: not valid JSON: Expecting value, at '```'"),
        (json.dumps({"messages": []}), "line 3: expected the key 'prompt' or 'text', got messages"),
        ('{"prompt": 7}', "line 3: prompt: expected text"),
        ("[" * 99, "line 3: expected at most 32 levels"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (file := tmp_path / "a.jsonl").write_text(f'"fine"\n\n{line}\n')
    with pytest.raises(FileFormatError, match=words):
        prompts.read(file)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--model m", "needs vLLM in this environment"),
        ("--model m --rounds 2", "--rounds: expected a whole number of at least 3"),
        ("--model m --config missing.yaml", "missing.yaml"),
        ("--batch 4", "--batch needs --model"),
    ],
)
def test_bad_input_is_one_line(arguments, words, capsys):
    assert cli.main(["bench", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
