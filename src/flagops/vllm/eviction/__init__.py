"""Eviction and context shift inside vLLM. docs/vllm-eviction.md describes the design.

`install` patches how engines are built. Each engine then gets hooks on its own objects.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from flagops.errors import ArgumentError, UnsupportedError
from flagops.patch import functions
from flagops.patch.calls import Skip
from flagops.vllm import engine
from flagops.vllm.eviction import models, settings
from flagops.vllm.eviction.hooks import wrap
from flagops.vllm.eviction.rules import Rules, refuse
from flagops.vllm.eviction.scheduler import Scheduling
from flagops.vllm.eviction.worker import Evicting
from flagops.vllm.worker import after

Method = Callable[..., Any]
_CPU_BLOCK = 32  # a group's size; vLLM's own 128 would make evictions coarse
_POOL_CHECKS = ("kv_cache_planning", "kv_cache_utils")  # its module in 0.35, and in 0.32


def _replace(wrapper: Method, undo: ExitStack, *names: str) -> None:
    """`wrapper` gets the first of `names` that exists, and then its arguments."""
    for name in names:
        try:
            place = functions.find(name)
        except Skip:
            continue
        original = getattr(*place)

        @functools.wraps(original)
        def replacement(*arguments: Any, _original: Method = original, **keywords: Any) -> Any:
            return wrapper(_original, *arguments, **keywords)

        return functions.replace(*place, replacement, undo)
    raise UnsupportedError(
        f"eviction: expected a vLLM that has {names[0]}, as 0.32 and 0.35 do, got one without"
    )


def _choose_block_size(original: Method, arguments: Any, *more: Any, **named: Any) -> Any:
    if arguments.block_size is None and engine.runs_on_cpu():
        arguments.block_size = _CPU_BLOCK
    return original(arguments, *more, **named)


def _allow_small_pool(original: Method, *more: Any, **named: Any) -> None:
    """vLLM wants room for `max_model_len` tokens. We check each request in its place."""
    if inspect.signature(original).bind(*more, **named).arguments["available_memory"] <= 0:
        original(*more, **named)


def _check_request(rules: Rules, original: Method, *more: Any, **named: Any) -> Any:
    """Bad settings must fail here, in the front end: an error in the scheduler ends the engine."""
    from vllm.exceptions import VLLMValidationError

    request = original(*more, **named)
    prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
    try:
        if request.sampling_params:
            rules.check_request(request.sampling_params, len(prompt), request.resumable)
    except ArgumentError as error:
        raise VLLMValidationError(str(error)) from None
    return request


class _Builder:
    def __init__(self, checked: settings.Settings) -> None:
        self._defaults = settings.restored(checked)
        # Equal policies need not pickle to equal bytes.
        self._summary = {k: "own" if isinstance(v, dict) else v for k, v in checked.items()}

    def front_end(
        self, original: Method, owner: Any, vllm_config: Any, *more: Any, **named: Any
    ) -> None:
        rules = Rules(vllm_config, self._defaults)
        # Before the original, which hands the method on.
        wrap(owner, "process_inputs", functools.partial(_check_request, rules))
        original(owner, vllm_config, *more, **named)

    def scheduler(self, original: Method, scheduler: Any, *more: Any, **named: Any) -> None:
        original(scheduler, *more, **named)
        rules = Rules(scheduler.vllm_config, self._defaults)
        scheduler.flagops_eviction = Scheduling(scheduler, rules)

    def worker(self, worker: Any) -> None:
        runner = worker.model_runner
        runner.flagops_eviction = Evicting(runner, Rules(worker.vllm_config, self._defaults))
        worker.flagops_eviction_settings = lambda: self._summary

    def core(self, original: Method, core: Any, vllm_config: Any) -> Any:
        """If only the scheduler or only a worker evicted, attention would read others' blocks."""
        stock = getattr(*functions.find("vllm.v1.core.sched.scheduler:Scheduler"))
        is_ours = issubclass(vllm_config.scheduler_config.get_scheduler_cls(), stock)
        refuse({"a scheduler that does not extend vLLM's": not is_ours})
        try:
            theirs = core.model_executor.collective_rpc("flagops_eviction_settings")
        except (NotImplementedError, RuntimeError):
            theirs = [None]
        differs = any(own != self._summary for own in theirs)
        refuse({"workers with other settings; give FLAGOPS_ENABLE on every host": differs})
        return original(core, vllm_config)


def install(checked: settings.Settings, undo: ExitStack) -> None:
    builder = _Builder(checked)
    _replace(_choose_block_size, undo, "vllm.engine.arg_utils:EngineArgs.create_engine_config")
    checks = (f"vllm.v1.core.{module}:_check_enough_kv_cache_memory" for module in _POOL_CHECKS)
    _replace(_allow_small_pool, undo, *checks)
    if settings.rerotates(checked):
        _replace(models.lengthened, undo, "vllm.config.model:ModelConfig.get_and_verify_max_len")
    _replace(builder.front_end, undo, "vllm.v1.engine.input_processor:InputProcessor.__init__")
    _replace(builder.core, undo, "vllm.v1.engine.core:EngineCore._initialize_kv_caches")
    _replace(builder.scheduler, undo, "vllm.v1.core.sched.scheduler:Scheduler.__init__")
    after("load_model", builder.worker, undo)
