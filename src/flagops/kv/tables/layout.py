"""What each layer of a cache holds: pages, another layer's pages, recurrent states, or nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from flagops.checks import expected, listed, per_layer, quoted, whole

StateName = tuple[int, str]  # a layer, and its name for one of its tensors
States = Mapping[str, tuple[Sequence[int], torch.dtype]]  # a layer's, as a user gives them


class Heads(NamedTuple):
    number: int
    size: int


class StateForm(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout:
    def __init__(
        self, num_layers: int, num_kv_heads: Any, head_size: Any, reads: Any, states: Any
    ) -> None:
        """From the arguments of `KVCache`."""
        self.num_layers = num_layers
        self.heads: dict[int, Heads] = {}  # of the layers that have pages of their own
        self.sources: dict[int, int] = {}  # of the layers that attend: whose pages they see
        self.states: dict[StateName, StateForm] = {}
        given = {"num_kv_heads": num_kv_heads, "head_size": head_size}
        given |= {"reads": reads, "states": states}
        columns = (per_layer(f"KVCache: {name}", x, num_layers) for name, x in given.items())
        for layer, (heads, size, source, own) in enumerate(zip(*columns, strict=True)):
            if source is not None:
                if (source := whole("KVCache: reads", source)) not in self.heads:
                    wanted = f"None or an earlier layer with pages, for layer {layer}"
                    raise expected("KVCache: reads", wanted, source)
                self.sources[layer] = source
            elif heads is not None:
                self.heads[layer] = Heads(
                    whole("KVCache: num_kv_heads", heads, 1), whole("KVCache: head_size", size, 1)
                )
                self.sources[layer] = layer
            self.states |= {(layer, name): form for name, form in _forms(own).items()}
        if not self.heads and not self.states:
            raise expected("KVCache: num_kv_heads", "heads in some layer, or states", None)
        # What a micro-batch must write.
        self.parts: list[int | StateName] = [*self.heads, *self.states]
        self.state_bytes = sum(form.nbytes for form in self.states.values())

    @property
    def is_uniform(self) -> bool:
        """Whether one tensor can hold the keys of all layers."""
        return len(self.heads) == self.num_layers and len(set(self.heads.values())) == 1

    def by_layer(self, field: int) -> Any:
        """A field of `Heads`: one number if uniform, else a list with None for no pages."""
        numbers = [(self.heads.get(i) or (None, None))[field] for i in range(self.num_layers)]
        return numbers[0] if self.is_uniform else numbers


def _forms(states: Any) -> dict[str, StateForm]:
    name, forms = "KVCache: states", {}
    if not isinstance(states, Mapping | None):
        raise expected(name, "None or {name: (shape, dtype)} for each layer", quoted(states))
    for key, form in (states or {}).items():
        match key, form:
            case str(), (shape, torch.dtype() as dtype) if key.isidentifier():
                sizes = (whole(f"{name}: {key}", x, 1) for x in listed(f"{name}: {key}", shape))
                forms[key] = StateForm(tuple(sizes), dtype)
            case _:
                raise expected(name, "{name: (shape, dtype)}", quoted({key: form}))
    return forms
