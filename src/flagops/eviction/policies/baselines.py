"""Policies that read no key."""

import torch
from torch import Tensor

from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens, uploaded


@built_in("recent")
class Recent(Policy):
    """The first and the newest tokens, as in StreamingLLM (arXiv 2309.17453).

    Departure: survivors keep their positions, unless `rerotate` is set.
    """

    traits = Traits(window=0)

    def scores(self, tokens: Tokens) -> Tensor:
        scores = tokens.pages.floats(len(tokens))
        return scores.copy_(torch.arange(len(tokens), device=scores.device))


@built_in("random")
class Random(Policy):
    """The baseline that a score must beat: an even draw from all that the sequence has seen.

    A token's lot follows from the seed, the layer and its first position, and never changes.
    """

    traits = Traits(window=0)
    eviction_fields = ("seed",)

    def scores(self, tokens: Tokens) -> Tensor:
        origins = tokens.first_positions()
        layers = uploaded(tokens.layers, origins.device)[:, None]
        lots = _scrambled(_scrambled(_scrambled(layers) ^ tokens.eviction.seed) + origins)
        return (lots & 0xFFFFFF).float() / 2**24


def _scrambled(x: Tensor) -> Tensor:
    """The finaliser of SplitMix64, in signed integers that wrap."""
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9 - 2**64),
        (27, 0x94D049BB133111EB - 2**64),
        (31, 1),
    ):
        x = (x ^ (x >> shift) & (1 << 64 - shift) - 1) * factor
    return x
