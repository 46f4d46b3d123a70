"""Shared Triton helpers, and a folder for each family of ops.

In a family, a file holds an op or a close group (kernel, launcher and PyTorch reference), and
`cases.py` holds their inputs.
"""
