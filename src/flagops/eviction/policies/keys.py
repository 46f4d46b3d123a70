"""Policies that read keys alone. Each keeps what kvpress 0.5.5 does."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens, each_layer


@built_in("keydiff")
class KeyDiff(Policy):
    """KeyDiff (arXiv 2504.15364): the keys that point furthest from their head's mean direction.

    Departure: the paper evicts after each block of a prompt, which is `during_prefill` here.
    """

    traits = Traits(window=0, per_head=True)

    def scores(self, tokens: Tokens) -> Tensor:
        directions = (normalize(layer.keys(), dim=3) for layer in each_layer(tokens))
        return torch.cat([-x @ normalize(x.mean(2), dim=2)[..., None] for x in directions])[..., 0]


@built_in("knorm")
class KNorm(Policy):
    """arXiv 2406.11430: short keys draw the most attention, so they survive.

    Departure: the paper spares the first two layers, which takes a budget for each layer here.
    """

    traits = Traits(window=0, per_head=True)

    def scores(self, tokens: Tokens) -> Tensor:
        return torch.cat([-layer.keys().norm(dim=3) for layer in each_layer(tokens)])
