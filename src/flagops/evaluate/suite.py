"""Measures what the results file lacks, and shows how far that has come."""

from __future__ import annotations

import importlib.metadata
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

import flagops
from flagops.checks import printable
from flagops.evaluate.contenders import Contender
from flagops.evaluate.measure import outcomes
from flagops.evaluate.results import Results
from flagops.evaluate.tasks import Task, digest
from flagops.runtime.spec import dtype_name

_SAMPLED = 4096  # values of each weight that identify a model
_QUIET_SECONDS = 10  # between two lines of a log


def setup(name: str, model: Any) -> dict[str, Any]:
    """What all results in a file have in common. A folder's weights can change under its name."""
    config = {k: v for k, v in model.config.to_dict().items() if not k.startswith("_")}
    parts = [json.dumps([config, model.generation_config.eos_token_id], default=str).encode()]
    for weight in model.parameters():
        values = weight.detach().flatten()[:: weight.numel() // _SAMPLED | 1]
        parts.append(values.float().cpu().contiguous().numpy().tobytes())
    packages = ("torch", "transformers")
    return {
        "model": name,
        "dtype": dtype_name(model.dtype),
        "device": model.device.type,
        "flagops": flagops.__version__,
        **{package: importlib.metadata.version(package) for package in packages},
        "weights": digest(*parts),
    }


class _Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self.start = self.shown = time.monotonic()

    def advance(self, where: str) -> None:
        self.done += 1
        now, live = time.monotonic(), sys.stderr.isatty()
        if live or self.done in (1, self.total) or now - self.shown > _QUIET_SECONDS:
            self.shown, line = now, f"{self.done:,} of {self.total:,} runs"
            if 10 <= self.done < self.total:  # the first ones build kernels
                left = (now - self.start) / self.done * (self.total - self.done)
                line += f", about {left / 60:.0f} min left" if left > 90 else f", {left:.0f} s left"
            line = printable(f"{line}: {where}")
            print(f"\r{line[:79]:79}" if live else f"{line}\n", end="", file=sys.stderr, flush=True)


def run(
    model: Any,
    tokenizer: Any,
    tasks: Sequence[Task],
    contenders: Sequence[Contender],
    results: Results,
) -> None:
    work = [
        (task, sample, [x for x in contenders if not results.row(task.name, sample.name, x)])
        for task in tasks
        for sample in task.samples
    ]
    progress = _Progress(sum(len(missing) for *_, missing in work))
    if known := len(work) * len(contenders) - progress.total:
        print(f"{results.name} has {known:,} of the runs already", file=sys.stderr)
    try:
        for task, sample, missing in work:
            for contender, figures, _, shares in outcomes(model, tokenizer, task, sample, missing):
                if sample is task.samples[task.pictured] and contender.eviction:
                    figures["kept_percent"] = (100 * shares).round().to(torch.int).tolist()
                results.add(task.name, sample.name, contender, figures)
                progress.advance(f"{task.name}, {sample.name}")
    finally:
        if progress.done and sys.stderr.isatty():
            print(file=sys.stderr)
