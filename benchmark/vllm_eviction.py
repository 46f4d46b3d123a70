"""Eviction and context shift inside vLLM: throughput, cost, a passkey, and a long shift.

Run it in either of vLLM's environments; the official wheel needs FLAGOPS_TRITON=1.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from flagops.bench.engine.process import LOCAL_ONLY
from flagops.bench.peers.vllm_engine import model_folder

# The Python Language Reference, (c) Python Software Foundation.
TEXT = "\n\n".join(topics[name] for name in ("specialnames", "compound", "types"))
BATCH, POOL, SHIFTED, WINDOW = 16, 2688, 20_000, 1024


def apart():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def engine(model, eviction, dtype="float32", **settings):
    """`eviction` is JSON. Only it is enabled, so that the ops' gains are not counted as its own."""
    import flagops

    # The official wheel's own attention is written for a GPU, so both sides get ours.
    ops = "paged_attention,reshape_and_cache_flash" if os.environ.get("FLAGOPS_TRITON") else []
    flagops.enable(ops, eviction=json.loads(eviction))
    from vllm import LLM

    settings = {"max_num_seqs": BATCH, "block_size": 32, "enable_prefix_caching": False} | settings
    llm = LLM(
        model, dtype=dtype, enforce_eager=True, distributed_executor_backend="uni", **settings
    )
    return llm, llm.get_tokenizer().encode(TEXT), llm.llm_engine.engine_core.engine_core


def steps(llm, prompts, new, **sampling):
    """Yields each step's results."""
    from vllm import SamplingParams

    for number, ids in enumerate(prompts):
        params = SamplingParams(max_tokens=new, ignore_eos=True, temperature=0, **sampling)
        llm.llm_engine.add_request(str(number), {"prompt_token_ids": ids}, params)
    while llm.llm_engine.has_unfinished_requests():
        yield llm.llm_engine.step()


def passages(text, length):
    return [text[i * length :][:length] for i in range(BATCH)]


def _crowded(model, eviction, new):
    """Tokens a second, and the fewest requests that ran at once while none had finished."""
    llm, text, core = engine(
        model, eviction, max_model_len=512, num_gpu_blocks_override=POOL // 32 + 1
    )
    start, scheduler = time.perf_counter(), core.scheduler
    running = [
        len(scheduler.running)
        for _ in steps(llm, passages(text, 64), new)
        if len(scheduler.requests) == BATCH
    ]
    return BATCH * new / (time.perf_counter() - start), min(running[1:])


def throughput(options):
    with apart() as stock, apart() as ours:
        sides = [(stock, "null"), (ours, '{"budget": 128}')]
        for process, eviction in sides:
            process.submit(_crowded, options.model, eviction, 100).result()
        rounds = [
            [
                process.submit(_crowded, options.model, eviction, 448).result()
                for process, eviction in sides
            ]
            for _ in range(options.rounds)
        ]
    return {
        "tokens/s of stock, then evicting": [[round(x[0], 1) for x in pair] for pair in rounds],
        "ratio": round(statistics.median(b[0] / a[0] for a, b in rounds), 2),
        "fewest running at once": [fewest for _, fewest in rounds[0]],
    }


def _share(model, dtype, eviction):
    llm, text, core = engine(model, eviction, dtype, max_model_len=1024)
    worker, spent = core.model_executor.driver_worker.model_runner.flagops_eviction, [0.0]

    def timed(method):
        def call(*arguments):
            start, result = time.perf_counter(), method(*arguments)
            spent[0] += time.perf_counter() - start
            return result

        return call

    worker.prepare, worker._record = timed(worker.prepare), timed(worker._record)
    marks = [
        (time.perf_counter(), spent[0])
        for results in steps(llm, passages(text, 680), 150)
        if len(results) == BATCH
    ]
    (start, before), (end, after) = marks[-129], marks[-1]  # whole strides of every request
    return {
        "percent": round(100 * (after - before) / (end - start), 1),
        "ms a step": round((end - start) / 0.128),
    }


def share(options):
    figures = {}
    for dtype, changes in [
        ("float32", {}),
        ("bfloat16", {}),
        ("bfloat16", {"stride": 64}),
        ("bfloat16", {"policy": "rkv"}),
    ]:
        with apart() as process:
            eviction = json.dumps({"budget": 672} | changes)
            figures[f"{dtype} {eviction}"] = process.submit(
                _share, options.model, dtype, eviction
            ).result()
    return figures


def passkey(options):
    from transformers import AutoTokenizer

    make = runpy.run_path(Path(__file__).parents[1] / "examples/passkey.py")["make_prompt"]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct, address = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        f"http://127.0.0.1:{port}",
    )

    def finds(depth, key, policy):
        body = {"prompt": make(tokenizer, 4000, depth, key), "max_tokens": 10, "temperature": 0}
        body = json.dumps(body | {"vllm_xargs": {"flagops_policy": policy}}).encode()
        request = urllib.request.Request(
            f"{address}/v1/completions", body, {"Content-Type": "application/json"}
        )
        with direct.open(request) as response:
            return key in json.load(response)["choices"][0]["text"]

    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--enforce-eager"]
    command += [f"--model={options.model}", "--host=127.0.0.1", f"--port={port}"]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        print("eviction: {budget: 672}", file=config, flush=True)
        server = subprocess.Popen(command, env=os.environ | {"FLAGOPS_ENABLE": config.name})
        try:
            while server.poll() is None:
                with suppress(OSError), direct.open(f"{address}/health"):
                    break
                time.sleep(1)
            keys = {depth / 10: str(10_007 + 4_321 * depth) for depth in (1, 3, 5, 7, 9)}
            return {
                f"found of 5 by {policy}": sum(finds(*hidden, policy) for hidden in keys.items())
                for policy in ("adaptive-rkv", "recent")
            }
        finally:
            server.terminate()
            server.wait()


def _shifted(model, dtype):
    eviction = json.dumps({"policy": "shift", "budget": WINDOW})
    llm, text, core = engine(model, eviction, dtype, num_gpu_blocks_override=64)
    pool, ids, blocks, resident = core.scheduler.kv_cache_manager.block_pool, text[:SHIFTED], [], []
    assert len(ids) == SHIFTED
    for results in steps(llm, [ids], 1, prompt_logprobs=0, detokenize=False):
        blocks.append(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
        resident.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        scored = results and results[0].prompt_logprobs
    losses = [-step[token].logprob for step, token in zip(scored[1:], ids[1:], strict=True)]
    quarter = len(blocks) // 4
    return {
        "perplexity": round(math.exp(statistics.fmean(losses)), 3),
        "perplexity of the last 5,000": round(math.exp(statistics.fmean(losses[-5000:])), 3),
        "most blocks, in the first quarter and in all": [max(blocks[:quarter]), max(blocks)],
        "peak MiB, likewise": [resident[quarter], resident[-1]],
    }


def shift(options):
    figures = {}
    for dtype in ("bfloat16", "float32"):
        with apart() as process:
            figures[dtype] = process.submit(_shifted, options.model, dtype).result()
    return figures


def main():
    parts = {part.__name__: part for part in (throughput, share, passkey, shift)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(LOCAL_ONLY, VLLM_CPU_KVCACHE_SPACE="1", VLLM_LOGGING_LEVEL="ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    options.model = model_folder(options.model)
    for name in options.parts:
        print(name, json.dumps(parts[name](options), indent=1), flush=True)


if __name__ == "__main__":
    main()
