"""TriAttention, and the calibration that `hf` and `vllm` run for it."""

from __future__ import annotations

import math
import random

import torch
from torch import Tensor
from torch.nn.functional import pad

from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens, each_layer, uploaded
from flagops.kv import Rope

CALIBRATION_TOKENS = 256
_OFFSETS = 2.0 ** torch.arange(10)  # how far ahead the expected queries stand


def calibration_ids(vocabulary: int, most: int) -> list[int]:
    """Tokenisers number frequent tokens first, so these come about as often as in a text."""
    draw, count = random.Random(0), min(CALIBRATION_TOKENS, most)
    common = vocabulary / 256  # the first are mostly single bytes, which are no more frequent
    return [int(common * (math.exp(draw.random() * math.log(257)) - 1)) for _ in range(count)]


def _pairs(x: Tensor, rope: Rope | None) -> Tensor:
    """[..., head_size] as complex numbers. What is not rotated is paired as it lies."""
    turned = len(rope.inv_freq) if rope and rope.is_neox else 0
    rest = pad(x[..., 2 * turned :], (0, x.shape[-1] % 2))
    parts = (
        torch.cat([x[..., i * turned : (i + 1) * turned], rest[..., i::2]], -1) for i in (0, 1)
    )
    return torch.complex(*parts)


class Calibration:
    """Of one layer: the sums of each head's queries before their rotation, and of their sizes."""

    def __init__(self, rope: Rope | None) -> None:
        self.rope, self.count = rope, 0
        self.sums = self.sizes = torch.zeros(())

    def turns(self, positions: Tensor, pairs: int) -> Tensor:
        """[positions, pairs]"""
        inv_freq = self.rope.inv_freq if self.rope else torch.zeros(0)
        angles = positions[:, None] * uploaded(
            pad(inv_freq, (0, pairs - len(inv_freq))), positions.device
        )
        return torch.polar(torch.ones_like(angles), angles)

    def add(self, queries: Tensor) -> None:
        """The next rotated ones, [tokens, heads, head_size], of a text that starts at 0."""
        pairs = _pairs(queries.float(), self.rope)
        positions = torch.arange(self.count, self.count + len(pairs), device=pairs.device)
        plain = pairs * self.turns(-positions, pairs.shape[2])[:, None]
        self.sums, self.sizes = self.sums + plain.sum(0), self.sizes + plain.abs().sum(0)
        self.count += len(pairs)


@built_in("triattention", {"triattention": {"granularity": "per_token"}})
class TriAttention(Policy):
    """TriAttention (arXiv 2604.04921): the logits that a head's usual query will give a key.

    Before rotation, a head's queries lie near their mean. That is turned to positions ahead, and
    what it leaves out is made up for by the key's size. So no query is needed at run time.
    Departures: the calibration's tokens are drawn by lot, it looks at most 512 positions ahead, and
    a layer's heads keep the same tokens, by the mean of their softmaxes.
    """

    traits = Traits(window=0)
    eviction_fields = ("buffer",)
    calibrates = True
    why_rope_is_needed = "triattention turns its queries ahead"
    why_model_is_needed = "triattention calibrates itself on a model, in flagops.hf or vLLM"

    def scores(self, tokens: Tokens) -> Tensor:
        layers = zip(each_layer(tokens), tokens.calibration, strict=True)
        return torch.stack([self._scores(*layer) for layer in layers])

    def _scores(self, layer: Tokens, known: Calibration) -> Tensor:
        keys = _pairs(layer.keys()[0], known.rope)
        ahead = layer.positions[0, -1] + uploaded(_OFFSETS, keys.device)
        expected = known.sums * known.turns(ahead, keys.shape[2]).mean(0)
        spread = known.sizes - known.sums.abs()
        expected, spread = (x.unflatten(0, (len(keys), -1)) for x in (expected, spread))
        real = (torch.view_as_real(x).flatten(2) for x in (expected, keys))
        logits = next(real) @ next(real).mT + spread @ keys.abs().mT
        return (logits * (layer.pages.scale / known.count)).softmax(2).mean((0, 1))
