"""Switching one model to the paged cache, and back.

Methods are shadowed on the instances, so no class and no other model changes: `forward` of the
model (one call is one undoable step), `forward` of its decoder (see `_decoder`), `generate` (one
call is one turn), those with which that makes its cache, its inputs and its stopping criteria,
and `forward` of a fused model's head.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationMixin

from flagops.errors import UnsupportedError
from flagops.hf import _decoder, _gradients, _idle, models
from flagops.hf._shadow import Shadow
from flagops.hf.cache.feeder import Feeder
from flagops.hf.cache.paged import OPTIONS_ATTRIBUTE, PagedCache
from flagops.hf.cache.turn import Reporting, Turn
from flagops.hf.fingerprint.following import FINGERPRINTER, Fingerprinter
from flagops.hf.fused.decoder import FUSED, Fused, bits_asked
from flagops.hf.options import Options
from flagops.hf.probe.running import lock
from flagops.kv.guard import finishing
from flagops.runtime import hardware

# transformers renamed the argument, and accepts both for a while.
_CACHE_NAMES = ("cache", "past_key_values")
_SHADOWS = "_flagops_shadows"  # an attribute of an enabled model
_MAKE_CACHE = "_prepare_cache_for_generation"
_MAKE_INPUTS = "prepare_inputs_for_generation"
_IN_TURN: ContextVar[list[PagedCache]] = ContextVar("in_turn")  # the caches of this generate()
_LOOKED: ContextVar[set[Any] | None] = ContextVar("looked")  # decoders, in the outermost of them
_HEADS: ContextVar[dict[Any, Any]] = ContextVar("heads")  # what each runs inside, in this call


class _Forward(Shadow):
    """Of a `forward` that takes a cache."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, "forward")
        self.parameters = list(inspect.signature(self.original).parameters)
        self.cache_name = models.cache_argument(self.original)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A call's cache, and its other arguments."""
        named = dict(**dict(zip(self.parameters, args, strict=False)), **kwargs)
        return _given_cache([named.pop(name, None) for name in _CACHE_NAMES]), named


def _given_cache(arguments: list[Any]) -> Any:
    return next((cache for cache in arguments if cache is not None), None)


def enable(
    model: Any, *, fused: bool | None = None, weights: str | None = None, **options: Any
) -> None:
    """Makes `model.generate()` and `model(...)` use a `PagedCache`, which lists the options.

    `fused` runs every layer on registry ops, and `weights`, "int8" or "int4", on quantised copies
    of its weights. A second call replaces the options.
    """
    model = models.uncompiled(model)
    models.check_model(model)
    checked = Options().updated(model.config, options)
    Feeder(model, replace(checked, num_blocks=1))  # refuses now what every cache would
    fingerprinter = Fingerprinter(model, bits := bits_asked(fused, weights))
    hardware.fit_threads()
    stand_in = Fused(model, fingerprinter, bits) if fused or weights else None
    disable(model)
    replacements: list[tuple[Shadow, Callable[..., Any]]] = [
        (_Forward(model), _model_forward),
        (_Forward(model.base_model), _decoder_forward),
        (Shadow(model, "generate"), _generate),
        (Shadow(model, _MAKE_CACHE), _make_cache),
        (Shadow(model, "_get_stopping_criteria"), _stopping_criteria),
    ]
    if getattr(type(model), _MAKE_INPUTS) is not getattr(GenerationMixin, _MAKE_INPUTS):
        replacements.append((Shadow(model, _MAKE_INPUTS), _make_inputs))
    for shadow, replacement in replacements:
        shadow.install(replacement)
    setattr(model, _SHADOWS, [shadow for shadow, _ in replacements])
    setattr(model, OPTIONS_ATTRIBUTE, checked)
    setattr(model.base_model, FINGERPRINTER, fingerprinter)
    if stand_in:
        setattr(model.base_model, FUSED, stand_in)
        _shadow_head(model)


def _shadow_head(model: Any) -> None:
    """Unless that is done. Resizing the vocabulary gives a model another head."""
    shadows, head = vars(model)[_SHADOWS], model.lm_head
    if shadows[-1].owner is not head:
        if shadows[-1].name == "forward":
            shadows.pop().remove()
        shadows.append(Shadow(head, "forward"))
        shadows[-1].install(_head_forward)


