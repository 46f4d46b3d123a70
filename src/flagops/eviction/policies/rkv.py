"""R-KV as in the reference."""

from torch import Tensor

from flagops.eviction.policies.base import RADIUS, Policy, built_in
from flagops.eviction.tokens import Tokens


@built_in("rkv", {"adaptive-rkv": {"refined_algorithm": "diversekv"}, "rkv": {}})
class RKV(Policy):
    """The importance term of R-KV (arXiv 2505.24133): the pooled attention of the last queries.

    Departures, as in the reference: heads are averaged, the queries are forgotten at each
    eviction, and redundancy is left to a refiner.
    """

    def scores(self, tokens: Tokens) -> Tensor:
        return tokens.attention(RADIUS) / (tokens.queries.shape[1] * tokens.queries.shape[2])
