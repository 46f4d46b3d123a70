"""vLLM as the host of `flagops.patch`."""

from contextlib import ExitStack

from flagops import patch
from flagops.patch.calls import NotInstalled, Request, logger
from flagops.patch.host import Host
from flagops.patch.report import Status
from flagops.vllm import engine, layers, worker


def _attach(status: Status, undo: ExitStack) -> None:
    worker.hook(status, undo)
    if not engine.allows_plugin():
        logger.warning("flagops: VLLM_PLUGINS leaves flagops out, so workers stay unpatched")


def _hook(request: Request, undo: ExitStack) -> None:
    """A hook gives vLLM a new place to call the op from, so its adapter does the patching."""
    if not engine.is_installed():
        raise NotInstalled("vllm")
    install = request.variants[0].adapter
    assert install
    install.value(request, undo)


def join() -> None:
    """Patches nothing: it tells `enable()` where to."""
    facts = (
        engine.is_installed,
        engine.load_extension,
        engine.has_extension,
        engine.wants_invariance,
    )
    patch.serve(Host("vLLM", "vllm", *facts, _attach), layer=layers.patch, hook=_hook)
