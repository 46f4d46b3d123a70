"""From vLLM's signatures to our ops'. `run` is the op; the other parameters are vLLM's own.

A warm-up makes the calls that serving will make, so that nothing compiles during a request.
It is given logits or, if it names its parameter so, the worker.
An adapter returns `NotImplemented` for a call that belongs to another op.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.vllm.installed import attention_layers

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


def warm_penalties(run: Run, logits: Tensor) -> None:
    tokens, ones = logits.new_zeros(len(logits), 2, dtype=torch.int64), logits.new_ones(len(logits))
    # Before its first token a batch has an empty history, to which NumPy gives strides of zero.
    for output in (tokens, tokens.as_strided((len(logits), 0), (0, 0))):
        run(logits, tokens, output, ones, ones, ones)


def repetition_penalties(
    run: Run, logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    run(logits, prompt_mask, output_mask, repetition_penalties)


def warm_repetition_penalties(run: Run, logits: Tensor) -> None:
    # vLLM's masks come from comparisons, so they are dense.
    run(logits, logits > 0, logits > 0, logits.new_ones(len(logits)))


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


def warm_top_k_top_p(run: Run, logits: Tensor) -> None:
    k, p = logits.new_ones(len(logits), dtype=torch.int32), logits.new_ones(len(logits))
    for filters in ((k, p), (k, None), (None, p)):
        run(logits, *filters)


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


def _request_ids(logits: Tensor) -> list[Tensor]:
    """Their dtype depends on the release and on speculative decoding."""
    return [logits.new_zeros(len(logits), dtype=dtype) for dtype in (torch.int32, torch.int64)]


def warm_packed_penalties(run: Run, logits: Tensor) -> None:
    counts, ones = torch.zeros_like(logits, dtype=torch.int32), logits.new_ones(len(logits))
    zeros, bits = counts.new_zeros(len(logits)), counts[:, ::32].contiguous()
    for requests in _request_ids(logits):
        run(logits, requests, zeros, zeros, ones, ones, ones, bits, counts)


def min_p_processor(run: Run, self: Any, logits: Tensor) -> Tensor:
    if self.min_p_count:
        run(logits, self.min_p[:, 0])
    return logits


def warm_min_p_processor(run: Run, logits: Tensor) -> None:
    run(logits, logits.new_zeros(len(logits)))


def min_p_by_request(run: Run, logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    run(logits, min_p, expanded_idx_mapping)


def warm_min_p_by_request(run: Run, logits: Tensor) -> None:
    for requests in _request_ids(logits):
        run(logits, logits.new_zeros(len(logits)), requests)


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


def warm_copy_scheduler_blocks(run: Run, worker: Any) -> None:
    runner = worker.model_runner
    if caches := [*runner.kv_caches, *getattr(runner, "replayssm_block_copy_tensors", ())]:
        copy_scheduler_blocks(run, caches, runner.kv_cache_config.num_blocks, [(0, 1)])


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


def warm_gather(run: Run, worker: Any) -> None:
    """Only a prefill that continues a cached context gathers it, and no dummy run is one."""
    integers = torch.zeros(2, 2, dtype=torch.int32, device=worker.device)
    for layer in attention_layers(worker.vllm_config):
        if hasattr(layer.impl, "kv_lora_rank"):
            cache = layer.kv_cache
            to = cache.new_empty(2, cache.shape[-1], dtype=worker.vllm_config.model_config.dtype)
            scale, spans = to.new_ones((), dtype=torch.float32), integers[0]
            run(cache, to, integers, spans, 1, layer.impl.kv_cache_dtype, scale, spans)


def warm_merge(run: Run, worker: Any) -> None:
    """Likewise for merging a context's attention, or that of a prefix which requests share."""
    dtype, kinds = (
        worker.vllm_config.model_config.dtype,
        [x.impl for x in attention_layers(worker.vllm_config)],
    )
    for heads, size in {(x.num_heads, getattr(x, "v_head_dim", x.head_size)) for x in kinds}:
        out, a, b = (
            torch.zeros(2, heads, size, dtype=dtype, device=worker.device) for _ in range(3)
        )
        lse, a_lse, b_lse = out.new_zeros(3, heads, 2, dtype=torch.float32)
        for out_lse in (lse, None):
            run(out, out_lse, a, a_lse, b, b_lse)
