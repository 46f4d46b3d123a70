"""One vLLM engine for `bench --model`, in a process of its own: `python -m` this, with a socket."""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import flagops
from flagops import registry
from flagops.bench.lengths import far_over
from flagops.bench.results import describe_machine
from flagops.checks import expected
from flagops.errors import ArgumentError
from flagops.runtime.spec import dtype_name

_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.py", "*.safetensors")
_LIKELIEST = 20  # tokens whose probabilities are compared: vLLM's usual limit
_PROFILED_STEPS = 8


def model_folder(model: str) -> str:
    """vLLM's own download fails with some mirrors of the hub."""
    from huggingface_hub import snapshot_download

    if Path(model).expanduser().exists():
        return str(Path(model).expanduser())
    try:
        return snapshot_download(model, allow_patterns=list(_FILES))
    except Exception as error:  # the hub's client raises many kinds
        raise ArgumentError(f"no folder or hub model is called {model!r}") from error


def _counts(_: Any) -> dict[str, tuple[int, int]]:
    return {name: (op.calls, op.fallbacks) for name, op in flagops.status().items()}


def _labelled(name: str, call: Any, *arguments: Any) -> Any:
    with torch.profiler.record_function(f"flagops {name}"):
        return call(*arguments)


def _start_profile(worker: Any) -> None:
    """Our ops may skip torch's dispatcher, so they are named here."""
    calls = {op: op.runner.call for op in registry.OPS.values()}
    for op, call in calls.items():
        op.runner.call = functools.partial(_labelled, op.name, call)
    worker.flagops_profile = torch.profiler.profile(), calls
    worker.flagops_profile[0].start()


def _end_profile(worker: Any) -> dict[str, float]:
    """Seconds by op, without those of the ops that it calls."""
    profile, calls = vars(worker).pop("flagops_profile")
    profile.stop()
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

    def start(self, model: str, arguments: list[str], enabling: Any, prompts: list[str]) -> Any:
        if enabling is not None:
            flagops.enable(**enabling)
        from vllm import EngineArgs, LLMEngine
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        parser.error = _refuse
        options = parser.parse_args([f"--model={model_folder(model)}", *arguments])
        self._engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(options))
        config, tokenizer = self._engine.vllm_config, self._engine.get_tokenizer()
        most = config.model_config.max_model_len
        for prompt in sorted(prompts, key=len, reverse=True):
            if least := far_over(tokenizer, prompt, most):
                got = f"one of over {least:,}; shorten it, or raise --max-model-len"
                raise expected("--prompts", f"prompts of under {most:,} tokens", got)
        self._prompts = [tokenizer.encode(prompt) for prompt in prompts]
        return {
            "machine": describe_machine(config.device_config.device),
            "dtype": dtype_name(config.model_config.dtype),
            "mode": "eager" if config.model_config.enforce_eager else "compiled",
            "room": most - max(map(len, self._prompts)),
        }

    def _steps(self, prompts: list[list[int]], **sampling: Any) -> Iterator[list[Any]]:
        from vllm import SamplingParams

        self._engine.reset_prefix_cache()  # or only the first round would read its prompts
        for number, ids in enumerate(prompts):
            params = SamplingParams(**{"ignore_eos": True} | sampling)
            self._engine.add_request(str(number), {"prompt_token_ids": ids}, params)
        while self._engine.has_unfinished_requests():
            yield self._engine.step()

    def _batch(self, size: int) -> list[list[int]]:
        return [self._prompts[i % len(self._prompts)] for i in range(size)]

    def time(self, size: int, tokens: int, sampling: dict[str, Any]) -> tuple[float, float, float]:
        """Seconds in all, and the requests' medians to the first token and for each later one."""
        start, first, last = time.perf_counter(), dict[str, float](), {}
        for results in self._steps(self._batch(size), max_tokens=tokens, **sampling):
            now = time.perf_counter() - start
            for result in results:
                first.setdefault(result.request_id, now)
                last[result.request_id] = now
        later = statistics.median(last[name] - first[name] for name in first) / (tokens - 1)
        return max(last.values()), statistics.median(first.values()), later

    def _finished(self, prompts: list[list[int]], **sampling: Any) -> list[Any]:
        done = {x.request_id: x for results in self._steps(prompts, **sampling) for x in results}
        return [done[str(number)] for number in range(len(prompts))]

    def replies(self, count: int, tokens: int, sampling: dict[str, Any]) -> list[list[int]]:
        sampling = {"seed": 0, "ignore_eos": False, "max_tokens": tokens} | sampling
        return [
            list(x.outputs[0].token_ids) for x in self._finished(self._prompts[:count], **sampling)
        ]

    def likeliest(self, replies: list[list[int]]) -> list[dict[int, float]]:
        """At each token of these replies, the log-probabilities of the likeliest ones."""
        texts = [prompt + reply for prompt, reply in zip(self._prompts, replies, strict=False)]
        results = self._finished(texts, max_tokens=1, prompt_logprobs=_LIKELIEST, detokenize=False)
        return [
            {token: chance.logprob for token, chance in step.items()}
            for result, reply in zip(results, replies, strict=True)
            for step in result.prompt_logprobs[-len(reply) :]
        ]

    def profile(self, size: int, sampling: dict[str, Any]) -> dict[str, Any]:
        """One step of decoding: its seconds, those of each op, and the calls of ours."""
        rpc, started = self._engine.collective_rpc, set()
        steps = self._steps(self._batch(size), max_tokens=4 * _PROFILED_STEPS, **sampling)
        for results in steps:
            started |= {result.request_id for result in results}
            if len(started) == size:
                break
        before = rpc(_counts)[0]
        rpc(_start_profile)
        start = time.perf_counter()
        count = len(list(zip(range(_PROFILED_STEPS), steps, strict=False))) or 1
        seconds, by_op, after = time.perf_counter() - start, rpc(_end_profile)[0], rpc(_counts)[0]
        list(steps)
        return {
            "seconds": seconds / count,
            "ops": {name: total / count for name, total in by_op.items()},
            "calls": {
                x: (n - before[x][0]) // count for x, (n, _) in after.items() if n > before[x][0]
            },
            "fallbacks": {name: n for name, (_, n) in after.items() if n},
        }


def _refuse(message: str) -> None:
    raise ArgumentError(f"vLLM's arguments: {message}")


def _serve(parent: Connection) -> None:
    engine = Engine()
    while True:
        method, arguments = parent.recv()
        try:
            parent.send((getattr(engine, method)(*arguments), None))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)  # into the log, before we end
            sys.stderr.flush()
            parent.send((None, str(error) or type(error).__name__))


if __name__ == "__main__":
    from flagops.bench.peers import vllm_engine  # so that workers can find its functions by name

    vllm_engine._serve(Connection(int(sys.argv[1])))  # noqa: SLF001 (this module)
