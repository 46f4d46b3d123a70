"""Quantising activations to fp8 and int8."""
