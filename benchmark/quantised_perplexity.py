"""The perplexity of an eager vLLM engine on a CPU: stock bfloat16, and quantised at load."""

import argparse
import json
import math
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from prose import prose

import flagops
from flagops.bench.engine.process import LOCAL_ONLY
from flagops.bench.reports import text
from flagops.bench.results import describe_machine

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
METHODS = (None, "flagops_int8", "flagops_int4")
WINDOW = 512


def losses(folder, method, windows):
    """Of each token but a window's first, given those before it in its window."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        dtype="bfloat16",
        quantization=method,
        enforce_eager=True,
        max_model_len=WINDOW + 1,
        max_num_batched_tokens=WINDOW + 1,
        max_num_seqs=1,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
    )
    tokens = llm.get_tokenizer().encode(prose())[: windows * WINDOW]
    asked = [{"prompt_token_ids": tokens[i : i + WINDOW]} for i in range(0, len(tokens), WINDOW)]
    before = flagops.status()["weight_only_linear"].calls
    answers = llm.generate(asked, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    op = flagops.status()["weight_only_linear"]
    assert (op.calls > before) == bool(method) and not op.fallbacks
    return [
        -given[token].logprob
        for answer in answers
        for token, given in zip(
            answer.prompt_token_ids[1:], answer.prompt_logprobs[1:], strict=True
        )
    ]


def measure(model, windows):
    os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", FLAGOPS_ENABLE="0")
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from huggingface_hub import snapshot_download

    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    rows, stock = [("Weights", "Perplexity", "Change", "Its standard error")], None
    for method in METHODS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as engine:
            each = torch.tensor(engine.submit(losses, folder, method, windows).result()).double()
        stock = each if stock is None else stock
        change = each - stock
        error = change.std() / math.sqrt(len(change))  # as if tokens were independent
        figures = f"{each.mean().exp():.3f}", f"{change.mean().expm1():+.2%}", f"{error:.2%}"
        rows.append((method or "bfloat16", *figures))
    return {
        "version": 1,
        "model": model,
        "machine": describe_machine(torch.device("cpu")),
        "python": platform.python_version(),  # whose reference is the text
        "tokens": len(stock),
        "table": rows,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    record = measure(options.model, options.windows)
    print(text.aligned(record["table"]))
    if options.json:
        options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
