"""Measures what the results file lacks, and shows how far that has come."""

from __future__ import annotations

import importlib.metadata
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

import flagops
from flagops.checks import printable
from flagops.evaluate.contenders import Contender
from flagops.evaluate.measure import outcomes
from flagops.evaluate.results import Results
from flagops.evaluate.tasks import Task, digest
from flagops.runtime.spec import dtype_name

_SAMPLED = 4096  # values of each weight that identify a model
_QUIET_SECONDS = 10  # between two updates in a log
_PROGRESS = "{n:,} of {total:,} runs, {remaining} left{postfix}"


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
    total = sum(len(missing) for *_, missing in work)
    if known := len(work) * len(contenders) - total:
        print(f"{results.name} has {known:,} of the runs already", file=sys.stderr)
    pause = 0 if sys.stderr.isatty() else _QUIET_SECONDS
    with tqdm(
        total=total, bar_format=_PROGRESS, mininterval=pause, miniters=1, disable=not total
    ) as progress:
        for task, sample, missing in work:
            for contender, figures, _, shares in outcomes(model, tokenizer, task, sample, missing):
                if sample is task.samples[task.pictured] and contender.eviction:
                    figures["kept_percent"] = (100 * shares).round().to(torch.int).tolist()
                results.add(task.name, sample.name, contender, figures)
                progress.set_postfix_str(printable(f"{task.name}, {sample.name}"), refresh=False)
                progress.update()
