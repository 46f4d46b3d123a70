"""R-KV as its authors wrote it."""

from torch import Tensor

from flagops import ops
from flagops.eviction.policies.base import RADIUS, Policy, Traits, built_in
from flagops.eviction.tokens import Tokens, pooled


@built_in("rkv_paper")
class RKVPaper(Policy):
    """R-KV (arXiv 2505.24133) as in its authors' code: importance less redundancy, per KV head.

    Departures: each sequence has its own redundancy, and survivors stay in their order.
    """

    traits = Traits(per_head=True)
    eviction_fields = ("mix_lambda", "similarity_threshold")
    budget_exceeds_window = True

    def scores(self, tokens: Tokens) -> Tensor:
        """[layers, kv_heads, tokens before the window]"""
        pages, count, eviction = tokens.pages, len(tokens), tokens.eviction
        window, mix = eviction.window, eviction.mix_lambda
        heads, older = pages.keys.shape[2], count - window
        if older <= 0:
            return pages.floats(heads, 0)
        mass = pages.mass(tokens.queries, hidden=window, shared=True).flatten(0, 1)[:, None]
        importance = pooled(mass, pages.order[:, :older].repeat_interleave(heads, 0), RADIUS)
        importance = importance.view(-1, heads, older) / tokens.queries.shape[1]
        sums = pages.floats(heads, count)
        ops.key_redundancy(sums, pages.keys, pages.slots(), eviction.similarity_threshold)
        redundancy = (sums / count).softmax(2)[..., :older]
        return mix * importance - (1 - mix) * redundancy
