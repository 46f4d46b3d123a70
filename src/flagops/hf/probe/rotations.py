"""How a layer's queries and keys depend on their position."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    buffer: str | None  # the path of its frequencies in the decoder; None if it turns nothing
    is_neox: bool = True
    sign: int = 1


def error(actual: Tensor, wanted: Tensor) -> Tensor:
    """For each index of the first axis, as a share of what is wanted there."""
    actual, wanted = actual.flatten(1).float(), wanted.flatten(1).float()
    return (actual - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)


def _turned(heads: Tensor, angles: Tensor, is_neox: bool) -> Tensor:
    """[heads, head_size] by [positions, pairs]."""
    pairs, result = angles.shape[1], heads.repeat(len(angles), 1, 1)
    first, second = (slice(0, pairs), slice(pairs, 2 * pairs))
    if not is_neox:
        first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    result[..., first] = heads[:, first] * cos - heads[:, second] * sin
    result[..., second] = heads[:, second] * cos + heads[:, first] * sin
    return result


def best(
    heads: Tensor, positions: list[int], frequencies: dict[str, Tensor]
) -> tuple[Rotation, float]:
    """The rotation that comes closest to `heads`, and its error.

    They are [positions, heads, head_size], of one token. The first position is 0.
    """
    heads, errors = heads.float().cpu(), {}
    times = torch.tensor(positions, dtype=torch.float32, device="cpu")[:, None]
    for name, own in frequencies.items():
        if own.ndim == 1 and 0 < 2 * len(own) <= heads.shape[-1]:
            for rotation in (Rotation(name, x, sign) for sign in (1, -1) for x in (True, False)):
                turned = _turned(
                    heads[0], times * own.float().cpu() * rotation.sign, rotation.is_neox
                )
                errors[rotation] = float(error(turned, heads).max())
    errors[Rotation(None)] = float(error(heads[:1].expand_as(heads), heads).max())
    return min(errors.items(), key=lambda item: item[1])
