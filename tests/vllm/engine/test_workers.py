"""Engines in other processes, where the workers' log lines are the evidence."""

import json
import os
import re
import sys
import urllib.request
from pathlib import Path

import torch
from local_vllm import PATIENCE, free_port, running, wait_for
from transformers import LlamaConfig, LlamaForCausalLM

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
SAMPLER_OPS = ("apply_penalties", "apply_top_k_top_p")
LAYER_OPS = ("rms_norm", "fused_add_rms_norm", "silu_and_mul", "rotary_embedding")
GRAPH_OPS = (*LAYER_OPS, "linear")
TOKENS = 6

TENSOR_PARALLEL = f"""
import sys
import flagops
flagops.enable()
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], dtype="float32", max_model_len=128, tensor_parallel_size=2,
          num_gpu_blocks_override=16)
sampling = SamplingParams(max_tokens={TOKENS}, ignore_eos=True, **{SAMPLED})
print("tokens:", len(llm.generate("The river", sampling)[0].outputs[0].token_ids), flush=True)
llm.llm_engine.engine_core.shutdown(timeout={PATIENCE})
"""

COMPILED = f"""
import sys
import flagops
flagops.enable({GRAPH_OPS}, verify=True)
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], dtype="float32", max_model_len=64, max_num_batched_tokens=64,
          skip_tokenizer_init=True, distributed_executor_backend="uni",
          compilation_config=dict(mode=3), num_gpu_blocks_override=16)
sampling = SamplingParams(max_tokens={TOKENS}, ignore_eos=True, temperature=0)
for _ in range(2):
    before = flagops.status()
    answer = llm.generate(dict(prompt_token_ids=[5, 9, 2]), sampling, use_tqdm=False)[0]
    calls = [flagops.status()[name].calls - before[name].calls for name in {GRAPH_OPS}]
    print("tokens:", list(answer.outputs[0].token_ids), "calls:", calls, flush=True)
    flagops.disable()
"""


def patched_by_worker(log):
    lines = re.findall(r"flagops worker (\d+) patched: (.*)", log)
    return {worker: names.split(", ") for worker, names in lines}


def calls_by_worker(log):
    lines = re.findall(r"flagops worker (\d+) called: ([^;]*)", log)
    return {
        worker: {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", counts)}
        for worker, counts in lines
    }


def test_serve_answers_through_kernels_compiled_beforehand(smollm, tmp_path):
    port = free_port()
    log, cache = tmp_path / "log", tmp_path / "kernels"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        assert server.poll() is None
        return "Application startup complete" in log.read_text()

    def complete(**settings):
        body = {"prompt": ["The river", "A"], "max_tokens": TOKENS, "ignore_eos": True, **settings}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with direct.open(request, timeout=PATIENCE) as response:
            return json.load(response)

    command = [Path(sys.executable).with_name("vllm"), "serve"]
    command += [smollm, "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--max-model-len=128", "--num-gpu-blocks-override=16"]
    # By default the server kills its workers at once, which races with their last line.
    command += [f"--shutdown-timeout={PATIENCE}"]
    with running(command, log, FLAGOPS_ENABLE="1", FLAGOPS_CACHE_DIR=str(cache)) as server:
        wait_for(is_up)
        compiled = set(cache.glob("*.so"))
        for settings in (SAMPLED, SAMPLED | {"top_k": 40, "prompt": ["word " * 40, "It"]}):
            assert complete(**settings)["usage"]["completion_tokens"] == 2 * TOKENS
        for settings in ({"top_k": 5, "presence_penalty": 0.5, "min_p": 0.1}, {"temperature": 0}):
            assert complete(**settings, prompt="A")["usage"]["completion_tokens"] == TOKENS
        assert any("copy_blocks" in library.name for library in compiled)
        assert compiled and set(cache.glob("*.so")) == compiled
        server.terminate()
        server.wait(PATIENCE)

    text = log.read_text()
    ((worker, patched),) = patched_by_worker(text).items()
    assert f"(EngineCore pid={worker})" in text  # it has no process of its own
    assert "linear" in patched and text.count("linear shapes that stay with the original") == 1
    for name in (*SAMPLER_OPS, *LAYER_OPS):
        assert name in patched
        assert calls_by_worker(text)[worker][name] >= 2 * TOKENS
    assert "to the original" not in text and "warm-up failed" not in text


def test_enable_in_the_parent_reaches_both_tensor_parallel_workers(distilgpt2, tmp_path):
    log = tmp_path / "log"
    cores = "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = [sys.executable, "-c", TENSOR_PARALLEL, distilgpt2]
    with running(command, log, VLLM_CPU_OMP_THREADS_BIND=cores) as parent:
        assert parent.wait(PATIENCE) == 0

    text = log.read_text()
    assert f"tokens: {TOKENS}" in text
    patched, calls = patched_by_worker(text), calls_by_worker(text)
    assert text.count("recorded a decode step") == 2 and "runs eagerly" not in text
    assert len(patched) == 2 and calls.keys() == patched.keys()
    for worker in patched:
        assert [calls[worker][name] for name in SAMPLER_OPS] == [TOKENS, TOKENS]
    assert "to the original" not in text and "warm-up failed" not in text


def test_a_compiled_graph_calls_our_kernels_until_disable(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2)
    torch.manual_seed(0)
    model, tokens = LlamaForCausalLM(config), [5, 9, 2]
    model.save_pretrained(tmp_path / "model")
    for _ in range(TOKENS):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())

    log, command = tmp_path / "log", [sys.executable, "-c", COMPILED, tmp_path / "model"]
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(tmp_path)}
    with running(command, log, **variables) as process:
        assert process.wait(PATIENCE) == 0

    text = log.read_text()
    assert "saved AOT compiled function" in text
    for each_step in ((1, 4, 2, 2, 9), (0, 0, 0, 0, 0)):
        assert f"tokens: {tokens[3:]} calls: {[count * TOKENS for count in each_step]}" in text
    assert "to the original" not in text and "retired" not in text
    assert "warm-up failed" not in text
