"""Queries against paged keys, in plain PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from flagops.kernels.pages.planning import NO_WINDOW
from flagops.runtime.spec import FP8

Places = tuple[torch.Tensor, torch.Tensor]  # blocks, and offsets in them


def read_ref(cache: torch.Tensor, places: Places, scale: torch.Tensor | None) -> torch.Tensor:
    values = cache[places].float()
    return values * scale if scale is not None and cache.dtype in FP8 else values


class SequenceRef(NamedTuple):
    """One sequence with its holes left out."""

    seq: int
    tokens: slice
    slots: torch.Tensor  # [keys], within its block table
    places: Places
    seen: torch.Tensor  # [tokens, keys]
    logits: (
        torch.Tensor
    )  # [kv_heads, group, tokens, keys + 1], -inf where not seen; then the sink's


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
    _, block_size, kv_heads, _ = key_cache.shape
    starts = query_starts.tolist()
    for seq, length in enumerate(seq_lens.tolist()):
        first, end = starts[seq : seq + 2]
        slots = torch.arange(length, device=query.device)
        blocks = block_tables[seq, slots // block_size].long()
        if query_positions is None or key_positions is None:
            asking = torch.arange(length - (end - first), length, device=query.device)
            stored = slots
        else:
            asking, stored = query_positions[first:end], key_positions[seq, :length]
        present = (blocks >= 0) & (stored >= 0)
        slots, age = slots[present], asking[:, None] - stored[present]
        places = blocks[present], slots % block_size
        seen = (age >= 0) & (age < (window or NO_WINDOW))
        queries = query[first:end].float().unflatten(1, (kv_heads, -1))
        keys = read_ref(key_cache, places, k_scale)
        logits = torch.einsum("thgd,nhd->hgtn", queries, keys) * scale
        if soft_cap:
            logits = soft_cap * (logits / soft_cap).tanh()
        logits = pad(logits.masked_fill(~seen, -torch.inf), (0, 1), value=-torch.inf)
        if sinks is not None:
            logits[..., -1] = sinks.unflatten(0, (kv_heads, -1, 1))
        yield SequenceRef(seq, slice(first, end), slots, places, seen, logits)
