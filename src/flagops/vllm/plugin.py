"""The entry point that vLLM loads in each of its processes. It patches nothing unless asked."""

import os

from flagops import patch
from flagops.patch import functions
from flagops.patch.calls import alone
from flagops.patch.config import Selection
from flagops.vllm import installed


def load() -> None:
    with alone("--quantization flagops_int8 and flagops_int4"):
        if installed.is_installed():
            functions.value("flagops.vllm.linear.names:register")()
    if (inherited := os.environ.get(patch.INHERITED)) is not None:
        if inherited:
            patch.apply(Selection.from_json(inherited))
        return
    value = os.environ.get("FLAGOPS_ENABLE", "").strip()
    try:
        if value.lower() in ("1", "true", "yes", "on"):
            patch.enable()
        elif value.lower().endswith((".yaml", ".yml")) or os.sep in value:
            patch.enable(config=value)
        elif value.lower() not in ("", "0", "false", "no", "off"):
            patch.enable(include=value)
    except (ValueError, OSError) as error:
        error.add_note(f"flagops was asked for by FLAGOPS_ENABLE={value}")
        raise
