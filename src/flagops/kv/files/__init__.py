"""Saved sequences."""
