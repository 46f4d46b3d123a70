"""One prefill for all policies and budgets.

Eviction starts after the prompt, so the prompt's queries, keys and values do not depend on it.
They are recorded once. To fill a cache, the model then runs as usual, except that each layer only
hands over its recording. `check` shows that this changes nothing.
"""

from collections import defaultdict
from dataclasses import replace
from unittest import mock

import inputs
import torch
from settings import BUDGETS, FULL, GROUP, POLICIES, PROMPT_ONLY

import flagops.hf
from flagops import ops
from flagops.eviction import Eviction
from flagops.kv import UBatch


def new_cache(policy, budget=None, seed=0):
    model = inputs.model()
    flagops.hf.enable(model)
    if policy == FULL:
        return flagops.hf.PagedCache(model)
    preset, _, refiner = ("snapkv" if policy == PROMPT_ONLY else policy).partition("+")
    eviction = Eviction.preset(preset, budget, seed=seed if preset == "random" else 0)
    if refiner:  # a fixed share: an adaptive split seldom leaves it a place at these budgets
        groups = max(eviction.intermediate_tokens // GROUP // 4, 1)
        eviction = replace(eviction, refined_algorithm=refiner, refined_tokens=groups * GROUP)
    return flagops.hf.PagedCache(model, eviction=eviction)


def extend(cache, ids, logits_to_keep=1):
    """The logits after the last tokens."""
    run = inputs.model()(torch.tensor([ids]), past_key_values=cache, logits_to_keep=logits_to_keep)
    return run.logits[0]


class _RecordedLayer(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = iter(calls)  # one for each chunk of the prompt

    def forward(self, hidden_states, *, flagops_ubatch, **_):
        flagops_ubatch.attend(*next(self.calls))
        return hidden_states


class Prompt:
    def __init__(self, ids):
        self.ids, self._calls = ids, defaultdict(list)
        attend = UBatch.attend

        def record(ubatch, layer, *arguments):
            self._calls[layer].append((layer, *arguments))
            return attend(ubatch, layer, *arguments)

        with mock.patch.object(UBatch, "attend", record):
            self.logits = extend(new_cache(FULL), ids)

    def cache(self, policy, budget, seed=0):
        """A cache that has been given the prompt, and has evicted."""
        cache, decoder = new_cache(policy, budget, seed), inputs.model().model
        layers = decoder.layers
        decoder.layers = torch.nn.ModuleList(map(_RecordedLayer, self._calls.values()))
        try:
            with mock.patch.object(ops, "paged_attention", lambda *_, **__: None):
                extend(cache, self.ids)
        finally:
            decoder.layers = layers
        return cache


def check(store):
    """After a replay, every policy gives the same bits as after a prefill of its own."""
    *ids, token = inputs.text(600)  # two chunks
    prompt = None
    for policy in POLICIES:
        if not store.rows("replay", policy=policy):
            prompt = prompt or Prompt(ids)
            direct, replayed = new_cache(policy, BUDGETS[0]), prompt.cache(policy, BUDGETS[0])
            assert torch.equal(extend(direct, ids), prompt.logits), policy
            assert torch.equal(extend(direct, [token]), extend(replayed, [token])), policy
            assert direct.cached_tokens() <= BUDGETS[0] + 1
            store.add("replay", {"policy": policy, "tokens": len(ids), "same_logits": True})
