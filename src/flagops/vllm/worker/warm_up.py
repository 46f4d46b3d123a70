"""Compiles a worker's kernels before its first request: lists the calls, then builds them all."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from flagops import registry
from flagops.patch import verification
from flagops.patch.calls import by_reference
from flagops.patch.host import OpStatus
from flagops.registry import Op
from flagops.runtime import runner
from flagops.vllm import installed, logger

Calls = list[tuple[Op, tuple[Any, ...]]]

_VOCABULARY_PADDING = 64  # vLLM pads its output layer to this, and slices the logits


@contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the kernels can still compile on first use
        logger.warning("flagops: warm-up failed for %s, so a request may compile: %r", what, error)


def _logits(worker: Any) -> list[torch.Tensor]:
    """A GPU's kernel depends on how rows are aligned: dense or padded, and from any row on."""
    vocab = worker.vllm_config.model_config.get_vocab_size()
    widths = {vocab, vocab + -vocab % _VOCABULARY_PADDING}
    batches = [torch.zeros(3, width, device=worker.device)[:, :vocab] for width in widths]
    return [rows for batch in batches for rows in (batch[:2], batch[1:])]


def _list_own_calls(calls: Calls, worker: Any, op: Op, patched: Sequence[str]) -> None:
    for target in op.targets:
        if target.warm_up and target.name in patched:
            warm_up = target.warm_up.value
            takes_worker = "worker" in inspect.signature(warm_up).parameters
            for subject in [worker] if takes_worker else _logits(worker):
                warm_up(lambda *arguments: calls.append((op, arguments)), subject)


def _list_model_calls(calls: Calls, worker: Any, ops: Sequence[Op]) -> None:
    on_cpu = torch.device(worker.device).type == "cpu"
    # Everywhere else vLLM is about to compile the model, and runs it at these sizes by itself.
    if not (installed.is_eager(worker.vllm_config) or (on_cpu and worker.model_runner.kv_caches)):
        return

    def stand_in(op: Op, *arguments: Any) -> None:
        """The reference gives the result, since the model may use it as an index."""
        op.runner.launches(arguments)  # declines what the op would
        calls.append((op, arguments))
        if op.family == "matmul":  # never an index, and its reference widens the whole weight
            arguments[0].zero_()
        else:
            by_reference(op, *arguments)

    with verification.paused(), ExitStack() as undo:
        for op in ops:
            if op.runner.plans:
                undo.callback(setattr, op.runner, "call", op.runner.call)
                op.runner.call = partial(stand_in, op)
        # One token's heads lie as one matrix, which can take another kernel than several tokens'.
        for tokens in (2, 1):
            settings = {} if on_cpu else {"skip_eplb": True}
            worker.model_runner._dummy_run(tokens, **settings)  # noqa: SLF001 (it has no other)


@torch.inference_mode()
def compile_kernels(worker: Any, status: Mapping[str, OpStatus]) -> None:
    calls: Calls = []
    ops = [op for name, op in registry.OPS.items() if status[name].patched]
    for op in ops:
        with _optional(op.name):
            _list_own_calls(calls, worker, op, status[op.name].patched)
    with _optional("the model"):
        _list_model_calls(calls, worker, ops)
    with _optional("a kernel"), runner.preparing():
        for op, arguments in calls:
            with _optional(op.name):
                op.runner.call(*arguments)
