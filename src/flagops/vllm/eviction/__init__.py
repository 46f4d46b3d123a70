"""Eviction and context shift inside vLLM. docs/eviction.md describes the design.

`install` patches how engines are built. Each engine then gets hooks on its own objects.
"""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

from flagops.errors import ArgumentError, UnsupportedError
from flagops.patch import functions
from flagops.patch.calls import Moved
from flagops.patch.functions import wrap
from flagops.vllm import installed, requests
from flagops.vllm.eviction import calibration, hooks, models, settings
from flagops.vllm.eviction.hooks import Method
from flagops.vllm.eviction.rules import CPU_PAGE, FEWEST_BLOCKS, Rules, refuse
from flagops.vllm.eviction.scheduler import Scheduling
from flagops.vllm.eviction.worker import Evicting
from flagops.vllm.worker.lifecycle import after


def _choose_block_size(original: Method, arguments: Any, *more: Any, **named: Any) -> Any:
    if arguments.block_size is None and installed.runs_on_cpu():
        arguments.block_size = CPU_PAGE
    return original(arguments, *more, **named)


def _allow_small_pool(original: Method, *more: Any, **named: Any) -> None:
    """vLLM wants room for `max_model_len` tokens. We check each request in its place."""
    if inspect.signature(original).bind(*more, **named).arguments["available_memory"] <= 0:
        original(*more, **named)


def _note_pool(original: Method, client: Any, *more: Any, **named: Any) -> None:
    """A front end adds up its engines' blocks, but a request has to fit one engine."""
    cache = client.vllm_config.cache_config
    before = cache.num_gpu_blocks or 0
    original(client, *more, **named)
    if blocks := (cache.num_gpu_blocks or 0) - before:
        setattr(cache, FEWEST_BLOCKS, min(blocks, getattr(cache, FEWEST_BLOCKS, blocks)))


def _checked(rules: Rules, request: Any) -> Any:
    """Bad settings must fail before the scheduler, where an error would end the engine."""
    prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
    with requests.as_bad_request():
        if calibration.is_calibration(request.request_id):
            raise ArgumentError(f"the request id {request.request_id!r} is the engine's own")
        if request.sampling_params:
            rules.check_request(request.sampling_params, len(prompt), request.resumable)
    return request


class _Builder:
    def __init__(self, checked: settings.Settings) -> None:
        self._defaults = settings.restored(checked)
        # Equal policies need not pickle to equal bytes.
        self._summary = {k: "own" if isinstance(v, dict) else v for k, v in checked.items()}

    def front_end(
        self, original: Method, owner: Any, vllm_config: Any, *more: Any, **named: Any
    ) -> None:
        rules = owner.flagops_eviction = Rules(vllm_config, self._defaults)
        # Before the original, which hands the method on.
        wrap(owner, "process_inputs", lambda make, *a, **k: _checked(rules, make(*a, **k)))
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
        stock = functions.value(hooks.SCHEDULER)
        is_ours = issubclass(vllm_config.scheduler_config.get_scheduler_cls(), stock)
        refuse({"a scheduler that does not extend vLLM's": not is_ours})
        try:
            theirs = core.model_executor.collective_rpc("flagops_eviction_settings")
        except (NotImplementedError, RuntimeError):
            theirs = [None]
        differs = any(own != self._summary for own in theirs)
        refuse({"workers with other settings; give FLAGOPS_ENABLE on every host": differs})
        # Again, since vLLM has front ends that are not written in Python.
        rules = Rules(vllm_config, self._defaults)
        wrap(core, "preprocess_add_request", lambda add, request: add(_checked(rules, request)))
        return original(core, vllm_config)

    def started(self, original: Method, core: Any, *more: Any, **named: Any) -> None:
        """Any request may ask for TriAttention."""
        original(core, *more, **named)
        if not (rules := Rules(core.vllm_config, self._defaults)).why_uncalibrated():
            calibration.start(core, rules.pool)


def install(checked: settings.Settings, undo: ExitStack) -> None:
    try:
        hooks.check()
    except Moved as reason:
        raise UnsupportedError(f"eviction: expected a vLLM that it knows; {reason}") from None
    builder = _Builder(checked)
    wrap(*hooks.place("config"), _choose_block_size, undo)
    wrap(*hooks.place("pool check"), _allow_small_pool, undo)
    if settings.rerotates(checked):
        wrap(*hooks.place("length"), models.lengthened, undo)
    wrap(*hooks.place("front end"), builder.front_end, undo)
    wrap(*hooks.place("engine ready"), _note_pool, undo)
    wrap(*hooks.place("core"), builder.core, undo)
    wrap(*hooks.place("started"), builder.started, undo)
    wrap(*hooks.place("scheduler"), builder.scheduler, undo)
    after("load_model", builder.worker, undo)
