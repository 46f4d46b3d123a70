"""Layers' caches as one pool, in each of vLLM's layouts, with and without padding between them."""

from types import SimpleNamespace as Fields

import pytest
import torch

from flagops import ops
from flagops.vllm.eviction import pages

SIZES = {"L": 4, "B": 5, "H": 3, "N": 16, "C": 64}


def layers_of(layout, granule):
    """As vLLM lays them out; on a GPU, each of the outermost slices starts on a granule."""
    outer, *inner = (SIZES[axis] for axis in layout)
    size = torch.Size(inner).numel()
    memory = torch.randn(outer, size + -size % granule)
    caches = memory[:, :size].unflatten(1, inner).permute(*map(layout.index, SIZES))
    facts = {"attn_backend": Fields(get_name=lambda: "TRITON_ATTN"), "impl": Fields(scale=1.0)}
    facts |= {"num_heads": 3, "num_kv_heads": 3, "head_size": 32, "kv_cache_dtype": "auto"}
    return memory, [Fields(kv_cache=cache, **facts) for cache in caches]


@pytest.mark.parametrize(
    ("layout", "granule", "parts"),
    [
        *(("LBHNC", 1, 1), ("LBNHC", 1, 1), ("BLHNC", 1, 1), ("BLNHC", 1, 1)),
        *(("LBHNC", 2**14, 3), ("LBNHC", 2**15, 3), ("LHBNC", 1, 4), ("BHLNC", 1, 4)),
    ],
)
def test_each_layer_moves_its_own_token_and_nothing_else(layout, granule, parts):
    torch.manual_seed(0)
    expected, layers = layers_of(layout, granule)
    for number, layer in enumerate(layers):
        layer.kv_cache[4, :, number] = layer.kv_cache[number, :, 7]
    torch.manual_seed(0)
    memory, layers = layers_of(layout, granule)
    pool, numbers = pages.pool(layers, 16), torch.arange(4)
    sources = (pool.firsts[:, 0] + numbers * pool.step) * 16 + 7
    targets = (pool.firsts[:, 0] + 4 * pool.step) * 16 + numbers
    padding = torch.tensor([-1])
    for part in pool.writable(torch.cat([sources, padding]), torch.cat([targets, padding])):
        ops.copy_slots(*part)
    assert torch.equal(memory, expected) and len(pool.parts) == parts
