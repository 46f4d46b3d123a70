"""The `generate` command. transformers is optional, so it is imported only when this runs."""

from __future__ import annotations

import argparse
import json
import secrets
import sys
import time
import warnings
from contextlib import nullcontext, suppress
from math import inf
from typing import Any

import torch
from tqdm import tqdm

from flagops.bench.lengths import far_over
from flagops.cli import options as shared
from flagops.cli.checkpoint import Checkpoint
from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction import Eviction
from flagops.eviction.budgets import parse_budget
from flagops.eviction.policies.base import PRESETS
from flagops.files import read_text

# A checkpoint's generation config may say otherwise.
_WHATEVER_WAS_SAVED = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
    "return_dict_in_generate": False,
}


def _note(message: str) -> None:
    print(f"flagops: {message}", file=sys.stderr)


class _Stream:
    """Takes `generate`'s tokens: first the prompt, then each new one. Times them, shows them."""

    def __init__(self, printer: Any) -> None:
        self.printer = printer
        self.times: list[float] = []
        self._bar: tqdm | None = None

    def show_prefill(self, done: int, total: int) -> None:
        form = "prefill: {n:,} of {total:,} tokens"
        self._bar = self._bar or tqdm(total=total, initial=done, bar_format=form)
        self._bar.update(done - self._bar.n)
        if done == total:
            self._bar.close()

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.printer:
            self.printer.put(tokens)

    def end(self) -> None:
        if self.printer:
            self.printer.end()


def _prompt_tokens(options: argparse.Namespace, tokenizer: Any, text: str) -> list[int]:
    if options.chat:
        if not tokenizer.chat_template:
            raise ArgumentError(f"--chat: {options.model} has no chat template")
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if tokens := tokenizer(text, add_special_tokens=not options.chat, verbose=False).input_ids:
        return tokens
    raise ArgumentError(f"the tokenizer of {options.model} turns the prompt into no tokens")


def _eviction(options: argparse.Namespace) -> Eviction | None:
    switches = {
        "rerotate": options.rerotate,
        "during_prefill": options.evict_during_prefill,
        "keep_prompt": options.keep_prompt,
    }
    if options.evict is None and options.budget is None:
        if any(switches.values()) or options.evict_prompt_only:
            raise ArgumentError(
                "--keep-prompt, --rerotate, --evict-during-prefill and --evict-prompt-only need "
                "--evict or --budget"
            )
        return None
    if options.overflow != "error":
        raise ArgumentError(
            f"--overflow {options.overflow} cannot be combined with eviction; use --rerotate"
        )
    given = {"name": options.evict, **(options.budget or {})}
    if options.evict_prompt_only:
        switches["during_decode"] = False
    if options.evict == "random":
        given["seed"] = options.seed
    return Eviction.preset(**{k: v for k, v in given.items() if v is not None}, **switches)


def _ways_on(options: argparse.Namespace, evicts: bool) -> str:
    if not evicts:
        return "--overflow shift or --overflow self-extend"
    fitting = " that fits beside the prompt" if options.keep_prompt else ""
    without = ", without --evict-prompt-only," if options.evict_prompt_only else ""
    return f"--rerotate within a budget{fitting}{without}"


def _samplers(options: argparse.Namespace) -> list[Any]:
    from flagops.hf.sampling import Sampler

    if not options.temperature:
        return []
    seed = secrets.randbits(63) if options.seed is None else options.seed
    return [Sampler(seed, options.temperature, options.top_k, options.top_p)]


def _enabled(options: argparse.Namespace, checkpoint: Checkpoint, chosen: dict[str, Any]) -> Any:
    """Fused wherever it can be. On a GPU, where that is unmeasured, only for --weights."""
    from flagops import hf
    from flagops.hf.fused.weights import obstacle

    on_cpu, what = options.device.type == "cpu", obstacle(checkpoint.config)
    if options.weights and what:
        raise UnsupportedError(f"--weights cannot serve {what}")
    if options.weights or (on_cpu and not what):
        model = checkpoint.model(options.dtype, options.device, fused=True)
        with nullcontext() if options.weights else suppress(UnsupportedError):  # such as adapters
            hf.enable(model, fused=True, weights=options.weights, **chosen)
            return model
    model = checkpoint.model(options.dtype, options.device)
    hf.enable(model, **chosen)
    return model


