"""Methods from other papers. With their defaults, each keeps the tokens that kvpress 0.5.5 does."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, normalize, pad

from flagops.checks import expected, positive, whole
from flagops.errors import UnsupportedError
from flagops.eviction.policies.base import Policy, Traits, trust
from flagops.eviction.tokens import Tokens, each_layer, uploaded
from flagops.kv import Rope


class KNorm(Policy):
    """arXiv 2406.11430: short keys draw the most attention, so they survive.

    Departure: the paper spares the first two layers, which takes a budget for each layer here.
    """

    traits = Traits(window=0, per_head=True)

    @trust
    def scores(self, tokens: Tokens) -> Tensor:
        return torch.cat([-layer.keys().norm(dim=3) for layer in each_layer(tokens)])


class KeyDiff(Policy):
    """KeyDiff (arXiv 2504.15364): the keys that point furthest from their head's mean direction.

    Departure: the paper evicts after each block of a prompt, which is `during_prefill` here.
    """

    traits = Traits(window=0, per_head=True)

    @trust
    def scores(self, tokens: Tokens) -> Tensor:
        directions = (normalize(layer.keys(), dim=3) for layer in each_layer(tokens))
        return torch.cat([-x @ normalize(x.mean(2), dim=2)[..., None] for x in directions])[..., 0]


class TOVA(Policy):
    """TOVA (arXiv 2401.06104): the attention from the newest query, over all heads.

    Departures: a prompt is cut once, at its end, and the preset always keeps the newest token.
    """

    traits = Traits(window=1)

    @trust
    def scores(self, tokens: Tokens) -> Tensor:
        return tokens.attention()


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

    @trust
    def scores(self, tokens: Tokens) -> Tensor:
        """[layers, kv_heads, tokens before the window]"""
        older = max(len(tokens) - (tokens._basis.tuning.window or 0), 0)
        votes = tokens.attention(per_head=True)[..., :older]
        return avg_pool1d(votes, 2 * self.radius + 1, 1, self.radius) if older else votes


class ExpectedAttention(Policy):
    """Expected Attention (arXiv 2510.00636): what a token will add to the output of later queries.

    Before rotation, a head's queries are taken to be normal, with the mean and covariance of those
    so far. The next `horizon` positions' mean rotation carries them forward, and then
    E[exp(q.k)] = exp(mean.k + k.covariance.k / 2). Its softmax is weighed by the value's length.
    The first `sinks` tokens always stay, and count neither as keys nor as queries. A soft cap on
    the logits is ignored.
    """

    traits = Traits(window=0, per_head=True)

    def __init__(self, horizon: int = 512, sinks: int = 4) -> None:
        self.horizon = whole("ExpectedAttention: horizon", horizon, 1)
        self.sinks = whole("ExpectedAttention: sinks", sinks)

    def observe(self, tokens: Tokens) -> None:
        """Merges the queries' moments with those before, so that no query has to be kept."""
        positions = tokens._basis.first_positions()[:, -tokens.queries.shape[1] :]
        layers = zip(tokens.queries, positions, tokens.ropes, strict=True)
        parts = zip(*(self._moments(*layer) for layer in layers), strict=True)
        count, mean, scatter = map(torch.stack, parts)
        if "count" in (before := tokens.summary):
            gap, total = mean - before["mean"], count + before["count"]
            share = count / total.clamp(min=1)
            scatter += before["scatter"] + gap.mT * gap * (before["count"] * share)
            count, mean = total, before["mean"] + gap * share
        tokens.summary.update(count=count, mean=mean, scatter=scatter)

    def _moments(self, queries: Tensor, positions: Tensor, rope: Rope | None) -> tuple[Tensor, ...]:
        """[1, 1, 1], [heads, 1, head_size] and [heads, head_size, head_size]"""
        plain = _rotated(queries.float().transpose(0, 1), rope, -positions[:, None])
        counts = (positions >= self.sinks)[None, :, None].float()
        count = counts.sum(1, keepdim=True)
        mean = (plain * counts).sum(1, keepdim=True) / count.clamp(min=1)
        centred = (plain - mean) * counts
        return count, mean, centred.mT @ centred

    @trust
    def scores(self, tokens: Tokens) -> Tensor:
        summary, scale, scores = tokens.summary, tokens._basis.pages.scale, []
        newest = tokens._basis.first_positions()[0, -1]
        future = newest + 1 + torch.arange(self.horizon, device=newest.device)
        for i, (layer, rope) in enumerate(zip(each_layer(tokens), tokens.ropes, strict=True)):
            # Turning the keys back is the same as turning the mean and covariance forward.
            keys = _rotated(layer.keys()[0, :, None, self.sinks :], rope, -future[None]) * scale
            mean, scatter = (
                summary[x][i].unflatten(0, (len(keys), -1)) for x in ("mean", "scatter")
            )
            covariance = scatter / summary["count"][i].clamp(min=1)
            logits = (keys * (mean + keys @ covariance / 2)).sum(3)
            lengths = layer.values()[0, :, self.sinks :].norm(dim=2)
            scores.append(logits.softmax(2).mean(1) * lengths)
        return pad(torch.stack(scores), (min(self.sinks, len(tokens)), 0), value=torch.inf)


def check_rope_known(policy: Policy, name: str) -> None:
    """For a caller who gave no rope, which does not say that the keys have no rotation."""
    if isinstance(policy, ExpectedAttention):
        wanted = (
            "the model's Rope, since expected-attention undoes the queries' rotation; for keys"
            " that are not rotated, Rope(torch.zeros(1))"
        )
        raise expected(name, wanted, None)


def _rotated(x: Tensor, rope: Rope | None, positions: Tensor) -> Tensor:
    """[..., tokens, head_size] under the mean rotation of `positions`, [tokens or 1, count]."""
    if rope is None:
        return x
    if rope.unshiftable:
        raise UnsupportedError(
            f"ExpectedAttention needs one fixed rotation to undo, got {rope.unshiftable!r}"
        )
    angles, pairs = positions[..., None] * uploaded(rope.inv_freq, x.device), len(rope.inv_freq)
    cos, sin = angles.cos().mean(1), angles.sin().mean(1)
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if not rope.is_neox:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


PUBLISHED: dict[str, Policy] = {
    "keydiff": KeyDiff(),
    "knorm": KNorm(),
    "tova": TOVA(),
    "expected_attention": ExpectedAttention(),
    "pyramidkv": PyramidKV(),
}
