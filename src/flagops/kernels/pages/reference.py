"""Queries against paged keys, in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from flagops.kernels.pages.planning import NO_WINDOW
from flagops.runtime.spec import FP8


def read_ref(
    cache: torch.Tensor, blocks: torch.Tensor, offsets: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    values = cache[blocks, offsets].float()
    return values * scale if scale is not None and cache.dtype in FP8 else values


@dataclass
class SequenceRef:
    """One sequence with its holes left out."""

    index: int
    tokens: slice
    slots: torch.Tensor  # [keys], within its block table
    blocks: torch.Tensor
    offsets: torch.Tensor
    seen: torch.Tensor  # [tokens, keys]
    logits: torch.Tensor  # [kv_heads, group, tokens, keys], -inf where not seen

    def read(self, cache: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        return read_ref(cache, self.blocks, self.offsets, scale)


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
        slots, blocks, age = slots[present], blocks[present], asking[:, None] - stored[present]
        seen = (age >= 0) & (age < (window or NO_WINDOW))
        keys = read_ref(key_cache, blocks, slots % block_size, k_scale)
        queries = query[first:end].float().unflatten(1, (kv_heads, -1))
        logits = torch.einsum("thgd,nhd->hgtn", queries, keys) * scale
        if soft_cap:
            logits = soft_cap * (logits / soft_cap).tanh()
        logits = logits.masked_fill(~seen, -torch.inf)
        yield SequenceRef(seq, slice(first, end), slots, blocks, slots % block_size, seen, logits)
