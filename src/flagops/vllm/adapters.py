"""From vLLM's signatures to our ops'. `run` is the op; the other parameters are vLLM's own.

An adapter returns `NotImplemented` for a call that belongs to another op.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.errors import UnsupportedError

Run = Callable[..., None]


def penalties(
    run: Run,
    logits: Tensor,
    prompt_tokens_tensor: Tensor,
    output_tokens_tensor: Tensor,
    presence_penalties: Tensor,
    frequency_penalties: Tensor,
    repetition_penalties: Tensor,
) -> Tensor:
    histories = prompt_tokens_tensor, output_tokens_tensor
    run(logits, *histories, presence_penalties, frequency_penalties, repetition_penalties)
    return logits


def repetition_penalties(
    run: Run, logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    run(logits, prompt_mask, output_mask, repetition_penalties)


def top_k_top_p(
    run: Run, logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    if k is not None and logits.numel() and _sampler_keeps_ties(logits):
        k = _with_ties(logits, k)
    if k is not None or p is not None:
        run(logits, k, p)
    return logits


def _sampler_keeps_ties(logits: Tensor) -> bool:
    """vLLM's kernels keep exactly k tokens, as ours does. Its PyTorch form keeps all that tie."""
    own = vars(sys.modules["vllm.v1.sample.ops.topk_topp_sampler"])
    has_kernel = getattr(own.get("topk_topp_triton"), "is_supported", lambda vocab: True)
    if own.get("HAS_TRITON", True) and has_kernel(logits.shape[-1]):
        return False
    in_pytorch = own["apply_top_k_top_p_pytorch"]
    return not logits.is_cpu or own.get("apply_top_k_top_p_cpu", in_pytorch) is in_pytorch


def _with_ties(logits: Tensor, k: Tensor) -> Tensor:
    is_on = (k > 0) & (k < logits.shape[1])
    ranks = torch.where(is_on, k, 1).long()[:, None]
    least = logits.topk(int(ranks.max())).values.gather(1, ranks - 1)
    return torch.where(is_on, (logits >= least).sum(1, dtype=k.dtype), k)


