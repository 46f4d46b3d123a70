"""What a launcher sees of a tensor: everything but its values and its address."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from flagops.checks import expected
from flagops.errors import ArgumentError, UnsupportedError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_FORMATS = {"fp8": FP8[0], "fp8_e4m3": FP8[0], "fp8_e5m2": FP8[1]}
INDICES = (torch.int64, torch.int32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(slots=True)
class TensorSpec:
    name: str
    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    aligned: bool = True  # to 16 bytes
    written: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def error(self, wanted: object, got: object) -> ArgumentError:
        return expected(self.name, wanted, got)

    def expect(
        self, dtypes: torch.dtype | Collection[torch.dtype], *shape: int | str
    ) -> tuple[int, ...]:
        """Check the dtype and, if one is given, the shape, where a word stands for any size."""
        allowed = (dtypes,) if isinstance(dtypes, torch.dtype) else dtypes
        if self.dtype not in allowed:
            names = " or ".join(dict.fromkeys(map(dtype_name, allowed)))
            raise self.error(f"dtype {names}", dtype_name(self.dtype))
        sizes = (b if isinstance(a, str) else a for a, b in zip(shape, self.shape, strict=True))
        if shape and (len(shape) != self.ndim or tuple(sizes) != self.shape):
            wanted = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
            raise self.error(f"shape ({wanted})", self.shape)
        return self.shape

    def expect_scalar(self, dtype: torch.dtype = torch.float32) -> None:
        """Check that this is one value, as scales are."""
        self.expect(dtype)
        if self.numel != 1:
            raise self.error("one element", f"shape {self.shape}")

    def try_view(self, *shape: int) -> TensorSpec | None:
        """The same elements in another shape, if the strides allow that without a copy."""
        if shape == self.shape:
            return self
        try:
            view = torch.empty_strided(self.shape, self.strides, device="meta").view(shape)
        except RuntimeError:
            return None
        return replace(self, shape=tuple(view.shape), strides=view.stride())

    def view(self, *shape: int) -> TensorSpec:
        if view := self.try_view(*shape):
            return view
        raise UnsupportedError(
            f"{self.name}: expected strides that allow a view of shape {shape}, "
            f"got shape {self.shape} with strides {self.strides}"
        )

    def as_dtype(self, dtype: torch.dtype) -> TensorSpec:
        """The same bits as another dtype of equal size."""
        assert dtype.itemsize == self.dtype.itemsize
        return replace(self, dtype=dtype)
