"""Decode speed: of each policy, and of Adaptive R-KV after a long prompt and in a long reply."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from eviction_report import BUDGETS, GROUP, POLICIES, TOKENS
from generating import Figures, compared, generate, load, spread, stretches
from transformers import DynamicCache

import flagops.hf
from flagops.bench import scripts, timing
from flagops.evaluate import contenders
from flagops.evaluate.prefill import Prompt, extend
from flagops.eviction import Eviction

BUDGET, DECODE_AFTER, GENERATED = 672, 7000, 5000
PAPERS_CYCLE = 128  # steps between two evictions of rkv-paper
ROUNDS = 5
SHARE_ROUNDS = 20  # a share of a few percent is about as large as one round's noise


def _step(model: Any, cache: Any, rest: Iterator[int], count: int = 1) -> float:
    """The mean seconds of a step."""
    elapsed = timing.clock()
    for token in islice(rest, count):
        extend(model, cache, [token])
    return elapsed() / count


def policies(_: Namespace, model: Any, text: list[int]) -> Figures:
    """A budget's caches take turns step by step, over whole cycles from eviction to eviction."""
    flagops.hf.enable(model)
    prompt, figures = Prompt(model, text[:TOKENS]), {}
    for budget in map(str, BUDGETS):
        steps = {}
        for x in contenders.chosen(POLICIES, [budget], False):
            given = model, prompt.compressed(x.eviction)[0], iter(text[TOKENS:])
            _step(*given)  # loads the decode kernels
            count = PAPERS_CYCLE // GROUP if x.policy == "rkv-paper" else 1
            steps[x.policy] = partial(_step, *given, count)
        seconds = timing.in_turns(steps, GROUP)
        figures[budget] = {name: round(GROUP / sum(x), 1) for name, x in seconds.items()}
    return figures


def _new_cache(model: Any) -> Any:
    flagops.hf.enable(model)
    return flagops.hf.PagedCache(model, eviction=Eviction.preset("adaptive-rkv", BUDGET))


def _against_stock(model: Any, cache: Any, ids: list[int]) -> Figures:
    """generate() on both sides in turn, for a group of tokens and so one eviction at a time."""
    short = ids[: BUDGET - GROUP // 2]  # its mean context is the budget
    plain = DynamicCache(config=model.config)
    flagops.hf.disable(model)
    extend(model, plain, short[:-1])

    def ours() -> float:
        flagops.hf.enable(model)
        ids.extend((reply := generate(model, ids, cache, GROUP)).tokens)
        return reply.rate

    def stock() -> float:
        flagops.hf.disable(model)
        reply = generate(model, short, plain, GROUP)
        plain.crop(-GROUP)
        return reply.rate

    rates = timing.in_turns({"flagops": ours, "stock": stock}, ROUNDS + 1)
    return compared({side: x[1:] for side, x in rates.items()})  # the first round loads the kernels


def _against_no_eviction(model: Any, cache: Any, ids: list[int]) -> Figures:
    """Step by step against a paged cache that holds as many tokens and never evicts.

    The difference is all that eviction costs, the bookkeeping of every step included.
    """
    flagops.hf.enable(model)
    plain = flagops.hf.PagedCache(model, block_size=cache.kv.block_size)
    extend(model, plain, ids[:-GROUP])
    shares, sizes, extras = [], [], []
    for _ in range(SHARE_ROUNDS):
        steps: dict[bool, list[float]] = {True: [], False: []}  # by whether the cache evicts
        for turn, token in enumerate(ids[-GROUP:]):
            held = cache.cached_tokens()
            for own in timing.turns([cache, plain], turn):
                steps[own is cache].append(_step(model, own, iter([token])))
            if cache.cached_tokens() < held:
                extras.append(steps[True][-1] - steps[False][-1])
            sizes.append(cache.kv.bytes_in_use)
        plain.crop(-GROUP)
        shares.append(1 - sum(steps[False]) / sum(steps[True]))
    assert len(extras) == SHARE_ROUNDS, "expected one eviction in each round"
    return {"share": spread(shares), "eviction_seconds": spread(extras), "most_bytes": max(sizes)}


def decode(_: Namespace, model: Any, text: list[int]) -> Figures:
    cache = _new_cache(model)
    extend(model, cache, text[:DECODE_AFTER])
    kv = cache.kv
    full = DECODE_AFTER * 2 * kv.num_layers * kv.num_kv_heads * kv.head_size * kv.dtype.itemsize
    figures = {"tokens": DECODE_AFTER, "full_bytes": full, "prefill_bytes": cache.peak_bytes}
    figures |= _against_stock(model, cache, text[: DECODE_AFTER + 1])
    return figures | _against_no_eviction(model, cache, text[:BUDGET])


def generation(_: Namespace, model: Any, text: list[int]) -> Figures:
    return {"stretches": stretches(model, text[:4], _new_cache(model), GENERATED)}


@torch.no_grad()
def main() -> None:
    options = scripts.parser(__doc__, scripts.SMALL, policies, decode, generation).parse_args()
    scripts.run(options, *load(options.model))


if __name__ == "__main__":
    main()
