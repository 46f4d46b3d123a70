"""What a write owes autograd, which does not see kernels. driver/replay.c does the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flagops.errors import UnsupportedError
from flagops.runtime import tensors
from flagops.runtime.schema import Schema


def _written(schema: Schema, arguments: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for parameter, value in zip(schema.parameters, arguments, strict=False):
        if parameter.mutated:
            yield from ((parameter.name, tensor) for tensor in tensors.each([value]))


def outputs(schema: Schema, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that a call writes. One in a graph is refused: its gradient would be wrong."""
    found = []
    for name, tensor in _written(schema, arguments):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{schema.name}: {name}: expected an output outside autograd's graph, got one that "
                "requires grad. Ops have no gradients: call them under torch.no_grad()"
            )
        found.append(tensor)
    return found


def note_writes(written: list[torch.Tensor]) -> None:
    """A backward pass that saved one of these now raises, as after any change in place."""
    torch.autograd.graph.increment_version(written)
