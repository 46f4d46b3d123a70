"""Weights in the order that the products read them. docs/quantisation.md describes the formats."""

from typing import NamedTuple

import torch
from torch import Tensor

from flagops.checks import expected, whole
from flagops.runtime.spec import FLOATS, FP8, dtype_name

PANEL = 64  # outputs that are computed together
STRIP = 16  # of those, how many lie together: a CPU core reads faster from several places at once
GROUP = 32  # inputs that are multiplied as integers at once


class Quantised(NamedTuple):
    """The arguments of `weight_only_linear` that describe its weight, in their order."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    group_size: int


def steps_of(dtype: torch.dtype) -> int:
    """How many of an output's weights lie side by side: a CPU's dot instructions take 32 bits."""
    return {torch.bfloat16: 2, torch.int8: 4, torch.uint8: 4}.get(dtype, 1)


def _check(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor) or x.ndim not in (2, 3) or not x.numel():
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise expected(name, "a tensor [outputs, inputs], or one for each expert", got)
    if x.dtype not in dtypes:
        raise expected(name, " or ".join(map(dtype_name, dtypes)), dtype_name(x.dtype))


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to multiples of these."""
    *outer, height, width = x.shape
    if not (height % rows or width % columns):
        return x
    padded = x.new_zeros(*outer, height + -height % rows, width + -width % columns)
    padded[..., :height, :width] = x
    return padded


def _panels(by_group: Tensor) -> Tensor:
    """[outputs, groups] as [panels, groups, PANEL]."""
    panels = _padded(by_group.detach(), PANEL, 1).unflatten(-2, (-1, PANEL))
    return panels.mT.clone(memory_format=torch.contiguous_format)


def _strips(x: Tensor) -> Tensor:
    """[outputs, inputs] as [PANEL / STRIP, panels, inputs / steps, STRIP, steps]."""
    steps = steps_of(x.dtype)
    words = _padded(x.detach(), PANEL, steps).unflatten(-1, (-1, steps))
    if steps > 1:  # torch moves int32 several times as fast, if they start on a whole word
        flat = words.contiguous().view(-1)
        flat = flat.clone() if flat.storage_offset() % steps else flat
        words = flat.view(torch.int32).view(*words.shape[:-1], 1)
    strips = words.unflatten(-3, (-1, PANEL // STRIP, STRIP)).transpose(-5, -4).transpose(-3, -2)
    return strips.clone(memory_format=torch.contiguous_format).view(x.dtype)


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] as `linear`, `scaled_mm` and `fused_moe` read it fastest. It is a copy."""
    _check("pack: weight", weight, (*FLOATS, *FP8, torch.int8))
    return _strips(weight)


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The reverse of `pack`."""
    by_output = packed.transpose(-3, -2).transpose(-5, -4)
    return by_output.flatten(-2).flatten(-4, -2)[..., :outputs, :inputs]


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
    if bits == 4:  # a byte's low half is of one run of 32 inputs, and its high half of the next
        halves = _padded(codes.to(torch.uint8), 1, 2 * GROUP).unflatten(-1, (-1, 2, GROUP))
        codes = (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(-2)
    else:
        codes = _padded(codes.to(torch.int8), 1, GROUP)
    zeros = None if zeros is None else _panels(zeros.to(torch.int8))
    return Quantised(_strips(codes), _panels(scales), zeros, group_size)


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
        groups = _padded(rows, 1, size).unflatten(-1, (-1, size)).float()
        low, high = (
            groups.amin(-1, keepdim=True).clamp(max=0),
            groups.amax(-1, keepdim=True).clamp(min=0),
        )
        scales = ((high - low) / 15 if bits == 4 else torch.maximum(high, -low) / 127).half()
        if not weight.is_meta and not scales.isfinite().all():
            raise expected("quantise: weight", "finite values whose scales fit float16", "others")
        steps = scales.float().clamp(min=2**-24)
        zeros = (-low / steps).round().clamp(0, 15) if bits == 4 else None
        codes = groups.div(steps).round_()
        codes = codes.clamp_(-127, 127) if zeros is None else codes.add_(zeros).clamp_(0, 15)
        codes, zeros = (
            codes.flatten(-2)[..., :inputs].char(),
            None if zeros is None else zeros[..., 0].char(),
        )
        parts.append(pack_codes(codes, scales[..., 0], zeros, bits, size))
    every = list(zip(*parts, strict=True))
    joined = None if bits == 8 else torch.cat(every[2], -3)
    return Quantised(torch.cat(every[0], -4), torch.cat(every[1], -3), joined, size)


def dequantise(weight: Quantised, outputs: int, inputs: int) -> Tensor:
    """The float32 [outputs, inputs] that a quantised weight stands for."""
    codes = unpack(weight.codes, outputs, inputs + 2 * GROUP)
    middle = 0
    if codes.dtype == torch.uint8:
        runs, middle = codes.unflatten(-1, (-1, GROUP)), 8
        codes = torch.stack([runs & 15, runs >> 4], -2).flatten(-3)

    def each(by_group: Tensor) -> Tensor:
        groups = torch.arange(inputs, device=codes.device) // weight.group_size
        return by_group.mT.flatten(-3, -2)[..., :outputs, groups].float()

    zeros = middle if weight.zeros is None else each(weight.zeros)
    return (codes[..., :inputs].float() - zeros) * each(weight.scales)
