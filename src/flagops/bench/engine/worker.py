"""One vLLM engine, inside the process that `process.started` gives it."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import flagops
from flagops import registry
from flagops.bench import models, timing
from flagops.bench.engine.prompts import BUILT_IN
from flagops.bench.lengths import far_over
from flagops.bench.results import describe_machine
from flagops.checks import expected
from flagops.errors import ArgumentError
from flagops.runtime.spec import dtype_name

_LIKELIEST = 20  # tokens whose probabilities are compared: vLLM's usual limit
_PROFILED_STEPS = 8


def _counts(_: Any) -> dict[str, tuple[int, int]]:
    return {name: (op.calls, op.fallbacks) for name, op in flagops.status().items()}


def _recorder(worker: Any) -> Any:
    return getattr(worker.model_runner, "flagops_recorder", None)


def _decode_steps(worker: Any) -> tuple[int, ...] | None:
    """Those replayed, recorded and run eagerly, if this engine records."""
    return recorder.totals()[:3] if (recorder := _recorder(worker)) else None


def _labelled(name: str, call: Any, *arguments: Any) -> Any:
    with torch.profiler.record_function(f"flagops {name}"):
        return call(*arguments)


def _start_profile(worker: Any) -> None:
    """Our ops may skip torch's dispatcher, so they are named here."""
    calls = {op: op.runner.call for op in registry.OPS.values()}
    for op, call in calls.items():
        op.runner.call = functools.partial(_labelled, op.name, call)
    hooks = []
    if _recorder(worker):  # a replay shows no ops, and a model with a hook is not replayed
        hooks.append(worker.model_runner.get_model().register_forward_pre_hook(lambda *_: None))
    worker.flagops_profile = torch.profiler.profile(), calls, hooks
    worker.flagops_profile[0].start()


def _end_profile(worker: Any) -> dict[str, float]:
    """Seconds by op, without those of the ops that it calls."""
    profile, calls, hooks = vars(worker).pop("flagops_profile")
    profile.stop()
    for hook in hooks:
        hook.remove()
    for op, call in calls.items():
        op.runner.call = call
    on_cpu = torch.device(worker.device).type == "cpu"
    seconds: Counter[str] = Counter()
    for event in profile.key_averages():
        name = "the compiled graph's own code" if "ompiled" in event.key else event.key
        if on_cpu or event.device_type != torch.autograd.DeviceType.CPU:
            own = event.self_cpu_time_total if on_cpu else event.self_device_time_total
            seconds[name] += own / 1e6  # type: ignore[assignment]
    return dict(seconds)


