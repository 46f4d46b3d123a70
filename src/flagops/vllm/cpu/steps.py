"""Records a model's decode steps as graphs, and replays them. docs/vllm.md describes it."""

from __future__ import annotations

import copy
import functools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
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
from flagops.vllm.cpu.pinned import SIZES, Pinned, Step
from flagops.vllm.worker import lifecycle

Method = Callable[..., Any]

MOST_RECORDINGS = 96  # for each model
_USUAL_LEVEL = 2  # of -O
_TRIES = 3  # a first call may fill a cache, and read values to do so
# vLLM's ops that only find a layer and call it.
_TRANSPARENT = (
    "unified_attention_with_output unified_kv_cache_update moe_forward moe_forward_shared"
)
_enabled: list[object] = []  # a token for the `enable()` that is in force


class _Recording(NamedTuple):
    graph: graphs.Graph
    pinned: Pinned
    result: Any
    fallbacks: Counter[str]  # patched calls in it that went to the original


def _hooked(model: torch.nn.Module) -> bool:
    """A hook's own effects, such as filling a list, would not be replayed."""
    own = (vars(x)[f"_forward{kind}_hooks"] for x in model.modules() for kind in ("", "_pre"))
    return any(own) or any(vars(modules)[f"_global_forward{kind}_hooks"] for kind in ("", "_pre"))


