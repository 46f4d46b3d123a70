"""Prepares weights for the matrix products, once, when they are loaded."""

from flagops.kernels.matmul.packing import (
    Quantised,
    dequantise,
    pack,
    pack_codes,
    quantise,
    unpack,
)

__all__ = ["Quantised", "dequantise", "pack", "pack_codes", "quantise", "unpack"]
