"""Prepares weights for the matrix products, once, when they are loaded."""

from flagops.kernels.matmul.packing import (
    Quantised,
    dequantise,
    pack,
    pack_codes,
    pack_floats,
    unpack,
)
from flagops.kernels.matmul.rounding import input_scales, quantise

__all__ = [
    "Quantised",
    "dequantise",
    "input_scales",
    "pack",
    "pack_codes",
    "pack_floats",
    "quantise",
    "unpack",
]
