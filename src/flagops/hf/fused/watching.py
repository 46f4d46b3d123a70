"""Whether a model is still what was packed. It is asked at every call, so it walks no modules."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter
from typing import Any

import torch

_VERSION = attrgetter("_version")  # torch's count of a tensor's changes in place


class Watch:
    def __init__(self, model: Any) -> None:
        decoder = model.base_model
        skipped = [*decoder.layers.modules(), decoder.norm]  # a fused step calls none of these

        def tables(modules: Any, *names: str) -> list[dict[Any, Any]]:
            return [vars(module)[name] for module in modules for name in names]

        self._hooks = tables(skipped, "_forward_hooks", "_forward_pre_hooks")
        self._attributes = list(map(vars, skipped))
        self._parts = [x.values() for x in tables(model.modules(), "_modules", "_parameters") if x]
        self._kept = list(chain(*self._parts))  # so that no other object takes one's id
        self._weights = list(model.parameters())
        self._counted = [x for x in self._weights if not x.is_inference()]
        self._first = self._state()
        self.served: object = None  # the turn in which all was last found well

    def _state(self) -> list[list[int]]:
        return [
            list(map(id, chain(*self._parts))),
            list(map(torch.Tensor.data_ptr, self._weights)),
            list(map(_VERSION, self._counted)),
        ]

    @property
    def has_changed(self) -> bool:
        return self._state() != self._first

    @property
    def is_hooked(self) -> bool:
        """transformers leaves hooks of its own, which act only when it collects outputs."""
        return any("forward" in own for own in self._attributes) or any(
            not getattr(hook, "__module__", "").startswith("transformers.")
            for hooks in filter(None, self._hooks)
            for hook in hooks.values()
        )
