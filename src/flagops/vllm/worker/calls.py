"""The calls that serving will make of each adapted op, so that nothing compiles in a request.

Each gets the op, and logits or, if it names its parameter so, the worker.
"""

from typing import Any

import torch
from torch import Tensor

from flagops.vllm import adapters
from flagops.vllm.adapters import Run
from flagops.vllm.installed import attention_layers


def penalties(run: Run, logits: Tensor) -> None:
    tokens, ones = logits.new_zeros(len(logits), 2, dtype=torch.int64), logits.new_ones(len(logits))
    # Before its first token a batch has an empty history, to which NumPy gives strides of zero.
    for output in (tokens, tokens.as_strided((len(logits), 0), (0, 0))):
        run(logits, tokens, output, ones, ones, ones)


def repetition_penalties(run: Run, logits: Tensor) -> None:
    # vLLM's masks come from comparisons, so they are dense.
    run(logits, logits > 0, logits > 0, logits.new_ones(len(logits)))


def top_k_top_p(run: Run, logits: Tensor) -> None:
    k, p = logits.new_ones(len(logits), dtype=torch.int32), logits.new_ones(len(logits))
    for filters in ((k, p), (k, None), (None, p)):
        run(logits, *filters)


def _request_ids(logits: Tensor) -> list[Tensor]:
    """Their dtype depends on the release and on speculative decoding."""
    return [logits.new_zeros(len(logits), dtype=dtype) for dtype in (torch.int32, torch.int64)]


def packed_penalties(run: Run, logits: Tensor) -> None:
    counts, ones = torch.zeros_like(logits, dtype=torch.int32), logits.new_ones(len(logits))
    zeros, bits = counts.new_zeros(len(logits)), counts[:, ::32].contiguous()
    for requests in _request_ids(logits):
        run(logits, requests, zeros, zeros, ones, ones, ones, bits, counts)


def min_p_processor(run: Run, logits: Tensor) -> None:
    run(logits, logits.new_zeros(len(logits)))


def min_p_by_request(run: Run, logits: Tensor) -> None:
    for requests in _request_ids(logits):
        run(logits, logits.new_zeros(len(logits)), requests)


def copy_scheduler_blocks(run: Run, worker: Any) -> None:
    runner = worker.model_runner
    if caches := [*runner.kv_caches, *getattr(runner, "replayssm_block_copy_tensors", ())]:
        adapters.copy_scheduler_blocks(run, caches, runner.kv_cache_config.num_blocks, [(0, 1)])


def gather(run: Run, worker: Any) -> None:
    """Only a prefill that continues a cached context gathers it, and no dummy run is one."""
    integers = torch.zeros(2, 2, dtype=torch.int32, device=worker.device)
    for layer in attention_layers(worker.vllm_config):
        if hasattr(layer.impl, "kv_lora_rank"):
            cache = layer.kv_cache
            to = cache.new_empty(2, cache.shape[-1], dtype=worker.vllm_config.model_config.dtype)
            scale, spans = to.new_ones((), dtype=torch.float32), integers[0]
            run(cache, to, integers, spans, 1, layer.impl.kv_cache_dtype, scale, spans)


def merge(run: Run, worker: Any) -> None:
    """Likewise for merging a context's attention, or that of a prefix which requests share."""
    dtype = worker.vllm_config.model_config.dtype
    kinds = [layer.impl for layer in attention_layers(worker.vllm_config)]
    for heads, size in {(x.num_heads, getattr(x, "v_head_dim", x.head_size)) for x in kinds}:
        out = torch.zeros(2, heads, size, dtype=dtype, device=worker.device)
        a, b = out.clone(), out.clone()
        lse, a_lse, b_lse = out.new_zeros(3, heads, 2, dtype=torch.float32)
        for out_lse in (lse, None):
            run(out, out_lse, a, a_lse, b, b_lse)
