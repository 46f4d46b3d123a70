"""Policies that sum attention over a sequence's life."""

from torch import Tensor

from flagops.eviction.policies.base import RADIUS, Policy, Traits, built_in
from flagops.eviction.tokens import Tokens


@built_in("h2o")
class H2O(Policy):
    """H2O (arXiv 2306.14048): all the attention that a token has ever had.

    Departure, as in the reference: heads are summed, so all keep the same tokens.
    """

    traits = Traits(window=None, totals=True)

    def scores(self, tokens: Tokens) -> Tensor:
        assert tokens.totals is not None
        attention, queries = tokens.totals.unbind(2)
        return attention / queries.clamp(min=1) if tokens.eviction.normalize_scores else attention


@built_in("snapkv")
class SnapKV(H2O):
    """SnapKV (arXiv 2404.14469): the pooled attention of a prompt's last queries.

    Departures: as in the reference, heads are summed and decode steps add to the scores as in
    H2O. Unlike it, a later prompt adds to them too.
    """

    traits = Traits(totals=True, prompt_radius=RADIUS)
