"""Where a `--model` is: on this machine, or on the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from flagops.checks import expected, quoted, shortened
from flagops.files import expanded

_WANTED = "a folder with a config.json, or a name on the Hugging Face Hub"
_TO_RUN = ("*.json", "*.txt", "*.jinja", "*.model", "*.py", "*.safetensors")


def local(model: str) -> Path | None:
    """None for what can be a name on the hub."""
    if model and expanded(model).exists():
        return expanded(model)
    if not model or model.startswith((".", "/", "~")) or model.endswith(".json"):
        raise expected("--model", _WANTED, f"{quoted(model)}, which does not exist")
    return None


def located(model: str, files: Sequence[str] = _TO_RUN) -> Path:
    """Of a model on the hub, it fetches `files`. vLLM's own download fails with some mirrors."""
    if path := local(model):
        return path
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model, allow_patterns=list(files)))
    except ImportError:
        reason = "a name needs huggingface_hub, which flagops[hf] installs"
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = shortened(" ".join(str(error).split()), 300)
    raise expected("--model", _WANTED, f"{quoted(model)}: {reason}")
