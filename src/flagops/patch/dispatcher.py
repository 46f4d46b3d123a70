"""Overrides ops in torch's dispatcher, and defines those that the host would but does not."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from flagops.cases import tensors_in
from flagops.errors import UnsupportedError
from flagops.patch import host
from flagops.patch.calls import Moved, Request, Skip
from flagops.registry import Op, destroy, fake_kernel
from flagops.registry.records import PatchTarget
from flagops.runtime import recording
from flagops.runtime.schema import parameters_of


def accepts(op: Op, target: PatchTarget, schema: torch.FunctionSchema) -> bool:
    """Whether `schema` is the target's. Names vary between builds, so only extras match by name."""
    own, live = (target.schema or op.schema).parameters, parameters_of(schema)
    kinds = [parameter.kind for parameter in live[: len(own)]]
    extras = [parameter.name for parameter in live[len(own) :]]
    required = sum(not parameter.has_default for parameter in own)
    return (
        len(schema.returns) == (target.schema or op.schema).returns
        and len(live) >= required
        and kinds == [parameter.kind for parameter in own[: len(live)]]
        and extras == list(target.extras)[: len(extras)]
    )


def _adapter(op: Op, target: PatchTarget) -> Callable[..., Any] | None:
    adapter = target.adapter.value if target.adapter else None
    if not target.extras:
        return adapter
    count = len((target.schema or op.schema).parameters)

    def without_extras(run: Callable[..., Any], *arguments: Any) -> Any:
        if len(arguments) > count:
            for (name, neutral), value in zip(
                target.extras.items(), arguments[count:], strict=False
            ):
                if value is not neutral and (neutral is None or value != neutral):
                    # Formatting a tensor would read it: on a GPU, a stall that capture forbids.
                    got = "a tensor" if tensors_in([value]) else value
                    raise UnsupportedError(f"{op.name}: {name}: expected {neutral}, got {got}")
            arguments = arguments[:count]
        return adapter(run, *arguments) if adapter else run(*arguments)

    return without_extras


def _original(name: str, key: str) -> Callable[..., Any] | None:
    try:
        kernel = torch.library.get_kernel(name, key)
    except RuntimeError:
        return None
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

    def original(*arguments: Any) -> Any:
        recording.refuse(f"the original of {name}")
        return kernel.call_boxed(keys, *arguments)

    return original


def definition(op: Op, target: PatchTarget) -> str:
    """The schema that a missing target is defined with."""
    extras = ""
    for name, neutral in target.extras.items():
        implied = "Tensor?" if neutral is None else type(neutral).__name__
        extras += f", {target.extra_types.get(name, implied)} {name}={neutral}"
    arguments, _, returns = (target.schema or op.schema).text.rpartition("->")
    return f"{arguments.rstrip()[:-1]}{extras}) ->{returns}"


@functools.cache
def _pin(name: str) -> torch.library.Library:
    """Keep the dispatcher's entry for `name` alive, though not visible, once it is undefined.

    Otherwise a reference that a caller kept across `disable()` would point at freed memory.
    """
    namespace, _, overload = name.partition("::")
    library = torch.library.Library(namespace, "IMPL")
    library.impl(overload, torch.library.fallthrough_kernel, "PrivateUse3")
    return library


def _define(request: Request, library: torch.library.Library) -> dict[str, PatchTarget]:
    """Define each signature as an overload, and return them by their full names."""
    op, name, served = request.op, request.variants[0].name, host.current
    if not (variants := [variant for variant in request.variants if variant.define]):
        lacking = f"{served.name}'s build lacks this op"
        raise Skip(lacking if served.is_installed() else served.absence(served.package))
    if served.is_installed() and not served.has_extension():
        # Loading an extension that defines the same name would abort the process.
        raise Skip(f"{served.name}'s extension has not loaded, and may yet define this op")
    defined = {}
    for number, variant in enumerate(variants):
        overload = f"{name}.form{number}" if number else name
        library.define(overload.partition("::")[2] + definition(op, variant))
        torch.library.register_fake(overload, fake_kernel(op), lib=library)
        _pin(overload)
        defined[overload] = variant
    return defined


def live_schema(name: str) -> torch.FunctionSchema | None:
    """Unlike `torch.ops`, this remembers no op that has been taken back."""
    try:
        return torch._C._get_schema(name, "")  # noqa: SLF001 (torch has no public lookup)
    except RuntimeError:
        return None


def patch(request: Request, undo: ExitStack) -> None:
    op, variants = request.op, request.variants
    name = variants[0].name
    library = torch.library.Library(name.partition("::")[0], "FRAGMENT")
    undo.callback(destroy, library)
    if (schema := live_schema(name)) is None:
        overloads = _define(request, library)
    elif not schema.arguments:
        raise Skip("a stub in this build")
    elif matching := [variant for variant in variants if accepts(op, variant, schema)]:
        overloads = {name: matching[0]}
    else:
        raise Moved(f"unknown signature {schema}")
    for overload, variant in overloads.items():
        if "cpu" in request.devices:
            undo.callback(recording.transparent.discard, overload)
            recording.transparent.add(overload)
        for key in map(str.upper, request.devices):
            kernel = request.wrap(op, _adapter(op, variant), _original(overload, key))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Warning only once for all operators")
                library.impl(overload.partition("::")[2], kernel, key, allow_override=True)
