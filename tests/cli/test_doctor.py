"""`flagops doctor` on sound and broken set-ups."""

import json
import os
import platform
import sys

import pytest
import torch

from flagops import ops
from flagops.bench.engine import process
from flagops.cli import main
from flagops.doctor import warm
from flagops.doctor.model import Model
from flagops.lowering import build
from flagops.runtime import driver, runner
from flagops.runtime.cpu import program
from flagops.vllm import installed

pytestmark = [
    pytest.mark.usefixtures("pristine"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture
def doctor(capsys, monkeypatch):
    """Runs it as a new process with these variables would."""
    memos = (build._command, build.toolchain_digest, build.cache_directory)

    def run(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            for memo in memos:
                patch.setattr(build, memo.__name__, memo.__wrapped__)
            directory = build.cache_directory()
            patch.setattr(build, "cache_directory", lambda: directory)
            patch.setattr(driver, "library", driver.library.__wrapped__)
            status = main(["doctor", *arguments])
        captured = capsys.readouterr()
        return status, " ".join((captured.out + captured.err).split())

    return run


@pytest.fixture
def vllm(install, tmp_path):
    """Installs the mock, with a platform and some more code."""

    def put(code="", device="cpu", **changes):
        install("0.36", **changes)
        with (tmp_path / "vllm/platforms.py").open("a") as file:
            file.write(f"current_platform.device_type = {device!r}\n{code}\n")

    return put


def test_no_vllm_and_no_gpu_are_not_broken(doctor):
    status, text = doctor()
    assert status == 0 and "BROKEN" not in text and "not installed" in text
    assert f"torch {torch.__version__}" in text and str(build.cache_directory()) in text
    if "FLAGOPS_CFLAGS" not in os.environ and platform.machine() == "x86_64":
        with open("/proc/cpuinfo") as info:
            assert ("vdpbf16ps" in text) == ("avx512_bf16" in info.read().split())


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PATH": "/nowhere", "CC": ""}, "was not found Cure: install gcc"),
        ({"CC": "false"}, "Cure: correct or unset CC=false"),
        ({"CC": "'cc"}, "cannot read CC="),
        ({"FLAGOPS_CFLAGS": "-march=abacus"}, "FLAGOPS_CFLAGS=-march=abacus"),
        ({"FLAGOPS_CACHE_DIR": "/dev/null/x", "CC": "false"}, "/dev/null/x cannot be written"),
        ({"FLAGOPS_ENABLE": "smapling"}, "stops vLLM at start: unknown op or family 'smapling'"),
        ({"FLAGOPS_ENABLE": "/nowhere/a.yaml"}, "BROKEN enable FLAGOPS_ENABLE=/nowhere/a.yaml"),
        ({"FLAGOPS_ENABLE": "1", "VLLM_PLUGINS": "other"}, "Cure: add flagops to VLLM_PLUGINS"),
        ({"FLAGOPS_TRITON": "chekced"}, "Cure: correct or unset FLAGOPS_TRITON"),
    ],
)
def test_each_fault_comes_with_its_cure(doctor, variables, words):
    status, text = doctor("--warm", **variables)
    assert status == 1 and words in text and "not tried" in text
    assert text.count("Cure:") >= text.count("BROKEN") > 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"code": "raise OSError('libcuda.so.1')"}, "fails to import: OSError('libcuda.so.1')"),
        ({"code": "import os; os.write(2, b'bad'); os.kill(os.getpid(), 9)"}, "died: Killed. bad"),
        ({"device": ""}, "finds no device"),
    ],
)
def test_a_broken_vllm(doctor, vllm, changes, words):
    vllm(**changes)
    status, text = doctor()
    assert status == 1 and words in text and "vllm" not in sys.modules


def test_targets_are_patched_or_skipped_with_a_reason(doctor, vllm):
    vllm(top_k_parameters="logits, quota")
    status, text = doctor("--verbose", FLAGOPS_ENABLE="apply_penalties,apply_top_k_top_p")
    assert status == 0
    assert "patched apply_penalties: vllm.model_executor.layers.utils:apply_penalties" in text
    moved = "apply_top_k_top_p at vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p"
    assert f"note moved {moved} is off: unknown signature (logits, quota) Cure:" in text
    assert "note moved eviction is off: not in this release: vllm.engine.arg_utils:" in text


@pytest.mark.parametrize("arguments", [["--dtype=float32"], ["--warm", "--", "--enforce-eager"]])
def test_options_that_would_do_nothing_are_refused(doctor, arguments):
    status, text = doctor(*arguments)
    assert status == 2 and "expected" in text


