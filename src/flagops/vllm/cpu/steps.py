"""Records a model's decode steps as graphs, and replays them. docs/vllm.md describes it."""

from __future__ import annotations

import copy
import functools
import logging
import types
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from flagops import graphs
from flagops.errors import UnsupportedError
from flagops.graphs.steps import mapped
from flagops.patch import calls, functions, verification
from flagops.patch.functions import wrap
from flagops.runtime import recording, settings
from flagops.vllm import installed, logger
from flagops.vllm.cpu import attention
from flagops.vllm.cpu.pinned import Pinned, Served, Step
from flagops.vllm.recurrent import layers as recurrent
from flagops.vllm.worker import lifecycle

Method = Callable[..., Any]

MOST_RECORDINGS = 96  # for each model
_USUAL_LEVEL = 2  # of -O
_TRIES = 3  # a first call may fill a cache, and read values to do so
_PATIENCE = 1000  # eager steps, after which what has failed is tried again
_MOST_REASONS = 32  # that are logged: an error's text may differ each time
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# vLLM's ops that only find a layer and call it.
_TRANSPARENT = (
    "unified_attention_with_output unified_kv_cache_update moe_forward moe_forward_shared "
    "qwen_gdn_attention_core mamba_mixer2 short_conv"
)
_enabled: list[object] = []  # a token for the `enable()` that is in force
_shelves: weakref.WeakKeyDictionary[Module, weakref.ref[_Shelf]] = weakref.WeakKeyDictionary()


class _Recording(NamedTuple):
    graph: graphs.Graph
    pinned: Pinned
    result: Any
    fallbacks: Counter[str]  # patched calls in it that went to the original


def _note_replacement(module: Module, *_: Any) -> None:
    """A graph notices memory that has gone, but whoever replaces a weight may keep the old one."""
    if shelf := _shelves.get(module, lambda: None)():
        shelf.is_outdated = True


class _Shelf:
    """One model's recordings, by the form of the step. Only the model holds it."""

    def __init__(self, model: Module) -> None:
        self.model, self.is_outdated = model, False
        self.state: object = None  # that they were made in
        self.recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self.failures: Counter[Hashable] = Counter()  # since the form's last replay
        self.reason = ""  # of the last
        self._declined, self._hookless = 0, -1

    def check(self, form: Hashable) -> None:
        """Raises unless a step of this form is worth a try."""
        if self._hookless != (hooks := RemovableHandle.next_id):  # so one may have been added
            own = (vars(x)[name] for x in self.model.modules() for name in _HOOKS)
            if any(own) or any(vars(modules)[f"_global{name}"] for name in _HOOKS):
                raise UnsupportedError("a hook on a layer")  # its effects would not be replayed
            self._hookless = hooks
        is_hopeless = not self.recordings and self.failures.total() >= 3 * _TRIES
        if is_hopeless or self.failures[form] >= _TRIES:
            self._declined += 1
            if self._declined % _PATIENCE == 0:
                self.failures.clear()
            raise UnsupportedError(self.reason)

    def fail(self, form: Hashable, reason: str) -> None:
        self.recordings.pop(form, None)
        self.failures[form] += 1
        self.reason = reason

    def keep(self, form: Hashable, made: _Recording) -> None:
        self.recordings[form] = made
        if len(self.recordings) > MOST_RECORDINGS:
            self.recordings.popitem(last=False)
        _shelves.update(dict.fromkeys(self.model.modules(), weakref.ref(self)))

    def clear(self) -> None:
        self.recordings.clear()
        self.is_outdated = False


def _obstacle(config: Any) -> str | None:
    """Each does work in Python, during a step, that differs from one step to the next."""
    found = {
        "LoRA": config.lora_config,
        "a KV connector": config.kv_transfer_config,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
    }
    return next((name for name, is_on in found.items() if is_on), None)


def _reason(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error).removeprefix("graph: cannot capture ")
    return f"{type(error).__name__}: {error}"


def _is_by_token(result: Any, tokens: int) -> bool:
    if isinstance(result, list | tuple):
        return all(x is None or _is_by_token(x, tokens) for x in result)
    return isinstance(result, Tensor) and result.shape[:1] == (tokens,)


def _intercept(model: Module, call: Method) -> None:
    """vLLM caches a method's function for good, so that must not hold the model."""

    @functools.wraps(type(model).forward)
    def forward(self: Any, *more: Any, **inputs: Any) -> Any:
        return self.flagops_forward(*more, **inputs)

    vars(model).update(flagops_forward=call, forward=types.MethodType(forward, model))


