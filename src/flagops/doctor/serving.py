"""The doctor's checks of the plugin: whether vLLM will load it, and what it then patches."""

from __future__ import annotations

import logging
import logging.handlers
import os
from collections import defaultdict
from collections.abc import Generator, Iterator
from importlib import metadata

import flagops_triton
from flagops import patch
from flagops.doctor.findings import Finding, reason
from flagops.patch import calls, functions
from flagops.vllm import installed, plugin
from flagops.vllm.eviction import hooks
from flagops.vllm.linear import reloading

REINSTALL = "install a vLLM that was built for this torch and this hardware"
_MOVED = "update flagops, or install a release of vLLM that its README names"
_GROUPS = ("vllm.general_plugins", "vllm.platform_plugins", "triton.backends")


def settings() -> Iterator[Finding]:
    """Those that can be judged without importing vLLM."""
    is_asked = flagops_triton.patches_are_asked_for()
    if lost := [x for x in _GROUPS if "flagops" not in metadata.entry_points(group=x).names]:
        text, cure = f"no entry point in {', '.join(lost)}", "pip install flagops again, here"
        yield Finding("BROKEN" if installed.is_installed() else "note", "plugin", text, cure)
    elif not installed.allows_plugin():
        text = f"VLLM_PLUGINS={os.environ['VLLM_PLUGINS']} leaves flagops out"
        cure = "add flagops to VLLM_PLUGINS, or unset it"
        yield Finding("BROKEN" if is_asked else "note", "plugin", text, cure)
    else:
        yield Finding("ok", "plugin", "the entry points are installed, and VLLM_PLUGINS allows it")
    try:
        flagops_triton.is_asked_for()
    except ValueError as error:
        yield Finding("BROKEN", "Triton", str(error), "correct or unset FLAGOPS_TRITON")
    if installed.is_installed() and not is_asked:
        text = "FLAGOPS_ENABLE is off, so `vllm serve` patches nothing; below, it is taken as 1"
        yield Finding("note", "enable", text, "set FLAGOPS_ENABLE=1, or call flagops.enable()")


def _platform() -> Iterator[Finding]:
    if not installed.is_installed():
        yield Finding("note", "vLLM", "not installed; the ops work without it")
        return
    try:
        device = installed.device_type()
    except Exception as error:  # a foreign module may raise anything while it is imported
        yield Finding("BROKEN", "vLLM", f"it fails to import: {reason(error)}", REINSTALL)
        return
    if not device:
        cure = "mend the GPU's driver; to run on the CPU, set FLAGOPS_TRITON=1 and allow the plugin"
        yield Finding("BROKEN", "vLLM", "it finds no device that it can run on", cure)
    elif installed.has_our_platform():
        yield Finding("ok", "vLLM", "the GPU wheel runs on the CPU, with flagops as its back end")
    elif device == "cpu" and flagops_triton.has_gpu_wheel():
        text = "the GPU wheel is on its own CPU platform, whose kernels it lacks"
        yield Finding("BROKEN", "vLLM", text, "unset VLLM_TARGET_DEVICE")
    else:
        yield Finding("ok", "vLLM", f"it runs on {device}")
    is_sized = os.environ.get("VLLM_CPU_KVCACHE_SPACE") or installed.has_our_platform()
    if device == "cpu" and not is_sized:
        text = "on a CPU vLLM claims nearly all memory, and stops if that much is not free"
        yield Finding("note", "memory", text, "set VLLM_CPU_KVCACHE_SPACE to the KV cache's GiB")


def _targets(verbose: bool) -> Iterator[Finding]:
    """Grouped by their state."""
    groups: dict[str, list[str]] = defaultdict(list, {"": []})
    for name, op in patch.status().items():
        for target, why in (dict.fromkeys(op.patched, "") | op.skipped).items():
            if verbose:
                text = f"{name}: {target} ({why})" if why else f"{name}: {target}"
                yield Finding("ok", "skipped" if why else "patched", text)
            function = target.rpartition(":")[2]
            named = name if function == name else f"{name} ({function})"
            if f"{name} at {target}" not in calls.moved:
                groups[why.partition(": ")[0]].append(target if "::" in target else named)
    if not (patched := groups.pop("")):
        cure = "cure what is broken above, and see what FLAGOPS_ENABLE includes"
        yield Finding("note", "patched", "nothing", cure)
    elif not verbose:
        ops = [name for name, op in patch.status().items() if op.patched]
        yield Finding("ok", "patched", f"{len(patched)} targets of {', '.join(ops)}")
    for why, targets in groups.items():
        text = f"{why}: {', '.join(dict.fromkeys(targets))}"
        if not verbose:
            yield Finding("ok", "skipped", text if patched else f"{why}: {len(targets)} targets")


def _try_later_hooks() -> None:
    """Those that only a worker, or an engine that evicts, would look for."""
    with calls.alone("eviction"):
        hooks.check()
    with calls.alone("reloading packed weights"):
        reloading.install()
    if installed.has_our_platform():
        with calls.alone("the platform's own hooks"):
            functions.value("vllm.platforms:current_platform").register_triton_kernel_overrides()


def plugin_in_vllm(verbose: bool) -> Generator[Finding, None, bool]:
    """Does what a process of vLLM's does at start, so it is for a child. Returns if that worked."""
    os.environ.pop(patch.INHERITED, None)
    if not (is_asked := flagops_triton.patches_are_asked_for()):
        os.environ["FLAGOPS_ENABLE"] = "1"
    found = list(_platform())
    yield from found
    has_vllm = installed.is_installed() and all(each.level != "BROKEN" for each in found)
    if not (has_vllm or is_asked):
        return False
    warnings = logging.handlers.BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("flagops").addHandler(warnings)
    setting = f"FLAGOPS_ENABLE={os.environ['FLAGOPS_ENABLE']}"
    try:
        plugin.load()
    except (ValueError, OSError) as error:
        cure = "give it 1, names from `flagops list`, or the path of a valid config"
        yield Finding("BROKEN", "enable", f"{setting} stops vLLM at start: {error}", cure)
        return False
    if is_asked:
        yield Finding("ok", "enable", f"{setting} is valid")
    if has_vllm:
        _try_later_hooks()
        for record in warnings.buffer:
            if not (record.args and next(iter(record.args)) in calls.moved):
                yield Finding("note", "enable", record.getMessage().removeprefix("flagops: "))
        yield from _targets(verbose)
        for hook, why in calls.moved.items():
            yield Finding("note", "moved", f"{hook} is off: {why}", _MOVED)
    return has_vllm
