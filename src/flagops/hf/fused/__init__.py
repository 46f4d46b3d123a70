"""Llama-shaped models with every layer on registry ops, and a decode step as one replay."""

from flagops.hf.fused.decoder import Fused as Fused
from flagops.hf.fused.decoder import bits_asked as bits_asked
from flagops.hf.fused.weights import obstacle as obstacle
