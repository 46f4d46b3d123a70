"""Kernels on a CPU: the launches of a plan, and those that Triton itself makes."""
