"""Fits a prompt and its reply into a context. The advice names the flags of `flagops generate`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from flagops.errors import ArgumentError
from flagops.eviction.budgets import most_kept
from flagops.eviction.settings import protected
from flagops.hf.options import Options, self_extend_group


def fit(
    wanted: Options,
    config: Any,
    prompt: int,
    new: int,
    note: Callable[[str], None],
    over: bool = False,
) -> tuple[dict[str, Any], int]:
    """The cache's options and the limit on `new` tokens, for a prompt of this length or `over`."""
    eviction, trained = wanted.eviction, config.max_position_embeddings
    context = wanted.context or trained
    length = f"over {prompt:,}" if over else f"{prompt:,}"
    sizes = f"the prompt has {length} tokens, but the context holds {context:,}"
    if context > trained:
        note(f"--context {context} is beyond the {trained:,} positions that the model knows")
    chosen: dict[str, Any] = {"context": context, "eviction": eviction}
    budget = most_kept(eviction, prompt, config.num_hidden_layers) if eviction else 0
    most = budget + protected(eviction, prompt) if eviction else 0
    if eviction and eviction.keep_prompt and prompt > context:
        raise ArgumentError(f"{sizes}; --keep-prompt needs a prompt that fits")
    if eviction and eviction.keep_prompt and budget < context <= most:
        note(
            f"eviction has no effect: the kept prompt and the budget come to {most:,} tokens, "
            f"which is not below the context of {context:,}"
        )
    if eviction and eviction.rerotate and most < context:
        # Positions stay below what eviction leaves plus what one step adds.
        if eviction.during_prefill and prompt > context:
            chosen["chunk_size"] = min(context - most, 512)
        elif prompt > context:
            raise ArgumentError(f"{sizes}; add --evict-during-prefill")
        if not eviction.during_decode:
            new = min(new, context - min(most, prompt) + 1)
    elif eviction and prompt > context:
        raise ArgumentError(
            f"{sizes}; use --rerotate and --evict-during-prefill, with a budget below the context"
        )
    elif wanted.overflow == "error":
        if prompt > context:
            larger = "a larger --context, " if prompt <= trained else ""
            raise ArgumentError(
                f"{sizes}; use --overflow self-extend to keep all of it, --overflow shift to "
                f"forget the oldest tokens, {larger}or a shorter prompt"
            )
        new = min(new, context - prompt + 1)  # the last token is never stored
    elif prompt + new - 1 > context:
        chosen |= {"overflow": wanted.overflow, "keep": wanted.keep}
        if wanted.overflow == "self-extend":
            chosen["group_size"] = self_extend_group(context, prompt + new)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Options().updated(config, chosen)
    for warning in caught:
        note(str(warning.message))
    return chosen, new
