"""A real model in float32 on the paged cache, against stock transformers.

speed   prefill and decode at a long context, in tokens a second
shift   one context shift against a new prefill
long    memory and speed while a small context keeps shifting
"""

import statistics
import sys
from argparse import Namespace
from functools import partial
from typing import Any

import torch
from generating import Figures, Reply, compared, generate, load, spread, stretches
from transformers import DynamicCache

import flagops.hf
from flagops.bench import scripts, timing
from flagops.cli import options as shared
from flagops.kv import context_shift

KEEP = 4
SIDES = {"flagops": flagops.hf.enable, "stock": flagops.hf.disable}


def first(text: list[int], tokens: int) -> list[int]:
    """The text is repeated if need be."""
    return (text * (tokens // len(text) + 1))[:tokens]


def prefill(model: Any, side: str, ids: list[int], caches: dict[str, Any]) -> float:
    """Its seconds. The side's new cache goes into `caches`."""
    SIDES[side](model)
    cache = flagops.hf.PagedCache(model) if side == "flagops" else DynamicCache(config=model.config)
    caches[side], elapsed = cache, timing.clock(model.device)
    model(torch.tensor([ids], device=model.device), past_key_values=cache, logits_to_keep=1)
    return elapsed()


def decode(model: Any, side: str, ids: list[int], cache: Any, steps: int) -> Reply:
    """Runs generate() from a cache that lacks the last of `ids`, then cuts the cache back."""
    SIDES[side](model)
    reply = generate(model, ids, cache, steps)
    cache.crop(-steps)
    return reply


def speed(options: Namespace, model: Any, text: list[int]) -> Figures:
    tokens, caches = options.tokens or 7000, dict[str, Any]()
    ids = first(text, tokens + 1)
    prefills = {side: partial(prefill, model, side, ids[:-1], caches) for side in SIDES}
    seconds = timing.in_turns(prefills, options.prefill_rounds)
    decodes = {x: partial(decode, model, x, ids, caches[x], options.steps) for x in SIDES}
    # Not timed, since a longer context can need a kernel that the warm-up did not.
    if (ours := decodes["flagops"]().tokens) != (stock := decodes["stock"]().tokens):
        sys.exit(f"the two sides disagree: {ours} and {stock}")
    replies = timing.in_turns(decodes, options.rounds)
    return {
        "tokens": tokens,
        "stock_attention": model.config._attn_implementation,
        "prefill": compared({side: [tokens / x for x in seconds[side]] for side in SIDES}),
        "decode": compared({side: [x.rate for x in replies[side]] for side in SIDES}),
    }


def shift(options: Namespace, model: Any, text: list[int]) -> Figures:
    tokens, caches = options.tokens or 4096, dict[str, Any]()
    ids = first(text, tokens)
    kept = ids[:KEEP] + ids[KEEP + (tokens - KEEP) // 2 :]
    prefill(model, "flagops", ids, caches)
    kv = caches["flagops"].kv
    _, keys, values = kv.read(0)
    stopwatch = timing.eager(
        lambda: (context_shift(kv, 0, KEEP), kv.update()),
        lambda: (kv.clear(), kv.append(0, keys, values)),
        model.device,
    )
    _, *shifts = (stopwatch() for _ in range(options.rounds + 1))  # the first builds the kernel
    assert kv.seq_pos_max(0) + 1 == len(kept)
    prefills = {side: partial(prefill, model, side, kept, caches) for side in SIDES}
    again = timing.in_turns(prefills, options.prefill_rounds)
    return {
        "tokens": tokens,
        "kept_tokens": len(kept),
        "shift_seconds": spread(shifts),
        **{f"{side}_prefill_seconds": spread(seconds) for side, seconds in again.items()},
        "speedup_over_fastest_prefill": min(map(min, again.values())) / statistics.median(shifts),
    }


def long(options: Namespace, model: Any, text: list[int]) -> Figures:
    flagops.hf.enable(model, context=options.context, overflow="shift", keep=KEEP)
    rows = stretches(model, text[:4], flagops.hf.PagedCache(model), options.tokens or 5000)
    return {"context": options.context, "stretches": rows}


@torch.no_grad()
def main() -> None:
    parser = scripts.parser(__doc__, scripts.SMALL, speed, shift, long)
    parser.add_argument("--tokens", type=int, help="default: speed 7000, shift 4096, long 5000")
    parser.add_argument("--context", type=int, default=512, help="for long")
    parser.add_argument("--rounds", type=int, default=7, help="of decoding, or of shifting")
    parser.add_argument("--steps", type=int, default=16, help="tokens in a round of decoding")
    parser.add_argument("--prefill-rounds", type=int, default=2)
    shared.add_device(parser)
    options = parser.parse_args()
    (model, text), caches = load(options.model), dict[str, Any]()
    ids = text[: min(options.tokens or 600, 600)]
    for side in SIDES:  # builds the kernels
        prefill(model.to(options.device), side, ids[:-1], caches)
        decode(model, side, ids, caches[side], 2)
    scripts.run(options, model, text)


if __name__ == "__main__":
    main()
