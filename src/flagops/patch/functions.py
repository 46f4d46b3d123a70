"""Replaces Python functions and methods, wherever they have been imported to."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from flagops.patch.calls import Skip
from flagops.patch.dispatcher import Wrap
from flagops.registry import Op
from flagops.registry.records import PatchTarget


def accepts(target: PatchTarget, names: Sequence[str]) -> bool:
    """Whether the adapter takes parameters of these names, after the op itself."""
    assert target.adapter
    _, *known = inspect.signature(target.adapter.value).parameters.values()
    return list(names) == [parameter.name for parameter in known[: len(names)]] and all(
        parameter.default is not parameter.empty for parameter in known[len(names) :]
    )


def find(name: str) -> tuple[Any, str]:
    """The module or class that holds `module:attribute`, and the attribute's name in it."""
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    package = module.partition(".")[0]
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        getattr(owner, attribute)
    except Exception as error:  # a foreign module may raise anything while it is imported
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise Skip(f"{'vLLM' if package == 'vllm' else package} is not installed") from None
        raise Skip(f"not in this release: {error}") from None
    return owner, attribute


def _rebind(package: str, old: Any, new: Any) -> None:
    namespaces = [
        getattr(module, "__dict__", {})
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
    ]
    # Layers may keep a function from the time they were built, as the sampler of 0.11 does.
    layers = [held for held in gc.get_referrers(old) if type(held) is dict and "_modules" in held]
    for namespace in namespaces + layers:
        namespace.update({key: new for key, value in list(namespace.items()) if value is old})


def replace(owner: Any, attribute: str, new: Callable[..., Any], undo: ExitStack) -> None:
    if inspect.ismodule(owner):
        old = getattr(owner, attribute)
        package = owner.__name__.partition(".")[0]
        undo.callback(_rebind, package, new, old)  # this also finds modules imported since
        _rebind(package, old, new)
        return
    if attribute in vars(owner):
        undo.callback(setattr, owner, attribute, vars(owner)[attribute])
    else:
        undo.callback(delattr, owner, attribute)
    setattr(owner, attribute, new)


def patch(
    op: Op, variants: Sequence[PatchTarget], devices: Sequence[str], wrap: Wrap, undo: ExitStack
) -> None:
    owner, attribute = find(variants[0].name)
    original = getattr(owner, attribute)
    try:
        names = list(inspect.signature(original).parameters)
    except (TypeError, ValueError) as error:
        raise Skip(f"unknown signature: {error}") from None
    variant = next((variant for variant in variants if accepts(variant, names)), None)
    if variant is None or variant.adapter is None:
        raise Skip(f"unknown signature ({', '.join(names)})")
    ours = wrap(op, variant.adapter.value, original)
    # Emptied on undo, for callers that kept a reference where no scan can find it.
    live = set(devices)
    undo.callback(live.clear)

    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        for value in (*arguments, *keywords.values()):
            if isinstance(value, torch.Tensor):
                if value.device.type in live:
                    return ours(*arguments, **keywords)
                break
        return original(*arguments, **keywords)

    replace(owner, attribute, replacement, undo)
