"""What stands in for a fused model's decoder and head."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from flagops import ops
from flagops.checks import expected
from flagops.hf.fused import step
from flagops.hf.fused.watching import Watch
from flagops.hf.fused.weights import BITS, Weights
from flagops.kv import KVCache, UBatch, pinned
from flagops.runtime import runner

_RECORDINGS = 8  # for each cache: rows end, and tables widen


class _Packed(NamedTuple):
    weights: Weights
    watch: Watch
    recordings: WeakKeyDictionary[Any, dict[Hashable, step.Recorded]]  # by the caches' memory


class Fused:
    def __init__(self, model: Any, bits: int | None) -> None:
        self._model, self._bits = model, bits
        self._packed: _Packed | None = self._pack()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None}

    def _pack(self) -> _Packed:
        return _Packed(Weights(self._model, self._bits), Watch(self._model), WeakKeyDictionary())

    def serves(self, arguments: dict[str, Any], turn: object) -> bool:
        """Whether this call can do without the model's own layers. A changed one is packed anew.

        Looking costs a fiftieth of a step, so it is done once in a `turn` of generate().
        """
        model = self._model
        if turn is not None and self._packed and self._packed.watch.served is turn:
            return True
        if not self._packed or self._packed.watch.has_changed:
            self._packed = None  # or the weights would be held three times
            self._packed = self._pack()
        if arguments.get("output_hidden_states", model.config.output_hidden_states):
            cause = "output_hidden_states"
        elif self._packed.watch.is_hooked:
            cause = "a hook on a layer, or a forward of its own,"
        elif model.training:
            cause = "training mode"
        else:
            self._packed.watch.served = turn
            return True
        warnings.warn(f"{cause} needs the model's own layers, neither fused nor quantised", None, 2)
        return False

    def decode(
        self,
        cache: KVCache,
        flagops_ubatch: UBatch,
        position_ids: Tensor,
        input_ids: Tensor | None = None,
        inputs_embeds: Any = None,
        **_: Any,
    ) -> Any:
        """The decoder's `forward`, for one packed row."""
        assert self._packed
        weights, decoder, ubatch = self._packed.weights, self._model.base_model, flagops_ubatch
        embedded = (inputs_embeds if input_ids is None else decoder.embed_tokens(input_ids))[0]
        cos, sin = decoder.rotary_emb(embedded.new_empty(0, dtype=torch.float32), position_ids)
        pairs = cos.shape[-1] // 2  # each comes twice
        given = cache, ubatch, embedded, torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], 1)
        if len(ubatch) > len(ubatch.internal.runs) or not step.can_record(weights, cache):
            return BaseModelOutputWithPast(step.direct(weights, *given)[None])
        known = self._packed.recordings.setdefault(pinned.memory_of(cache), {})
        form = pinned.form_of(cache, ubatch), repr(runner.settings())
        if form not in known:
            if len(known) == _RECORDINGS:
                del known[next(iter(known))]
            known[form] = step.Recorded(weights, *given)
        return BaseModelOutputWithPast(known[form](*given)[None])

    @property
    def head(self) -> Any:
        return self._model.lm_head

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._packed
        head = self._packed.weights.head
        out = hidden.new_empty(*hidden.shape[:-1], head.outputs)
        head(ops, out.view(-1, head.outputs), hidden.flatten(0, -2))
        return out


def as_asked(model: Any, fused: object, weights: object) -> Fused | None:
    """From the arguments of `enable`."""
    if fused is not None and not isinstance(fused, bool):
        raise expected("enable: fused", "True or False", repr(fused))
    if weights not in (None, *BITS):
        raise expected("enable: weights", " or ".join(map(repr, BITS)), repr(weights))
    if weights and fused is False:
        raise expected("enable: fused", f"True, which weights={weights!r} needs", "False")
    return Fused(model, BITS.get(str(weights))) if fused or weights else None
