"""Checking and timing single ops."""
