"""An op whose implementation is a plain function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from flagops.runtime import overlap, tensors
from flagops.runtime.schema import Schema

WROTE_NOTHING = "flagops: the function had written nothing"  # a note on its exception
_MOST_WATCHED_BYTES = 64 << 20
_MOST_SIGNATURES = 4096


def _launching() -> AbstractContextManager[None]:
    """Where there is no GPU, the Triton kernels that it launches can only be meant for ours."""
    from flagops.lowering import triton_api

    on_cpu = not torch.cuda.is_available() and triton_api.has_back_end()
    return triton_api.driving_the_cpu() if on_cpu else nullcontext()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


class PlainFunction:
    """Until a signature has been served, outputs are copied first, to see if a failure wrote."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._served: set[Hashable] = set()

    def __call__(self, key: Hashable, function: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        _, specs = self._schema.describe(given)
        if placed := overlap.placing(list(tensors.each(given))):
            given = tensors.with_copies(given, overlap.sharing(specs, placed).copied)
        outputs = [x for x, spec in zip(tensors.each(given), specs, strict=True) if spec.written]
        watched = key not in self._served and sum(x.nbytes for x in outputs) <= _MOST_WATCHED_BYTES
        before = list(map(_bytes, outputs)) if watched else []
        try:
            with _launching():
                result = function(*self._schema.complete(given))
        except Exception as error:
            if (watched or not outputs) and all(map(torch.equal, before, map(_bytes, outputs))):
                error.add_note(WROTE_NOTHING)
            raise
        if len(self._served) >= _MOST_SIGNATURES:
            self._served.clear()
        self._served.add(key)
        return result
