"""vLLM as the host of `flagops.patch`."""

from contextlib import ExitStack
from typing import Any

from flagops import patch
from flagops.patch.calls import Request, Skip, alone, logger
from flagops.patch.host import Host, Status
from flagops.vllm import installed, layers, requests
from flagops.vllm.worker import lifecycle, metrics


def _attach(status: Status, undo: ExitStack) -> None:
    lifecycle.hook(status, undo)
    with alone("the report to /metrics", undo) as own:
        metrics.hook(status, own)
    with alone("the check of requests' flagops_ keys", undo) as own:
        requests.hook(own)
    if installed.runs_on_cpu():
        from flagops.vllm.cpu import processes, refusals, steps
        from flagops.vllm.linear.formats import complete

        with alone("the recording of decode steps", undo) as own:
            steps.hook(bool(status()["rms_norm"].patched), own)
        if status()["weight_only_linear"].patched or status()["scaled_mm"].patched:
            with alone("the check for a quantised checkpoint's missing tensors", undo) as own:
                complete.hook(own)
        if not installed.has_our_platform():
            with alone("keeping a lone worker in the engine's process", undo) as own:
                processes.hook(own)
            with alone("the refusal of models that cannot start", undo) as own:
                refusals.hook(own)
    if not installed.allows_plugin():
        logger.warning("flagops: VLLM_PLUGINS leaves flagops out, so workers stay unpatched")


def _check_eviction(given: Any) -> dict[str, Any]:
    from flagops.vllm.eviction import settings  # here, since most programs do without it

    return settings.check(given)


def _evict(checked: dict[str, Any], undo: ExitStack) -> None:
    from flagops.vllm import eviction

    eviction.install(checked, undo)


def _hook(request: Request, undo: ExitStack) -> None:
    """A hook gives vLLM a new place to call the op from, so its adapter does the patching."""
    if not installed.is_installed():
        raise Skip("vLLM is not installed")
    install = request.variants[0].adapter
    assert install
    install.value(request, undo)


def join() -> None:
    """Patches nothing: it tells `enable()` where to."""
    facts = (
        installed.is_installed,
        installed.is_among,
        installed.load_extension,
        installed.has_extension,
        installed.wants_invariance,
    )
    host = Host("vLLM", "vllm", *facts, _attach, _check_eviction, _evict)
    patch.serve(host, layer=layers.patch, hook=_hook)
