"""What the scripts beside this one share: a model, its input, and a timed generate()."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers

from flagops.bench import scripts, timing

Figures = dict[str, Any]


def load(name: str, dtype: torch.dtype = torch.float32) -> tuple[Any, list[int]]:
    """The model, and the tokens of a fixed text."""
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = transformers.AutoTokenizer.from_pretrained(name)(scripts.prose()).input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), text


class Reply(NamedTuple):
    tokens: list[int]
    marks: list[float]  # the seconds to each

    @property
    def rate(self) -> float:
        return len(self.tokens) / self.marks[-1]


def generate(
    model: Any, prompt: list[int], cache: Any, count: int, each: Callable[[], Any] = lambda: None
) -> Reply:
    """Greedy, and never cut short. `each` is called before the prompt and after every token."""
    ids, marks = torch.tensor([prompt], device=model.device), []
    elapsed = timing.clock(model.device)

    def put(_: torch.Tensor) -> None:
        marks.append(elapsed())
        each()

    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        streamer=SimpleNamespace(put=put, end=lambda: None),
    )
    return Reply(output[0, len(prompt) :].tolist(), marks[1:])


def stretches(model: Any, prompt: list[int], cache: Any, count: int) -> list[Figures]:
    """Speed and memory in each fifth of one long reply."""
    every, pages, rows, elapsed = max(count // 5, 1), [], [], timing.clock(model.device)

    def note() -> None:
        nonlocal elapsed
        pages.append(cache.kv.num_blocks - cache.kv.free_blocks)
        if (new := len(pages) - 1) and new % every == 0:
            resident = Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]
            row = {"new_tokens": new, "tokens_per_second": round(every / elapsed(), 2)}
            row |= {"least_pages": min(pages[-every:]), "most_pages": max(pages[-every:])}
            row |= {"pool_pages": cache.kv.num_blocks, "peak_cache_bytes": cache.peak_bytes}
            rows.append(row | {"process_bytes": int(resident) * 1024})
            elapsed = timing.clock(model.device)

    generate(model, prompt, cache, count, note)
    return rows


def spread(values: Sequence[float]) -> Figures:
    low, middle, high = min(values), statistics.median(values), max(values)
    return {"median": round(middle, 5), "min": round(low, 5), "max": round(high, 5)}


def compared(rates: dict[str, list[float]]) -> Figures:
    """Of two sides' tokens a second in each round. The ratio is the first's over the second's."""
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    return {side: spread(values) for side, values in rates.items()} | {"ratio": spread(ratios)}
