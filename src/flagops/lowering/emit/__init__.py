"""Writes the C of a scheduled kernel. `kernel.lower` is the way in."""
