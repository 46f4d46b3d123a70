"""The platform: when it is chosen, what it refuses, and a server on it."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from unittest import mock

from local_vllm import free_port
from tiny_engines import Engine

from flagops_triton import vllm_platform

PATIENCE = 900  # seconds
TOKENS, LAYERS = 24, 30
PROMPTS = ["The capital of France is", "Bread is made from flour, water and"]


def test_it_is_offered_only_on_request_and_to_the_gpu_wheel(monkeypatch):
    importlib.import_module("vllm")  # which is who asks
    assert vllm_platform.find()
    with monkeypatch.context() as patch:
        patch.setenv("FLAGOPS_TRITON", "0")
        assert vllm_platform.find() is None
        patch.delenv("FLAGOPS_TRITON")
        assert vllm_platform.find()  # FLAGOPS_ENABLE implies it, on a host without a GPU
        patch.delenv("FLAGOPS_ENABLE")
        assert vllm_platform.find() is None
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.32.0+cpu")
    assert vllm_platform.find() is None


def test_this_release_has_moved_no_hook():
    from flagops.doctor import serving
    from flagops.doctor.findings import isolated

    findings = list(isolated("vLLM", lambda: serving.plugin_in_vllm(False), ""))
    assert {finding.level for finding in findings} == {"ok"}, findings


def test_moved_hooks_are_named_and_a_model_that_needs_none_of_them_runs(forked, caplog):
    @forked
    def _():
        from vllm.model_executor.layers.fused_moe.oracle import unquantized
        from vllm.platforms.cpu import CpuPlatform

        del unquantized._get_priority_backends
        engine = Engine("qwen3")
        replies, calls = engine.generate()
        assert engine.error(replies) < 1e-4 and calls["linear"] and calls["paged_attention"]
        assert "unquantized:_get_priority_backends" in caplog.text

        for base in CpuPlatform.__mro__:
            with suppress(AttributeError, TypeError):
                del base.register_triton_kernel_overrides
        importlib.reload(sys.modules["flagops.vllm.cpu.platform"])
        assert "CpuPlatform.register_triton_kernel_overrides" in caplog.text


def test_a_lone_worker_stays_in_a_forked_engine_unless_the_user_chooses(forked, smollm):
    @forked
    def _():
        import torch
        from vllm import EngineArgs
        from vllm.utils import cpu_resource_utils, torch_utils

        from flagops.vllm.cpu import processes

        method = "VLLM_WORKER_MULTIPROC_METHOD"
        usual = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", method: "fork", "OMP_NUM_THREADS": ""}
        for variables, arguments, wanted in (
            ({"VLLM_CPU_OMP_THREADS_BIND": "0"}, {}, ("mp", "spawn")),
            ({}, {"distributed_executor_backend": "mp"}, ("mp", "spawn")),
            ({}, {"data_parallel_size": 2}, ("mp", "spawn")),
            ({method: "spawn"}, {}, ("uni", "spawn")),
            ({}, {}, ("uni", "fork")),
        ):
            with mock.patch.dict(os.environ, usual | variables):
                config = EngineArgs(smollm, **arguments).create_engine_config()
                executor = config.parallel_config.distributed_executor_backend
                assert (executor, os.environ[method]) == wanted, (variables, arguments)

        # Two NUMA nodes of 16 cores, each of two threads.
        cpus = [cpu_resource_utils.LogicalCPUInfo(i, i // 2, i // 32) for i in range(64)]
        cpu_resource_utils.get_allowed_cpu_list = lambda: cpus
        os.sched_setaffinity = mock.Mock()
        for quota, chosen, threads in ((64, "", 15), (4, "", 4), (64, "4", 4)):
            torch_utils.available_cpu_count = mock.Mock(return_value=quota)
            with mock.patch.dict(os.environ, usual | {"OMP_NUM_THREADS": chosen}):
                processes.take_cores(mock.Mock(vllm_config=config), lambda: None)
            assert torch.get_num_threads() == threads
        os.sched_setaffinity.assert_called_with(0, list(range(32)))


def mapped_by(processes):
    return {region.path for process in processes for region in process.memory_maps()}


def greedy_tokens(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    for prompt in PROMPTS:
        ids = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
        made = model.generate(**ids, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        yield made[0, -TOKENS:].tolist()


def test_make_serve_gives_transformers_tokens_without_a_library_of_vllms(smollm, tmp_path):
    import psutil

    port = free_port()
    # By default the server kills its workers at once, which races with their last line.
    more = f"--dtype=float32 --max-model-len=128 --max-num-seqs=8 --shutdown-timeout={PATIENCE}"
    more += " --num-gpu-blocks-override=64"  # the default size is worked out, but not zeroed
    make = ["make", "--dry-run", "--assume-old=.venv-official/.ready", "--no-print-directory"]
    make += ["serve", f"MODEL={smollm}", f"PORT={port}", f"ARGS={more}"]
    line = subprocess.check_output(make, cwd=Path(__file__).parents[3], text=True)
    line = line.replace(".venv-official/bin", str(Path(sys.executable).parent))
    command = ["sh", "-c", f"exec env {line}"]
    body = {"prompt": PROMPTS, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log, variables = tmp_path / "log", os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    for name in ("VLLM_CPU_KVCACHE_SPACE", "FLAGOPS_ENABLE", "FLAGOPS_TRITON"):
        del variables[name]
    with log.open("w") as out:
        server = subprocess.Popen(
            command, env=variables, stdout=out, stderr=out, start_new_session=True
        )
    try:
        wanted, deadline = list(greedy_tokens(smollm)), time.monotonic() + PATIENCE
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        assert [x.name()[:12] for x in family if "VLLM::" in x.name()] == ["VLLM::Engine"]
        kernels = {path for path in mapped_by(family) if "_kernel-" in path}
        with direct.open(request, timeout=PATIENCE) as response:
            assert [choice["token_ids"] for choice in json.load(response)["choices"]] == wanted
        mapped = mapped_by(family)
        assert {path for path in mapped if "_kernel-" in path} == kernels  # none came late
        assert any("paged_attention" in path for path in mapped)
        assert not [path for path in mapped if "/site-packages/vllm/" in path]
        server.terminate()
        server.wait(PATIENCE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text())  # shown on failure

    text = log.read_text()
    assert "Traceback" not in text.partition("startup complete")[0] and " is off: " not in text
    assert "to the original" not in text and "warm-up failed" not in text
    (called,) = re.findall(r"flagops worker \d+ called: ([^;]*)", text)
    calls = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", called)}
    for name in (
        *("rms_norm", "fused_add_rms_norm", "rotary_embedding", "silu_and_mul"),
        *("reshape_and_cache_flash", "paged_attention"),
    ):
        assert calls[name] >= LAYERS * TOKENS
