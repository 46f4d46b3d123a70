"""KVzip. `hf/cache/zipping.py` runs the model for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.checks import expected, quoted, whole
from flagops.errors import UnsupportedError
from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens, ranked

SINKS, _RECENT = 4, 32  # the first and the newest tokens that every head keeps


@built_in("kvzip", {"kvzip": {"during_decode": False}})
class KVzip(Policy):
    """KVzip (arXiv 2505.23416): the most attention that a key gets as the model repeats the text.

    All layers and heads share one budget. `tokenizer` spells the request to repeat, and is by
    default the model's own. The text is repeated `chunk` tokens at a time.
    Departure: each head keeps its newest tokens too.
    """

    traits = Traits(window=0, per_head=True)
    why_model_is_needed = "kvzip has the model repeat its prompt, which only flagops.hf does"

    def __init__(self, tokenizer: Any = None, chunk: int = 2048) -> None:
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise expected("KVzip: tokenizer", "one of transformers", quoted(tokenizer))
        self.tokenizer, self.chunk = tokenizer, whole("KVzip: chunk", chunk, 1)

    def check(self, eviction: Any) -> None:
        for name in ("during_decode", "during_prefill"):
            if getattr(eviction, name):
                wanted = "False with kvzip, which scores a prompt once it is whole"
                raise expected(f"Eviction: {name}", wanted, True)
        for name in ("budget", "ratio"):
            if isinstance(getattr(eviction, name), tuple):
                wanted = "one value with kvzip, which shares it out over the layers itself"
                raise expected(f"Eviction: {name}", wanted, "a list")

    def scores(self, tokens: Tokens) -> Tensor:
        raise UnsupportedError(self.why_model_is_needed)


def losers(scores: Sequence[Tensor], budget: int) -> list[Tensor]:
    """For each head's scores, oldest first, whether the token goes. Heads keep `budget` on average.

    A token with a score of zero was never scored. It stays, besides the budget.
    """
    start, recent = min(SINKS, max(budget // 8, 1)), min(_RECENT, max(budget * 3 // 8, 1))
    lengths, every = [len(own) for own in scores], torch.cat(list(scores))
    unscored = every == 0
    for own in every.split(lengths):
        own[:start] = own[-recent:] = torch.inf
    places = budget * len(scores) + int(unscored.sum())
    worst = ranked(every.masked_fill_(unscored, torch.inf))[places:]
    gone = torch.zeros_like(unscored).index_fill_(0, worst, True) & every.isfinite()
    return list(gone.split(lengths))
