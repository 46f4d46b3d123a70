"""The rows of an int8 cache: a head's codes, and then their scale as float32.

The codes are of the head after a Hadamard rotation, which spreads its outliers over a block. It is
orthonormal and its own inverse, so a rotated query meets the codes as they lie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.runtime.spec import TensorSpec

TAIL = 4  # the scale's bytes
_BLOCK = tl.constexpr(32)  # the largest that is rotated together
_ODD = tl.constexpr(0x96696996)  # bit n says whether n has an odd number of ones
_GRID = tl.constexpr(2.0**18)  # a block's sums of such whole numbers are exact, in any order
_LARGEST = tl.constexpr(2.0**60)  # so that no logit overflows


def head_size_of(cache: Tensor | TensorSpec) -> int:
    return cache.shape[-1] - TAIL * (cache.dtype == torch.int8)


def row_size(head_size: int, dtype: torch.dtype) -> int:
    return head_size + TAIL * (dtype == torch.int8)


def check_rows(cache: TensorSpec) -> None:
    """Of a cache of any dtype, whose four axes have been checked."""
    *outer, step = cache.strides
    is_aligned = step == 1 and not any(x % TAIL for x in (cache.shape[3], *outer))
    if cache.dtype == torch.int8 and not (is_aligned and cache.shape[3] > TAIL):
        raise UnsupportedError(
            f"{cache.name}: expected int8 rows of head_size + {TAIL} adjacent bytes, in multiples "
            f"of {TAIL}, got shape {cache.shape} with strides {cache.strides}"
        )


@triton.constexpr_function
def _block(head_size):
    return min(head_size & -head_size, _BLOCK.value)


@triton.constexpr_function
def _norm(head_size):
    return _block(head_size) ** -0.5


@triton.jit
def _signed_sums(x, HEAD_SIZE: tl.constexpr):
    WIDTH: tl.constexpr = min(x.shape[1], _BLOCK)
    i, j = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    common = i & j & _block(HEAD_SIZE) - 1
    signs = tl.where(_ODD >> common.to(tl.uint32) & 1 != 0, -1.0, 1.0)
    if _block(HEAD_SIZE) < WIDTH:
        signs = tl.where(i ^ j < _block(HEAD_SIZE), signs, 0.0)
    blocks = tl.reshape(x, (x.shape[0] * x.shape[1] // WIDTH, WIDTH))
    return tl.reshape(tl.dot(blocks, signs.to(x.dtype), input_precision="ieee"), x.shape)


@triton.jit
def hadamard(x, HEAD_SIZE: tl.constexpr):
    """As float32, of [rows, padded head] whose padding is zero."""
    return _signed_sums(x, HEAD_SIZE) * _norm(HEAD_SIZE)


@triton.jit
def scale_ptrs(row_ptrs, HEAD_SIZE: tl.constexpr):
    return (row_ptrs + HEAD_SIZE).to(tl.pointer_type(tl.float32), bitcast=True)


@triton.jit
def store_rows(row_ptrs, real, x, HEAD_SIZE: tl.constexpr):
    """Rotates and rounds float32 [rows, padded head]. NaN becomes zero, and the rest saturates."""
    x = tl.where(x == x, tl.clamp(x, -_LARGEST, _LARGEST), 0.0)
    top = tl.max(tl.abs(x), 1)
    grid = tl.floor(tl.math.div_rn(x, tl.where(top > 0, top, 1.0)[:, None]) * _GRID + 0.5)
    sums = _signed_sums(grid, HEAD_SIZE)
    step = tl.maximum(tl.max(tl.abs(sums), 1), 1.0) * (1 / 127)
    codes = tl.floor(tl.math.div_rn(sums, step[:, None]) + 0.5).to(tl.int8)
    dims = tl.arange(0, x.shape[1])[None, :]
    tl.store(row_ptrs[:, None] + dims, codes, real[:, None] & (dims < HEAD_SIZE))
    tl.store(scale_ptrs(row_ptrs, HEAD_SIZE), top * (step * (_norm(HEAD_SIZE) / _GRID)), real)


def _signed_sums_ref(x: Tensor) -> tuple[Tensor, float]:
    """And what makes them orthonormal."""
    signs, size = x.new_ones(1, 1), x.shape[-1]
    while size % (2 * len(signs)) == 0 and len(signs) < _BLOCK.value:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return (x.unflatten(-1, (-1, len(signs))) @ signs).flatten(-2), len(signs) ** -0.5


def hadamard_ref(x: Tensor) -> Tensor:
    sums, norm = _signed_sums_ref(x)
    return sums * norm


def encoded(x: Tensor) -> Tensor:
    """Rows, from [..., head_size]."""
    x = x.nan_to_num().float().clamp(-_LARGEST.value, _LARGEST.value)
    top = x.abs().amax(-1, keepdim=True)
    sums, norm = _signed_sums_ref((x / top.where(top > 0, 1) * _GRID.value + 0.5).floor())
    step = sums.abs().amax(-1, keepdim=True).clamp(min=1) * (1 / 127)
    scales = (top * (step * (norm / _GRID.value))).flatten().view(torch.int8)
    return torch.cat([(sums / step + 0.5).floor().char(), scales.view(*x.shape[:-1], TAIL)], -1)


def decoded(rows: Tensor) -> Tensor:
    """float32 [..., head_size]."""
    scales = rows[..., -TAIL:].flatten().clone().view(torch.float32)
    return hadamard_ref(rows[..., :-TAIL].float()) * scales.view(*rows.shape[:-1], 1)