class Recorder:
    """Stands between a model runner and its models."""

    def __init__(self, runner: Any, config: Any) -> None:
        self._runner, self._config = runner, config
        self._context = functions.value("vllm.forward_context:get_forward_context")
        drafts = config.speculative_config
        self._most_tokens = 1 + (drafts.num_speculative_tokens if drafts else 0)
        self._is_decoding, self._pool = False, graphs.Graph().pool()
        self._state: object = None
        self._checks = 0, 0
        self._reported: set[str] = set()
        self._recordings: dict[Any, OrderedDict[Hashable, _Recording]] = {}  # by model
        self._failures: dict[Any, list[str]] = {}  # of each model's captures since its last replay
        self.counts: Counter[str] = Counter()
        wrap(runner, "execute_model", self._execute)
        wrap(runner, "_dummy_run", self._rehearse)
        for method in ("initialize_kv_cache", "reload_weights"):
            wrap(runner, method, self._change)
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        for model in (runner.get_model(), getattr(drafter, "model", None)):
            if isinstance(model, torch.nn.Module):
                self._recordings[model], self._failures[model] = OrderedDict(), []
                wrap(model, "forward", functools.partial(self._forward, model))

    def totals(self) -> tuple[int, ...]:
        return tuple(self.counts[x] for x in ("replayed", "recorded", "eager", "callbacks"))

    def _execute(self, original: Method, output: Any, *more: Any, **named: Any) -> Any:
        longest = max(output.num_scheduled_tokens.values(), default=0)
        self._is_decoding = longest <= self._most_tokens and not named.get("dummy_run")
        return original(output, *more, **named)

    def _rehearse(self, original: Method, *more: Any, **named: Any) -> Any:
        self._is_decoding = False
        return original(*more, **named)

    def _change(self, original: Method, *more: Any, **named: Any) -> Any:
        self._state = None
        return original(*more, **named)

    def _follow(self) -> None:
        """Drops what was recorded under other patches, hooks or weights."""
        checks = verification.checked.total(), len(verification.retired)
        state = *_enabled, checks, RemovableHandle.next_id, settings.current()
        if state != self._state:
            self._state, self._ours = state, attention.served_layers(self._config)
            for model, recordings in self._recordings.items():
                recordings.clear()
                self._failures[model].clear()
        if checks != self._checks:
            self._checks = checks
            raise UnsupportedError("verify, until it has checked each op")

    def _eagerly(self, reason: str, forward: Method, more: Any, inputs: dict[str, Any]) -> Any:
        self.counts["eager"] += 1
        if reason not in self._reported:
            self._reported.add(reason)
            logger.warning("flagops: a decode step runs eagerly (logged once), for %s", reason)
        return forward(*more, **inputs)

    def _step(self, model: Any, more: Any, inputs: dict[str, Any]) -> Step:
        self._follow()
        if len(failures := self._failures[model]) >= _TRIES:
            raise UnsupportedError(failures[-1])
        if self._config.lora_config:
            raise UnsupportedError("LoRA")
        if more or not isinstance((context := self._context()).attn_metadata, dict):
            raise UnsupportedError("a call of the model that is not vLLM's usual one")
        if (positions := inputs.get("positions")) is not None and positions.shape[-1] > SIZES[-1]:
            raise UnsupportedError(f"a batch of over {SIZES[-1]} tokens")
        return Step(
            context, inputs, self._ours, self._config.scheduler_config.max_num_batched_tokens
        )

    def _forward(self, model: Any, forward: Method, *more: Any, **inputs: Any) -> Any:
        if not (self._is_decoding and _enabled):
            return forward(*more, **inputs)
        try:
            step = self._step(model, more, inputs)
            evicting = getattr(self._runner, "flagops_eviction", None)
            form, recordings = (step.form, evicting and evicting.form()), self._recordings[model]
            if form not in recordings and _hooked(model):
                raise UnsupportedError("a hook on a layer")
        except UnsupportedError as reason:
            return self._eagerly(str(reason), forward, more, inputs)
        result = self._replay(model, form, step) if form in recordings else None
        if result is None:
            result = self._record(model, form, step, forward)
        # The next replay overwrites it.
        return mapped(lambda x: x[: step.tokens].clone(), Tensor, result)

    def _replay(self, model: Any, form: Hashable, step: Step) -> Any:
        recordings = self._recordings[model]
        graph, pinned, result, fallbacks = recordings[form]
        try:
            with pinned.standing_in(step):
                graph.replay()
        except graphs.NoCaptureError:
            recordings.clear()
            self._failures[model].append("tensors that are replaced between steps")
            return None
        recordings.move_to_end(form)
        self._failures[model].clear()
        calls.fallbacks.update(fallbacks)
        self.counts.update(replayed=1, callbacks=graph.callbacks.total())
        return result

    def _record(self, model: Any, form: Hashable, step: Step, forward: Method) -> Any:
        graph, pinned, before, result = graphs.Graph(), Pinned(step), calls.fallbacks.copy(), None
        try:
            with pinned.standing_in(step), graphs.graph(graph, self._pool):
                result = forward(**pinned.inputs)
        except Exception as error:
            if result is None:  # the model's own
                raise
            self.counts["eager"] += 1
            self._failures[model].append(str(error).removeprefix("graph: cannot capture "))
            return result
        recordings = self._recordings[model]
        recordings[form] = _Recording(graph, pinned, result, calls.fallbacks - before)
        if len(recordings) > MOST_RECORDINGS:
            recordings.popitem(last=False)
        logger.log(
            logging.DEBUG if self.counts["recorded"] else logging.INFO,
            "flagops: recorded a decode step of %d tokens, as %d launches; calls of torch: %s",
            *(step.size, graph.launches, dict(graph.callbacks) or "none"),
        )
        self.counts["recorded"] += 1
        return result


def _attach(worker: Any) -> None:
    config = worker.vllm_config
    if config.model_config.enforce_eager or not installed.is_eager(config):
        cause = "--enforce-eager" if config.model_config.enforce_eager else "torch.compile"
        logger.info("flagops: decode steps are not recorded under %s, so they are slower", cause)
    else:
        with calls.alone("the recording of decode steps"):
            worker.model_runner.flagops_recorder = Recorder(worker.model_runner, config)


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
    if has_layers:
        place = functions.find("vllm.engine.arg_utils:EngineArgs.create_engine_config")
        wrap(*place, _without_inductor, undo)
    recording.transparent.update(f"vllm::{name}" for name in _TRANSPARENT.split())
    _enabled.append(object())
    undo.callback(_enabled.clear)
