"""What `status()` returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class OpStatus:
    """One op in this process. The counts last across `enable()` and `disable()`."""

    patched: list[str]  # the targets that it replaces now
    skipped: dict[str, str]  # target -> why it was left alone
    calls: int  # served by our kernel, directly or through a patch
    fallbacks: int  # patched calls that went to the original


Status = Callable[[], Mapping[str, OpStatus]]
