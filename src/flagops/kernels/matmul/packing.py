"""Checks and packs weights for the products, and the reverse."""

from typing import NamedTuple

import torch
from torch import Tensor

from flagops.checks import expected, whole
from flagops.kernels.matmul import layout
from flagops.kernels.matmul.layout import GROUP, padded
from flagops.runtime.spec import FLOATS, FP8, dtype_name

# Four bits under one-byte scales are E2M1 floats: MXFP4's with exponents, or NVFP4's.
E2M1_GROUPS = {torch.uint8: 32, torch.float8_e4m3fn: 16}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Quantised(NamedTuple):
    """The arguments of `weight_only_linear` that describe its weight, in their order."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    group_size: int


def check_weight(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor) or x.ndim not in (2, 3) or not x.numel():
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise expected(name, "a tensor [outputs, inputs], or one for each expert", got)
    if x.dtype not in dtypes:
        raise expected(name, " or ".join(map(dtype_name, dtypes)), dtype_name(x.dtype))


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] as `linear`, `scaled_mm` and `fused_moe` read it fastest. It is a copy."""
    check_weight("pack: weight", weight, (*FLOATS, *FP8, torch.int8))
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
    check_weight("pack_codes: codes", codes, integers)
    check_weight("pack_codes: scales", scales, FLOATS)
    group_size = checked_group_size("pack_codes", bits, group_size, codes.shape[-1])
    shape = (*codes.shape[:-1], -(-codes.shape[-1] // group_size))
    if zeros is not None:
        check_weight("pack_codes: zeros", zeros, integers)
    low, high = (0, 15) if bits == 4 else (-128, 127)
    for name, x in (("scales", scales), ("zeros", zeros)):
        if x is not None and x.shape != shape:
            raise expected(f"pack_codes: {name}", f"shape {shape}", tuple(x.shape))
    for name, x in (("codes", codes), ("zeros", zeros)):
        if x is not None and not x.is_meta:
            least, most = map(int, x.aminmax())
            if least < low or most > high:
                raise expected(f"pack_codes: {name}", f"{low} to {high}", f"{least} to {most}")
    codes = layout.to_nibbles(codes, GROUP) if bits == 4 else padded(codes.to(torch.int8), 1, GROUP)
    zeros = None if zeros is None else layout.to_panels(zeros.to(torch.int8))
    return Quantised(layout.to_strips(codes), layout.to_panels(scales), zeros, group_size)


def has_nan(x: Tensor) -> bool:
    """Of e4m3 or of exponents, without a wide copy."""
    bits = x.view(torch.uint8)
    return int(bits.max()) == 255 or (
        x.is_floating_point() and int(x.view(torch.int8).max()) == 127
    )


def pack_floats(codes: Tensor, scales: Tensor, group_size: int) -> Quantised:
    """Packs the weight `codes * scales`, whose codes are floats of 8 or 4 bits.

    Args:
        codes: [outputs, inputs] in float8_e4m3fn, or [outputs, inputs / 2] in uint8 with two E2M1
            codes in each, the first in its low half.
        scales: [outputs, groups]. Floats for e4m3. For E2M1, MXFP4's exponents in uint8, or NVFP4's
            float8_e4m3fn.
        group_size: For e4m3 a multiple of 32, or -1 for one group. 32 for MXFP4, and 16 for NVFP4.
    """
    check_weight("pack_floats: codes", codes, (torch.float8_e4m3fn, torch.uint8))
    is_e2m1 = codes.dtype == torch.uint8
    check_weight("pack_floats: scales", scales, tuple(E2M1_GROUPS) if is_e2m1 else FLOATS)
    inputs = codes.shape[-1] * (1 + is_e2m1)
    if not is_e2m1:
        group_size = checked_group_size("pack_floats", 8, group_size, inputs)
    elif group_size != (wanted := E2M1_GROUPS[scales.dtype]):
        raise expected("pack_floats: group_size", f"{wanted}, as these scales have", group_size)
    if scales.shape != (shape := (*codes.shape[:-1], -(-inputs // group_size))):
        raise expected("pack_floats: scales", f"shape {shape}", tuple(scales.shape))
    if not codes.is_meta:
        if not is_e2m1 and has_nan(codes):
            raise expected("pack_floats: codes", "numbers", "NaN")
        if has_nan(scales) if is_e2m1 else not scales.isfinite().all():
            raise expected("pack_floats: scales", "finite numbers", "NaN or an infinity")
    if is_e2m1:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        codes = layout.to_nibbles(nibbles, group_size)
    return Quantised(layout.to_strips(codes), layout.to_panels(scales), None, group_size)


def checked_group_size(call: str, bits: int, group_size: int, inputs: int) -> int:
    if bits not in (4, 8):
        raise expected(f"{call}: bits", "4 or 8", repr(bits))
    if whole(f"{call}: group_size", group_size, None) == -1 or group_size >= inputs:
        return inputs + -inputs % GROUP
    if group_size < 1 or group_size % GROUP:
        raise expected(f"{call}: group_size", f"a multiple of {GROUP}, or -1", group_size)
    return group_size


def dequantise(weight: Quantised, outputs: int, inputs: int) -> Tensor:
    """The float32 [outputs, inputs] that a quantised weight stands for."""
    codes = unpack(weight.codes, outputs, inputs + 2 * GROUP)
    scales, middle = weight.scales.float(), 0
    if codes.dtype == torch.uint8:
        codes, middle = layout.from_nibbles(codes, layout.run_length(weight.group_size)), 8
    if weight.scales.dtype in E2M1_GROUPS:
        sizes = torch.tensor(_E2M1, device=codes.device)
        codes, middle = torch.cat([sizes, -sizes])[codes.int()], 0
        scales = (scales - 127).exp2() if weight.scales.dtype == torch.uint8 else scales

    def each(by_group: Tensor) -> Tensor:
        groups = torch.arange(inputs, device=codes.device) // weight.group_size
        return layout.from_panels(by_group)[..., :outputs, groups].float()

    zeros = middle if weight.zeros is None else each(weight.zeros)
    return (codes[..., :inputs].float() - zeros) * each(scales)
