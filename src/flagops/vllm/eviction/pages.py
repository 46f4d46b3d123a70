"""vLLM's attention layers and their caches, as one pool that the ops can address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.kernels.pages import LARGEST_HEAD, LARGEST_HEAD_ANYWHERE
from flagops.kernels.pages.codes import row_size
from flagops.runtime.overlap import has_repeats
from flagops.runtime.spec import FP8, FP8_FORMATS, TensorSpec
from flagops.vllm import installed
from flagops.vllm.cpu.attention import scales_of
from flagops.vllm.eviction.compaction import Pool
from flagops.vllm.eviction.rules import refuse

# Their caches are [blocks, kv_heads, block_size, 2 * head_size], with the keys before the values.
_SIDE_BY_SIDE = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")


def _is_ours(layer: Any) -> bool:
    return getattr(layer.impl, "serves", False)


def _sinks(layer: Any) -> Any:
    return getattr(layer.impl, "sinks", None)


def _is_transposed(layer: Any) -> bool:
    """vLLM's C++ stores a page's keys transposed, and then its values."""
    return layer.attn_backend.get_name() == "CPU_ATTN" and not _is_ours(layer)


def _shape(layer: Any) -> tuple[Any, ...]:
    cap = getattr(layer.impl, "logits_soft_cap", None) or 0.0
    heads = layer.num_heads, layer.num_kv_heads, layer.head_size
    return float(layer.impl.scale), float(cap), heads, _sinks(layer) is None


def drop_idle_windows(layers: Sequence[Any], context: int) -> None:
    """A window that spans all that attention ever sees hides nothing, and needs a full cache."""
    for layer in layers:
        if (layer.sliding_window or 0) >= context:
            layer.sliding_window = None


def evictable(every: Sequence[Any]) -> list[Any]:
    """Layers with a window are left alone."""
    layers = [layer for layer in every if layer.sliding_window is None]
    refuse({"models without attention layers": not every})
    refuse({"models whose every layer has a sliding window": not layers})
    largest = LARGEST_HEAD if installed.runs_on_cpu() else LARGEST_HEAD_ANYWHERE
    for layer in layers:
        backend, stored = layer.attn_backend.get_name(), layer.kv_cache_dtype
        is_read = _is_ours(layer) or (stored in FP8_FORMATS and backend in _SIDE_BY_SIDE)
        refuse({
            "layers that share a KV cache": layer.kv_sharing_target_layer_name,
            "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
            "encoder layers": layer.attn_type != "decoder",
            f"a KV cache in {stored} with the back end {backend}":
                layer.kv_cache_torch_dtype.itemsize == 1 and not is_read,
            "KV scales for each head": any(x.numel() > 1 for x in scales_of(layer)),
            "keys and values of different sizes": layer.head_size_v != layer.head_size,
            f"heads over {largest}": layer.head_size > largest,
            f"the back end {backend}, whose cache layout is unknown": backend
            not in (*_SIDE_BY_SIDE, "CPU_ATTN"),
        })  # fmt: skip
    return layers


def _halves(layer: Any, block: int) -> tuple[Tensor, ...]:
    cache = layer.kv_cache
    if layer.kv_cache_dtype in FP8_FORMATS:
        cache = cache.view(FP8_FORMATS[layer.kv_cache_dtype])
    size = row_size(layer.head_size, cache.dtype)
    is_known = cache.shape[1:] == (layer.num_kv_heads, block, 2 * size)
    refuse({f"a cache of shape {tuple(cache.shape)} for blocks of {block}": not is_known})
    if not _is_transposed(layer):
        return cache.transpose(1, 2).split(size, -1)
    cure = "use float32, or include paged_attention and reshape_and_cache_flash"
    is_readable = layer.isa in ("vec", "vec16")
    refuse({f"the cache layout of {layer.isa} attention; {cure}": not is_readable})
    keys, values = cache.view(*cache.shape[:2], 2, -1).unbind(2)
    keys, values = keys.unflatten(2, (size, block)), values.unflatten(2, (block, size))
    return keys.permute(0, 3, 1, 2), values.transpose(1, 2)


def _parts(cache: Tensor, unit: int, layers: Sequence[range]) -> list[range]:
    """The layers' pages as few runs, of which none overlaps itself.

    On a GPU vLLM starts each layer on 2 MiB, which need not be a whole number of pages.
    """

    def overlaps(run: range) -> bool:
        layout = (len(run), *cache.shape[1:]), (run.step * unit, *cache.stride()[1:])
        return has_repeats(TensorSpec("pages", 0, cache.dtype, *layout, cache.device))

    for spacing in (1, layers[0].step):
        runs: dict[int, range] = {}
        for pages in sorted(layers, key=lambda pages: pages.start):
            first = runs.get(pages.start % spacing, pages).start
            runs[first % spacing] = range(first, pages.stop, spacing)
        if not any(map(overlaps, runs.values())):
            return list(runs.values())
    return list(layers)


def pool(layers: Sequence[Any], block: int) -> Pool:
    refuse({"layers that differ within one attention group": len(set(map(_shape, layers))) > 1})
    pairs = [_halves(layer, block) for layer in layers]
    places = {(keys.untyped_storage().data_ptr(), keys.stride()) for keys, _ in pairs}
    refuse({"caches that lie in several allocations": len(places) > 1})
    lowest = min(pairs, key=lambda pair: pair[0].storage_offset())
    offsets = [keys.storage_offset() - lowest[0].storage_offset() for keys, _ in pairs]
    unit = math.gcd(lowest[0].stride(0), *offsets)
    step = lowest[0].stride(0) // unit
    span = (len(lowest[0]) - 1) * step + 1  # of one layer's pages
    count = max(offsets) // unit + span
    keys, values = (x.as_strided((count, *x.shape[1:]), (unit, *x.stride()[1:])) for x in lowest)
    firsts = torch.tensor(offsets, device=keys.device)[:, None] // unit
    own = [range(x // unit, x // unit + span, step) for x in offsets]
    parts = _parts(layers[0].kv_cache, unit, own)

    def by_layer() -> dict[str, Tensor]:
        found = {}
        if keys.dtype in FP8:
            k_scale, v_scale = (
                torch.stack(x).flatten() for x in zip(*map(scales_of, layers), strict=True)
            )
            found = {"k_scale": k_scale, "v_scale": v_scale}
        if _sinks(layers[0]) is not None:
            found["sinks"] = torch.stack(list(map(_sinks, layers))).detach()
        return found

    scale, soft_cap, *_ = _shape(layers[0])
    return Pool(keys, values, firsts, step, parts, scale, soft_cap, by_layer)
