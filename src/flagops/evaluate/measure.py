"""One policy at one budget on one sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from flagops.errors import UnsupportedError
from flagops.evaluate.contenders import Contender
from flagops.evaluate.prefill import Prompt, extend
from flagops.evaluate.tasks import Sample, Task, is_right
from flagops.hf import PagedCache

STEP = 32  # tokens of a continuation between two evictions


class Measured(NamedTuple):
    contender: Contender
    figures: dict[str, Any]
    kept: list[torch.Tensor]  # of the prompt, for each layer: [1 or kv_heads, tokens]
    shares: torch.Tensor  # for each token of the prompt, of the layers and heads that kept it


def _end_tokens(model: Any, tokenizer: Any) -> set[int]:
    saved = model.generation_config.eos_token_id
    return {*(saved if isinstance(saved, list) else [saved]), tokenizer.eos_token_id} - {None}


def _reply(model: Any, tokenizer: Any, cache: PagedCache, logits: torch.Tensor, most: int) -> str:
    """Greedy, whatever the model's generation config says."""
    ids, ends = [int(logits.argmax())], _end_tokens(model, tokenizer)
    while len(ids) < most and ids[-1] not in ends:
        ids.append(int(extend(model, cache, ids[-1:]).argmax()))
    return tokenizer.decode([x for x in ids if x not in ends], skip_special_tokens=True)


def _predicted(model: Any, cache: PagedCache, ids: list[int], step: int) -> dict[str, Any]:
    """Teacher forcing. A policy evicts after each step."""
    sizes, loss, scored = [cache.kv.bytes_in_use], 0.0, len(ids) - 1
    for start in range(0, scored, step):
        end = min(start + step, scored)
        logits = extend(model, cache, ids[start:end], end - start).float()
        following = torch.tensor(ids[start + 1 : end + 1], device=logits.device)
        loss += float(torch.nn.functional.cross_entropy(logits, following, reduction="sum"))
        sizes.append(cache.kv.bytes_in_use)
    if not loss / scored < 700:  # NaN too
        raise UnsupportedError(f"the model's loss is {loss / scored}; try --dtype float32")
    return {"loss": loss / scored} | ({"most_bytes": max(sizes)} if step < scored else {})


def _shares(kept: list[torch.Tensor], tokens: int) -> torch.Tensor:
    return torch.stack([x.flatten().bincount(minlength=tokens) / len(x) for x in kept]).mean(0)


@torch.no_grad()
def outcomes(
    model: Any, tokenizer: Any, task: Task, sample: Sample, contenders: Iterable[Contender]
) -> Iterator[Measured]:
    prompt = Prompt(model, sample.prompt)
    for contender in contenders:
        eviction = contender.seeded(sample.seed)
        cache, logits = prompt.compressed(eviction)
        kept = [torch.atleast_2d(cache.kept_positions(0, i)).cpu() for i in range(len(cache))]
        shares = _shares(kept, len(sample.prompt))
        figures: dict[str, Any] = {
            "prompt_tokens": len(sample.prompt),
            "kept_tokens": round(sum(x.shape[1] for x in kept) / len(kept), 2),
            "prompt_bytes": cache.kv.bytes_in_use,
        }
        if sample.continuation:
            at_once = eviction and not eviction.during_decode
            step = len(sample.continuation) if at_once else STEP
            figures |= _predicted(model, cache, sample.continuation, step)
        for question in sample.questions:
            own = cache if question is sample.questions[-1] else cache.fork()
            first = extend(model, own, question.ids) if question.ids else logits
            reply = _reply(model, tokenizer, own, first, task.reply_tokens)
            held = round(float(shares[question.evidence].mean()), 3) if question.evidence else None
            figures.setdefault("replies", []).append(
                {"text": reply, "right": is_right(reply, question.answers), "answer_kept": held}
            )
        yield Measured(contender, figures, kept, shares)
