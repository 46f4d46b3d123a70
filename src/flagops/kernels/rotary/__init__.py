"""Rotary position embedding, and the shift of cached keys."""
