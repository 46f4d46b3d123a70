"""A whole benchmark run: progress, reports, and what is kept when it is interrupted."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from flagops import registry
from flagops.bench import peers
from flagops.bench.ops import one_thread
from flagops.bench.ops.measure import measure
from flagops.bench.ops.shapes import Shapes
from flagops.bench.outputs import beside
from flagops.bench.reports import text
from flagops.bench.results import Report, describe_machine
from flagops.errors import ArgumentError, UnsupportedError
from flagops.files import write_text

_LEFT_OUT_IF_QUICK = {peers.INDUCTOR: "left out by --quick, since it compiles each shape"}


def _renderer(kind: str) -> Callable[[Report], str]:
    if kind != "html":
        return {"json": Report.to_json, "markdown": text.markdown}[kind]
    try:
        from flagops.bench.reports.html import page
    except ModuleNotFoundError as error:
        cure = f"pip install {error.name}"
        raise UnsupportedError(f"an HTML report needs {error.name}: {cure}") from None
    return page


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def run(
    shapes: Shapes,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    outputs: Mapping[str, Path],
    quick: bool = False,
) -> Report:
    """Time every shape and write `outputs` (kind -> path). No dtypes means each op's first.

    An unfinished run is written beside each output as NAME.partial.EXT, over no file at all.
    """
    renderers = {path: _renderer(kind) for kind, path in outputs.items()}
    partial = {path: beside(path, "partial", outputs.values()) for path in renderers}
    jobs = [
        (op, label, shape, dtype)
        for op in map(registry.OPS.__getitem__, shapes)
        for dtype in dict.fromkeys(dtypes) or op.dtypes[:1]
        if dtype in op.dtypes
        for label, shape in shapes[op.name].items()
    ]
    if not jobs:
        raise ArgumentError("nothing to time: none of these ops takes that dtype")
    seconds = 0.05 if device.type == "cuda" else 0.15 if quick else 0.4  # a GPU is steadier
    report, left_out = Report(describe_machine(device)), _LEFT_OUT_IF_QUICK if quick else {}
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    try:
        with terminate_as_interrupt(), on_device:
            for number, job in enumerate(jobs, 1):
                text.say(f"[{number}/{len(jobs)}] {job[0].name}: {job[1]}", end="")
                results = measure(*job, device, seconds=seconds, left_out=left_out)
                text.say(f": {text.verdict(results[0])}")
                report.results += results
                if "json" in outputs:  # outlives even a kill
                    write_text(partial[outputs["json"]], report.to_json())
            if device.type == "cpu" and "json" in outputs:
                text.say("timing each shape again on one thread, for compare")
                one_thread.add_to([result for result in report.results if result.timings])
        report.complete = True
    except KeyboardInterrupt:
        text.say("\ninterrupted")
    finally:
        for path, render in renderers.items() if report.results else ():
            written = path if report.complete else partial[path]
            write_text(written, render(report))
            text.say(f"wrote {written}")
        if report.complete and "json" in outputs:
            partial[outputs["json"]].unlink(missing_ok=True)
    return report
