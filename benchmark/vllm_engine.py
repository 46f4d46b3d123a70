"""Throughput of one real vLLM engine, with and without flagops, in interleaved rounds."""

import argparse
import importlib.util
import json
import os
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TOPICS = "rivers bread comets chess glass wolves maps rain".split()
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds: expected 1 or more, got {options.rounds}")
    if not importlib.util.find_spec("vllm"):
        parser.error("vLLM is not installed; `make vllm-demo` sets it up")
    os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

    import torch
    from huggingface_hub import snapshot_download
    from vllm import LLM, SamplingParams

    import flagops
    from flagops.bench import text
    from flagops.bench.results import describe_machine

    folder = options.model
    if not Path(folder).is_dir():  # vLLM's own download fails with some mirrors of the hub
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    llm = LLM(
        folder,
        dtype=options.dtype,
        enforce_eager=True,
        max_model_len=512,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
    )
    prompts = [f"Fact {i // 8 + 1} about {TOPICS[i % 8]} is that" for i in range(32)]
    jobs = {
        "greedy, batch 1": (prompts[:1], {"temperature": 0}),
        "greedy, batch 32": (prompts, {"temperature": 0}),
        "sampled, batch 32": (prompts, SAMPLED),
    }
    speeds = {(job, patched): [] for job in jobs for patched in (False, True)}
    outputs = {}
    for round_ in range(options.rounds + 1):  # the first warms up
        for job, (batch, settings) in jobs.items():
            for patched in (False, True) if round_ % 2 else (True, False):
                sampling = SamplingParams(
                    max_tokens=32 if round_ else 4, ignore_eos=True, **settings
                )
                with flagops.enabled() if patched else nullcontext():
                    start = time.perf_counter()
                    outputs[job, patched] = llm.generate(batch, sampling, use_tqdm=False)
                    seconds = time.perf_counter() - start
                if round_:
                    speeds[job, patched].append(32 * len(batch) / seconds)
        print(f"round {round_} of {options.rounds} done", flush=True)

    def ratio(job, stock_job):
        pairs = zip(speeds[job, True], speeds[stock_job, False], strict=True)
        return statistics.median(ours / stock for ours, stock in pairs)

    def tokens(*key):
        return [request.outputs[0].token_ids for request in outputs[key]]

    rows = [("Work", "Stock tokens/s", "flagops tokens/s", "Ratio", "Same tokens")]
    for job in jobs:
        stock, ours = (f"{statistics.median(speeds[job, p]):.1f}" for p in (False, True))
        same = "yes" if tokens(job, True) == tokens(job, False) else "no"
        rows.append((job, stock, ours, f"{ratio(job, job):.2f}x", same if "greedy" in job else "-"))
    share = ratio("sampled, batch 32", "greedy, batch 32")
    calls = {name: op.calls for name, op in flagops.status().items() if op.calls}
    machine = describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(f"\n{prompts[0]}{outputs['sampled, batch 32', True][0].outputs[0].text}\n")
    print(machine["device"], options.dtype, text.aligned(rows), sep="\n")
    print(f"Sampled with flagops runs at {share:.2f} of stock greedy.\nKernel calls: {calls}")
    if options.json:
        record = {"version": 1, "machine": machine, "table": rows, "sampled_over_greedy": share}
        options.json.write_text(json.dumps(record | {"calls": calls}, indent=1) + "\n")


if __name__ == "__main__":
    main()
