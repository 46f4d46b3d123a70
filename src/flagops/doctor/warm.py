"""Fills the kernel cache ahead of a first start."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

import flagops_triton
from flagops.bench import child
from flagops.bench.engine import process
from flagops.cases import MODELS, Inputs
from flagops.doctor.findings import Finding
from flagops.errors import UnsupportedError
from flagops.lowering import build
from flagops.registry import OPS, Op, select
from flagops.runtime import runner
from flagops.runtime.cpu import program
from flagops.vllm import installed


def _libraries() -> int:
    return sum(1 for _ in build.cache_directory().glob("*.so"))


def _prepare_sampler() -> None:
    for op, model in product(select("sampling"), MODELS.values()):
        for target in op.targets:
            if target.warm_up:
                target.warm_up.value(op.runner.call, torch.empty(2, model.vocab))


def _prepare(op: Op, dtype: torch.dtype, **shape: Any) -> None:
    for tokens in (1, 2):
        op.runner.call(*op.cases.make(Inputs(dtype), tokens=tokens, **shape))


def _prepare_layers(dtype: torch.dtype) -> None:
    # A product's kernel does not depend on the weight's size.
    for packed, bias in ((True, False), (True, True), (False, False)):
        _prepare(OPS["linear"], dtype, outputs=256, inputs=256, packed=packed, bias=bias)
    for model in MODELS.values():
        heads = {"heads": model.heads, "kv_heads": model.kv_heads, "head_size": model.head_size}
        _prepare(OPS["rotary_embedding"], dtype, **heads)
        _prepare(OPS["rms_norm"], dtype, hidden=model.hidden)
        _prepare(OPS["fused_add_rms_norm"], dtype, hidden=model.hidden)
        _prepare(OPS["silu_and_mul"], dtype, width=model.intermediate)


def common(dtypes: Sequence[torch.dtype]) -> Iterator[Finding]:
    """The CPU's kernels that most models share."""
    before = _libraries()
    with runner.preparing():
        _prepare_sampler()
        for dtype in dtypes:
            _prepare_layers(dtype)
    text = f"{program.compiled_kernels()} common kernels, {_libraries() - before} of them new"
    yield Finding("ok", "warm", text)


def for_model(model: str, arguments: Sequence[str]) -> Finding:
    """Starts an engine once, which builds all that the same engine will need."""
    before, variables = _libraries(), dict(os.environ)
    if not flagops_triton.patches_are_asked_for():
        variables["FLAGOPS_ENABLE"] = "1"
    if not installed.is_installed():
        return Finding("BROKEN", "warm", "--model needs vLLM", "install it, or leave out --model")
    with tempfile.NamedTemporaryFile("w+", suffix=".log", errors="replace", delete=False) as log:
        try:
            with child.started("it", process.WORKER, Path(log.name), None, variables) as call:
                call("start_once", model, list(arguments))
            ending = ""
        except UnsupportedError as error:
            ending = str(error)
        lines = log.read().splitlines()
    failures = [line for line in lines if "flagops: warm-up failed" in line]
    if ending:
        failures += [*(line for line in lines if "Error: " in line or ": error: " in line), ending]
    if failures:
        text = f"the engine for {model}: {failures[0][-600:]}"
        cure = f"correct the model or the arguments; see {log.name}"
        return Finding("BROKEN", "warm", text, cure)
    os.unlink(log.name)
    return Finding("ok", "warm", f"{model} started, and built {_libraries() - before} new kernels")
