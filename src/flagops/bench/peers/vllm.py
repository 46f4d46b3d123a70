"""vLLM's own code, called with our ops' arguments."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flagops.bench.peers import once
from flagops.errors import UnsupportedError
from flagops.runtime.schema import schema_of


@functools.cache
def _rows(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


def native(namespace: str, name: str) -> tuple[Any, int]:
    """One of vLLM's ops, and how many arguments it has in this build."""
    if not (packet := getattr(getattr(torch.ops, namespace), name, None)):
        raise UnsupportedError("this build lacks the op")
    return packet, len(schema_of(packet).arguments)


def _function(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        raise UnsupportedError("this build lacks the op") from None


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    run, count = native("_C_cache_ops", "swap_blocks")
    run(src, dst, *[src[0].nbytes] * (count - 3), once(block_mapping, "CPU", block_mapping.cpu))


def per_token_group_fp8_quant(*arguments: Any) -> None:
    run, count = native("_C", "per_token_group_fp8_quant")
    run(*arguments, *[False] * (count - len(arguments)))


def gather_and_maybe_dequant_cache(*arguments: Any) -> None:
    run, count = native("_C_cache_ops", "gather_and_maybe_dequant_cache")
    if count == len(arguments):
        return run(*arguments)
    cache, dst, table, starts, _, *rest = arguments
    owners = once(starts, "by token", lambda: torch.repeat_interleave(starts.diff()).int())
    run(cache, dst, table, starts, owners, len(dst), *rest)


def packed_penalties(logits: Tensor, *rest: Tensor) -> None:
    if not logits.is_cuda:
        raise UnsupportedError("needs a GPU")
    from vllm.v1.worker.gpu.sample.penalties import apply_penalties

    apply_penalties(logits, *rest)


def min_p(logits: Tensor, min_p: Tensor, requests: Tensor | None = None) -> None:
    try:
        from vllm.v1.sample.logits_processor.builtin import MinPLogitsProcessor
    except ImportError:  # 0.35 has only the Triton kernel
        from vllm.v1.worker.gpu.sample.min_p import apply_min_p

        rows = _rows(len(logits), logits.device) if requests is None else requests
        apply_min_p(logits, rows, min_p)
        return
    by_row = min_p if requests is None else min_p[requests] * (requests >= 0)
    state = SimpleNamespace(min_p_count=len(logits), min_p=by_row[:, None])
    MinPLogitsProcessor.apply(state, logits)


def grouped_topk(weights: Tensor, ids: Tensor, logits: Tensor, *rest: Any) -> None:
    """Its time includes two small copies, since vLLM returns its results."""
    *settings, is_padding = rest
    router = "vllm.model_executor.layers.fused_moe.router"
    name = "cpu_router:_grouped_topk" if logits.is_cpu else "grouped_topk_router:grouped_topk"
    if is_padding is not None:
        raise UnsupportedError("not every release takes a mask of padding")
    found = _function(f"{router}.{name}")(
        *[logits] * (1 if logits.is_cpu else 2), ids.shape[1], *settings
    )
    weights.copy_(found[0])
    ids.copy_(found[1])


def mrope(positions: Tensor, *rest: Any) -> None:
    if not positions.is_cuda:
        raise UnsupportedError("needs a GPU")
    _function("vllm.model_executor.layers.rotary_embedding.mrope:_mrope_apply")(positions, *rest)
