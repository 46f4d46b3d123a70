"""Triton IR to C to a cached library: it is parsed, rewritten, scheduled, emitted and built.

This package holds every use of Triton's internals. It knows nothing of ops or plans.
"""

from flagops.errors import UnsupportedError


class LoweringError(UnsupportedError):
    """A kernel did not compile: a construct has no translation to C, or a compiler failed."""
