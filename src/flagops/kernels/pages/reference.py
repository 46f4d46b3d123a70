"""Queries against paged keys, in plain PyTorch."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from flagops.kernels.pages.codes import decoded
from flagops.kernels.pages.planning import NO_WINDOW
from flagops.runtime.spec import FP8

Places = tuple[torch.Tensor, torch.Tensor, slice]  # blocks, offsets in them, and heads


def read_ref(cache: torch.Tensor, places: Places, scale: torch.Tensor | None) -> torch.Tensor:
    values = decoded(cache[places]) if cache.dtype == torch.int8 else cache[places].float()
    return values * scale if scale is not None and cache.dtype in FP8 else values


class SequenceRef(NamedTuple):
    """One sequence, or one KV head of it, with its holes left out."""

    seq: int
    tokens: slice
    heads: slice  # of the queries
    slots: torch.Tensor  # [keys], within its block table
    places: Places
    seen: torch.Tensor  # [tokens, keys]
    logits: torch.Tensor  # [kv_heads, group, tokens, keys + 1], -inf where unseen; then the sink's


def sequences_ref(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    query_starts: torch.Tensor,
    scale: float,
    query_positions: torch.Tensor | None,
    key_positions: torch.Tensor | None,
    window: int,
    soft_cap: float,
    k_scale: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> Iterator[SequenceRef]:
    _, block_size, stored_heads, _ = key_cache.shape
    starts, kv_heads = query_starts.tolist(), 1 if seq_lens.ndim == 2 else stored_heads
    for row in itertools.product(*map(range, seq_lens.shape)):
        (seq, *own), length, heads, paged = row, int(seq_lens[row]), slice(None), slice(None)
        for head in own:
            group = query.shape[1] // seq_lens.shape[1]
            heads = slice(head * group, (head + 1) * group)
            paged = slice(head, head + 1) if stored_heads > 1 else paged
        first, end = starts[seq : seq + 2]
        slots = torch.arange(length, device=query.device)
        blocks = block_tables[row][slots // block_size].long()
        if query_positions is None or key_positions is None:
            asking = torch.arange(length - (end - first), length, device=query.device)
            stored = slots
        else:
            asking, stored = query_positions[first:end], key_positions[row][:length]
        present = (blocks >= 0) & (stored >= 0)
        slots, age = slots[present], asking[:, None] - stored[present]
        places = blocks[present], slots % block_size, paged
        seen = (age >= 0) & (age < (window or NO_WINDOW))
        queries = query[first:end, heads].float().unflatten(1, (kv_heads, -1))
        factor = None if k_scale is None else k_scale.flatten().expand(len(seq_lens))[seq]
        keys = read_ref(key_cache, places, factor)
        logits = torch.einsum("thgd,nhd->hgtn", queries, keys) * scale
        if soft_cap:
            logits = soft_cap * (logits / soft_cap).tanh()
        logits = pad(logits.masked_fill(~seen, -torch.inf), (0, 1), value=-torch.inf)
        if sinks is not None:
            logits[..., -1] = sinks.expand(len(seq_lens), -1)[seq, heads].unflatten(
                0, (kv_heads, -1, 1)
            )
        yield SequenceRef(seq, slice(first, end), heads, slots, places, seen, logits)
