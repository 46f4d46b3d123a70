"""Measures what the results file lacks, and shows how far that has come."""

from __future__ import annotations

import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

import flagops
from flagops.checks import printable
from flagops.errors import UnsupportedError
from flagops.evaluate.contenders import Contender
from flagops.evaluate.prefill import Prompt, extend
from flagops.evaluate.results import ResultRow, Results
from flagops.evaluate.tasks import Sample, Task, digest, is_right
from flagops.hf import PagedCache
from flagops.runtime.spec import dtype_name

_STEP = 32  # tokens of a continuation between two evictions
_SAMPLED = 4096  # values of each weight that identify a model
_QUIET_SECONDS = 10  # between two updates in a log
_PROGRESS = "{n:,} of {total:,} runs, {remaining} left{postfix}"
Outcomes = Iterator[tuple[Contender, ResultRow]]


def setup(name: str, model: Any, cache_dtype: torch.dtype | None = None) -> dict[str, Any]:
    """What all results in a file have in common. A folder's weights can change under its name."""
    config = {k: v for k, v in model.config.to_dict().items() if not k.startswith("_")}
    parts = [json.dumps([config, model.generation_config.eos_token_id], default=str).encode()]
    for weight in model.parameters():
        values = weight.detach().flatten()[:: weight.numel() // _SAMPLED | 1]
        parts.append(values.float().cpu().contiguous().numpy().tobytes())
    packages = ("torch", "transformers")
    return {
        "model": name,
        "dtype": dtype_name(model.dtype),
        **({"cache_dtype": dtype_name(cache_dtype)} if cache_dtype else {}),
        "device": model.device.type,
        "flagops": flagops.__version__,
        **{package: importlib.metadata.version(package) for package in packages},
        "weights": digest(*parts),
    }


def _end_tokens(model: Any, tokenizer: Any) -> set[int]:
    saved = model.generation_config.eos_token_id
    return {*(saved if isinstance(saved, list) else [saved]), tokenizer.eos_token_id} - {None}


def _reply(model: Any, tokenizer: Any, cache: PagedCache, logits: torch.Tensor, most: int) -> str:
    """Greedy, whatever the model's generation config says."""
    ids, ends = [int(logits.argmax())], _end_tokens(model, tokenizer)
    while len(ids) < most and ids[-1] not in ends:
        ids.append(int(extend(model, cache, ids[-1:]).argmax()))
    return tokenizer.decode([x for x in ids if x not in ends], skip_special_tokens=True)


def checked(loss: float) -> float:
    if not loss < 700:  # NaN too
        raise UnsupportedError(f"the model's loss is {loss}; try --dtype float32")
    return loss


def _predicted(model: Any, cache: PagedCache, ids: list[int], step: int) -> ResultRow:
    """Teacher forcing. A policy evicts after each step."""
    sizes, loss, scored = [cache.kv.bytes_in_use], 0.0, len(ids) - 1
    for start in range(0, scored, step):
        end = min(start + step, scored)
        logits = extend(model, cache, ids[start:end], end - start).float()
        following = torch.tensor(ids[start + 1 : end + 1], device=logits.device)
        loss += float(torch.nn.functional.cross_entropy(logits, following, reduction="sum"))
        sizes.append(cache.kv.bytes_in_use)
    return {"loss": checked(loss / scored)} | ({"most_bytes": max(sizes)} if step < scored else {})


def _shares(kept: list[torch.Tensor], tokens: int) -> torch.Tensor:
    """Of the layers and heads that kept each token. A layer's `kept` is [1 or kv_heads, tokens]."""
    return torch.stack([x[x >= 0].bincount(minlength=tokens) / len(x) for x in kept]).mean(0)


@torch.no_grad()
def evicting(
    model: Any, tokenizer: Any, task: Task, sample: Sample, contenders: Iterable[Contender]
) -> Outcomes:
    prompt = Prompt(model, sample.prompt)
    for contender in contenders:
        eviction = contender.seeded(sample.seed)
        cache, logits = prompt.compressed(eviction)
        kept = [torch.atleast_2d(cache.kept_positions(0, i)).cpu() for i in range(len(cache))]
        shares = _shares(kept, len(sample.prompt))
        figures: ResultRow = {
            "prompt_tokens": len(sample.prompt),
            "kept_tokens": round(sum(int((x >= 0).sum()) / len(x) for x in kept) / len(kept), 2),
            "prompt_bytes": cache.kv.bytes_in_use,
        }
        if sample.continuation:
            at_once = eviction and not eviction.during_decode
            step = len(sample.continuation) if at_once else _STEP
            figures |= _predicted(model, cache, sample.continuation, step)
        for question in sample.questions:
            own = cache if question is sample.questions[-1] else cache.fork()
            first = extend(model, own, question.ids) if question.ids else logits
            reply = _reply(model, tokenizer, own, first, task.reply_tokens)
            held = round(float(shares[question.evidence].mean()), 3) if question.evidence else None
            figures.setdefault("replies", []).append(
                {"text": reply, "right": is_right(reply, question.answers), "answer_kept": held}
            )
        if eviction and sample is task.samples[task.pictured]:
            figures["kept_percent"] = (100 * shares).round().to(torch.int).tolist()
        yield contender, figures


def run(
    measure: Callable[[Task, Sample, list[Contender]], Outcomes],
    tasks: Sequence[Task],
    contenders: list[Contender],
    results: Results,
) -> None:
    work = [
        (task, sample, [x for x in contenders if not results.row(task.name, sample.name, x)])
        for task in tasks
        for sample in task.samples
    ]
    total = sum(len(missing) for *_, missing in work)
    if known := len(work) * len(contenders) - total:
        print(f"{results.name} has {known:,} of the runs already", file=sys.stderr)
    pause = 0 if sys.stderr.isatty() else _QUIET_SECONDS
    with tqdm(
        total=total, bar_format=_PROGRESS, mininterval=pause, miniters=1, disable=not total
    ) as progress:
        for task, sample, missing in work:
            for contender, figures in measure(task, sample, missing) if missing else ():
                results.add(task.name, sample.name, contender, figures)
                progress.set_postfix_str(printable(f"{task.name}, {sample.name}"), refresh=False)
                progress.update()
