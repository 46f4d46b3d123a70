"""Other libraries' kernels, with our ops' arguments, for the benchmarks.

To add one, write a function that takes the library's function and then the op's arguments, mark
it with `@peer("module:function")`, and name it under the op's `peers` in ops.yaml. Hand over
views, never copies: an adapter's work is timed with the peer. Raise `UnsupportedError` for input
that the library does not cover.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flagops.bench.peers import GpuPeer, Run, require
from flagops.runtime.spec import FP8_FORMATS


def peer(function: str) -> Callable[[Run], GpuPeer]:
    return lambda adapter: GpuPeer(function, adapter)


def _gems(name: str, adapter: Run | None = None, suffix: str = "") -> GpuPeer:
    return GpuPeer(f"flag_gems.fused.{name}:{name}{suffix}", adapter)


def _conch(module: str, name: str) -> GpuPeer:
    return GpuPeer(f"conch.kernels.{module}:{name}_launcher")


def _without_fp8(run: Run, *arguments: Any) -> None:
    """FlagGems 5.0 takes the format and the scales, and ignores them."""
    *_, kv_cache_dtype, _, _ = arguments
    require(kv_cache_dtype not in FP8_FORMATS, "caches of the keys' own dtype")
    run(*arguments)


@peer("flag_gems.fused.rotary_embedding:apply_rotary_pos_emb")
def gems_rotary_embedding(run: Run, *arguments: Any) -> None:
    positions, query, key, head_size, cos_sin_cache, is_neox = arguments
    require(key is not None, "calls with keys")
    rotary_dim = cos_sin_cache.shape[1]
    q, k = (x.view(len(positions), -1, head_size) for x in (query, key))
    if rotary_dim < head_size:
        q, k = q[..., :rotary_dim], k[..., :rotary_dim]
    run(q, k, *cos_sin_cache.chunk(2, 1), positions, rotary_interleaved=not is_neox, inplace=True)


@peer("conch.ops.vllm.reshape_and_cache:reshape_and_cache")
def conch_reshape_and_cache_flash(run: Run, *arguments: Any) -> None:
    key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale = arguments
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
def conch_rotary_embedding(run: Run, *arguments: Any) -> None:
    positions, query, key, head_size, cos_sin_cache, is_neox = arguments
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


gems_apply_repetition_penalties = _gems("apply_repetition_penalties")
gems_reshape_and_cache = _gems("reshape_and_cache", _without_fp8)
gems_reshape_and_cache_flash = _gems("reshape_and_cache_flash", _without_fp8)
gems_concat_and_cache_mla = _gems("concat_and_cache_mla")
gems_topk_softmax = _gems("topk_softmax")
gems_moe_sum = _gems("moe_sum")
gems_moe_align_block_size = _gems("moe_align_block_size", suffix="_triton")
conch_rms_norm = _conch("normalization.rms_norm", "rms_norm")
conch_fused_add_rms_norm = _conch("normalization.rms_norm", "fused_add_rms_norm")
conch_silu_and_mul = _conch("activation.silu_and_mul", "silu_and_mul")
conch_gelu_tanh_and_mul = _conch("activation.gelu_tanh_and_mul", "gelu_tanh_and_mul")
conch_static_scaled_fp8_quant = GpuPeer("conch.ops.quantization.fp8:static_scaled_fp8_quant")
conch_static_scaled_int8_quant = GpuPeer(
    "conch.ops.quantization.int8:static_scaled_int8_quant", _symmetric
)
