"""What stands in for a fused model's decoder and head."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.graphs import Pool
from flagops.hf._decoder import current_ubatch
from flagops.hf.fingerprint.following import Fingerprinter
from flagops.hf.fingerprint.values import is_plain
from flagops.hf.fused import comparing, weights
from flagops.hf.fused.products import (
    Product,
    Products,
    Substituting,
    Wanted,
    other_experts,
    with_experts,
)
from flagops.hf.fused.snapshot import Functions, Snapshot, is_hooked
from flagops.hf.fused.step import Recorded
from flagops.hf.fused.twin import Twin, UnknownModuleError, angles
from flagops.hf.fused.weights import BITS, Group, obstacle_in
from flagops.kv import KVCache, pinned
from flagops.runtime import settings
from flagops.runtime.spec import FLOATS

FUSED = "_flagops_fused"  # an attribute of a fused model's decoder
_RECORDINGS = 32  # batches differ, rows end, and tables widen
_COLLECTED = ("output_hidden_states", "output_router_logits")


@dataclass
class _Verdict:
    """On a model as it was at one time."""

    digests: dict[int, int]
    snapshot: Snapshot
    layers: int  # how many were compared
    cause: str | None  # why the model's own layers must run
    head: Substituting
    fused: Twin | None = None
    own: Substituting | None = None
    pool: Pool = field(default_factory=Pool)
    recordings: dict[Hashable, Recorded] = field(default_factory=dict)


def _obstacle(model: Any) -> str | None:
    if what := obstacle_in(model) or other_experts(model.config):
        return what
    try:
        Twin(model, lambda _: Product)
    except UnknownModuleError as error:
        return str(error)
    except AttributeError as error:
        return f"a layer that is not built like its family's ({error})"
    return None


class Fused:
    def __init__(self, model: Any, fingerprinter: Fingerprinter, bits: int | None) -> None:
        self.model, self._fingerprinter, self.bits = model, fingerprinter, bits
        self._verdict: _Verdict | None = None
        self._joined, self._single, self._heads = Products(), Products(), Products()
        if what := _obstacle(model):
            raise UnsupportedError(f"fused=True cannot serve {what}; leave out fused and weights")
        fingerprinter.look()
        self._pack()
        self._pack_head()

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its own weights."""
        empty = {name: Products() for name in ("_joined", "_single", "_heads")}
        return vars(self) | empty | {"_verdict": None}

    @property
    def nbytes(self) -> int:
        return self._joined.nbytes + self._heads.nbytes

    def _pack_head(self) -> Substituting:
        """At 4 bits the head would cost most quality."""
        return self._alone([Group(self.model, ("lm_head",), True)], self._heads, self.bits and 8)

    def _pack(self) -> Twin:
        groups = weights.groups(self.model)
        wanted = [(x.linears, self.bits if x.is_large else None, ()) for x in groups]
        products = dict(
            zip(groups, self._joined.of(wanted, self._fingerprinter.digests), strict=True)
        )
        return Twin(self.model, products.__getitem__)

    def _alone(self, groups: list[Group], products: Products, bits: int | None) -> Substituting:
        """For the layers that the model's own code calls."""
        wanted, shapes = list[Wanted](), set()
        for group in groups:
            own = bits if group.is_large else None
            found = [x for x in map(weights.main_weight, group.members) if x is not None]
            shapes |= {x.shape[-2:] for x in found if own}
            plain = [(x, None) for x in found if is_plain(x) and x.dtype in FLOATS]
            is_part = len(plain) > 1 and len({(x.shape[1:], x.dtype) for x, _ in plain}) == 1
            wanted += [([x], own, plain if is_part else ()) for x in plain]
        ids = (id(weight) for ((weight, _),), *_ in wanted)
        packed = products.of(wanted, self._fingerprinter.digests)
        return Substituting(dict(zip(ids, packed, strict=True)), shapes)

    def _judge(self, forward: Callable[..., Any]) -> _Verdict:
        model, functions = self.model, Functions()
        hook = "a hook on a layer, or a forward of its own," if is_hooked(model) else None
        cause = hook or _obstacle(model) or comparing.difference(model, forward, functions)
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
        asked = (x for x in _COLLECTED if arguments.get(x, getattr(model.config, x, None)))
        cause = next(asked, None) or ("training mode" if model.training else verdict.cause)
        if not cause:
            verdict.fused = verdict.fused or self._pack()
            return partial(self._decode, verdict, cache)
        kept = f"; they keep their int{self.bits} weights" if self.bits else ""
        warnings.warn(f"{cause} needs the model's own layers, which are not fused{kept}", None, 2)
        if not self.bits:
            return forward
        if what := other_experts(model.config):
            raise UnsupportedError(f"{what} cannot read int{self.bits} weights; set another")
        own = verdict.own = verdict.own or self._alone(
            weights.groups(model), self._single, self.bits
        )

        def quantised(**given: Any) -> Any:
            with torch.compiler.set_stance("force_eager"), own:
                return with_experts(model.config, partial(forward, **given))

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
        embedded = inputs_embeds if input_ids is None else decoder.embed_tokens(input_ids)
        given = embedded.to(decoder.dtype), angles(decoder, position_ids)
        if len(ubatch) > len(ubatch._record.runs):
            return BaseModelOutputWithPast(verdict.fused(given[0], position_ids, given[1]))
        known, form = verdict.recordings, (pinned.form_of(cache, ubatch), repr(settings.current()))
        if form not in known:
            if len(known) == _RECORDINGS:
                del known[next(iter(known))]
            known[form] = Recorded(
                verdict.fused, pinned.Pinned(cache, ubatch), verdict.pool, *given
            )
        return BaseModelOutputWithPast(known[form](cache, ubatch, *given))

    @property
    def head(self) -> Substituting:
        """The head runs inside this, after `layers`."""
        assert self._verdict
        return self._verdict.head


def product_bytes(model: Any) -> int:
    """Of the linear layers, experts and head that the model's products read."""
    if fused := getattr(model.base_model, FUSED, None):
        return fused.nbytes
    layers = [*weights.groups(model), Group(model, ("lm_head",), True)]
    return sum(weight.nbytes for group in layers for weight, _ in group.linears)


def bits_asked(fused: object, weights: object) -> int | None:
    """From the arguments of `enable`."""
    if fused is not None and not isinstance(fused, bool):
        raise expected("enable: fused", "True or False", repr(fused))
    if weights not in (None, *BITS):
        raise expected("enable: weights", " or ".join(map(repr, BITS)), repr(weights))
    if weights and fused is False:
        raise expected("enable: fused", f"True, which weights={weights!r} needs", "False")
    return BITS.get(str(weights))
