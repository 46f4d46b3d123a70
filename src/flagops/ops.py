"""The registry's ops as plain functions: `flagops.ops.<name>(...)`."""

import inspect as _inspect
import typing as _typing

import torch as _torch

from flagops import registry as _registry


def _function(op: _registry.Op) -> _typing.Callable[..., _typing.Any]:
    runner, complete = op.runner, op.schema.complete
    traceable = getattr(_torch.ops.flagops, op.name).default
    is_compiling = _torch.compiler.is_dynamo_compiling

    def call(*arguments: _typing.Any, **keywords: _typing.Any) -> _typing.Any:
        if is_compiling():
            return traceable(*arguments, **keywords)
        if keywords:
            return runner.call(*complete(arguments, keywords))
        return runner.call(*arguments)

    parameter = _inspect.Parameter
    call.__name__ = call.__qualname__ = op.name
    call.__doc__ = f"{op.summary}\n\n{op.name}{op.schema.text}"
    call.__signature__ = _inspect.Signature(  # type: ignore[attr-defined]
        [
            parameter(
                p.name,
                parameter.POSITIONAL_OR_KEYWORD,
                default=p.default if p.has_default else parameter.empty,
            )
            for p in op.schema.parameters
        ]
    )
    return call


def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
    from flagops.checks import suggestion

    if name in _registry.OPS:  # from a user's file
        return globals().setdefault(name, _function(_registry.OPS[name]))
    raise AttributeError(f"flagops has no op {name!r}; {suggestion(name, _registry.OPS)}")


def _publish() -> None:
    globals().update({name: _function(op) for name, op in _registry.OPS.items()})
    globals()["__all__"] = list(_registry.OPS)


_publish()
