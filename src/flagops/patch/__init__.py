"""`enable`, `disable`, `enabled` and `status`."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from flagops import registry
from flagops.files import PathLike
from flagops.patch import calls, dispatcher, functions, host, verification
from flagops.patch.calls import Moved, Request, Skip, logger
from flagops.patch.config import Names, Selection, choose, device_types
from flagops.patch.host import OpStatus
from flagops.runtime import hardware, runner, settings

# How the selection reaches spawned workers, which inherit the environment but no patches.
INHERITED = "_FLAGOPS_SELECTION"
Patcher = Callable[[Request, ExitStack], None]
_PATCHERS: dict[str, Patcher] = {"dispatcher": dispatcher.patch, "function": functions.patch}


@dataclass
class _State:
    selection: Selection | None = None
    invariance: str = ""  # the host's setting when it was applied
    undo: ExitStack = field(default_factory=ExitStack)
    patched: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))


_state = _State()
_lock = threading.RLock()


def serve(served: host.Host, **patchers: Patcher) -> None:
    """Name the host, and the kinds of target that only it knows how to patch."""
    host.current = served
    _PATCHERS.update(patchers)


def enable(
    include: Names = None,
    exclude: Names = None,
    config: PathLike | None = None,
    verify: bool | None = None,
    eviction: Mapping[str, Any] | bool | None = None,
) -> None:
    """Patch ops into torch and its host, vLLM, in place of whatever an earlier call patched.

    Args:
        include: Op or family names, to patch exactly those. By default, the ops that are on.
        exclude: Op or family names to leave out.
        config: A YAML file with the same settings, such as `flagops tune` writes.
        verify: Compare each op's first calls with the original, and retire it if they differ.
            By default it does so on a GPU.
        eviction: How the engines built from now on evict, in place of the config's settings.
    """
    apply(choose(include, exclude, config, verify, eviction))


def disable() -> None:
    """Give every original back, in this process and in workers started later."""
    global _state
    with _lock:
        state, _state = _state, _State()
        state.undo.close()
        functions.reach_layers()
        if "FLAGOPS_ENABLE" in os.environ:
            os.environ[INHERITED] = ""
        else:
            os.environ.pop(INHERITED, None)


@contextmanager
def enabled(
    include: Names = None,
    exclude: Names = None,
    config: PathLike | None = None,
    verify: bool | None = None,
    eviction: Mapping[str, Any] | bool | None = None,
) -> Iterator[None]:
    """`enable()` for the length of a block; afterwards what was patched before is patched again."""
    before = _state.selection
    enable(include, exclude, config, verify, eviction)
    try:
        yield
    finally:
        apply(before) if before else disable()


def status() -> dict[str, OpStatus]:
    """For each op: what it replaces, what was skipped and why, and how often it ran."""
    records = {}
    for name, op in registry.OPS.items():
        patched, skipped = list(_state.patched[name]), dict(_state.skipped[name])
        if patched and (reason := verification.retired.get(name)):
            patched, skipped = [], skipped | dict.fromkeys(patched, reason)
        records[name] = OpStatus(patched, skipped, op.runner.calls, calls.fallbacks[name])
    return records


def apply(selection: Selection) -> None:
    with _lock:
        invariance = host.current.wants_invariance()
        if (selection, invariance) == (_state.selection, _state.invariance):
            return
        disable()
        _state.invariance = invariance
        try:
            _patch(selection)
            functions.reach_layers()
        except BaseException:
            disable()
            raise
        _state.selection = selection
        os.environ[INHERITED] = selection.to_json()


def _use_tuning(selection: Selection) -> None:
    if selection.tuned_for and selection.tuned_for not in (here := hardware.names()):
        logger.warning(
            "flagops: the config was tuned for %s, and this machine has %s. Its tiles are "
            "ignored, and its choice of ops may not suit; run `flagops tune` here.",
            *(selection.tuned_for, " and ".join(here)),
        )
        return
    if not selection.tuned_for and torch.cuda.device_count():
        logger.warning(
            "flagops: the GPU defaults are only partly measured, and only on an H100; run "
            "`flagops check` and `flagops tune`"
        )
    _state.undo.enter_context(settings.configured(tiles=selection.tiles))


def _patch(selection: Selection) -> None:
    host.current.load_extension()
    _use_tuning(selection)
    verification.retired.clear()
    verification.checked.clear()
    verification.passed.clear()
    if no_cpu := runner.unavailable(torch.device("cpu")):
        logger.warning("flagops: keeping the originals on the CPU: %s", no_cpu)
    # Counting GPUs, unlike using one, leaves the process safe to fork.
    unusable = {"cpu": no_cpu, "cuda": None if torch.cuda.device_count() else "torch sees no GPU"}
    wrap: calls.Wrap = verification.verified if selection.verify else calls.guarded
    if selection.verify is None and not all(unusable[kind] for kind in verification.UNPROVEN):
        wrap = partial(verification.verified, unasked=True)
    for name in selection.devices:
        op = registry.OPS[name]
        for target in dict.fromkeys(target.name for target in op.targets):
            variants = [variant for variant in op.targets if variant.name == target]
            wanted = selection.devices_for(name, variants[0])
            # An op is off where it is slower than the original, which takes an original.
            fills_gap = variants[0].define and dispatcher.live_schema(target) is None
            devices = [k for k in (device_types() if fills_gap else wanted) if not unusable[k]]
            try:
                if _state.invariance and not op.batch_invariant:
                    raise Skip(f"not shown to be batch-invariant, as {_state.invariance} asks")
                if not devices:
                    is_on = fills_gap or "cpu" in wanted
                    raise Skip(no_cpu if is_on else "off by default on this device")
                request = Request(op, variants, devices, wrap, selection.named)
                with calls.whole_or_not(_state.undo) as undo:
                    _PATCHERS[variants[0].kind](request, undo)
                _state.patched[name].append(target)
            except Skip as reason:
                _state.skipped[name][target] = str(reason)
                releases = variants[0].releases
                if isinstance(reason, Moved) and (not releases or host.current.is_among(releases)):
                    calls.note_moved(f"{name} at {target}", reason)
    if host.current.is_installed():
        host.current.attach(status, _state.undo)
        if selection.eviction is not None:
            host.current.evict(selection.eviction, _state.undo)
    elif selection.eviction is not None:
        logger.warning("flagops: eviction has no effect without %s", host.current.name)
