"""What several families share: strided tensors, index checks on the host, and fp8 storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.lowering.tuples import varying
from flagops.runtime.plan import Launch, Launches, Target
from flagops.runtime.spec import FP8_FORMATS, TensorSpec, dtype_name

INF = tl.constexpr(float("inf"))
_NO_LOWER_BOUND = -(2**62)


class Strided(NamedTuple):
    """A tensor inside a kernel's named argument."""

    ptr: Any
    strides: tuple[int, ...]


def strided(tensor: Any) -> Strided:
    return Strided(tensor, tensor.strides)


@varying("ptr")
class Vector(NamedTuple):
    """A tensor of one axis, which may start anywhere. With a stride of 0, one value serves all."""

    ptr: Any
    stride: int


def as_vector(x: TensorSpec | None) -> Vector | None:
    return Vector(x, x.strides[0]) if x else None


@triton.jit
def element(vector, index):
    return vector.ptr + index * vector.stride


@varying("ptr", "row_stride", "width")
class Table(NamedTuple):
    """[rows, width], such as indices that an engine slices anew for each batch."""

    ptr: Any
    row_stride: int
    step: int
    width: int


def as_table(x: TensorSpec) -> Table:
    return Table(x, x.strides[0], x.strides[1], x.shape[1])


@triton.jit
def load_indices(table, row, places):
    """-1 beyond the table's width."""
    row_ptr = table.ptr + row * table.row_stride
    return tl.load(row_ptr + places.to(tl.int64) * table.step, places < table.width, -1)


@triton.jit
def slot_ptr(cache_ptr, strides, slot, block_size):
    """In a cache whose first axes are blocks and their slots."""
    return cache_ptr + (slot // block_size * strides[0] + slot % block_size * strides[1])


def check_not_negative(name: str, value: float) -> None:
    if not value >= 0:
        raise expected(name, "0 or more", value)


@triton.jit(do_not_specialize=["shape", "steps", "low", "end"])
def _in_range_kernel(indices_ptr, shape, steps, low, end):
    """One program reads every index. It runs on the host only."""
    for row in range(shape[0]):
        for column in range(shape[1]):
            offset = tl.cast(row, tl.int64) * steps[0] + tl.cast(column, tl.int64) * steps[1]
            index = tl.load(indices_ptr + offset)
            tl.device_assert((index >= low) & (index < end), "index out of range")


def require_below(
    target: Target, indices: TensorSpec, end: int, *, padded: bool = False
) -> Launches:
    """On the host, raise unless the 1-D or 2-D `indices` lie in [0, end), or are negative padding.

    Kernels mask such indices on every device. Only where looking is free is it an error too.
    """
    if not target.is_host:
        return
    low = _NO_LOWER_BOUND if padded else 0

    def explain(tensors: Sequence[torch.Tensor]) -> Exception:
        values = tensors[indices.slot].long()
        culprit = values[(values < low) | (values >= end)][0].item()
        return indices.error(f"values below {end}" if padded else f"values in [0, {end})", culprit)

    axes: dict[str, Any] = {"shape": (1, *indices.shape)[-2:], "steps": (0, *indices.strides)[-2:]}
    yield Launch(_in_range_kernel, (1,), explain=explain, indices=indices, low=low, end=end, **axes)


def row_programs(target: Target, rows: int, per_worker: int) -> int:
    """How many programs share `rows`, when each needs scratch memory of its own."""
    return min(rows, target.workers * per_worker)


def cache_dtype(kv_cache_dtype: str) -> torch.dtype | None:
    """The fp8 format that `kv_cache_dtype` names, or None for "auto"."""
    if kv_cache_dtype != "auto" and kv_cache_dtype not in FP8_FORMATS:
        raise expected("kv_cache_dtype", f"auto, {', '.join(FP8_FORMATS)}", repr(kv_cache_dtype))
    return FP8_FORMATS.get(kv_cache_dtype)


def stored_as(
    target: Target, cache: TensorSpec, kv_cache_dtype: str, dtype: torch.dtype
) -> TensorSpec:
    """`cache` with the dtype that `kv_cache_dtype` gives its bytes. vLLM passes fp8 as uint8."""
    if kv_cache_dtype == dtype_name(dtype) or (fp8 := cache_dtype(kv_cache_dtype)) is None:
        cache.expect(dtype)
        return cache
    cache.expect((torch.uint8, fp8))
    target.require(fp8)
    return cache.as_dtype(fp8)


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """float32 to `dtype`, saturating if that is fp8.

    The e4m3 conversion saturates by itself. Before sm_89 the e5m2 one overflows instead.
    """
    if dtype == tl.float8e5:
        x = tl.clamp(x, -57344.0, 57344.0, propagate_nan=tl.PropagateNan.ALL)
    return x.to(dtype)


def to_fp8_ref(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch's own conversion overflows to NaN or infinity."""
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


def _warp_bytes(target: Target) -> int:
    """What one warp reads when each of its lanes loads 128 bits."""
    return 16 * (64 if target.arch.startswith("gfx") else 32)


def rows_for_wide_loads(target: Target, rows: int, row_bytes: int) -> int:
    """A tile's `rows`, raised on a GPU until the tile fills a warp's 128-bit loads."""
    return max(rows, _warp_bytes(target) // row_bytes) if target.gpu_tiles else rows


def warps_for(target: Target, tile_bytes: int, most: int = 4) -> int:
    """Triton narrows its loads until every lane has one, so a small tile gets few warps."""
    return max(1, min(most, tile_bytes // _warp_bytes(target)))