class Recorder:
    """Stands between a model runner and its models."""

    def __init__(self, runner: Any, config: Any) -> None:
        self._runner, self._config, self._obstacle = runner, config, _obstacle(config)
        self._context = functions.value("vllm.forward_context:get_forward_context")
        self._ranks = functions.value("vllm.distributed:get_tp_group")()
        drafts = config.speculative_config
        self._most_tokens = 1 + (drafts.num_speculative_tokens if drafts else 0)
        self._has_media = config.model_config.is_multimodal_model
        self._is_alone = config.parallel_config.world_size == 1
        # A rank may run eagerly while another replays, and both must send as many rows.
        self._room = config.scheduler_config.max_num_batched_tokens if self._is_alone else 0
        self._layers = config.compilation_config.static_forward_context
        self._is_decoding, self._pool = False, graphs.Graph().pool()
        self._changes, self._checks, self._is_warming = 0, (0, 0), False
        self._served = Served({}, ())
        self._attending: list[str] = []
        self._reported: set[str] = set()
        self.counts: Counter[str] = Counter()
        wrap(runner, "execute_model", self._execute)
        wrap(runner, "_dummy_run", self._rehearse)
        for method in ("initialize_kv_cache", "reload_weights"):
            wrap(runner, method, self._change)
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        for model in (runner.get_model(), getattr(drafter, "model", None)):
            if isinstance(model, Module):
                _intercept(model, functools.partial(self._forward, _Shelf(model), model.forward))

    def totals(self) -> tuple[int, ...]:
        return tuple(self.counts[x] for x in ("replayed", "recorded", "eager", "callbacks"))

    def warm_up(self) -> None:
        """Builds the kernels that replace torch's ops, unless vLLM's warm-up has decoded."""
        if self._is_alone and not (self._obstacle or installed.has_our_platform()):
            self._is_warming = True
            try:
                with suppress(UnsupportedError), verification.paused():
                    self._runner._dummy_run(2)  # noqa: SLF001 (it has no other)
            finally:
                self._is_warming = False

    def _execute(self, original: Method, output: Any, *more: Any, **named: Any) -> Any:
        longest = max(output.num_scheduled_tokens.values(), default=0)
        self._is_decoding = longest <= self._most_tokens and not named.get("dummy_run")
        if self._has_media:  # models keep notes on a prompt's images, however short its chunk
            cached = output.scheduled_cached_reqs
            self._is_decoding &= not output.scheduled_new_reqs and all(cached.num_output_tokens)
        return original(output, *more, **named)

    def _rehearse(self, original: Method, *more: Any, **named: Any) -> Any:
        self._is_decoding = False
        return original(*more, **named)

    def _change(self, original: Method, *more: Any, **named: Any) -> Any:
        self._changes += 1
        return original(*more, **named)

    def _caches(self) -> list[int]:
        caches = [self._layers[name].kv_cache for name in self._served.attending]
        caches += [self._layers[name].kv_cache[0] for name in self._served.recurrent]
        return [cache.data_ptr() for cache in caches]

    def _follow(self, shelf: _Shelf) -> None:
        """Drops what was recorded under other patches, or with other weights or caches."""
        checks = verification.checked.total(), len(verification.retired)
        state = *_enabled, self._changes, checks, settings.current()
        if (state, self._caches()) != shelf.state:
            shelf.clear()
            shelf.failures.clear()
            stateful = frozenset(recurrent.served_layers(self._config))
            self._served = Served(attention.served_layers(self._config), stateful)
            self._attending = [x.layer_name for x in installed.attention_layers(self._config)]
            shelf.state = state, self._caches()
        earlier, self._checks = self._checks, checks
        if checks != earlier and any(checks):
            raise UnsupportedError("verify, until it has checked each op")

    def _note_eager(self, reason: str) -> None:
        self.counts["eager"] += 1
        if reason not in self._reported and len(self._reported) < _MOST_REASONS:
            self._reported.add(reason)
            logger.warning("flagops: a decode step runs eagerly (logged once), for %s", reason)

    def _step(self, shelf: _Shelf, more: Any, inputs: dict[str, Any]) -> tuple[Step, Hashable]:
        if self._obstacle:
            raise UnsupportedError(self._obstacle)
        self._follow(shelf)
        if more or not isinstance((context := self._context()).attn_metadata, dict):
            raise UnsupportedError("a call of the model that is not vLLM's usual one")
        step = Step(context, inputs, self._served, self._room)
        evicting = getattr(self._runner, "flagops_eviction", None)
        shelf.check(form := (step.form, evicting and evicting.form()))
        return step, form

    def _forward(self, shelf: _Shelf, forward: Method, *more: Any, **inputs: Any) -> Any:
        if self._is_warming:
            with graphs.graph(graphs.Graph()):
                return forward(*more, **inputs)
        if self._is_decoding and _enabled:
            step = None
            try:
                step, form = self._step(shelf, more, inputs)
                result = self._replay(shelf, form, step)
                if result is None:
                    result = self._record(shelf, form, step, forward)
                rows = slice(step.tokens if step.size > step.tokens else None)
                return mapped(lambda x: x[rows].clone(), Tensor, result)  # a replay overwrites it
            except Exception as error:  # if it is the model's own, it will come again
                if step:
                    shelf.fail(form, _reason(error))
                    if step.has_begun and not self._can_repeat(step):
                        raise
                self._note_eager(_reason(error))
        return forward(*more, **inputs)

    def _can_repeat(self, step: Step) -> bool:
        """Keys can be written twice. A recurrent state cannot, and other ranks have moved on."""
        return self._is_alone and {*step.context.attn_metadata} <= {*self._attending}

    def _replay(self, shelf: _Shelf, form: Hashable, step: Step) -> Any:
        if form not in shelf.recordings:
            return None
        graph, pinned, result, fallbacks = shelf.recordings[form]
        if not shelf.is_outdated:
            with suppress(graphs.NoCaptureError), pinned.standing_in(step):
                step.has_begun = True
                graph.replay()
                shelf.recordings.move_to_end(form)
                del shelf.failures[form]
                calls.fallbacks.update(fallbacks)
                self.counts.update(replayed=1, callbacks=graph.callbacks.total())
                return result
        step.has_begun = False
        shelf.clear()
        shelf.fail(form, "tensors that are replaced between steps")
        return None

    def _record(self, shelf: _Shelf, form: Hashable, step: Step, forward: Method) -> Any:
        graph, pinned, before, result = graphs.Graph(), Pinned(step), calls.fallbacks.copy(), None
        if shelf.is_outdated:
            shelf.clear()
        try:
            with ExitStack() as undo, pinned.standing_in(step), graphs.graph(graph, self._pool):
                # As an op, an all-reduce has ended when it returns, so a replay can call it.
                functions.replace(self._ranks, "use_custom_op_call", True, undo)
                step.has_begun = True
                result = forward(**pinned.inputs)
                if not _is_by_token(result, step.size):
                    result = result if step.size == step.tokens else None
                    raise UnsupportedError("a result that lacks a row for each token")
        except Exception as error:
            if result is None:
                raise
            shelf.fail(form, _reason(error))
            self._note_eager(shelf.reason)
            return result
        shelf.keep(form, _Recording(graph, pinned, result, calls.fallbacks - before))
        logger.log(
            logging.DEBUG if self.counts["recorded"] else logging.INFO,
            "flagops: recorded a decode step of %d tokens, as %d launches; calls of torch: %s",
            *(step.size, graph.launches, dict(graph.callbacks) or "none"),
        )
        self.counts["recorded"] += 1
        return result


