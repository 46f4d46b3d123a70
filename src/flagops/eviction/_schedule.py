"""When to score and when to evict, for contiguous and paged keys alike.

Between evictions a cache only grows, so a query's attention can be found later as well as at
once. Most steps therefore only store their queries, and one call scores many of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from flagops.eviction._selection import survivors
from flagops.eviction._tokens import Tokens, pooled
from flagops.eviction.settings import Eviction, policy_of, protected, tuning_of

_MOST_WAITING = 32  # decode queries whose attention is not in the totals yet


class History(NamedTuple):
    """What a sequence carries from step to step, besides its tokens' totals."""

    queries: torch.Tensor | None = None  # [layers, count, heads, head_size], of its newest tokens
    in_prompt: bool = True
    steps: int = 0  # of decode, since the last prompt
    prompt: int = 0  # the tokens that were held when that ended


class Outcome(NamedTuple):
    history: History
    tokens: Tokens | None = None  # if the step had to look at them
    keep: torch.Tensor | None = None  # see `survivors`


def add_to_totals(tokens: Tokens, radius: int, newer: int = 0) -> None:
    """Counts in the attention from the queries, which are those before the `newer` last tokens."""
    basis, count = tokens.internal, len(tokens)
    attention = pooled(basis.pages.mass(tokens.queries, newer), basis.pages.order, radius)
    later = count - newer - torch.arange(count, device=attention.device)
    queries = later.clamp(0, tokens.queries.shape[1]).float().expand_as(attention)
    added = torch.stack([attention, queries], 2)
    basis.totals = added if basis.totals is None else basis.totals + added


def advance(
    eviction: Eviction,
    history: History,
    queries: torch.Tensor,  # [layers, count, heads, head_size]: the step's last, or all of them
    added: int,
    held: int,  # the added tokens included
    more: bool,  # the prompt goes on in the next step
    look: Callable[[torch.Tensor], Tokens],
) -> Outcome:
    """Decides one step. It changes nothing, so a step that fails leaves no trace."""
    traits, window, earlier = (
        policy_of(eviction).traits,
        tuning_of(eviction).window,
        history.queries,
    )
    prompt = added > 1 or more or history.in_prompt
    steps = 0 if prompt else history.steps + 1
    waits = more and not eviction.during_prefill
    prompted = held if prompt else min(history.prompt, held - added)
    spared = protected(eviction, prompted)
    due = held > eviction.max_tokens + spared and not waits
    due &= not traits.per_head or steps % eviction.buffer == 0

    tokens = None
    if traits.totals and prompt and not history.in_prompt and earlier is not None:
        tokens, earlier = look(earlier), None
        add_to_totals(tokens, 0, newer=added)
    if earlier is not None:
        queries = torch.cat([earlier, queries], 1)
    if window is not None and (prompt or not traits.totals):
        queries = queries[:, max(queries.shape[1] - window, 0) :]

    ripe = (not waits or window is None) if prompt else queries.shape[1] >= _MOST_WAITING
    history = History(None, more, steps, prompted)
    if not due and not (ripe and traits.totals):
        return Outcome(history._replace(queries=queries if queries.shape[1] else None), tokens)
    tokens = look(queries) if tokens is None else replace(tokens, queries=queries)
    if traits.totals:
        add_to_totals(tokens, traits.prompt_radius if prompt else 0)
    keep = survivors(eviction, tokens, spared) if due else None
    return Outcome(history._replace(queries=queries if traits.per_head else None), tokens, keep)
