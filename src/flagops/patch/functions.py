"""Replaces Python functions and methods, wherever they have been imported to."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from flagops.patch import host
from flagops.patch.calls import Moved, Request, Skip
from flagops.registry.records import PatchTarget

_rebound: list[tuple[Any, Any]] = []  # old and new, since `reach_layers`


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
            raise Skip(host.current.absence(package)) from None
        raise Moved(f"not in this release: {name} ({error})") from None
    return owner, attribute


def value(name: str) -> Any:
    return getattr(*find(name))


def _swap(namespace: dict[str, Any], old: Any, new: Any) -> None:
    namespace.update({key: new for key, held in list(namespace.items()) if held is old})


def _rebind(package: str, old: Any, new: Any) -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            _swap(getattr(module, "__dict__", {}), old, new)
    _rebound.append((old, new))


def reach_layers() -> None:
    """Layers may keep a function from the time they were built, as routers do.

    Finding them means looking at every object, so it is done once for many replacements.
    """
    changes, _rebound[:] = _rebound[:], []
    for holder in gc.get_referrers(*(old for old, _ in changes)) if changes else ():
        if type(holder) is dict and "_modules" in holder:
            for old, new in changes:
                _swap(holder, old, new)


def replace(owner: Any, attribute: str, new: Any, undo: ExitStack | None = None) -> None:
    undo = undo or ExitStack()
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


def wrap(
    owner: Any, attribute: str, wrapper: Callable[..., Any], undo: ExitStack | None = None
) -> None:
    """`wrapper` gets the original, and then its arguments. Without `undo`, it stays for good."""
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    replace(owner, attribute, wrapped, undo)


def matching(
    variants: Sequence[PatchTarget],
    function: Callable[..., Any],
    accepts: Callable[[PatchTarget, Sequence[str]], bool] = accepts,
) -> tuple[PatchTarget, Callable[..., Any]]:
    """The variant that has this function's signature, and its adapter."""
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError) as error:
        raise Moved(f"unknown signature: {error}") from None
    for variant in variants:
        if variant.adapter and accepts(variant, names):
            return variant, variant.adapter.value
    raise Moved(f"unknown signature ({', '.join(names)})")


def device_type(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
    """That of a call's first tensor."""
    if arguments and type(arguments[0]) is Tensor and arguments[0].is_cpu:  # the usual, quickly
        return "cpu"
    for given in (*arguments, *keywords.values()) if keywords else arguments:
        if type(given) is list and given:
            given = given[0]
        if isinstance(given, Tensor):
            return "cpu" if given.is_cpu else given.device.type  # the first is much quicker
    return None


def patch(request: Request, undo: ExitStack) -> None:
    owner, attribute = find(request.variants[0].name)
    original = getattr(owner, attribute)
    ours = request.wrap(request.op, matching(request.variants, original)[1], original)
    # Emptied on undo, for callers that kept a reference where no scan can find it.
    live = set(request.devices)
    undo.callback(live.clear)

    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        # A trace gets the original, whose ops the host's fusion passes look for.
        if not torch.compiler.is_compiling() and device_type(arguments, keywords) in live:
            return ours(*arguments, **keywords)
        return original(*arguments, **keywords)

    replace(owner, attribute, replacement, undo)
