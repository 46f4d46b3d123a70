"""What the code that a user's registry file names may import: see docs/kernels.md."""

from flagops.cases import Cases, Inputs
from flagops.errors import UnsupportedError
from flagops.runtime.plan import Launch, Scratch

__all__ = ["Cases", "Inputs", "Launch", "Scratch", "UnsupportedError"]
