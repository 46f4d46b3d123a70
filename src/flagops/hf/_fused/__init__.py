"""Llama-shaped models with every layer on registry ops, and a decode step as one replay."""

from flagops.hf._fused.decoder import Fused, as_asked
from flagops.hf._fused.weights import obstacle

__all__ = ["Fused", "as_asked", "obstacle"]
