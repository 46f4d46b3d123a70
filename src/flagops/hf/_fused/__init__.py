"""Llama-shaped models with every layer on registry ops, and a decode step as one replay."""

from flagops.hf._fused.decoder import Fused
from flagops.hf._fused.weights import BITS

__all__ = ["BITS", "Fused"]
