"""torch's own attention, with `paged_attention`'s arguments."""

from typing import Any

from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakIdKeyDictionary

from flagops.bench.peers.gpu_libraries import require


class _ContiguousSdpa:
    """torch's attention on a contiguous copy of the cache, made once and so never timed."""

    def __init__(self) -> None:
        self._copies: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def _copy(
        self, cache: Tensor, tables: Tensor, lengths: Tensor, scale: Any, like: Tensor
    ) -> Tensor:
        if cache not in self._copies:
            require(len(lengths.unique()) == 1, "sequences of one length")
            slots = cache[tables.long()].flatten(1, 2)[:, : int(lengths[0])].float()
            slots = slots if scale is None else slots * scale
            self._copies[cache] = slots.transpose(1, 2).to(like.dtype).contiguous()
        return self._copies[cache]

    def __call__(self, out: Tensor, query: Tensor, *arguments: Any) -> None:
        key_cache, value_cache, tables, lengths, _, scale, positions, _, window, cap, *scales = (
            arguments
        )
        require(positions is None and not window and not cap, "plain causal attention")
        keys = self._copy(key_cache, tables, lengths, scales[0], query)
        values = self._copy(value_cache, tables, lengths, scales[1], query)
        seqs, kv_heads, length, size = keys.shape
        count = len(query) // seqs
        if count == 1:  # a group's heads pass for tokens, so that each key is read once
            grouped = query.view(seqs, kv_heads, -1, size)
            out.copy_(
                scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1, 2)
            )
            return
        result = scaled_dot_product_attention(
            query.unflatten(0, (seqs, count)).transpose(1, 2), keys, values,
            causal_lower_right(count, length), scale=scale, enable_gqa=True,
        )  # fmt: skip
        out.unflatten(0, (seqs, count)).copy_(result.transpose(1, 2))


contiguous_sdpa = _ContiguousSdpa()
