"""A call with a cache has no gradient. A loss that counts on one must fail, not be half right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from flagops.errors import UnsupportedError


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        return result.detach()  # no view, so that the caller may write to it

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "the paged attention has no gradient: pass use_cache=False and no cache to the call"
            " that this backward pass goes through, or detach() its result"
        )


def refusing(output: Any, module: Any, arguments: dict[str, Any]) -> Any:
    """`output`, which needs a gradient if that of the stock `module` would."""
    if not torch.is_grad_enabled():
        return output
    # The first weight stands for all in a model that is not frozen, which spares a walk.
    sources = (x for own in (arguments.values(), module.parameters()) for x in own)
    if (source := next((x for x in sources if getattr(x, "requires_grad", False)), None)) is None:
        return output

    def marked(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(marked, x))
        return _Refusing.apply(x, source) if isinstance(x, Tensor) else x

    if not isinstance(output, Mapping):
        return marked(output)
    for name, value in list(output.items()):
        output[name] = marked(value)  # type: ignore[index]
    return output