def test_what_follows_the_dashes_reaches_vllm(monkeypatch):
    started = []

    def for_model(*given):
        started.append(given)
        return "ok", "warm", "built", ""

    monkeypatch.setattr("flagops.doctor.examine", lambda verbose: [])
    monkeypatch.setattr(warm, "for_model", for_model)
    assert main(["doctor", "--warm", "--model", "m", "--", "--dtype", "bfloat16"]) == 0
    assert started == [("m", ["--dtype", "bfloat16"])]


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_a_model_after_the_dashes_is_refused(command, capsys):
    assert main([command, "--", "--model", "m"]) == 2
    assert "--model" in capsys.readouterr().err


def test_warming_covers_the_sampler_and_products(monkeypatch):
    needed = set()
    monkeypatch.setattr(program, "_kernels", {})
    monkeypatch.setattr(program, "_started", set())
    monkeypatch.setattr(program, "_kernel", needed.add)  # building them all takes too long
    list(warm.common([torch.bfloat16]))
    warmed = set(needed)
    out, x, weight = (torch.ones(n, 960, dtype=torch.bfloat16) for n in (7, 7, 960))
    with runner.preparing():
        ops.apply_top_k_top_p(torch.ones(5, 32000), p=torch.ones(5))
        ops.linear(out, x, weight, None)
    assert needed == warmed


@pytest.mark.parametrize("failure", ["", "ValueError: no such model"])
def test_warming_a_model_starts_an_engine_with_its_arguments(monkeypatch, tmp_path, failure):
    (worker := tmp_path / "worker.py").write_text(
        "import os, pathlib\n"
        "def start_once(*given):\n"
        f"    seen = pathlib.Path({str(tmp_path / 'seen')!r})\n"
        "    seen.write_text(f\"{given} {os.environ['FLAGOPS_ENABLE']}\")\n"
        f"    if {bool(failure)}: raise ValueError('no such model')\n"
    )
    monkeypatch.setattr(process, "WORKER", worker)
    monkeypatch.setattr(installed, "is_installed", lambda: True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    finding = warm.for_model("m", ["--dtype", "float32"])
    assert (tmp_path / "seen").read_text() == "('m', ['--dtype', 'float32']) 1"
    assert finding.level == ("BROKEN" if failure else "ok") and failure in finding.text
    assert len(list(tmp_path.glob("*.log"))) == bool(failure)


MIXTURE = {"model_type": "qwen3_moe", "num_experts": 8, "num_hidden_layers": 2}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def quantised(config, **format_):
    return config | {"quantization_config": format_}


def compressed(config, ignore=(), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return quantised(config, quant_method="compressed-tensors", config_groups=groups, ignore=ignore)


@pytest.fixture
def said(tmp_path):
    """Of a config, with no vLLM."""

    def examine(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return " ".join(" ".join(x[:3]) for x in Model(str(tmp_path), []).examine(False))

    return examine


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (quantised({"model_type": "llama"}, quantization={"quant_algo": "MXFP8"}), "MXFP8"),
        (compressed(MIXTURE, type="float", num_bits=8, group_size=32), "MXFP8"),
        (quantised({"model_type": "a", "text_config": MIXTURE}, quant_method="mxfp8"), "MXFP8"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention"),
        (quantised(MIXTURE, **FP8, weight_block_size=[128, 128]), ""),
        (quantised({"model_type": "gpt_oss"}, quant_method="mxfp4"), ""),
        (compressed(MIXTURE, type="float", num_bits=4, group_size=16), ""),
        (quantised(MIXTURE, quant_method="awq"), ""),
    ],
)
def test_what_cannot_start_on_a_cpu_is_named(said, config, reason):
    text = said(config)
    assert ("BROKEN start it will not start" in text) == bool(reason) and reason in text


def test_a_models_layers_are_sorted_by_who_runs_them(said):
    text = said({"model_type": "gemma3", "text_config": {"num_attention_heads": 8}})
    assert "Gemma 3 (gemma3_text), the text model of 'gemma3', is tested in the official" in text
    assert "ours linear layers, attention ok vLLM's all but its text model" in text
    assert "flagops.hf serves its text model" in text
    text = said({"model_type": "deepseek_v3", "kv_lora_rank": 512})
    assert "vLLM's latent attention" in text and "flagops.hf refuses it" in text
    text = said({"model_type": "novel", "layer_types": ["spiral", "full_attention"]})
    assert "'novel' is untested" in text and "vLLM's 'spiral'" in text


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('{"model_type": "llama"}', 0),
        ('{"model_type": "deepseek_v32", "index_topk": 8}', 1),
        ('{"model_type": 3}', 2),
        ("{}", 2),
        ("[]", 2),
        ("{", 2),
    ],
)
def test_the_status_for_a_config_file(doctor, tmp_path, text, wanted):
    (file := tmp_path / "mine.json").write_text(text)
    status, printed = doctor("--model", str(file))
    assert status == wanted and ("mine.json" in printed) == (wanted == 2)
