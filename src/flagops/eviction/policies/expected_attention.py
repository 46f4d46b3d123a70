"""Expected Attention. With its defaults, it keeps what kvpress 0.5.5 does."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from flagops.checks import whole
from flagops.errors import UnsupportedError
from flagops.eviction.policies.base import Policy, Traits, built_in
from flagops.eviction.tokens import Tokens, each_layer, uploaded
from flagops.kv import Rope


@built_in("expected_attention")
class ExpectedAttention(Policy):
    """Expected Attention (arXiv 2510.00636): what a token will add to the output of later queries.

    Before rotation, a head's queries are taken to be normal, with the mean and covariance of those
    so far. The next `horizon` positions' mean rotation carries them forward, and then
    E[exp(q.k)] = exp(mean.k + k.covariance.k / 2). Its softmax is weighed by the value's length.
    The first `sinks` tokens always stay, and count neither as keys nor as queries. A soft cap on
    the logits is ignored.
    """

    traits = Traits(window=0, per_head=True)
    why_rope_is_needed = "expected-attention undoes the queries' rotation"

    def __init__(self, horizon: int = 512, sinks: int = 4) -> None:
        self.horizon = whole("ExpectedAttention: horizon", horizon, 1)
        self.sinks = whole("ExpectedAttention: sinks", sinks)

    def observe(self, tokens: Tokens) -> None:
        """Merges the queries' moments with those before, so that no query has to be kept."""
        positions = tokens.first_positions()[:, -tokens.queries.shape[1] :]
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

    def scores(self, tokens: Tokens) -> Tensor:
        summary, scale, scores = tokens.summary, tokens.pages.scale, []
        newest = tokens.first_positions()[0, -1]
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
