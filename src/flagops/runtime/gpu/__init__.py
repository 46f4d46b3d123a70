"""Kernels on a GPU, which stock Triton compiles."""
