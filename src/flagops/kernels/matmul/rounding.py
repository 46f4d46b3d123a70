"""Rounds a plain weight to codes of 8 or 4 bits. docs/quantisation.md explains the method."""

from collections.abc import Iterator

import torch
from torch import Tensor

from flagops.checks import expected
from flagops.kernels.matmul.layout import GROUP, padded
from flagops.kernels.matmul.packing import Quantised, check_weight, checked_group_size, pack_codes
from flagops.runtime.spec import FLOATS

_PIECE = 1 << 18  # weights that are held as float32 at once, so that they stay in a cache
_LEAST = 2**-24  # in float16
# These gave SmolLM2-360M and -1.7B the least error, weighted by its effect on their predictions.
_BY_KURTOSIS, _BY_SCALE, _RANGES = -0.4, -4, (1.02, 0.96, 0.9)


def _pieces(matrix: Tensor) -> Iterator[Tensor]:
    rows = len(matrix) if matrix.is_meta else max(_PIECE // matrix.shape[1], 1)
    return (piece.float() for piece in matrix.detach().split(rows))


def input_scales(weight: Tensor) -> Tensor:
    """For `quantise`: small for the inputs whose weights should be rounded finely.

    A column whose weights have heavy tails tends to meet large inputs.
    """
    check_weight("input_scales: weight", weight, FLOATS)
    if weight.ndim == 3:
        return torch.stack(list(map(input_scales, weight)))
    second, fourth = torch.zeros(2, weight.shape[1], dtype=torch.float32, device=weight.device)
    for piece in _pieces(weight):
        squares = piece.square()
        squares /= squares.mean(1, keepdim=True).clamp(min=1e-30)
        second += squares.sum(0)
        fourth += squares.square_().sum(0)
    powers = (fourth / second / second).log2() * _BY_KURTOSIS
    powers = (powers - powers.nanmedian()).nan_to_num(0).clamp(-4, 1)
    return (powers.mul(16).round() / 16).exp2()  # coarse, so the order of a sum has no say


def _nearest(groups: Tensor, steps: Tensor, zeros: Tensor) -> Tensor:
    """Codes less their zero points."""
    return groups.div(steps.clamp(min=_LEAST)).round_().clamp_(-zeros, 15 - zeros)


def _searched(groups: Tensor, low: Tensor, high: Tensor, importance: Tensor) -> Tensor:
    """Steps and zero points. Of a few ranges, each with its step fitted, the best is kept."""
    best = None
    for share in _RANGES:
        steps = ((high - low) * (share / 15)).clamp(min=_LEAST)
        zeros = (7.5 - (high + low) / 2 / steps).round().clamp(0, 15)
        codes = _nearest(groups, steps, zeros)
        weighted = codes * importance
        along, length = (weighted * groups).sum(0), weighted.mul_(codes).sum(0)
        steps = along / length.clamp(min=1e-30)
        found = torch.stack([along * steps, steps, zeros])  # the first is what the fit explains
        best = found if best is None else torch.where(found[0] > best[0], found, best)
    assert best is not None
    return best[1:]


def _rounded(rows: Tensor, bits: int, size: int, scales: Tensor | None) -> list[Tensor]:
    """The codes, steps and zero points of some outputs."""

    def by_place(x: Tensor) -> Tensor:
        """[size, outputs, groups], since torch is fastest across a leading axis."""
        return padded(x, 1, size).unflatten(1, (-1, size)).permute(2, 0, 1).contiguous()

    groups = by_place(rows if scales is None else rows / scales)
    low, high = groups.amin(0).clamp(max=0), groups.amax(0).clamp(min=0)
    if bits == 8:
        steps = (torch.maximum(high, -low) / 127).half().float()
        codes, zeros = groups.div(steps.clamp(min=_LEAST)).round_().clamp_(-127, 127), low * 0
    else:
        if scales is None:
            steps = ((high - low) / 15).half().float()
            zeros = (-low / steps.clamp(min=_LEAST)).round().clamp(0, 15)
        else:
            steps, zeros = _searched(groups, low, high, by_place(scales[None] ** _BY_SCALE))
        codes = _nearest(groups, steps.half().float(), zeros).add_(zeros)
    codes = codes.char().permute(1, 2, 0).flatten(1)[:, : rows.shape[1]]
    return [codes, steps.half(), zeros.char()]


def _check_scales(scales: Tensor, weight: Tensor) -> None:
    shape = *weight.shape[:-2], weight.shape[-1]
    wanted = f"float32 of shape {shape} on {weight.device}"
    if not isinstance(scales, Tensor):
        raise expected("quantise: input_scales", wanted, type(scales).__name__)
    if (scales.dtype, scales.shape, scales.device) != (torch.float32, shape, weight.device):
        got = f"{scales.dtype} of shape {tuple(scales.shape)} on {scales.device}"
        raise expected("quantise: input_scales", wanted, got)
    if not scales.is_meta and not scales.log2().abs().le(10).all():
        raise expected("quantise: input_scales", "values from 1/1024 to 1024", "others")


def quantise(
    weight: Tensor, bits: int, group_size: int = GROUP, input_scales: Tensor | None = None
) -> Quantised:
    """Rounds each group to the nearest codes, which span it. Only 4 bits have zero points.

    With `input_scales`, `weight / input_scales` is rounded, and the product must be given them
    too. At 4 bits, each group's range is then the one that best serves the inputs of small scale.
    """
    check_weight("quantise: weight", weight, FLOATS)
    size = checked_group_size("quantise", bits, group_size, weight.shape[-1])
    if input_scales is not None:
        _check_scales(input_scales, weight)
    matrices = weight if weight.ndim == 3 else [weight]
    each = [None] * len(matrices) if input_scales is None else torch.atleast_2d(input_scales)
    parts = [
        _rounded(rows, bits, size, scales)
        for matrix, scales in zip(matrices, each, strict=True)
        for rows in _pieces(matrix)
    ]
    codes, steps, zeros = (
        torch.cat(kind).unflatten(0, weight.shape[:-1]) for kind in zip(*parts, strict=True)
    )
    parts.clear()
    if not weight.is_meta and not steps.isfinite().all():
        raise expected("quantise: weight", "finite values whose scales fit float16", "others")
    return pack_codes(codes, steps, zeros if bits == 4 else None, bits, size)


def for_serving(
    weight: Tensor, bits: int, whole: Tensor | None = None
) -> tuple[Quantised, Tensor | None]:
    """As vLLM and `flagops.hf` quantise, with the input scales of `whole` if it is a part."""
    scales = input_scales(weight if whole is None else whole) if bits == 4 else None
    return quantise(weight, bits, input_scales=scales), scales
