"""Tensors as rows along their last axis: what norms, activations and quantisation share."""

import math
from typing import Any

import triton
import triton.language as tl

from flagops.kernels.common import warps_for
from flagops.runtime.plan import Target, power_of_two
from flagops.runtime.spec import FLOATS, TensorSpec


def check_rows(x: TensorSpec) -> tuple[int, ...]:
    x.expect(FLOATS)
    if not 1 <= x.ndim <= 4 or not x.shape[-1]:
        raise x.error("1 to 4 axes, the last not empty", f"shape {x.shape}")
    return x.shape


def as_rows(**tensors: TensorSpec | None) -> dict[str, Any]:
    """The tensors as [outer, inner, width], and `inner`: 1, unless strides keep two axes apart."""
    given = {name: x for name, x in tensors.items() if x}
    *leading, _ = next(iter(given.values())).shape
    rows, inner = math.prod(leading), 1
    if rows and not all(x.try_view(rows, x.shape[-1]) for x in given.values()):
        inner = leading[-1]
    views = {name: x.view(rows // inner, inner, x.shape[-1]) for name, x in given.items()}
    return {**tensors, **views, "inner": inner}


def row_tile(target: Target, width: int, itemsize: int, gpu: tuple[int, ...]) -> dict[str, Any]:
    """BLOCK and the warps for a loop along a row. A CPU reduces fastest over a full tile."""
    block = min(target.tile("BLOCK", cpu=(4096, 1024), gpu=gpu), max(power_of_two(width), 64))
    if not target.gpu_tiles:
        block = next((b for b in (block, 1024, 512) if width % b == 0), 64 if width < 1024 else 256)
    return {"BLOCK": block, "num_warps": warps_for(target, block * itemsize, 8)}


@triton.jit
def row_of(pointer, strides, row, inner, width):
    """A (pointer, stride, width) row of a tensor from `as_rows`."""
    row = row.to(tl.int64)
    return pointer + row // inner * strides[0] + row % inner * strides[1], strides[2], width


@triton.jit
def own_place(width, block):
    """With one program per tile of a matrix: its row's number, and the tile's start."""
    tiles = tl.cdiv(width, block)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * block


@triton.jit
def own_tile(pointer, strides, width, block):
    """`own_place`, with the (pointer, stride, width) row between its two results."""
    index, start = own_place(width, block)
    return index, (pointer + index * strides[0], strides[1], width), start


@triton.jit
def load_tile(row, start, BLOCK: tl.constexpr, other: tl.constexpr = 0.0):
    """BLOCK values of a (pointer, stride, width) row, as float32."""
    columns = start + tl.arange(0, BLOCK)
    return tl.load(row[0] + columns.to(tl.int64) * row[1], columns < row[2], other).to(tl.float32)


@triton.jit
def store_tile(row, start, values):
    columns = start + tl.arange(0, values.shape[0])
    tl.store(row[0] + columns.to(tl.int64) * row[1], values, columns < row[2])
