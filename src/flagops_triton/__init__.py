"""flagops as a back end of Triton's, and as a platform of vLLM's.

Every `import triton` imports this package, on GPU hosts too. So it imports neither torch nor
flagops until it is active.
"""

import os

_VALUES = {"1": True, "true": True, "yes": True, "on": True, "checked": True}
_VALUES |= dict.fromkeys(("", "0", "false", "no", "off"), False)


def is_asked_for() -> bool:
    value = os.environ.get("FLAGOPS_TRITON", "")
    if (asked := _VALUES.get(value.strip().lower())) is None:
        raise ValueError(f"FLAGOPS_TRITON: expected 1, checked or 0, got {value!r}")
    return asked
