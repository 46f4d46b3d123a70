"""PyramidKV. With its defaults, it keeps what kvpress 0.5.5 does."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import avg_pool1d

from flagops.checks import expected, positive, whole
from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens


@built_in("pyramidkv")
class PyramidKV(Policy):
    """PyramidKV (arXiv 2406.02069): SnapKV by head, with budgets that fall evenly with depth.

    The last layer gets the mean budget over `beta`. Departures: a budget includes the window, and
    if the last layer's could not hold that, all layers get the same.
    """

    traits = Traits(window=64, per_head=True)

    def __init__(self, beta: float = 20.0, radius: int = 2) -> None:
        self.beta = positive("PyramidKV: beta", beta)
        self.radius = whole("PyramidKV: radius", radius)
        if self.beta < 1:
            raise expected("PyramidKV: beta", "at least 1", beta)

    def layer_budgets(self, mean: float, layers: int, prompt: int, window: int) -> Sequence[int]:
        first = min(2 * mean - mean / self.beta, prompt - window)
        last = 2 * mean - first
        if layers == 1 or not window <= last <= first:
            return [max(round(mean), 1)] * layers
        return [round(first - (first - last) / (layers - 1) * i) for i in range(layers)]

    def scores(self, tokens: Tokens) -> Tensor:
        """[layers, kv_heads, tokens before the window]"""
        older = max(len(tokens) - (tokens.eviction.window or 0), 0)
        votes = tokens.attention(per_head=True)[..., :older]
        return avg_pool1d(votes, 2 * self.radius + 1, 1, self.radius) if older else votes
