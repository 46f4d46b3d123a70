"""vLLM as the host of `flagops.patch`."""

from contextlib import ExitStack

from flagops import patch
from flagops.patch.calls import logger
from flagops.patch.host import Host
from flagops.patch.report import Status
from flagops.vllm import engine, layers, worker


def _attach(status: Status, undo: ExitStack) -> None:
    worker.hook(status, undo)
    if not engine.allows_plugin():
        logger.warning("flagops: VLLM_PLUGINS leaves flagops out, so workers stay unpatched")


def join() -> None:
    """Patches nothing: it tells `enable()` where to."""
    facts = (
        engine.is_installed,
        engine.load_extension,
        engine.has_extension,
        engine.wants_invariance,
    )
    patch.serve(Host("vLLM", "vllm", *facts, _attach), layer=layers.patch)
