"""Rounds a plain weight to codes of 8 or 4 bits."""

import torch
from torch import Tensor

from flagops.checks import expected
from flagops.kernels.matmul.layout import GROUP, PANEL, padded
from flagops.kernels.matmul.packing import Quantised, check_weight, checked_group_size, pack_codes
from flagops.runtime.spec import FLOATS


def quantise(weight: Tensor, bits: int, group_size: int = GROUP) -> Quantised:
    """Rounds each group to the nearest codes, which span it. Only 4 bits have zero points."""
    check_weight("quantise: weight", weight, FLOATS)
    inputs = weight.shape[-1]
    size = checked_group_size("quantise", bits, group_size, inputs)
    parts = []
    for rows in weight.detach().split(16 * PANEL, -2):  # so that little is held as float32
        groups = padded(rows, 1, size).unflatten(-1, (-1, size)).float()
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low) / 15 if bits == 4 else torch.maximum(high, -low) / 127).half()
        if not weight.is_meta and not scales.isfinite().all():
            raise expected("quantise: weight", "finite values whose scales fit float16", "others")
        divisors = scales.float().clamp(min=2**-24)
        zeros = (-low / divisors).round().clamp(0, 15) if bits == 4 else None
        codes = groups.div(divisors).round_()
        codes = codes.clamp_(-127, 127) if zeros is None else codes.add_(zeros).clamp_(0, 15)
        codes = codes.flatten(-2)[..., :inputs].char()
        zeros = None if zeros is None else zeros[..., 0].char()
        parts.append(pack_codes(codes, scales[..., 0], zeros, bits, size))
    every = list(zip(*parts, strict=True))
    joined = None if bits == 8 else torch.cat(every[2], -3)
    return Quantised(torch.cat(every[0], -4), torch.cat(every[1], -3), joined, size)