def run(options: argparse.Namespace) -> int:
    text = options.prompt if options.prompt_file is None else read_text(options.prompt_file)
    if not text:
        raise ArgumentError(f"{options.prompt_file or '--prompt'}: the prompt is empty")
    if not options.temperature and (options.top_p or options.top_k):
        raise ArgumentError("--top-p and --top-k apply to sampling: add --temperature")
    eviction = _eviction(options)
    shared.require_device(options)
    checkpoint = Checkpoint(options.model)
    import transformers

    from flagops import hf
    from flagops.hf.context import fit
    from flagops.hf.models import cache_argument
    from flagops.hf.options import Options

    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    wanted = Options(
        context=options.context, overflow=options.overflow, keep=options.keep, eviction=eviction
    )
    if least := far_over(tokenizer, text, options.context or config.max_position_embeddings):
        # Before all of it is tokenised. Only a refusal counts.
        fit(wanted, config, least, options.max_new_tokens, lambda _: None, over=True)
    prompt = _prompt_tokens(options, tokenizer, text)
    cache_options, limit = fit(wanted, config, len(prompt), options.max_new_tokens, _note)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `fit` has told them
        model = _enabled(options, checkpoint, cache_options)
    cache = hf.PagedCache(model, dtype=options.cache_dtype)
    printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    stream = _Stream(None if options.json else printer)
    cache._feeder.progress = stream.show_prefill
    inputs = torch.tensor([prompt], device=options.device)
    new = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=limit,
        streamer=stream,
        logits_processor=_samplers(options),
        **_WHATEVER_WAS_SAVED,
        **{cache_argument(model.forward): cache},
    )[0, len(prompt) :]
    if len(new) == limit < options.max_new_tokens:
        _note(f"the context is full; {_ways_on(options, bool(eviction))} would go on")
    if options.json:
        report = {
            "text": tokenizer.decode(new, skip_special_tokens=True),
            "prompt_tokens": len(prompt),
            "new_tokens": len(new),
            "prefill_seconds": stream.times[1] - stream.times[0],
            "decode_seconds": stream.times[-1] - stream.times[1],
            "cached_tokens": cache.cached_tokens(),
            "peak_cache_bytes": cache.peak_bytes,
        }
        print(json.dumps(report))
    return 0


def add_options(parser: argparse.ArgumentParser) -> None:
    count = shared.number(int, "a whole number of at least 1", lambda n: n >= 1)
    natural = shared.number(int, "a whole number of at least 0", lambda n: 0 <= n < 2**63)
    budget = shared.number(parse_budget, "a whole number of at least 1, or a share such as 50%")
    temperature = shared.number(float, "0, or at least 1e-6", lambda t: not t or 1e-6 <= t < inf)
    share = shared.number(float, "a number above 0, up to 1", lambda p: 0 < p <= 1)
    add = parser.add_argument
    add("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    prompt.add_argument("--prompt-file", metavar="FILE", help="a file with the text to continue")
    add("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    add("--max-new-tokens", type=count, default=256, metavar="N", help="(default: 256)")
    add("--dtype", type=shared.dtype, help="(default: the model's own; unfused on a CPU, float32)")
    add("--weights", choices=("int8", "int4"), help="quantise the weights as they load")
    shared.add_cache_dtype(parser)
    shared.add_device(parser)
    add("--context", type=count, metavar="N", help="positions to use (default: the model's own)")
    about = "beyond the context: stop (default), forget the older half, or group positions"
    add("--overflow", choices=("error", "shift", "self-extend"), default="error", help=about)
    add("--keep", type=natural, default=4, metavar="N", help="first tokens that a shift keeps (4)")
    add("--evict", choices=PRESETS, help="evict with this policy (with --budget: adaptive-rkv)")
    about = "tokens that eviction keeps, or a share of the prompt as in 50%% (with --evict: 672)"
    add("--budget", type=budget, metavar="N", help=about)
    add("--evict-prompt-only", action="store_true", help="evict nothing once the reply has begun")
    add("--keep-prompt", action="store_true", help="keep the whole prompt besides the budget")
    add("--rerotate", action="store_true", help="move the kept tokens to consecutive positions")
    add("--evict-during-prefill", action="store_true", help="evict after each chunk of the prompt")
    about = "sample at this temperature (default: greedy)"
    add("--temperature", type=temperature, metavar="T", help=about)
    about = "sample from the likeliest tokens that hold this much probability"
    add("--top-p", type=share, metavar="P", help=about)
    add("--top-k", type=count, metavar="K", help="sample from this many of the likeliest tokens")
    add("--seed", type=natural, metavar="N", help="makes sampling repeatable; seeds --evict random")
    add("--json", action="store_true", help="print one object with the text, times and memory")
