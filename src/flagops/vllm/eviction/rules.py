"""Which engines and requests can evict. Each of an engine's processes applies the same rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flagops.checks import expected
from flagops.errors import ArgumentError, FlagopsError, UnsupportedError
from flagops.eviction.settings import policy_of
from flagops.runtime.spec import FP8_FORMATS, dtype_name
from flagops.vllm import installed, requests
from flagops.vllm.eviction import models, settings
from flagops.vllm.eviction.timetable import RING, Timetable

FEWEST_BLOCKS = "flagops_fewest_blocks"  # in a front end's cache config: of its engines
CPU_PAGE = 32  # a group's size; vLLM's own 128 would make evictions coarse
_GPU_PAGE = 16
_ROOM = "flagops_room"  # in a core's cache config: see `Rules.note_room`
_CACHES = ("auto", *FP8_FORMATS, "int8_per_token_head")
_DRAFTERS = ("ngram", "suffix")  # these have no KV cache of their own


def refuse(reasons: Mapping[str, Any]) -> None:
    if names := [name for name, holds in reasons.items() if holds]:
        raise UnsupportedError(f"flagops: eviction does not support {'; '.join(names)}")


def _obstacles(config: Any) -> dict[str, Any]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    drafts = config.speculative_config
    shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return {
        "KV connectors or offloading": config.kv_transfer_config or cache.kv_offloading_size,
        "drafters with a KV cache, such as EAGLE and MTP": drafts
        and drafts.method not in _DRAFTERS,
        "drafts with async scheduling": drafts and config.scheduler_config.async_scheduling,
        "context parallelism": shards > 1,
        "micro-batching": parallel.use_ubatching,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "MLA": model.use_mla,
        "models without attention layers": model.is_attention_free,
        "a recurrent state for every block": getattr(cache, "mamba_cache_mode", None) == "all",
        "encoder-decoder models": model.is_encoder_decoder,
        "prefix-LM or diffusion models": model.is_mm_prefix_lm or model.is_diffusion,
        "pooling models": model.runner_type == "pooling",
        "a sliding window over the reply": model.rswa_window,
        "ALiBi": model.uses_alibi,
        f"a KV cache in {cache.cache_dtype}": cache.cache_dtype
        not in (*_CACHES, dtype_name(model.dtype)),
        "VLLM_PLUGINS without flagops, which workers need": not installed.allows_plugin(),
    }


class Rules:
    """vLLM settles its block size and pool late, so both are read when they are needed."""

    def __init__(self, config: Any, defaults: settings.Settings) -> None:
        self.config, self.defaults = config, defaults
        refuse(_obstacles(config))
        self.usual()

    @property
    def page(self) -> int:
        """The tokens that a gap grows by. vLLM enlarges a hybrid's blocks to hold a state."""
        if self.config.model_config.is_hybrid:
            return CPU_PAGE if installed.runs_on_cpu() else _GPU_PAGE
        return self.config.cache_config.block_size

    @property
    def all_in_graphs(self) -> bool:
        """Whether even a prompt's step runs no Python."""
        mode = self.config.compilation_config.cudagraph_mode
        return mode is not None and mode.mixed_mode().name == "FULL"

    def why_uncalibrated(self) -> str | None:
        try:
            models.rope_of(self.config.model_config.hf_text_config)
        except UnsupportedError as error:
            return str(error)
        return (
            "it cannot see a prompt's queries in a full CUDA graph" if self.all_in_graphs else None
        )

    def usual(self) -> Timetable | None:
        """That of a short request with no keys of its own."""
        try:
            return self._checked(self.defaults, 1)
        except FlagopsError as error:
            raise type(error)(f"flagops: eviction: {error}") from None

    def _checked(self, chosen: settings.Settings, prompt: int) -> Timetable | None:
        model, block = self.config.model_config, self.page
        trained = models.trained_length(model)
        if (table := settings.timetable(chosen, prompt, block, trained)) is None:
            return None
        # A rejected draft's query must not overwrite one that is still to score.
        if (drafts := self.config.num_speculative_tokens) + (table.window or 1) > RING:
            wanted = f"at most {RING} less the {drafts} speculative tokens"
            raise expected("window_size", wanted, table.window or 1)
        if policy_of(table.eviction).calibrates and (reason := self.why_uncalibrated()):
            raise UnsupportedError(f"policy: triattention: {reason}")
        if table.eviction.rerotate:
            models.check_shiftable(model.hf_text_config)
            if model.quantization == "gguf":
                raise UnsupportedError("a shift, or rerotate: GGUF's keys are paired otherwise")
            if table.longest > trained:
                wanted = (
                    f"room within the model's {trained:,} positions, beside prefill_step and any "
                    "prompt that is kept whole"
                )
                raise expected("budget", wanted, f"{table.longest:,} tokens at once")
        return table

    def timetable(self, params: Any, prompt: int) -> Timetable | None:
        """None for a request that runs as in stock vLLM. An error names the request's key."""
        changes = requests.keys(params.extra_args)
        try:
            table = self._checked(settings.overridden(self.defaults, changes), prompt)
        except FlagopsError as error:
            keys = [requests.PREFIX + key for key in changes]
            message = (requests.PREFIX if isinstance(error, ArgumentError) else "") + str(error)
            if keys and not message.lower().startswith(tuple(f"{key}:".lower() for key in keys)):
                message += f" (the request set {', '.join(keys)})"[:300]
            raise ArgumentError(message) from None
        return table if table and table.next_eviction(0) < prompt + params.max_tokens - 1 else None

    def admitted(self, params: Any, prompt: int) -> Timetable | None:
        """For the scheduler and workers, where an exception would end the engine."""
        try:
            return self.timetable(params, prompt) if params and params.max_tokens else None
        except ArgumentError:  # `check_request` has refused all but vLLM's own warm-up requests
            return None

    def note_room(self, tokens: int, block: int) -> None:
        """What one request can hold beside its windows and states, and its largest block."""
        setattr(self.config.cache_config, _ROOM, (tokens, block))

    def _room(self) -> tuple[int, int]:
        """A front end in another process knows only an upper bound. vLLM keeps one block."""
        cache = self.config.cache_config
        blocks = getattr(cache, FEWEST_BLOCKS, cache.num_gpu_blocks) - 1
        return getattr(cache, _ROOM, (blocks * cache.block_size, self.page))

    @property
    def pool(self) -> int:
        """In tokens."""
        return self._room()[0]

    def peak(self, table: Timetable) -> int:
        """A larger block stays at either end of the gap, until that covers it."""
        return table.peak(self.config.max_concurrent_batches) + 2 * (self._room()[1] - self.page)

    def check_request(self, params: Any, prompt: int, streams: bool) -> None:
        """Refuses what could never finish, and shortens a reply whose length was left open."""
        model, table = self.config.model_config, self.timetable(params, prompt)
        chosen = settings.overridden(self.defaults, requests.keys(params.extra_args))
        if streams and settings.evicts(chosen):
            raise ArgumentError(
                "streaming input cannot be evicted from; set flagops_policy to none"
            )
        limits = {}
        if not (table and table.eviction.rerotate):
            cure = "only flagops_policy shift, or flagops_rerotate, goes beyond them"
            if chosen.get("keep_prompt"):
                cure += ", and only where a kept prompt leaves room"
            limits[models.trained_length(model)] = f"the model's {{:,}} positions; {cure}"
        if not table or self.peak(table) > self.pool:
            cure = "a smaller flagops_budget, with flagops_prefill_step for a long prompt, would"
            limits[self.pool + 1] = f"the {self.pool:,} tokens of the pool; {cure} fit"
        if not limits or min(prompt + params.max_tokens, model.max_model_len) <= min(limits):
            return
        most = min(limits)
        is_open = prompt + params.max_tokens == model.max_model_len  # vLLM fills it in so
        if not is_open or prompt + max(params.min_tokens, 1) > most:
            raise ArgumentError(
                f"a prompt of {prompt:,} tokens and max_tokens of {params.max_tokens:,} need more "
                f"than {limits[most].format(most)}"
            )
        params.max_tokens = most - prompt
