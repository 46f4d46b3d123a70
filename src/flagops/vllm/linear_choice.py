"""Whether vLLM's own product is clearly faster than ours for a weight's shape on this CPU."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flagops import files, weights
from flagops.lowering import build
from flagops.registry import Op
from flagops.runtime import hardware, runner

Dispatch = Callable[[Any, bool], None]  # gives a layer its `cpu_linear`; may it drop the weight?
Multiply = Callable[[Tensor], Any]

_ROWS = (1, 16, 128)
_ROUNDS = 5
_MARGIN = 1.15  # over the geometric mean of the rows' best times
# A step reads its weights from memory, so small ones take turns. Of a large one, a part will do.
_BYTES, _MOST_COPIES = 32 << 20, 16
_VERDICTS = {b"original\n": True, b"flagops\n": False}


def _ours(op: Op, weight: Tensor, packs: bool) -> Multiply:
    held, outputs = weights.pack(weight) if packs else weight.clone(), len(weight)
    return lambda x: op.runner.call(x.new_empty((x.shape[0], outputs)), x, held, None)


def _theirs(original: Dispatch, weight: Tensor, packs: bool) -> Multiply:
    layer: Any = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    original(layer, packs)
    multiply, held = layer.cpu_linear, layer.weight
    return lambda x: multiply(x, held, None)


def _seconds(copies: Sequence[Multiply], x: Tensor) -> float:
    start = time.perf_counter()
    for multiply in copies:
        multiply(x)
    return time.perf_counter() - start


def _slowdown(op: Op, original: Dispatch, weight: Tensor, packs: bool) -> float:
    """Our time over the original's."""
    weight = weight[: max(_BYTES // weight[0].nbytes // 64, 1) * 64]
    count = min(max(_BYTES // weight.nbytes, 1), _MOST_COPIES)
    ours = [_ours(op, weight, packs) for _ in range(count)]
    theirs = [_theirs(original, weight, packs) for _ in range(count)]
    draw, ratios = torch.Generator().manual_seed(0), []
    for rows in _ROWS:
        x = torch.randn(rows, weight.shape[1], generator=draw, dtype=weight.dtype)
        used = count if rows < _ROWS[-1] else math.isqrt(count)  # many rows wait little for memory
        times = [(_seconds(ours[:used], x), _seconds(theirs[:used], x)) for _ in range(_ROUNDS)]
        our_best, their_best = map(min, zip(*times, strict=True))
        ratios.append(our_best / their_best)
    return statistics.geometric_mean(ratios)


@functools.cache
def _kernel_digest(op: Op) -> str:
    folder = Path(inspect.getfile(op.implementation.value)).parent
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).hexdigest()


def _path(op: Op, *question: Any) -> Path:
    import vllm

    ours = op.name, _kernel_digest(op), build.toolchain_digest(), runner.settings()
    theirs = vllm.__version__, torch.__version__, os.environ.get("ONEDNN_MAX_CPU_ISA")
    machine = hardware.name(torch.device("cpu")), torch.get_num_threads()
    digest = hashlib.sha256(repr((ours, theirs, machine, question)).encode()).hexdigest()
    return build.cache_directory() / f"linear-{digest[:24]}.verdict"


def original_is_faster(
    op: Op, original: Dispatch, weight: Tensor, packs: bool, is_eager: bool
) -> bool:
    """Timed once, and then read from the cache folder. It raises if either side cannot run."""
    path = _path(op, tuple(weight.shape), weight.dtype, packs, is_eager)
    with suppress(OSError, KeyError):
        return _VERDICTS[path.read_bytes()]
    calls = op.runner.calls
    try:
        verdict = _slowdown(op, original, weight, packs) > _MARGIN
    finally:
        op.runner.calls = calls
    with suppress(OSError):
        files.write_text(path, "original\n" if verdict else "flagops\n")
    return verdict
