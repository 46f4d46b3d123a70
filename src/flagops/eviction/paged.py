"""Choosing survivors in a paged cache that is not ours, such as vLLM's."""

from __future__ import annotations

from typing import Any

import torch

from flagops.checks import expected, positive, whole
from flagops.errors import UnsupportedError
from flagops.eviction.budgets import Due, budgets_at, is_free
from flagops.eviction.policies.base import overrides
from flagops.eviction.selection import survivors
from flagops.eviction.settings import Eviction, by_layer, check_eviction, leaving, policy_of
from flagops.eviction.tokens import TokenPages, Tokens, add_to_totals
from flagops.kernels.pages.codes import head_size_of

_CALL = "choose_survivors"
_INDICES = (torch.int32, torch.int64)


@torch.no_grad()
def choose_survivors(
    eviction: Eviction,
    queries: torch.Tensor,
    key_cache: torch.Tensor,
    block_tables: torch.Tensor,
    positions: torch.Tensor,
    keep: int | None = None,
    *,
    totals: torch.Tensor | None = None,
    prompt: bool = True,
    scale: float | None = None,
    soft_cap: float = 0.0,
    k_scale: torch.Tensor | None = None,
    value_cache: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """The entries that survive, oldest first: [rows, keep], or per head [rows, kv_heads, keep].

    A row is one layer of one sequence. Its entry `i` lies at offset `i % block_size` of block
    `block_tables[row, i // block_size]`. The cache is only read.

    Args:
        queries: [rows, count, heads, head_size], rotated: those of each row's newest tokens.
        key_cache: [blocks, block_size, kv_heads, head_size], with any strides.
        block_tables: [rows, width].
        positions: [rows, entries], in any order. Every entry is a token.
        keep: How many survive, if that is not the budget.
        totals: float32 [rows, entries, 2], for a policy that sums attention over time. It is added
            to in place. Give a new token zeros, and move a token's row with it.
        prompt: Whether the queries are a prompt's, rather than those of decode steps.
        value_cache: Like `key_cache`, for a policy that reads values.
    """
    if check_eviction(_CALL, eviction).keep_prompt:
        wanted = "False, since only the caller knows the prompt; put its length in start_tokens"
        raise expected(f"{_CALL}: eviction.keep_prompt", wanted, True)
    if overrides(policy := policy_of(eviction), "observe"):
        raise UnsupportedError(
            f"{_CALL}: {type(policy).__name__} observes every query, and this call remembers "
            "nothing; use an Evictor or a CacheEvictor"
        )
    if keep is None and by_layer(eviction):
        raise expected(f"{_CALL}: keep", "a count, since the budget differs by layer", None)
    rows, count = _shape("positions", positions, _INDICES, "rows", "entries")
    _, size, kv_heads, _ = _shape(
        "key_cache", key_cache, None, "blocks", "block_size", "kv_heads", "head_size"
    )
    head_size = head_size_of(key_cache)
    _, asked, _, _ = _shape("queries", queries, None, rows, "count", "heads", head_size)
    _, width = _shape("block_tables", block_tables, _INDICES, rows, "width")
    if width * size < count:
        wanted = f"at least {-(-count // size)} blocks a row, for {count} entries"
        raise expected(f"{_CALL}: block_tables", wanted, width)
    traits, window = policy.traits, eviction.window
    if not (window != 0) <= asked <= count:
        raise expected(f"{_CALL}: queries", f"from 1 to {count} a row", asked)
    if totals is not None:
        _shape("totals", totals, (torch.float32,), rows, count, 2)
    if value_cache is not None:
        _shape("value_cache", value_cache, None, *key_cache.shape)
    if keep is None:
        (most,) = budgets_at(eviction, Due(count, 0, not prompt), [0])
        keep = most if prompt or eviction.during_decode else max(count, 1)
    keep = whole(f"{_CALL}: keep", keep, 1)
    settings = _keeping(eviction, keep, count) if keep < count else None

    if window is not None and (prompt or not traits.totals):
        queries = queries[:, max(asked - window, 0) :]
    padded = torch.nn.functional.pad(positions.int(), (0, width * size - count), value=-1)
    order = positions.argsort(dim=1, stable=True)
    scale = head_size**-0.5 if scale is None else positive(f"{_CALL}: scale", scale)
    pages = TokenPages(key_cache, block_tables.int(), padded, order, scale, soft_cap, k_scale)
    pages = pages._replace(values=value_cache, v_scale=v_scale)
    known = None if totals is None else pages.by_token(totals)
    tokens = Tokens(tuple(range(rows)), queries.contiguous(), pages, eviction, known)
    if traits.totals:
        add_to_totals(tokens, traits.prompt_radius if prompt else 0)
    if traits.per_head:
        order = order[:, None].expand(-1, kv_heads, -1)
    chosen = order
    if settings:
        budget = keep if is_free(settings) else None
        chosen = order.gather(-1, survivors(settings, tokens, 0, budget, exact=True))
    if traits.totals and totals is not None and tokens.totals is not None:
        totals.copy_(pages.by_entry(tokens.totals)[:, :count])
    return chosen


def _shape(
    name: str, tensor: Any, dtypes: tuple[torch.dtype, ...] | None, *sizes: int | str
) -> tuple[int, ...]:
    """A word among the `sizes` stands for any."""
    name, wanted = f"{_CALL}: {name}", f"a tensor [{', '.join(map(str, sizes))}]"
    if not isinstance(tensor, torch.Tensor):
        raise expected(name, wanted, type(tensor).__name__)
    shape = tuple(tensor.shape)
    pairs = zip(sizes, shape, strict=False)
    if len(shape) != len(sizes) or any(a != b for a, b in pairs if isinstance(a, int)):
        raise expected(name, wanted, f"shape {shape}")
    if dtypes and tensor.dtype not in dtypes:
        raise expected(name, " or ".join(map(str, dtypes)), tensor.dtype)
    return shape


def _keeping(eviction: Eviction, keep: int, count: int) -> Eviction:
    """The settings whose budget leaves `keep` of `count` tokens."""
    if keep == eviction.max_tokens or is_free(eviction):
        return eviction
    size, ends = eviction.group_size, eviction.start_tokens + eviction.recent_tokens
    if keep + -keep % size < ends or (count - keep) % size:
        wanted = f"the {count} entries less whole groups of {size}, and the {ends} at both ends"
        raise expected(f"{_CALL}: keep", wanted, keep)
    return leaving(eviction, keep)
