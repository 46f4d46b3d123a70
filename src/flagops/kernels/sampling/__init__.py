"""Penalties, masks and the draw: from logits to a token."""
