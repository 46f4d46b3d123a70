"""Throughput of a real vLLM engine, with and without flagops, in interleaved rounds."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TOPICS = "rivers bread comets chess glass wolves maps rain".split()
PROMPTS = [f"Fact {i // 8 + 1} about {TOPICS[i % 8]} is that" for i in range(32)]
JOBS = {
    "greedy, batch 1": (1, {"temperature": 0}),
    "greedy, batch 32": (32, {"temperature": 0}),
    "sampled, batch 32": (32, {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}),
}
TOKENS = 32

_llm = None  # the engine of a child process


def _patches(options, patched):
    import flagops

    return flagops.enabled(options.include) if patched else nullcontext()


def model_folder(model):
    """vLLM's own download fails with some mirrors of the hub."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def _build(options, patched):
    global _llm
    from vllm import LLM

    folder = model_folder(options.model)
    with _patches(options, patched):
        _llm = LLM(
            folder,
            dtype=options.dtype,
            enforce_eager=not options.compiled,
            max_model_len=512,
            enable_prefix_caching=False,
            distributed_executor_backend="uni",
        )


def _generate(options, patched, job, tokens):
    from vllm import SamplingParams

    batch, settings = JOBS[job]
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, **settings)
    with _patches(options, patched):
        start = time.perf_counter()
        requests = _llm.generate(PROMPTS[:batch], sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
    return tokens * batch / seconds, [request.outputs[0] for request in requests]


def _describe():
    import torch

    import flagops
    from flagops.bench.results import describe_machine

    status = flagops.status()
    return {
        "machine": describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu")),
        "calls": {name: op.calls for name, op in status.items() if op.calls},
        "fallbacks": {name: op.fallbacks for name, op in status.items() if op.fallbacks},
    }


def start_engine(options, patched):
    """A child process that holds an engine."""
    os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    engine = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    engine.submit(_build, options, patched).result()
    for job in JOBS:
        engine.submit(_generate, options, patched, job, 4).result()
    return engine


def compare(options, stock_engine, our_engine):
    from flagops.bench.reports import text

    speeds = {(job, patched): [] for job in JOBS for patched in (False, True)}
    outputs = {}
    for round_ in range(options.rounds):
        for job in JOBS:
            for patched in (True, False) if round_ % 2 else (False, True):
                engine = our_engine if patched else stock_engine
                run = engine.submit(_generate, options, patched, job, TOKENS)
                speed, outputs[job, patched] = run.result()
                speeds[job, patched].append(speed)
        print(f"round {round_ + 1} of {options.rounds} done", flush=True)

    def ratios(job, stock_job):
        pairs = zip(speeds[job, True], speeds[stock_job, False], strict=True)
        return [ours / stock for ours, stock in pairs]

    def tokens(*key):
        return [output.token_ids for output in outputs[key]]

    rows = [("Work", "Stock tokens/s", "flagops tokens/s", "Ratio", "Range", "Same tokens")]
    for job in JOBS:
        stock, ours = (f"{statistics.median(speeds[job, p]):.1f}" for p in (False, True))
        each = ratios(job, job)
        ratio = f"{statistics.median(each):.2f}x", f"{min(each):.2f}-{max(each):.2f}"
        same = "yes" if tokens(job, True) == tokens(job, False) else "no"
        rows.append((job, stock, ours, *ratio, same if "greedy" in job else "-"))
    share = statistics.median(ratios("sampled, batch 32", "greedy, batch 32"))
    facts = our_engine.submit(_describe).result()
    mode = "compiled" if options.compiled else "eager"
    print(f"\n{PROMPTS[0]}{outputs['sampled, batch 32', True][0].text}\n")
    print(f"{facts['machine']['device']}, {options.dtype}, {mode}", text.aligned(rows), sep="\n")
    print(f"Sampled with flagops runs at {share:.2f} of stock greedy.")
    print(f"Kernel calls: {facts['calls']}\nFallbacks: {facts['fallbacks'] or 'none'}")
    if options.json:
        settings = {key: getattr(options, key) for key in ("model", "dtype", "rounds", "include")}
        record = {"version": 1, "mode": mode, **settings, **facts}
        record |= {"table": rows, "sampled_over_greedy": share}
        options.json.write_text(json.dumps(record, indent=1) + "\n")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--compiled", action="store_true", help="use torch.compile, as vLLM would")
    parser.add_argument("--include", help="ops or families to patch (default: those that are on)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds: expected 1 or more, got {options.rounds}")
    if not importlib.util.find_spec("vllm"):
        parser.error("vLLM is not installed; `make vllm-demo` sets it up")
    return options


def main():
    options = parse()
    with start_engine(options, patched=True) as ours:
        # An eager engine follows enable() and disable(); a compiled one keeps its graph.
        with start_engine(options, patched=False) if options.compiled else ours as stock:
            compare(options, stock, ours)


if __name__ == "__main__":
    main()
