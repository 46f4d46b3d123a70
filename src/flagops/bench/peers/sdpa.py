"""torch's own attention, with `paged_attention`'s arguments."""

from typing import Any

from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

from flagops.bench.peers import once, require


def contiguous_sdpa(out: Tensor, query: Tensor, *arguments: Any) -> None:
    """On a contiguous copy of the cache."""
    k_cache, v_cache, tables, lengths, _, scale, positions, _, window, cap, *scales = arguments
    has_sinks = any(sinks is not None for sinks in scales[3:])
    require(positions is None and not (window or cap or has_sinks), "plain causal attention")

    def copy(cache: Tensor, factor: Tensor | None) -> Tensor:
        require(len(lengths.unique()) == 1, "sequences of one length")
        slots = cache[tables.long()].flatten(1, 2)[:, : int(lengths[0])].float()
        slots = slots if factor is None else slots * factor
        return slots.transpose(1, 2).to(query.dtype).contiguous()

    keys = once(k_cache, "SDPA", lambda: copy(k_cache, scales[0]))
    values = once(v_cache, "SDPA", lambda: copy(v_cache, scales[1]))
    seqs, kv_heads, length, size = keys.shape
    count = len(query) // seqs
    if count == 1:  # a group's heads pass for tokens, so that each key is read once
        grouped = query.view(seqs, kv_heads, -1, size)
        out.copy_(sdpa(grouped, keys, values, scale=scale).flatten(1, 2))
        return
    by_head = query.unflatten(0, (seqs, count)).transpose(1, 2)
    mask = causal_lower_right(count, length)
    result = sdpa(by_head, keys, values, mask, scale=scale, enable_gqa=True)
    out.unflatten(0, (seqs, count)).copy_(result.transpose(1, 2))
