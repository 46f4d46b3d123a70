"""How many tokens each layer keeps, and how the regions fit in that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from flagops.checks import expected, listed, quoted, whole
from flagops.eviction.policies.base import overrides
from flagops.eviction.settings import Eviction, by_layer, policy_of

LEAST_FOR_A_REPLY = Eviction().max_tokens


class Due(NamedTuple):
    """The moment of an eviction."""

    prompt: int  # the tokens that had been seen when the last prompt ended
    spared: int  # those that stay besides the budget
    replying: bool


def parse_budget(text: str) -> dict[str, Any]:
    """512 or 50%, as the argument of `Eviction.preset`. Anything else raises a ValueError."""
    if not (text := text.strip()).endswith("%"):
        if (count := int(text)) >= 1:
            return {"budget": count}
    elif 0 < (share := float(text[:-1]) / 100) <= 1:
        return {"ratio": share}
    raise ValueError(text)


def is_free(eviction: Eviction) -> bool:
    """Whether the budget is something other than the sum of the three regions."""
    return (eviction.budget, eviction.ratio) != (None, None) or by_layer(eviction)


def follows_prompt(eviction: Eviction) -> bool:
    return eviction.ratio is not None or overrides(policy_of(eviction), "layer_budgets")


def check_layers(call: str, eviction: Eviction, layers: int) -> None:
    for name, value in (("budget", eviction.budget), ("ratio", eviction.ratio)):
        if isinstance(value, tuple) and len(value) != layers:
            wanted = f"one value, or one for each of {layers} layers"
            raise expected(f"{call}: eviction.{name}", wanted, f"{len(value)} values")


def budgets_of(eviction: Eviction, prompt: int, layers: Sequence[int]) -> Sequence[int]:
    """For all `layers` that evict. `prompt` tokens had been seen when the last prompt ended."""
    given = eviction.ratio or eviction.budget or eviction.max_tokens
    # Rounded, since 100 * 0.29 is just under 29.
    scale, policy = prompt if eviction.ratio else 1, policy_of(eviction)
    if isinstance(given, Sequence):
        return [max(int(round(given[layer] * scale, 6)), 1) for layer in layers]
    mean, window = round(given * scale, 6), eviction.window or 0
    shares = policy.layer_budgets(mean, len(layers), prompt, window)
    if not overrides(policy, "layer_budgets"):
        return shares
    name = f"{type(policy).__name__}.layer_budgets"
    if len(shares := listed(name, shares)) != len(layers):
        raise expected(name, f"a count for each of {len(layers)} layers", quoted(shares))
    return [whole(name, share, 1) for share in shares]


def budgets_at(
    eviction: Eviction, due: Due, layers: Sequence[int], context: int | None = None
) -> Sequence[int]:
    """A short prompt's share is no measure for its reply, which gets the default budget.

    Where positions are renumbered to stay within a `context`, it gets at most half of that.
    """
    budgets, least = budgets_of(eviction, due.prompt, layers), LEAST_FOR_A_REPLY
    if eviction.ratio is None or not due.replying:
        return budgets
    if eviction.rerotate and context:
        least = min(least, (context - due.spared) // 2)
    # The same is added to all, so that layers keep their order.
    added = max(least - sum(budgets) // len(budgets), 0)
    return [budget + added for budget in budgets]


def most_kept(eviction: Eviction, prompt: int, layers: int) -> int:
    """The largest of the layers' budgets."""
    return max(budgets_of(eviction, prompt, range(layers)))


def regions_in(eviction: Eviction, budget: int) -> tuple[int, int, int]:
    """A group, and the two ends. Their defaults would leave a small budget no room, and shrink."""
    size, start, recent = eviction.group_size, eviction.start_tokens, eviction.recent_tokens
    if not is_free(eviction):
        return size, start, recent
    while size > max(budget // 8, 1):
        size = 1 if size % 2 else size // 2
    if start == Eviction.start_tokens:
        start = min(start, max(budget // 8 // size * size, 1))
    if recent == Eviction.recent_tokens:
        recent = min(recent, max(budget * 3 // 8 // size * size, 1))
    if start + recent <= budget:
        return size, start, recent
    recent = min(recent, max(budget - start, (budget + 1) // 2))
    return 1, budget - recent, recent
