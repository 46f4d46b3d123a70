"""A Llama-shaped decoder as calls of registry ops, which are made at once or recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagops import ops
from flagops.graphs import Pool
from flagops.graphs.repeated import repeater
from flagops.hf.fused.weights import Weights
from flagops.kv import KVCache, UBatch
from flagops.kv.pinned import Pinned
from flagops.runtime.spec import FP8

_Attend = Callable[[int, Sequence[Tensor], float], Tensor]  # layer, (query, key, value), scale


def angles(decoder: Any, positions: Tensor) -> Tensor:
    """Each token's cosines, then its sines."""
    cos, sin = decoder.rotary_emb(positions.new_empty(0, dtype=torch.float32), positions)
    pairs = cos.shape[-1] // 2  # each comes twice
    return torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], 1)


def run(
    weights: Weights,
    residual: Tensor,
    angles: Tensor,
    attend: _Attend,
    keep: bool = False,
) -> Tensor:
    """From the embeddings, which it overwrites, to the last norm's result.

    With `keep`, every layer's query survives.
    """
    first, tokens, size = weights.layers[0], len(residual), weights.head_size
    room = partial(residual.new_empty, tokens)
    x, gate_up = torch.empty_like(residual), room(first.gate_up.outputs)
    gated, rows = room(first.gate_up.outputs // 2), torch.arange(tokens, device=residual.device)
    kv_heads = (first.qkv.outputs // size - weights.heads) // 2
    ops.rms_norm(x, residual, *first.first_norm)
    following = [layer.first_norm for layer in weights.layers[1:]] + [weights.norm]
    for index, (layer, next_norm) in enumerate(zip(weights.layers, following, strict=True)):
        if keep or not index:
            qkv = room(first.qkv.outputs)
            heads = qkv.view(tokens, -1, size).split([weights.heads, kv_heads, kv_heads], 1)
        layer.qkv(qkv, x)
        for own, norm in zip(heads, layer.head_norms, strict=False):
            ops.rms_norm(own, own, *norm)
        if layer.rotates:
            ops.rotary_embedding(rows, *heads[:2], size, angles, True)
        layer.output(x, attend(index, heads, layer.scale).view(tokens, -1))
        ops.fused_add_rms_norm(x, residual, *layer.second_norm)
        layer.gate_up(gate_up, x)
        ops.silu_and_mul(gated, gate_up)
        layer.down(x, gated)
        ops.fused_add_rms_norm(x, residual, *next_norm)
    return x


def can_record(weights: Weights, cache: KVCache) -> bool:
    """No op converts a query to another float dtype."""
    return cache.dtype in (weights.dtype, *FP8)


def direct(
    weights: Weights, cache: KVCache, ubatch: UBatch, embedded: Tensor, angles: Tensor
) -> Tensor:
    dtype = weights.dtype if can_record(weights, cache) else cache.dtype

    def attend(layer: int, heads: Sequence[Tensor], scale: float) -> Tensor:
        query, key, value = (x.to(dtype) for x in heads)
        return ubatch.attend(layer, query, key, value, scale).to(weights.dtype)

    return run(weights, embedded.to(weights.dtype, copy=True), angles, attend)


class Recorded:
    """It serves the micro-batches of one form."""

    @torch.inference_mode(False)  # it outlives the mode that it was made in
    def __init__(
        self, weights: Weights, pinned: Pinned, pool: Pool, embedded: Tensor, angles: Tensor
    ) -> None:
        self._weights, self._pinned, self._repeat = weights, pinned, repeater(weights.device, pool)
        self._embedded = embedded.new_empty(embedded.shape, dtype=weights.dtype)
        self._angles = angles.new_empty(angles.shape)

    def __call__(self, cache: KVCache, ubatch: UBatch, embedded: Tensor, angles: Tensor) -> Tensor:
        self._embedded.copy_(embedded)
        self._angles.copy_(angles)
        self._pinned.fill(cache, ubatch)
        given = self._weights, self._embedded, self._angles, partial(self._pinned.attend, cache)
        result = self._repeat(lambda: run(*given, keep=True))
        self._pinned.finish(ubatch)
        return result.clone()
