"""Checks, rounds and packs weights for the products, and the reverse."""

from typing import NamedTuple

import torch
from torch import Tensor

from flagops.checks import expected, whole
from flagops.kernels.matmul import layout
from flagops.kernels.matmul.layout import GROUP, PANEL, padded
from flagops.runtime.spec import FLOATS, FP8, dtype_name


class Quantised(NamedTuple):
    """The arguments of `weight_only_linear` that describe its weight, in their order."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    group_size: int


def _check(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor) or x.ndim not in (2, 3) or not x.numel():
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise expected(name, "a tensor [outputs, inputs], or one for each expert", got)
    if x.dtype not in dtypes:
        raise expected(name, " or ".join(map(dtype_name, dtypes)), dtype_name(x.dtype))


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] as `linear`, `scaled_mm` and `fused_moe` read it fastest. It is a copy."""
    _check("pack: weight", weight, (*FLOATS, *FP8, torch.int8))
    return layout.to_strips(weight)


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The reverse of `pack`."""
    return layout.from_strips(packed)[..., :outputs, :inputs]


def pack_codes(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int
) -> Quantised:
    """Packs the weight `(codes - zeros) * scales`.

    Args:
        codes: [outputs, inputs]: from 0 to 15 for 4 bits, and from -128 to 127 for 8.
        scales: [outputs, groups].
        zeros: Like `scales`, in the codes' range. None is 8 for 4 bits, and 0 for 8.
        group_size: A multiple of 32, or -1 for one group. The last group may be short.
    """
    integers = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
    _check("pack_codes: codes", codes, integers)
    _check("pack_codes: scales", scales, FLOATS)
    group_size = _group_size("pack_codes", bits, group_size, codes.shape[-1])
    shape = (*codes.shape[:-1], -(-codes.shape[-1] // group_size))
    if zeros is not None:
        _check("pack_codes: zeros", zeros, integers)
    low, high = (0, 15) if bits == 4 else (-128, 127)
    for name, x in (("scales", scales), ("zeros", zeros)):
        if x is not None and x.shape != shape:
            raise expected(f"pack_codes: {name}", f"shape {shape}", tuple(x.shape))
    for name, x in (("codes", codes), ("zeros", zeros)):
        if x is not None and not x.is_meta:
            least, most = map(int, x.aminmax())
            if least < low or most > high:
                raise expected(f"pack_codes: {name}", f"{low} to {high}", f"{least} to {most}")
    codes = layout.to_nibbles(codes) if bits == 4 else padded(codes.to(torch.int8), 1, GROUP)
    zeros = None if zeros is None else layout.to_panels(zeros.to(torch.int8))
    return Quantised(layout.to_strips(codes), layout.to_panels(scales), zeros, group_size)


def _group_size(call: str, bits: int, group_size: int, inputs: int) -> int:
    if bits not in (4, 8):
        raise expected(f"{call}: bits", "4 or 8", repr(bits))
    if whole(f"{call}: group_size", group_size, None) == -1 or group_size >= inputs:
        return inputs + -inputs % GROUP
    if group_size < 1 or group_size % GROUP:
        raise expected(f"{call}: group_size", f"a multiple of {GROUP}, or -1", group_size)
    return group_size


def quantise(weight: Tensor, bits: int, group_size: int = GROUP) -> Quantised:
    """Rounds each group to the nearest codes, which span it. Only 4 bits have zero points."""
    _check("quantise: weight", weight, FLOATS)
    inputs = weight.shape[-1]
    size = _group_size("quantise", bits, group_size, inputs)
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


def dequantise(weight: Quantised, outputs: int, inputs: int) -> Tensor:
    """The float32 [outputs, inputs] that a quantised weight stands for."""
    codes = unpack(weight.codes, outputs, inputs + 2 * GROUP)
    middle = 0
    if codes.dtype == torch.uint8:
        codes, middle = layout.from_nibbles(codes), 8

    def each(by_group: Tensor) -> Tensor:
        groups = torch.arange(inputs, device=codes.device) // weight.group_size
        return layout.from_panels(by_group)[..., :outputs, groups].float()

    zeros = middle if weight.zeros is None else each(weight.zeros)
    return (codes[..., :inputs].float() - zeros) * each(weight.scales)
