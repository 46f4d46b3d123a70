"""TOVA. Its preset keeps what kvpress 0.5.5 does."""

from torch import Tensor

from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens


@built_in("tova", {"tova": {"granularity": "per_token", "start_tokens": 0, "recent_tokens": 1}})
class TOVA(Policy):
    """TOVA (arXiv 2401.06104): the attention from the newest query, over all heads.

    Departures: a prompt is cut once, at its end, and the preset always keeps the newest token.
    """

    traits = Traits(window=1)

    def scores(self, tokens: Tokens) -> Tensor:
        return tokens.attention()