def disable(model: Any) -> None:
    """Undoes `enable`. Does nothing to a model that is not enabled."""
    model = models.uncompiled(model)
    for shadow in vars(model).pop(_SHADOWS, ()):
        shadow.remove()
        for name in (FUSED, FINGERPRINTER):
            vars(shadow.owner).pop(name, None)
    vars(model).pop(OPTIONS_ATTRIBUTE, None)


def _generate(shadow: Shadow, *args: Any, **kwargs: Any) -> Any:
    outer, looked = _IN_TURN.get([]), _LOOKED.get(None)
    caches: list[PagedCache] = []

    def generate() -> Any:
        _IN_TURN.set(caches)
        _LOOKED.set(set() if looked is None else looked)
        return shadow.original(*args, **kwargs)

    def end_turn() -> None:
        while caches:
            caches[-1]._feeder.turn = Turn()
            caches.pop()
        _IN_TURN.set(outer)
        _LOOKED.set(looked)

    return finishing(generate, end_turn)


def _stopping_criteria(shadow: Shadow, *args: Any, **kwargs: Any) -> Any:
    criteria = shadow.original(*args, **kwargs)
    for cache in _IN_TURN.get([]):
        if cache._feeder.turn.ends:
            criteria = Reporting(criteria)
            criteria.turn = cache._feeder.turn
    return criteria


def _warn_of_no_cache(cause: str) -> None:
    warnings.warn(
        f"{cause}, so the stock attention runs: the paged cache, eviction, quantised weights and "
        "the other options of flagops.hf.enable have no effect; pass use_cache=True, or a "
        "PagedCache",
        stacklevel=2,
    )


