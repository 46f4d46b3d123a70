"""vLLM's own code, called with our ops' arguments."""

from types import SimpleNamespace

import torch
from torch import Tensor


def min_p(logits: Tensor, min_p: Tensor, requests: Tensor | None = None) -> None:
    try:
        from vllm.v1.sample.logits_processor.builtin import MinPLogitsProcessor
    except ImportError:  # 0.35 has only the Triton kernel
        from vllm.v1.worker.gpu.sample.min_p import apply_min_p

        rows = torch.arange(len(logits), device=logits.device) if requests is None else requests
        apply_min_p(logits, rows, min_p)
        return
    by_row = min_p if requests is None else min_p[requests] * (requests >= 0)
    state = SimpleNamespace(min_p_count=len(logits), min_p=by_row[:, None])
    MinPLogitsProcessor.apply(state, logits)
