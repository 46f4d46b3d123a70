"""Prepares weights for the matrix products, once, when they are loaded."""

from flagops.kernels.matmul.packing import (
    Quantised,
    dequantise,
    pack,
    pack_codes,
    pack_floats,
    unpack,
)
from flagops.kernels.matmul.rounding import quantise

__all__ = ["Quantised", "dequantise", "pack", "pack_codes", "pack_floats", "quantise", "unpack"]