@_decoder.eager
def _make_cache(
    shadow: Shadow, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    model, given = shadow.owner, _given_cache([model_kwargs.get(name) for name in _CACHE_NAMES])

    def begin_turn(cache: PagedCache) -> None:
        _IN_TURN.get([]).append(cache)
        cache._feeder.begin_turn(generation_config, model_kwargs.get("attention_mask"))

    if isinstance(given, PagedCache):
        # Or generate() would feed it the whole text at each step. The config is this call's copy.
        generation_config.use_cache = True
        begin_turn(given)
    if given is None and generation_config.use_cache is False:
        if model.generation_config.use_cache is False:
            _warn_of_no_cache("generate: the model's generation config has use_cache=False")
        elif _has_options(model):
            _warn_of_no_cache("generate: the call has use_cache=False")
    elif given is None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise UnsupportedError(
                f"cache_implementation={generation_config.cache_implementation!r} cannot be "
                "combined with the paged cache; drop it, or call flagops.hf.disable(model)"
            )
        cache = model_kwargs[models.cache_argument(model.forward)] = PagedCache(model)
        cache._feeder.is_private = not generation_config.return_dict_in_generate
        begin_turn(cache)
        return None
    return shadow.original(generation_config, model_kwargs, *args, **kwargs)


def _make_inputs(shadow: Shadow, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Keeps a `PagedCache`, with its options and for whoever holds it, where a model would not.

    Phi-3 throws its cache away when the text outgrows its original context, to compute all keys
    again with the frequencies for long texts.
    """
    model, inputs = shadow.owner, shadow.original(*args, **kwargs)
    cache = next((x for x in kwargs.values() if isinstance(x, PagedCache)), None)
    if cache is None or any(x is cache for x in inputs.values()):
        return inputs
    if models.unshiftable(model.config) and cache.get_seq_length():
        drafting = cache._feeder.batch.drafting
        cache.reset()
        cache._feeder.batch.drafting = drafting
        kwargs["next_sequence_length"] = None  # the whole text
    return getattr(GenerationMixin, _MAKE_INPUTS)(model, *args, **kwargs)


def _model_forward(shadow: _Forward, *args: Any, **kwargs: Any) -> Any:
    model = shadow.owner
    cache, named = shadow.by_name(args, kwargs)
    if cache is None:
        use_cache = named.get("use_cache")
        if not (model.config.use_cache if use_cache is None else use_cache):
            # Training wants no cache, and without options one call gains nothing by it.
            if use_cache is None and not model.training and _has_options(model):
                _warn_of_no_cache("forward: the model's config has use_cache=False")
            elif not model.training and _is_quantised(model) and _LOOKED.get(None) is None:
                _warn_of_no_cache("forward: the call has use_cache=False")
            return shadow.original(*args, **kwargs)
    return _paged_model_forward(shadow, cache, named)


def _options(model: Any) -> Options:
    return getattr(model, OPTIONS_ATTRIBUTE, Options())


def _is_quantised(model: Any) -> bool:
    return bool(getattr(getattr(model.base_model, FUSED, None), "bits", None))


def _has_options(model: Any) -> bool:
    return _options(model) != Options() or _is_quantised(model)


def _check_eviction(model: Any, cache: PagedCache) -> None:
    wanted, own = _options(model).eviction, cache._feeder.batch.options.eviction
    if wanted and wanted is not own and not cache._feeder.own_eviction:
        if _idle.describe(wanted) != _idle.describe(own):
            warnings.warn(
                "the eviction given to flagops.hf.enable has no effect on this PagedCache, which "
                f"was made before that call or for another model, with {_idle.describe(own)}",
                stacklevel=2,
            )


@_decoder.eager
def _paged_model_forward(shadow: _Forward, cache: Any, named: dict[str, Any]) -> Any:
    model = shadow.owner
    if cache is None:
        cache = PagedCache(model)
    if not isinstance(cache, PagedCache):
        raise UnsupportedError(
            f"an enabled model cannot use a {type(cache).__name__}; pass a "
            "flagops.hf.PagedCache, or call flagops.hf.disable(model)"
        )
    if model.training and torch.is_grad_enabled():
        raise UnsupportedError(
            "the paged attention has no gradient: pass use_cache=False to train, "
            "or call model.eval()"
        )
    _check_eviction(model, cache)
    context = copy_context()
    context.run(_HEADS.set, {})
    with torch.no_grad():
        output = cache._feeder.step(
            lambda: context.run(shadow.original, **named, **{shadow.cache_name: cache})
        )
    return _gradients.refusing(output, model, named)


def _head_forward(shadow: Shadow, *args: Any, **kwargs: Any) -> Any:
    with _HEADS.get({}).get(shadow.owner) or nullcontext():
        return shadow.original(*args, **kwargs)


def _decoder_forward(shadow: _Forward, *args: Any, **kwargs: Any) -> Any:
    cache, named = shadow.by_name(args, kwargs)
    if isinstance(cache, PagedCache):
        return _paged_decoder_forward(shadow, cache, named)
    with lock(shadow.owner):
        return shadow.original(*args, **kwargs)


def _layers(shadow: _Forward, cache: PagedCache, named: dict[str, Any]) -> Callable[..., Any]:
    """What computes this call, with the model as it is now. A generate() looks at that once."""
    decoder, feeder, looked = shadow.owner, cache._feeder, _LOOKED.get(None)
    fingerprinter, fused = getattr(decoder, FINGERPRINTER), getattr(decoder, FUSED, None)
    derives = fused or (feeder.policy and feeder.policy.calibrates)  # something from the weights
    look = (looked is None or decoder not in looked) and bool(derives or not feeder.is_private)
    if look and looked is None and feeder.batch.columns:
        inputs = (named.get(name) for name in ("input_ids", "inputs_embeds"))
        fingerprinter.look(sum(x.shape[:2].numel() for x in inputs if isinstance(x, torch.Tensor)))
    elif look:
        fingerprinter.look()
    feeder.check_model(decoder, fingerprinter)
    layers = shadow.original
    if fused:
        layers = fused.layers(layers, cache.kv, named, look)
        _shadow_head(fused.model)
        _HEADS.get({})[fused.model.lm_head] = fused.head
    if look and looked is not None:
        looked.add(decoder)
    return layers


@_decoder.eager
def _paged_decoder_forward(shadow: _Forward, cache: PagedCache, named: dict[str, Any]) -> Any:
    decoder = shadow.owner

    def work() -> Any:
        output = _decoder.forward(decoder, _layers(shadow, cache, named), cache, **named)
        cache._feeder.mark(getattr(decoder, FINGERPRINTER))
        return output

    with lock(decoder), torch.no_grad():
        output = cache._feeder.step(work)
    # Rebuilt, since tuples follow the order in which fields were set.
    result = type(output)(**output, **{shadow.cache_name: cache})
    result = _gradients.refusing(result, decoder, named)
    return result.to_tuple() if named.get("return_dict") is False else result
