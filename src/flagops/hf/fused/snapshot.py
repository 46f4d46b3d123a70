"""Whether a model's code and settings are still those that were compared with the fused ones.

It is asked at every call, so it walks no modules. Which modules and weights there are is for
`Fingerprinter` to follow.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_
from types import CodeType
from typing import Any

import torch

_CODE = attrgetter("__code__")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_EVERY_MODULES_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]

Functions = dict[CodeType, dict[str, Any]]  # each one's globals


def _skipped(model: Any) -> list[Any]:
    """The modules that a fused step does not call."""
    decoder = model.base_model
    return [*decoder.layers.modules(), *decoder.norm.modules()]


def _hooks(model: Any) -> list[dict[int, Any]]:
    modules = (*_skipped(model), model.base_model.rotary_emb)
    return [*_EVERY_MODULES_HOOKS, *(vars(module)[name] for module in modules for name in _HOOKS)]


def is_hooked(model: Any) -> bool:
    """transformers leaves hooks of its own, which act only when it collects outputs."""
    return any("forward" in vars(module) for module in _skipped(model)) or any(
        getattr(hook, "__qualname__", "").split(".")[-1] != "output_capturing_hook"
        for hooks in _hooks(model)
        for hook in hooks.values()
    )


def _looked_up(code: CodeType, scope: dict[str, Any], depth: int = 3) -> Iterator[tuple[Any, str]]:
    """Where a function finds its names, those such as `nn.functional.silu` included."""
    for name in scope.keys() & code.co_names:
        yield scope, name
        if depth and inspect.ismodule(scope[name]):
            yield from _looked_up(code, vars(scope[name]), depth - 1)


class Snapshot:
    def __init__(self, model: Any, functions: Functions) -> None:
        decoder = model.base_model
        modules = [decoder, *_skipped(model)]
        kinds = {base for x in (*modules, decoder.rotary_emb) for base in type(x).__mro__[:-1]}
        # No step reads a linear layer's attributes, unless it gets one in place of its class's.
        linears = [vars(x) for x in modules if type(x) is torch.nn.Linear]
        others = (x for x in modules if type(x) is not torch.nn.Linear)
        self._tables: list[Any] = list(map(vars, (decoder.config, *others, *kinds, torch.Tensor)))
        self._copies: list[Any] = list(map(dict, self._tables))
        hooks = _hooks(model)
        self._counted: list[Any] = [*linears, *hooks]
        self._counts = list(map(len, self._counted))
        self._tables += filter(None, hooks)
        self._copies += map(dict, filter(None, hooks))
        self._modules, self._kinds = modules, list(map(type, modules))
        places = {(id(x[0]), x[1]): x for item in functions.items() for x in _looked_up(*item)}
        self._scopes = [scope for scope, _ in places.values()]
        self._names = [name for _, name in places]
        self._found = list(map(dict.get, self._scopes, self._names))
        held = chain(self._found, *(vars(kind).values() for kind in kinds))
        self._functions = list(filter(inspect.isfunction, held))
        self._codes = list(map(_CODE, self._functions))

    @property
    def holds(self) -> bool:
        try:
            if self._tables != self._copies:  # an object is equal to itself without being asked
                return False
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return False
        return (
            list(map(len, self._counted)) == self._counts
            and list(map(type, self._modules)) == self._kinds
            and all(map(is_, map(dict.get, self._scopes, self._names), self._found))
            and all(map(is_, map(_CODE, self._functions), self._codes))
        )
