"""Every policy at every budget. Each job measures only the rows that the results file lacks."""

import itertools
import time

import inputs
import torch
from replay import Prompt, extend
from settings import (
    ANSWER_TOKENS,
    BUDGETS,
    DEPTHS,
    FULL,
    GROUP,
    HAYSTACKS,
    LATE_BUDGETS,
    PICTURED_BUDGET,
    PICTURED_DEPTH,
    POLICIES,
    PROMPT_ONLY,
    PROMPT_TOKENS,
    SCORED_TOKENS,
    TIMED_STEPS,
)

from flagops.eviction import Eviction
from flagops.eviction.settings import PRESETS


def _missing(store, measure, policies, budgets=BUDGETS, **fields):
    cases = [(FULL, None), *((policy, budget) for budget in budgets for policy in policies)]
    rows = [{"policy": policy, "budget": budget, **fields} for policy, budget in cases]
    return [row for row in rows if not store.rows(measure, **row)]


def answer(logits, cache):
    """Greedy decoding."""
    ids = [int(logits.argmax())]
    while len(ids) < ANSWER_TOKENS:
        ids.append(int(extend(cache, ids[-1:]).argmax()))
    return ids


def _kept_runs(cache, layer):
    """[start, end) of each stretch of kept positions. Where heads differ, the first head's."""
    runs = []
    for position in torch.atleast_2d(cache.kept_positions(0, layer))[0].tolist():
        if runs and runs[-1][1] == position:
            runs[-1][1] += 1
        else:
            runs.append([position, position + 1])
    return runs


def passkey(store):
    for depth in DEPTHS:
        if not (missing := _missing(store, "passkey", POLICIES, depth=depth)):
            continue
        hidden = inputs.passkey(PROMPT_TOKENS, depth)
        prompt = Prompt(hidden.ids)
        for row in missing:
            cache = prompt.cache(row["policy"], row["budget"])
            pictured = (row["budget"], depth) == (PICTURED_BUDGET, PICTURED_DEPTH)
            if pictured and not store.rows("kept", **row):
                runs = [_kept_runs(cache, layer) for layer in range(len(cache))]
                drawn = {"tokens": len(hidden.ids), "key_span": hidden.span, "runs": runs}
                store.add("kept", row | drawn)
            store.add("passkey", row | hidden.judged(answer(prompt.logits, cache)))


def late_question(store):
    """The text is cut to the budget before its question is read. Each prompt has its own seed."""
    for seed, (haystack, depth) in enumerate(itertools.product(HAYSTACKS, DEPTHS)):
        fields = {"haystack": haystack, "depth": depth}
        if not (missing := _missing(store, "late-question", PRESETS, LATE_BUDGETS, **fields)):
            continue
        hidden = inputs.passkey(PROMPT_TOKENS, depth, haystack)
        prompt = Prompt(hidden.ids[: hidden.question])
        for row in missing:
            cache = prompt.cache(row["policy"], row["budget"], seed)
            logits = extend(cache, hidden.ids[hidden.question :])
            store.add("late-question", row | hidden.judged(answer(logits, cache)))


def perplexity(store):
    """Teacher forcing, a group at a time, with eviction in between."""
    if not (missing := _missing(store, "perplexity", [*POLICIES, PROMPT_ONLY])):
        return
    ids = inputs.text(PROMPT_TOKENS + SCORED_TOKENS + 1)
    prompt = Prompt(ids[:PROMPT_TOKENS])
    for row in missing:
        cache = prompt.cache(row["policy"], row["budget"])
        step = SCORED_TOKENS if row["policy"] == PROMPT_ONLY else GROUP  # it evicts after a step
        sizes, loss = [cache.kv.bytes_in_use], 0.0
        for start in range(PROMPT_TOKENS, len(ids) - 1, step):
            logits = extend(cache, ids[start : start + step], step)
            following = torch.tensor(ids[start + 1 : start + step + 1])
            loss += float(torch.nn.functional.cross_entropy(logits, following, reduction="sum"))
            sizes.append(cache.kv.bytes_in_use)
        memory = {"prompt_bytes": sizes[0], "most_bytes": max(sizes)}
        if row["policy"] == PROMPT_ONLY:
            del memory["most_bytes"]  # it lies inside the one step
        store.add("perplexity", row | {"loss": loss / SCORED_TOKENS} | memory)


def timed(cache, token):
    start = time.perf_counter()
    extend(cache, [token])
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
        prompt = prompt or Prompt(ids[:PROMPT_TOKENS])
        caches = {policy: prompt.cache(policy, budget) for policy in steps}
        rests = {policy: iter(ids[PROMPT_TOKENS:]) for policy in steps}
        for policy, cache in caches.items():
            extend(cache, [next(rests[policy])])  # loads the decode kernels
        seconds = dict.fromkeys(steps, 0.0)
        for _ in range(TIMED_STEPS):
            for policy, cache in caches.items():
                for _ in range(steps[policy] // TIMED_STEPS):
                    seconds[policy] += timed(cache, next(rests[policy]))
        rates = {policy: steps[policy] / seconds[policy] for policy in steps}
        rows = ({"policy": p, "budget": budget, "tokens_per_second": r} for p, r in rates.items())
        store.add("speed", *(row | inputs.threads() for row in rows))