def packed_penalties(
    run: Run,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    rows = expanded_idx_mapping, token_ids, expanded_local_pos
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    run(logits, *rows, *penalties, prompt_bin_mask, output_bin_counts)


def min_p_processor(run: Run, self: Any, logits: Tensor) -> Tensor:
    if self.min_p_count:
        run(logits, self.min_p[:, 0])
    return logits


def min_p_by_request(run: Run, logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    run(logits, min_p, expanded_idx_mapping)


def _fp8_mode(mode: str) -> Callable[..., Any]:
    """An adapter for one of the three ops behind `scaled_fp8_quant`."""

    def adapter(
        run: Run,
        input: Tensor,
        scale: Tensor | None = None,
        num_token_padding: int | None = None,
        scale_ub: Tensor | None = None,
        use_per_token_if_dynamic: bool = False,
        output: Tensor | None = None,
        group_shape: tuple[int, int] | None = None,
    ) -> Any:
        dynamic = "per_token" if use_per_token_if_dynamic else "dynamic"
        if mode != (dynamic if scale is None else "static"):
            return NotImplemented
        tokens, width = input.shape
        rows = max(tokens, num_token_padding or 0)
        if output is None:
            from vllm.platforms import current_platform

            output = input.new_empty(rows, width, dtype=current_platform.fp8_dtype())
        if mode == "per_token":
            scale = input.new_empty(rows, 1, dtype=torch.float32)
            run(output[:tokens], input, scale[:tokens], scale_ub)
        else:
            # With a single scale, which the op insists on, `group_shape` says nothing more.
            scale = input.new_empty(1, dtype=torch.float32) if scale is None else scale
            run(output[:tokens], input, scale)
        return output, scale

    return adapter


static_fp8, dynamic_fp8, per_token_fp8 = map(_fp8_mode, ("static", "dynamic", "per_token"))


def _scheduler_blocks(cache: Tensor, num_blocks: int) -> Tensor:
    """`[num_blocks, ...]`. A storage that is all blocks is taken whole: layers may share it."""
    blocks, storage = cache.unflatten(0, (num_blocks, -1)), cache.untyped_storage()
    if storage.nbytes() != len(cache) * cache.stride(0) * cache.itemsize:
        return blocks
    return cache.new_empty(0, dtype=torch.uint8).set_(storage).view(num_blocks, -1)


def copy_scheduler_blocks(
    run: Run,
    kv_caches: list[Tensor],
    num_blocks: int,
    kv_cache_block_copies: Sequence[tuple[int, int]],
) -> None:
    if kv_cache_block_copies:
        views = (_scheduler_blocks(cache, num_blocks) for cache in kv_caches)
        distinct = {(v.data_ptr(), v.shape, v.stride(), v.itemsize): v for v in views}
        pairs = torch.tensor(kv_cache_block_copies, device="cpu", pin_memory=kv_caches[0].is_cuda)
        run(list(distinct.values()), [], pairs.to(kv_caches[0].device, non_blocking=True))


def swap_sized_blocks(
    run: Run, src: Tensor, dst: Tensor, block_size_in_bytes: int, block_mapping: Tensor
) -> None:
    for cache in (src, dst):
        if not cache.is_contiguous() or cache.stride(0) * cache.itemsize != block_size_in_bytes:
            raise UnsupportedError(
                f"swap_blocks: block_size_in_bytes: expected the size of a contiguous block of "
                f"shape {tuple(cache.shape[1:])}, got {block_size_in_bytes}"
            )
    run(src, dst, block_mapping)


def group_quant_by_strides(run: Run, *arguments: object) -> None:
    """The last two arguments only repeat what the scales' strides say."""
    run(*arguments[:-2])


def unbiased_routing(run: Run, *arguments: object) -> None:
    """vLLM's sixth argument is a bias on the choice of experts."""
    if len(arguments) > 5 and arguments[5] is not None:
        raise UnsupportedError("topk_softmax: bias: expected None, got a tensor")
    run(*arguments[:5], *arguments[6:])


def uncapped_silu_quant(run: Run, *arguments: object) -> None:
    """vLLM's CUDA caps the scale with its fifth argument, and its PyTorch form the magnitude."""
    if len(arguments) > 4 and arguments[4] is not None:
        raise UnsupportedError(
            "silu_and_mul_per_block_quant: scale_ub: expected None, got a tensor"
        )
    run(*arguments)


def grouped_topk(
    run: Run,
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    weights = gating_output.new_empty(gating_output.shape[0], topk, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    settings = renormalize, num_expert_group, topk_group, scoring_func, routed_scaling_factor
    run(weights, ids, gating_output, *settings, e_score_correction_bias, is_padding)
    return weights, ids


def cpu_grouped_topk(
    run: Run,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    settings = renormalize, num_expert_group, topk_group, scoring_func, routed_scaling_factor
    return grouped_topk(run, gating_output, gating_output, topk, *settings, e_score_correction_bias)


def gemma_router(
    run: Run,
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    input_ids: Tensor | None = None,
) -> Any:
    """Gemma 4's: a softmax, and then a scale for each expert."""
    custom = self.custom_routing_function
    if getattr(custom, "__qualname__", "") != "Gemma4Router.routing_function":
        return NotImplemented
    weights, ids = grouped_topk(run, hidden_states, router_logits, self.top_k, True, 1, 1)
    # By rows, which a recorded step copies without torch.
    scales = custom.__self__.per_expert_scale.detach()[:, None]
    weights *= scales.index_select(0, ids.view(-1)).view(ids.shape)
    return weights, ids.to(indices_type or ids.dtype)


def cpu_router(
    run: Run,
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    input_ids: Tensor | None = None,
) -> Any:
    """The one of vLLM's CPU build, if it is a plain softmax or Gemma 4's."""
    if self.use_grouped_topk:
        return NotImplemented
    if self.custom_routing_function:
        return gemma_router(run, self, hidden_states, router_logits, indices_type)
    if self.scoring_func != "softmax":
        return NotImplemented
    settings = self.top_k, self.renormalize, 1, 1
    weights, ids = grouped_topk(run, hidden_states, router_logits, *settings)
    return weights, ids.to(indices_type or ids.dtype)


def biased_softmax_routing(
    run: Run,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    settings = renormalize, 1, 1, "softmax", 1.0, e_score_correction_bias
    run(topk_weights, topk_indices, gating_output, *settings)
    return topk_weights, topk_indices


def gather_mapped_tokens(
    run: Run,
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    *rest: object,
) -> None:
    """The kernel finds each token's sequence by itself."""
    run(src_cache, dst[:num_tokens], block_table, cu_seq_lens, len(cu_seq_lens) - 1, *rest)


def output_gate(run: Run, x: Tensor, gate: Tensor, scale: Any = None, key: Any = None) -> Any:
    if key is not None or (x.shape, x.dtype) != (gate.shape, gate.dtype):
        return NotImplemented
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    run(out, x, gate)
    return out, None