def _attach(worker: Any) -> None:
    config = worker.vllm_config
    if config.model_config.runner_type == "pooling":  # it never decodes
        return
    if config.model_config.enforce_eager or not installed.is_eager(config):
        cause = "--enforce-eager" if config.model_config.enforce_eager else "torch.compile"
        logger.info("flagops: decode steps are not recorded under %s, so they are slower", cause)
    else:
        with calls.alone("the recording of decode steps"):
            worker.model_runner.flagops_recorder = Recorder(worker.model_runner, config)


def _warm_up(worker: Any) -> None:
    if recorder := getattr(worker.model_runner, "flagops_recorder", None):
        recorder.warm_up()


def _without_inductor(original: Method, arguments: Any, *more: Any, **named: Any) -> Any:
    """Our layers are fused already. A mode that the user has chosen stays."""
    chosen = arguments.compilation_config
    if isinstance(chosen.mode, int) or arguments.optimization_level != _USUAL_LEVEL:
        return original(arguments, *more, **named)
    arguments.compilation_config = copy.copy(chosen)  # it is the user's
    arguments.compilation_config.mode = functions.value("vllm.config:CompilationMode.NONE")
    try:
        return original(arguments, *more, **named)
    finally:
        arguments.compilation_config = chosen


def hook(has_layers: bool, undo: ExitStack) -> None:
    """Engines that are built from now on record their steps."""
    lifecycle.after("load_model", _attach, undo)
    lifecycle.after("compile_or_warm_up_model", _warm_up, undo)
    if has_layers:
        place = functions.find("vllm.engine.arg_utils:EngineArgs.create_engine_config")
        wrap(*place, _without_inductor, undo)
    recording.transparent.update(f"vllm::{name}" for name in _TRANSPARENT.split())
    for kind in ("parameter", "buffer", "module"):
        register = getattr(modules, f"register_module_{kind}_registration_hook")
        undo.enter_context(register(_note_replacement))
    _enabled.append(object())
    undo.callback(_enabled.clear)
