"""What stands in for a fused model's decoder and head."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.graphs import Pool
from flagops.hf._decoder import current_ubatch
from flagops.hf.fingerprint.following import Fingerprinter
from flagops.hf.fused import comparing, step, weights
from flagops.hf.fused.products import Products, Substituting
from flagops.hf.fused.snapshot import Functions, Snapshot, is_hooked
from flagops.hf.fused.weights import BITS, Weights, obstacle_in
from flagops.kv import KVCache, pinned
from flagops.runtime import settings

_RECORDINGS = 8  # for each cache: rows end, and tables widen


@dataclass
class _Verdict:
    """On a model as it was at one time."""

    digests: dict[int, int]
    snapshot: Snapshot
    layers: int  # how many were compared
    cause: str | None  # why the model's own layers must run
    head: Substituting
    fused: Weights | None = None
    own: Substituting | None = None
    pool: Pool = field(default_factory=Pool)
    # By the caches' storage, which lives as long as the pages stay where they are.
    recordings: WeakKeyDictionary[Any, dict[Hashable, step.Recorded]] = field(
        default_factory=WeakKeyDictionary
    )


class Fused:
    def __init__(self, model: Any, fingerprinter: Fingerprinter, bits: int | None) -> None:
        self.model, self._fingerprinter, self.bits = model, fingerprinter, bits
        self._verdict: _Verdict | None = None
        self._joined, self._single, self._heads = Products(), Products(), Products()
        if what := obstacle_in(model):
            raise UnsupportedError(f"fused=True cannot serve {what}; leave out fused and weights")
        fingerprinter.look()
        self._pack()
        self._pack_head()

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its own weights."""
        empty = {name: Products() for name in ("_joined", "_single", "_heads")}
        return vars(self) | empty | {"_verdict": None}

    def _pack_head(self) -> Substituting:
        """At 4 bits the head would cost most quality."""
        return self._alone([self.model.lm_head], self._heads, self.bits and 8)

    def _pack(self) -> Weights:
        groups = weights.linears(self.model)
        wanted = [([(x.weight, x.bias) for x in group], self.bits) for group in groups]
        products = iter(self._joined.of(wanted, self._fingerprinter.digests))
        return Weights(self.model, lambda _: next(products))

    def _alone(self, modules: list[Any], products: Products, bits: int | None) -> Substituting:
        """For linear layers that the model's own code calls."""
        found, shapes = weights.main_weights(modules)
        packed = products.of([([(x, None)], bits) for x in found], self._fingerprinter.digests)
        by_weight = dict(zip(map(id, found), packed, strict=True))
        return Substituting(by_weight, shapes if bits else set())

    def _judge(self, forward: Callable[..., Any]) -> _Verdict:
        model, functions = self.model, Functions()
        hook = "a hook on a layer, or a forward of its own," if is_hooked(model) else None
        cause = hook or obstacle_in(model) or comparing.difference(model, forward, functions)
        snapshot, layers = Snapshot(model, functions), model.config.num_hidden_layers
        return _Verdict(self._fingerprinter.digests, snapshot, layers, cause, self._pack_head())

    def layers(
        self, forward: Callable[..., Any], cache: KVCache, arguments: dict[str, Any], look: bool
    ) -> Callable[..., Any]:
        """What runs in place of the decoder's `forward`. To `look` costs a fiftieth of a step."""
        model, verdict = self.model, self._verdict
        if (
            not verdict
            or verdict.digests is not self._fingerprinter.digests
            or verdict.layers < model.config.num_hidden_layers  # it changes for an early exit
            or (look and not verdict.snapshot.holds)
        ):
            verdict = self._verdict = None  # or the weights would be held three times
            verdict = self._verdict = self._judge(forward)
        cause = verdict.cause
        if arguments.get("output_hidden_states", model.config.output_hidden_states):
            cause = "output_hidden_states"
        elif model.training:
            cause = "training mode"
        if not cause:
            verdict.fused = verdict.fused or self._pack()
            return partial(self._decode, verdict, cache)
        kept = f"; they keep their int{self.bits} weights" if self.bits else ""
        warnings.warn(f"{cause} needs the model's own layers, which are not fused{kept}", None, 2)
        if not self.bits:
            return forward
        own = verdict.own = verdict.own or self._alone(
            weights.slots(model), self._single, self.bits
        )

        def quantised(**given: Any) -> Any:
            with torch.compiler.set_stance("force_eager"), own:
                return forward(**given)

        return quantised

    def _decode(
        self,
        verdict: _Verdict,
        cache: KVCache,
        position_ids: Tensor,
        input_ids: Tensor | None = None,
        inputs_embeds: Any = None,
        **_: Any,
    ) -> Any:
        """The decoder's `forward`, for one packed row."""
        assert verdict.fused
        decoder, ubatch = self.model.base_model, current_ubatch()
        fused = verdict.fused.first(cache.num_layers)
        embedded = (inputs_embeds if input_ids is None else decoder.embed_tokens(input_ids))[0]
        given = cache, ubatch, embedded, step.angles(decoder, position_ids)
        if len(ubatch) > len(ubatch._record.runs) or not step.can_record(fused, cache):
            return BaseModelOutputWithPast(step.direct(fused, *given)[None])
        known = verdict.recordings.setdefault(cache._store.storage, {})
        form = pinned.form_of(cache, ubatch), repr(settings.current())
        if form not in known:
            if len(known) == _RECORDINGS:
                del known[next(iter(known))]
            known[form] = step.Recorded(
                fused, pinned.Pinned(cache, ubatch), verdict.pool, *given[2:]
            )
        return BaseModelOutputWithPast(known[form](*given)[None])

    @property
    def head(self) -> Substituting:
        """The head runs inside this, after `layers`."""
        assert self._verdict
        return self._verdict.head


def bits_asked(fused: object, weights: object) -> int | None:
    """From the arguments of `enable`."""
    if fused is not None and not isinstance(fused, bool):
        raise expected("enable: fused", "True or False", repr(fused))
    if weights not in (None, *BITS):
        raise expected("enable: weights", " or ".join(map(repr, BITS)), repr(weights))
    if weights and fused is False:
        raise expected("enable: fused", f"True, which weights={weights!r} needs", "False")
    return BITS.get(str(weights))
