"""Decode speed: of each policy, and of Adaptive R-KV after a long prompt and in a long reply."""

import statistics
import time
from pathlib import Path

import inputs
import torch
from settings import (
    BUDGETS,
    FULL,
    GROUP,
    POLICIES,
    PROMPT_TOKENS,
    TARGET_BUDGET,
    TARGET_POLICY,
    TIMED_STEPS,
)
from transformers import DynamicCache

import flagops.hf
from flagops.evaluate.prefill import Prompt, extend
from flagops.eviction import Eviction
from flagops.hf.models import cache_argument

DECODE_AFTER, ROUNDS = 7000, 5
SHARE_ROUNDS = 20  # a share of a few percent is about as large as one round's noise
GENERATED, STRETCH = 5000, 1000


def timed(cache, token):
    start = time.perf_counter()
    extend(inputs.model(), cache, [token])
    return time.perf_counter() - start


def speed(store):
    """A budget's caches take turns step by step, over whole cycles from eviction to eviction."""
    steps = dict.fromkeys([FULL, *POLICIES], TIMED_STEPS)
    steps["rkv-paper"] = Eviction.preset("rkv-paper").buffer
    ids = inputs.text(PROMPT_TOKENS + 1 + max(steps.values()))
    prompt = None
    for budget in BUDGETS:
        if store.rows("speed", policy=FULL, budget=budget):
            continue
        prompt = prompt or Prompt(inputs.model(), ids[:PROMPT_TOKENS])
        caches = {p: prompt.compressed(inputs.contender(p, budget).eviction)[0] for p in steps}
        rests = {policy: iter(ids[PROMPT_TOKENS:]) for policy in steps}
        for policy, cache in caches.items():
            extend(inputs.model(), cache, [next(rests[policy])])  # loads the decode kernels
        seconds = dict.fromkeys(steps, 0.0)
        for _ in range(TIMED_STEPS):
            for policy, cache in caches.items():
                for _ in range(steps[policy] // TIMED_STEPS):
                    seconds[policy] += timed(cache, next(rests[policy]))
        rates = {policy: steps[policy] / seconds[policy] for policy in steps}
        rows = ({"policy": p, "budget": budget, "tokens_per_second": r} for p, r in rates.items())
        store.add("speed", *(row | inputs.threads() for row in rows))


def _new_cache():
    eviction = inputs.contender(TARGET_POLICY, TARGET_BUDGET).eviction
    flagops.hf.enable(inputs.model())
    return flagops.hf.PagedCache(inputs.model(), eviction=eviction)


def _generate(ids, cache, tokens, **options):
    """The ids with the new tokens, and the seconds taken."""
    ids = torch.tensor([ids])
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    options[cache_argument(inputs.model().forward)] = cache
    start = time.perf_counter()
    output = inputs.model().generate(ids, max_new_tokens=tokens, **options)
    return output[0].tolist(), time.perf_counter() - start


def _spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _against_stock(cache, ids):
    """generate() on both sides in turn, for a group of tokens and so one eviction at a time."""
    model = inputs.model()
    short = inputs.text(TARGET_BUDGET - GROUP // 2)  # its mean context is the budget
    stock = DynamicCache(config=model.config)
    flagops.hf.disable(model)
    extend(model, stock, short[:-1])
    rates = {"flagops": [], "stock": []}
    for turn in range(ROUNDS + 1):
        for side in list(rates)[:: -1 if turn % 2 else 1]:
            if side == "flagops":
                flagops.hf.enable(model)
                ids, seconds = _generate(ids, cache, GROUP)
            else:
                flagops.hf.disable(model)
                _, seconds = _generate(short, stock, GROUP)
                stock.crop(-GROUP)
            if turn:  # the first loads the kernels
                rates[side].append(GROUP / seconds)
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    return {side: _spread(values) for side, values in rates.items()} | {"ratio": _spread(ratios)}


def _against_no_eviction(cache):
    """Step by step against a paged cache that holds as many tokens and never evicts.

    The difference is all that eviction costs, the bookkeeping of every step included.
    """
    tokens = inputs.text(TARGET_BUDGET)
    flagops.hf.enable(inputs.model())
    plain = flagops.hf.PagedCache(inputs.model(), block_size=cache.kv.block_size)
    extend(inputs.model(), plain, tokens[:-GROUP])
    shares, sizes, extras = [], [], []
    for _ in range(SHARE_ROUNDS):
        steps = {"evicting": [], "plain": []}
        for turn, token in enumerate(tokens[-GROUP:]):
            held = cache.cached_tokens()
            for side, own in (("evicting", cache), ("plain", plain))[:: -1 if turn % 2 else 1]:
                steps[side].append(timed(own, token))
            if cache.cached_tokens() < held:
                extras.append(steps["evicting"][-1] - steps["plain"][-1])
            sizes.append(cache.kv.bytes_in_use)
        plain.crop(-GROUP)
        shares.append(1 - sum(steps["plain"]) / sum(steps["evicting"]))
    assert len(extras) == SHARE_ROUNDS, "expected one eviction in each round"
    return {"share": _spread(shares), "eviction_seconds": _spread(extras), "most_bytes": max(sizes)}


def decode(store):
    if store.rows("decode"):
        return
    ids = inputs.text(DECODE_AFTER + 1)
    cache = _new_cache()
    extend(inputs.model(), cache, ids[:-1])
    kv = cache.kv
    full = DECODE_AFTER * 2 * kv.num_layers * kv.num_kv_heads * kv.head_size * kv.dtype.itemsize
    row = {"tokens": DECODE_AFTER, "full_bytes": full, "prefill_bytes": cache.peak_bytes}
    row |= _against_stock(cache, ids) | _against_no_eviction(cache)
    store.add("decode", row | inputs.threads())


def _resident_bytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) * 1024


def generation(store):
    """The pages in use after every step of one generate() call."""
    if store.rows("generation"):
        return
    cache = _new_cache()
    pages, rows = [], []

    def sample(input_ids, scores, **_):
        pages.append(cache.kv.num_blocks - cache.kv.free_blocks)
        if len(pages) % STRETCH == 0:
            used = {"least_pages": min(pages[-STRETCH:]), "most_pages": max(pages[-STRETCH:])}
            memory = {"pool_pages": cache.kv.num_blocks, "process_bytes": _resident_bytes()}
            rows.append({"tokens": len(pages)} | used | memory)
            print(f"generated {len(pages):,} of {GENERATED:,} tokens", flush=True)
        return torch.zeros(1, dtype=torch.bool)

    ids = inputs.tokenizer()("Once upon a time").input_ids
    _generate(ids, cache, GENERATED, stopping_criteria=[sample])
    store.add("generation", *rows)
