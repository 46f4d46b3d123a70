"""Other libraries' kernels, with our ops' arguments, for the benchmarks.

To add one, write a function that takes the library's function and then the op's arguments, mark
it with `@peer("module:function")`, and name it under the op's `peers` in ops.yaml. Hand over
views, never copies: an adapter's work is timed with the peer. Raise `UnsupportedError` for input
that the library does not cover.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.runtime.spec import FP8_FORMATS

Run = Callable[..., Any]


@dataclass(frozen=True)
class GpuPeer:
    function: str  # "module:function", imported only when it is about to be timed
    adapter: Run | None = None  # none where it takes the op's own arguments


def peer(function: str) -> Callable[[Run], GpuPeer]:
    return lambda adapter: GpuPeer(function, adapter)


def require(condition: bool, wanted: str) -> None:
    if not condition:
        raise UnsupportedError(f"supports only {wanted}")


def _without_fp8(run: Run, *arguments: Any) -> None:
    """FlagGems 5.0 takes the format and the scales, and ignores them."""
    *_, kv_cache_dtype, _, _ = arguments
    require(kv_cache_dtype not in FP8_FORMATS, "caches of the keys' own dtype")
    run(*arguments)


gems_apply_repetition_penalties = GpuPeer(
    "flag_gems.fused.apply_repetition_penalties:apply_repetition_penalties"
)
gems_reshape_and_cache = GpuPeer(
    "flag_gems.fused.reshape_and_cache:reshape_and_cache", _without_fp8
)
gems_reshape_and_cache_flash = GpuPeer(
    "flag_gems.fused.reshape_and_cache_flash:reshape_and_cache_flash", _without_fp8
)


@peer("flag_gems.fused.rotary_embedding:apply_rotary_pos_emb")
def gems_rotary_embedding(
    run: Run,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    require(key is not None, "calls with keys")
    assert key is not None
    rotary_dim = cos_sin_cache.shape[1]
    q, k = (x.view(len(positions), -1, head_size) for x in (query, key))
    if rotary_dim < head_size:
        q, k = q[..., :rotary_dim], k[..., :rotary_dim]
    run(q, k, *cos_sin_cache.chunk(2, 1), positions, rotary_interleaved=not is_neox, inplace=True)


@peer("conch.ops.vllm.reshape_and_cache:reshape_and_cache")
def conch_reshape_and_cache_flash(
    run: Run,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    if fp8 := FP8_FORMATS.get(kv_cache_dtype):  # conch converts to the cache tensor's dtype
        key_cache, value_cache = key_cache.view(fp8), value_cache.view(fp8)
    run(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)


@peer("conch.ops.vllm.copy_blocks:copy_blocks")
def conch_copy_blocks(
    run: Run, key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> None:
    keys, values = ([x.view(len(x), -1) for x in caches] for caches in (key_caches, value_caches))
    run(keys, values, block_mapping)


@peer("conch.ops.embedding.rotary_embedding:rotary_embedding")
def conch_rotary_embedding(
    run: Run,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    require(is_neox and key is not None, "the NeoX pairing, with keys")
    run(positions, query, key, head_size, cos_sin_cache)


@peer("flag_gems.ops.rms_norm:rms_norm_out")
def gems_rms_norm(run: Run, result: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    run(result, input, weight.shape, weight, epsilon)


@peer("flag_gems.fused.fused_add_rms_norm:fused_add_rms_norm")
def gems_fused_add_rms_norm(
    run: Run, input: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> None:
    run(input, residual, weight.shape, weight, epsilon)


@peer("flag_gems.fused.silu_and_mul:silu_and_mul_out")
def gems_silu_and_mul(run: Run, out: Tensor, input: Tensor) -> None:
    run(*input.chunk(2, -1), out)


def _symmetric(run: Run, result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    require(azp is None, "symmetric quantisation")
    run(result, input, scale)


gems_concat_and_cache_mla = GpuPeer("flag_gems.fused.concat_and_cache_mla:concat_and_cache_mla")
gems_topk_softmax = GpuPeer("flag_gems.fused.topk_softmax:topk_softmax")
gems_moe_sum = GpuPeer("flag_gems.fused.moe_sum:moe_sum")
gems_moe_align_block_size = GpuPeer(
    "flag_gems.fused.moe_align_block_size:moe_align_block_size_triton"
)
conch_rms_norm = GpuPeer("conch.kernels.normalization.rms_norm:rms_norm_launcher")
conch_fused_add_rms_norm = GpuPeer(
    "conch.kernels.normalization.rms_norm:fused_add_rms_norm_launcher"
)
conch_silu_and_mul = GpuPeer("conch.kernels.activation.silu_and_mul:silu_and_mul_launcher")
conch_gelu_tanh_and_mul = GpuPeer(
    "conch.kernels.activation.gelu_tanh_and_mul:gelu_tanh_and_mul_launcher"
)
conch_static_scaled_fp8_quant = GpuPeer("conch.ops.quantization.fp8:static_scaled_fp8_quant")
conch_static_scaled_int8_quant = GpuPeer(
    "conch.ops.quantization.int8:static_scaled_int8_quant", _symmetric
)
