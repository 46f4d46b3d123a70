"""Eviction and context shift inside vLLM: throughput, cost, a passkey, and a long shift.

Run it in either of vLLM's environments; the official wheel needs FLAGOPS_TRITON=1.
"""

import math
import os
import resource
import statistics
from argparse import Namespace
from functools import partial
from pydoc_data.topics import topics
from typing import Any

from flagops.bench import scripts, timing
from flagops.bench.engine import process
from flagops.bench.engine.worker import Engine
from flagops.evaluate.built_in import BuiltIn
from flagops.evaluate.tasks import is_right

# The Python Language Reference, (c) Python Software Foundation.
TEXT = "\n\n".join(topics[name] for name in ("specialnames", "compound", "types"))
BATCH, POOL, BUDGET, STRIDE, SHIFTED, WINDOW = 16, 2688, 672, 64, 20_000, 1024
Figures = dict[str, Any]


def started(options: Namespace, eviction: Figures | None, dtype: str, *arguments: str) -> Any:
    """Only eviction is enabled, so that the ops' gains are not counted as its own."""
    # The official wheel's own attention is written for a GPU, so both sides get ours.
    ops = "paged_attention,reshape_and_cache_flash" if os.environ.get("FLAGOPS_TRITON") else []
    arguments += f"--dtype={dtype}", f"--max-num-seqs={BATCH}", "--block-size=32"
    return process.eager(options.model, *arguments, enabling={"include": ops, "eviction": eviction})


def passages(engine: Engine, length: int, count: int = BATCH) -> list[list[int]]:
    ids = engine.vllm.get_tokenizer().encode(TEXT)
    assert len(ids) >= length * count
    return [ids[i * length :][:length] for i in range(count)]


def _crowded(engine: Engine, new: int) -> tuple[float, int]:
    """Tokens a second, and the fewest requests that ran at once while none had finished."""
    steps = engine.steps(passages(engine, 64), max_tokens=new, temperature=0)
    scheduler, elapsed = engine.vllm.engine_core.engine_core.scheduler, timing.clock()
    running = [len(scheduler.running) for _ in steps if len(scheduler.requests) == BATCH]
    return BATCH * new / elapsed(), min(running[1:])


def throughput(options: Namespace) -> Figures:
    small = "float32", "--max-model-len=512", f"--num-gpu-blocks-override={POOL // 32 + 1}"
    with started(options, None, *small) as stock, started(options, {"budget": 128}, *small) as ours:
        for inside in (stock, ours):
            inside(_crowded, 100)
        runs = {inside: partial(inside, _crowded, 448) for inside in (stock, ours)}
        rounds = list(zip(*timing.in_turns(runs, options.rounds).values(), strict=True))
    return {
        "tokens/s of stock, then evicting": [[round(x[0], 1) for x in pair] for pair in rounds],
        "ratio": round(statistics.median(b[0] / a[0] for a, b in rounds), 2),
        "fewest running at once": [fewest for _, fewest in rounds[0]],
    }


def _begin(engine: Any, length: int) -> None:
    engine.running = engine.steps(passages(engine, length), max_tokens=336, temperature=0)
    next(results for results in engine.running if len(results) == BATCH)


def _stride(engine: Any) -> float:
    """The seconds of so many steps that each request evicts once."""
    elapsed = timing.clock()
    for _ in range(STRIDE):
        next(engine.running)
    return elapsed()


def overhead(options: Namespace) -> Figures:
    """With every op, recorded steps and room for all. On average both attend to as many keys."""
    strides, sizes = 4, ("--max-model-len=1024", f"--max-num-seqs={BATCH}", "--block-size=32")
    start = partial(process.reachable, options.model, *sizes)
    with start(enabling={}) as plain, start(enabling={"eviction": {"budget": BUDGET}}) as ours:
        plain(_begin, BUDGET - STRIDE // 2 - STRIDE * (strides + 2) // 2)
        ours(_begin, BUDGET + 8)
        runs = {inside: partial(inside, _stride) for inside in (plain, ours)}
        without, evicting = (sum(x[1:]) for x in timing.in_turns(runs, strides + 1, 0.3).values())
    return {
        "ms a step": [round(1000 * x / strides / STRIDE, 1) for x in (without, evicting)],
        "percent of throughput (target 5)": round(100 * (1 - without / evicting), 1),
    }


def _found(engine: Engine, policy: str) -> int:
    task = BuiltIn(engine.vllm.get_tokenizer(), "", 4000, 5, 0).task("passkey")
    sampling = {"max_tokens": 10, "temperature": 0, "extra_args": {"flagops_policy": policy}}
    return sum(
        is_right(reply.outputs[0].text, sample.questions[0].answers)
        for sample in task.samples
        for reply in engine.finished([sample.prompt], **sampling)
    )


def passkey(options: Namespace) -> Figures:
    with started(options, {"budget": BUDGET}, "auto") as inside:
        return {f"found of 5 by {x}": inside(_found, x) for x in ("adaptive-rkv", "recent")}


def _shifted(engine: Engine) -> Figures:
    pool = engine.vllm.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    (ids,), blocks, resident = passages(engine, SHIFTED, 1), [], []
    for results in engine.steps([ids], max_tokens=1, prompt_logprobs=0, detokenize=False):
        blocks.append(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
        resident.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        scored = results[0].prompt_logprobs if results else []
    losses = [-step[token].logprob for step, token in zip(scored[1:], ids[1:], strict=True)]
    quarter = len(blocks) // 4
    return {
        "perplexity": round(math.exp(statistics.fmean(losses)), 3),
        "perplexity of the last 5,000": round(math.exp(statistics.fmean(losses[-5000:])), 3),
        "most blocks, in the first quarter and in all": [max(blocks[:quarter]), max(blocks)],
        "peak MiB, likewise": [resident[quarter], resident[-1]],
    }


def shift(options: Namespace) -> Figures:
    figures, eviction = {}, {"policy": "shift", "budget": WINDOW}
    for dtype in ("bfloat16", "float32"):
        with started(options, eviction, dtype, "--num-gpu-blocks-override=64") as inside:
            figures[dtype] = inside(_shifted)
    return figures


if __name__ == "__main__":
    parser = scripts.parser(__doc__, scripts.SMALL, throughput, overhead, passkey, shift)
    parser.add_argument("--rounds", type=int, default=3)
    scripts.run(parser.parse_args())
