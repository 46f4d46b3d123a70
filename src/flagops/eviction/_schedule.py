"""When to score and when to evict, for contiguous and paged keys alike.

Between evictions a cache only grows, so a query's attention can be found later as well as at
once. Most steps therefore only store their queries, and one call scores many of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from flagops.eviction._policies import H2O
from flagops.eviction._selection import survivors
from flagops.eviction._settings import Eviction
from flagops.eviction._tokens import Tokens

_MOST_WAITING = 32  # decode queries whose attention is not in the totals yet


class History(NamedTuple):
    """What a sequence carries from step to step, besides its tokens' totals."""

    queries: torch.Tensor | None = None  # [layers, count, heads, head_size], of its newest tokens
    in_prompt: bool = True
    steps: int = 0  # of decode, since the last prompt


class Outcome(NamedTuple):
    history: History
    tokens: Tokens | None = None  # if the step had to look at them
    keep: torch.Tensor | None = None  # see `survivors`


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
    policy, window, earlier = eviction._policy(), eviction._window, history.queries
    prompt = added > 1 or more or history.in_prompt
    steps = 0 if prompt else history.steps + 1
    waits = more and not eviction.during_prefill
    due = held > eviction.max_tokens and not waits
    due &= not eviction._per_head or steps % eviction.buffer == 0

    tokens = None
    if isinstance(policy, H2O) and prompt and not history.in_prompt and earlier is not None:
        tokens = replace(look(earlier), _newer=added)
        tokens._totals, earlier = policy.totals(tokens, prompt=False), None
    if earlier is not None:
        queries = torch.cat([earlier, queries], 1)
    if window is not None and (prompt or not isinstance(policy, H2O)):
        queries = queries[:, max(queries.shape[1] - window, 0) :]

    ripe = (not waits or window is None) if prompt else queries.shape[1] >= _MOST_WAITING
    if not due and not (ripe and isinstance(policy, H2O)):
        return Outcome(History(queries if queries.shape[1] else None, more, steps), tokens)
    tokens = look(queries) if tokens is None else replace(tokens, queries=queries, _newer=0)
    if isinstance(policy, H2O):
        tokens._totals = policy.totals(tokens, prompt)
    keep = survivors(eviction, tokens) if due else None
    return Outcome(History(queries if eviction._per_head else None, more, steps), tokens, keep)
