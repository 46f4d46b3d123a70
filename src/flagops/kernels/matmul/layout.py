"""The order of a packed weight, for the host and for kernels. docs/quantisation.md has more.

Weights lie as [PANEL / STRIP, panels, words, STRIP, per_word]. The scales and zero points of their
groups lie as [panels, groups, PANEL]. An axis of experts may come first. lowering/layout.py is the
other side: a CPU multiplies the strips as they lie.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.lowering.tuples import varying
from flagops.runtime.plan import ceil_div
from flagops.runtime.spec import TensorSpec

PANEL = 64  # outputs that are computed together
STRIP = 16  # of those, how many lie together: a CPU core reads faster from several places at once
GROUP = 32  # inputs that are multiplied as integers at once
_PANEL, _STRIP = tl.constexpr(PANEL), tl.constexpr(STRIP)


def per_word(dtype: torch.dtype) -> int:
    """How many of an output's weights lie side by side: a CPU's dot instructions take 32 bits."""
    return {torch.bfloat16: 2, torch.int8: 4, torch.uint8: 4}.get(dtype, 1)


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to multiples of these."""
    *outer, height, width = x.shape
    if not (height % rows or width % columns):
        return x
    larger = x.new_zeros(*outer, height + -height % rows, width + -width % columns)
    larger[..., :height, :width] = x
    return larger


def to_panels(by_group: Tensor) -> Tensor:
    """From [outputs, groups]."""
    panels = padded(by_group.detach(), PANEL, 1).unflatten(-2, (-1, PANEL))
    return panels.mT.clone(memory_format=torch.contiguous_format)


def to_strips(x: Tensor) -> Tensor:
    """From [outputs, inputs]."""
    count = per_word(x.dtype)
    words = padded(x.detach(), PANEL, count).unflatten(-1, (-1, count))
    if count > 1:  # torch moves int32 several times as fast, if they start on a whole word
        flat = words.contiguous().view(-1)
        flat = flat.clone() if flat.storage_offset() % count else flat
        words = flat.view(torch.int32).view(*words.shape[:-1], 1)
    strips = words.unflatten(-3, (-1, PANEL // STRIP, STRIP)).transpose(-5, -4).transpose(-3, -2)
    return strips.clone(memory_format=torch.contiguous_format).view(x.dtype)


def from_panels(panels: Tensor) -> Tensor:
    return panels.mT.flatten(-3, -2)


def from_strips(strips: Tensor) -> Tensor:
    return strips.transpose(-3, -2).transpose(-5, -4).flatten(-2).flatten(-4, -2)


def run_length(group_size: int) -> int:
    """How many inputs are multiplied as integers at once. Only NVFP4's groups are shorter."""
    return GROUP // 2 if group_size == GROUP // 2 else GROUP


def to_nibbles(codes: Tensor, run: int) -> Tensor:
    """A byte's low half is of one run of inputs, and its high half of the next."""
    halves = padded(codes.to(torch.uint8), 1, 2 * run).unflatten(-1, (-1, 2, run))
    return (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(-2)


def from_nibbles(codes: Tensor, run: int) -> Tensor:
    runs = codes.unflatten(-1, (-1, run))
    return torch.stack([runs & 15, runs >> 4], -2).flatten(-3)


class Strips(NamedTuple):
    """A packed weight, as a kernel takes it."""

    ptr: Any
    expert_stride: int
    panel_stride: int
    strip_stride: int
    PER_WORD: tl.constexpr


@varying("ptr")
class Panels(NamedTuple):
    """Scales or zero points, likewise."""

    ptr: Any
    expert_stride: int
    panel_stride: int


def _check(x: TensorSpec, dtypes: Any, outer: tuple[int, ...], panel: tuple[int, ...]) -> None:
    x.expect(dtypes, *outer, *panel)
    strides = x.strides[-len(panel) :]
    if any(n > 1 and strides[i] != math.prod(panel[i + 1 :]) for i, n in enumerate(panel)):
        raise x.error("contiguous panels, as flagops.weights packs them", f"strides {x.strides}")


def strips(
    x: TensorSpec, dtypes: Any, experts: tuple[int, ...], outputs: int, inputs: int
) -> Strips:
    """Checks that `x` is such a weight. `experts` is the size of a leading axis."""
    count, outer = per_word(x.dtype), (*experts, PANEL // STRIP, ceil_div(outputs, PANEL))
    _check(x, dtypes, outer, (ceil_div(inputs, count), STRIP, count))
    expert_stride = x.strides[0] if experts else 0
    return Strips(x, expert_stride, x.strides[-4], x.strides[-5], tl.constexpr(count))


def code_strips(
    x: TensorSpec, experts: tuple[int, ...], outputs: int, inputs: int, run: int
) -> Strips:
    """Of codes, which come in whole runs: int8, or two of 4 bits in a uint8."""
    runs = ceil_div(inputs, 2 * run if x.dtype == torch.uint8 else run)
    return strips(x, (torch.int8, torch.uint8), experts, outputs, runs * run)


def panels(
    x: TensorSpec, dtypes: Any, experts: tuple[int, ...], outputs: int, groups: int
) -> Panels:
    _check(x, dtypes, (*experts, ceil_div(outputs, PANEL)), (groups, PANEL))
    return Panels(x, x.strides[0] if experts else 0, x.strides[-3])


@triton.jit
def _panel_start(packed, tile):
    panel = (tile.column // _PANEL).to(tl.int64)
    return packed.ptr + tile.expert * packed.expert_stride + panel * packed.panel_stride


@triton.jit
def strips_start(weight, tile, columns):
    """Of each of the strips that hold a tile's columns, as [strips, 1]."""
    strips = tile.column % _PANEL // _STRIP + tl.arange(0, columns.shape[0] // _STRIP)
    return _panel_start(weight, tile) + strips.to(tl.int64)[:, None] * weight.strip_stride


@triton.jit
def groups_start(by_group, tile, columns):
    """Of the first group's scale or zero point, for each of a tile's columns."""
    return _panel_start(by_group, tile) + tile.column % _PANEL + tl.arange(0, columns.shape[0])


@triton.jit
def unpacked(stored, PER_WORD: tl.constexpr):
    """[depth, columns], from what lies in the strips."""
    STRIPS: tl.constexpr = stored.shape[0]
    DEPTH: tl.constexpr = stored.shape[1] // _STRIP
    split = tl.reshape(stored, (STRIPS, DEPTH // PER_WORD, _STRIP, PER_WORD))
    return tl.reshape(tl.permute(split, (1, 3, 0, 2)), (DEPTH, STRIPS * _STRIP))


@triton.jit
def load_weights(weight, start_ptrs, first, inputs, DEPTH: tl.constexpr):
    """[DEPTH, columns] from the input `first` on, with zeros beyond the last."""
    places = tl.arange(0, DEPTH * _STRIP)[None, :]
    mask = places < (tl.cdiv(inputs, weight.PER_WORD) * weight.PER_WORD - first) * _STRIP
    return unpacked(tl.load(start_ptrs + first * _STRIP + places, mask, 0.0), weight.PER_WORD)


@triton.jit
def load_codes(start_ptrs, first, RUN: tl.constexpr, DEPTH: tl.constexpr):
    """Each column's RUN bytes from the byte `first` on, as they lie. They repeat up to DEPTH."""
    places = tl.arange(0, DEPTH * _STRIP)
    if DEPTH > RUN:
        places %= RUN * _STRIP
    return tl.load(start_ptrs + first * _STRIP + places[None, :])


@triton.jit
def load_group(start_ptrs, group):
    return tl.load(start_ptrs + group * _PANEL)
