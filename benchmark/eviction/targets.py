"""Adaptive R-KV at its default budget: a longer passkey, decode speed, and a long generation."""

import statistics
import time
from pathlib import Path

import inputs
import torch
from replay import Prompt, extend, new_cache
from settings import (
    DEPTHS,
    FULL,
    GROUP,
    TARGET_BUDGET,
    TARGET_PASSKEY_TOKENS,
    TARGET_POLICY,
)
from sweep import answer, timed
from transformers import DynamicCache

import flagops.hf

DECODE_AFTER, ROUNDS = 7000, 5
SHARE_ROUNDS = 20  # a share of a few percent is about as large as one round's noise
GENERATED, STRETCH = 5000, 1000


def passkey(store):
    for depth in DEPTHS:
        if store.rows("long-passkey", depth=depth):
            continue
        hidden = inputs.passkey(TARGET_PASSKEY_TOKENS, depth)
        prompt, rows = Prompt(hidden.ids), []
        for policy in (TARGET_POLICY, "recent", FULL):
            budget = None if policy == FULL else TARGET_BUDGET
            verdict = hidden.judged(answer(prompt.logits, prompt.cache(policy, budget)))
            rows.append({"policy": policy, "budget": budget, "depth": depth} | verdict)
        store.add("long-passkey", *rows)


def _generate(ids, cache, tokens, **options):
    """The ids with the new tokens, and the seconds taken."""
    ids = torch.tensor([ids])
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    start = time.perf_counter()
    output = inputs.model().generate(ids, past_key_values=cache, max_new_tokens=tokens, **options)
    return output[0].tolist(), time.perf_counter() - start


def _spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _against_stock(cache, ids):
    """generate() on both sides in turn, for a group of tokens and so one eviction at a time."""
    model = inputs.model()
    short = inputs.text(TARGET_BUDGET - GROUP // 2)  # its mean context is the budget
    stock = DynamicCache(config=model.config)
    flagops.hf.disable(model)
    extend(stock, short[:-1])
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
    extend(plain, tokens[:-GROUP])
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
    cache = new_cache(TARGET_POLICY, TARGET_BUDGET)
    extend(cache, ids[:-1])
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
    cache = new_cache(TARGET_POLICY, TARGET_BUDGET)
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
