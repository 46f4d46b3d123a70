"""When to score and when to evict, for contiguous and paged keys alike.

Between evictions a cache only grows, so a query's attention can be found later as well as at
once. Most steps therefore only store their queries, and one call scores many of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from flagops.eviction._memory import check_memory
from flagops.eviction.budgets import Due
from flagops.eviction.policies.base import overrides
from flagops.eviction.selection import survivors
from flagops.eviction.settings import Eviction, policy_of, protected
from flagops.eviction.tokens import Tokens, add_to_totals

_MOST_WAITING = 32  # decode queries whose attention is not in the totals yet


class History(NamedTuple):
    """What a sequence carries from step to step, besides its tokens' totals."""

    queries: torch.Tensor | None = None  # [layers, count, heads, head_size], of its newest tokens
    in_prompt: bool = True
    steps: int = 0  # of decode, since the last prompt
    prompt: int = 0  # the tokens that were held when that ended
    length: int = 0  # and those that had been seen
    unobserved: torch.Tensor | None = None  # like `queries`: those that `observe` has not had


class Counts(NamedTuple):
    """A step's tokens. The added ones count as held and seen."""

    added: int
    held: int
    seen: int
    more: bool  # the prompt goes on in the next step


class Verdict(NamedTuple):
    history: History
    tokens: Tokens | None = None  # if the step had to look at them
    keep: torch.Tensor | None = None  # see `survivors`


def queries_needed(eviction: Eviction) -> int | None:
    """How many of a step's last queries `advance` takes; None is all."""
    return None if overrides(policy_of(eviction), "observe") else eviction.window


def advance(
    eviction: Eviction,
    history: History,
    queries: torch.Tensor,  # [layers, count, heads, head_size]: the step's last, or all of them
    counts: Counts,
    budget_at: Callable[[Due], int],
    look: Callable[[torch.Tensor], Tokens],
) -> Verdict:
    """Decides one step. It changes nothing, so a step that fails leaves no trace."""
    policy, window, earlier = policy_of(eviction), eviction.window, history.queries
    traits, (added, held, seen, more) = policy.traits, counts
    prompt = added > 1 or more or history.in_prompt
    steps = 0 if prompt else history.steps + 1
    waits = more and not eviction.during_prefill
    prompted = held if prompt else min(history.prompt, held - added)
    length = seen if prompt else min(history.length, seen - added)
    spared = protected(eviction, prompted)
    due = not waits if prompt else eviction.during_decode
    if traits.per_head or "buffer" in policy.eviction_fields:
        due &= steps % eviction.buffer == 0
    budget = budget_at(Due(length, spared, not prompt)) if due else held
    due &= held > budget + spared

    tokens: Tokens | None = None

    def asking(queries: torch.Tensor) -> Tokens:
        return look(queries) if tokens is None else replace(tokens, queries=queries)

    unobserved = None
    if overrides(policy, "observe"):
        unobserved = _joined(history.unobserved, queries)
        if prompt or due or unobserved.shape[1] >= _MOST_WAITING:
            tokens, unobserved = asking(unobserved), None
            policy.observe(tokens)
            check_memory(policy, tokens)
    if traits.totals and prompt and not history.in_prompt and earlier is not None:
        tokens, earlier = asking(earlier), None
        add_to_totals(tokens, 0, newer=added)
    queries = _joined(earlier, queries)
    most = held if window is None or (traits.totals and not prompt) else min(window, held)
    if queries.shape[1] > most:
        queries = queries[:, queries.shape[1] - most :]

    ripe = (not waits or window is None) if prompt else queries.shape[1] >= _MOST_WAITING
    history = History(None, more, steps, prompted, length, unobserved)
    remembering = history._replace(queries=queries if queries.shape[1] else None)
    if not due and not (ripe and traits.totals):
        return Verdict(remembering, tokens)
    tokens, keep = asking(queries), None
    if traits.totals:
        add_to_totals(tokens, traits.prompt_radius if prompt else 0)
    if due:
        keep = survivors(eviction, tokens, spared, budget, exact=prompt)
        check_memory(policy, tokens)
    return Verdict(remembering if traits.per_head and not traits.totals else history, tokens, keep)


def _joined(earlier: torch.Tensor | None, queries: torch.Tensor) -> torch.Tensor:
    return queries if earlier is None else torch.cat([earlier, queries], 1)
