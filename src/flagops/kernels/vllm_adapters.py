"""From vLLM's signatures to our ops'. `run` is the op; the other parameters are vLLM's own.

A warm-up makes the calls that serving will make, so that nothing compiles during a request.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from flagops._errors import UnsupportedError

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
    if k is not None or p is not None:
        run(logits, k, p)
    return logits


def warm_top_k_top_p(run: Run, logits: Tensor) -> None:
    k, p = logits.new_ones(len(logits), dtype=torch.int32), logits.new_ones(len(logits))
    for filters in ((k, p), (k, None), (None, p)):
        run(logits, *filters)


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


def copy_latent_blocks(run: Run, kv_caches: list[Tensor], block_mapping: Tensor) -> None:
    run(kv_caches, [], block_mapping)


def group_quant_by_strides(run: Run, *arguments: object) -> None:
    """The last two arguments only repeat what the scales' strides say."""
    run(*arguments[:-2])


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