class Engine:
    """The parent calls its methods by name. A prompt is text; a reply is token ids."""

    def start_once(self, model: str, arguments: list[str]) -> None:
        """Builds the engine that `vllm serve` would with these arguments, and shuts it down."""
        from vllm import AsyncEngineArgs, LLMEngine
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser(prog="vllm")
        ServeSubcommand().subparser_init(parser.add_subparsers())
        options = parser.parse_args(["serve", model, *arguments])
        options.model = model
        settings = AsyncEngineArgs.from_cli_args(options)
        LLMEngine.from_engine_args(settings, UsageContext.OPENAI_API_SERVER).engine_core.shutdown()

    def start(
        self, model: str, arguments: list[str], enabling: Any, prompts: Sequence[str] = BUILT_IN
    ) -> Any:
        if enabling is not None:
            flagops.enable(**enabling)
        from vllm import EngineArgs, LLMEngine
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        parser.error = _refuse
        options = parser.parse_args([f"--model={models.located(model)}", *arguments])
        self.vllm = LLMEngine.from_engine_args(EngineArgs.from_cli_args(options))
        config = self.vllm.vllm_config
        tokenizer: Any = self.vllm.get_tokenizer() if prompts else None
        most = config.model_config.max_model_len
        for prompt in sorted(prompts, key=len, reverse=True):
            if least := far_over(tokenizer, prompt, most):
                got = f"one of over {least:,}; shorten it, or raise --max-model-len"
                raise expected("--prompts", f"prompts of under {most:,} tokens", got)
        self._prompts = [tokenizer.encode(prompt) for prompt in prompts]
        self._counted = self.vllm.collective_rpc(_decode_steps)[0]
        mode = "compiled" if config.compilation_config.mode else "eager"
        return {
            "machine": describe_machine(config.device_config.device),
            "dtype": dtype_name(config.model_config.dtype),
            "mode": "recorded" if self._counted else mode,
            "room": most - max(map(len, self._prompts), default=0),
        }

    def replayed(self) -> float | None:
        """The share of the decode steps since the last call, if this engine records them."""
        before, self._counted = self._counted, self.vllm.collective_rpc(_decode_steps)[0]
        if not before:
            return None
        return (self._counted[0] - before[0]) / max(sum(self._counted) - sum(before), 1)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a script's own measure."""
        return function(self, *arguments)

    def steps(self, prompts: list[list[int]], **sampling: Any) -> Iterator[list[Any]]:
        from vllm import SamplingParams

        self.vllm.reset_prefix_cache()  # or only the first round would read its prompts
        for number, ids in enumerate(prompts):
            params = SamplingParams(**{"ignore_eos": True} | sampling)
            self.vllm.add_request(str(number), {"prompt_token_ids": ids}, params)
        while self.vllm.has_unfinished_requests():
            yield self.vllm.step()

    def _batch(self, size: int) -> list[list[int]]:
        return [self._prompts[i % len(self._prompts)] for i in range(size)]

    def time(self, size: int, tokens: int, sampling: dict[str, Any]) -> tuple[float, float, float]:
        """Seconds in all, and the requests' medians to the first token and for each later one."""
        elapsed, first, last = timing.clock(), dict[str, float](), {}
        for results in self.steps(self._batch(size), max_tokens=tokens, **sampling):
            now = elapsed()
            for result in results:
                first.setdefault(result.request_id, now)
                last[result.request_id] = now
        later = statistics.median(last[name] - first[name] for name in first) / (tokens - 1)
        return max(last.values()), statistics.median(first.values()), later

    def finished(self, prompts: list[list[int]], **sampling: Any) -> list[Any]:
        done = {x.request_id: x for results in self.steps(prompts, **sampling) for x in results}
        return [done[str(number)] for number in range(len(prompts))]

    def replies(self, count: int, tokens: int, sampling: dict[str, Any]) -> list[list[int]]:
        sampling = {"seed": 0, "ignore_eos": False, "max_tokens": tokens} | sampling
        results = self.finished(self._prompts[:count], **sampling)
        return [list(result.outputs[0].token_ids) for result in results]

    def likeliest(self, replies: list[list[int]]) -> list[dict[int, float]]:
        """At each token of these replies, the log-probabilities of the likeliest ones."""
        texts = [prompt + reply for prompt, reply in zip(self._prompts, replies, strict=False)]
        results = self.finished(texts, max_tokens=1, prompt_logprobs=_LIKELIEST, detokenize=False)
        return [
            {token: chance.logprob for token, chance in step.items()}
            for result, reply in zip(results, replies, strict=True)
            for step in result.prompt_logprobs[-len(reply) :]
        ]

    def profile(self, size: int, sampling: dict[str, Any]) -> dict[str, Any]:
        """One step of decoding: its seconds, those of each op, and the calls of ours."""
        rpc, started = self.vllm.collective_rpc, set()
        steps = self.steps(self._batch(size), max_tokens=4 * _PROFILED_STEPS, **sampling)
        for results in steps:
            started |= {result.request_id for result in results}
            if len(started) == size:
                break
        before = rpc(_counts)[0]
        rpc(_start_profile)
        elapsed = timing.clock()
        count = len(list(zip(range(_PROFILED_STEPS), steps, strict=False))) or 1
        seconds, by_op, after = elapsed(), rpc(_end_profile)[0], rpc(_counts)[0]
        list(steps)
        calls = {name: n - before[name][0] for name, (n, _) in after.items()}
        return {
            "seconds": seconds / count,
            "ops": {name: total / count for name, total in by_op.items()},
            "calls": {name: n // count for name, n in calls.items() if n > 0},
            "fallbacks": {name: n for name, (_, n) in after.items() if n},
        }


def _refuse(message: str) -> None:
    raise ArgumentError(f"vLLM's arguments: {message}")
