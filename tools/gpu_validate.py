"""Validates the ops on a GPU in under ten minutes, and writes a report.

Exits with 1 if a stage failed or ran out of time.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

import flagops
from flagops import registry
from flagops.cli import options as shared
from flagops.files import write_text
from flagops.runtime import hardware

ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 5
_LOG_LINES = 60
_BENCH_REPORTS = {"json": "bench.json", "markdown": "bench.md", "html": "bench.html"}


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: Sequence[str]  # of Python
    share: float  # of the time that is left when it starts

    @property
    def log_name(self) -> str:
        return self.name.replace(" ", "_") + ".log"


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    verdict: str
    seconds: float
    log: str


def _stages(names: Sequence[str], device: torch.device, folder: Path, jobs: int) -> list[Stage]:
    on_device = ["--device", str(device)]
    pytest = ["-m", "pytest", "tests/kernels", "-q", "-rfEs", "--tb=short", *on_device, f"-n{jobs}"]
    pytest += ["-k", " or ".join(names)] if names else []
    reports = [f"--{kind}={folder / name}" for kind, name in _BENCH_REPORTS.items()]
    # The tests come first: their workers fill Triton's cache for the other stages.
    stages = [Stage("op tests", [*pytest, "-m", "not gpu"], 0.5)]
    if device.type == "cuda":
        stages.append(Stage("graphs and streams", [*pytest, "-m", "gpu"], 0.35))
    return [
        *stages,
        Stage("accuracy", ["-m", "flagops", "check", *names, *on_device], 0.4),
        Stage("benchmarks", ["-m", "flagops", "bench", "--quick", *names, *on_device, *reports], 1),
    ]


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt first, so that pytest summarises and the benchmark keeps its results."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(stage: Stage, folder: Path, seconds: float) -> Outcome:
    """Each stage has its own process, because one faulty kernel poisons a GPU context."""
    start, log = time.monotonic(), folder / stage.log_name
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *stage.arguments],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            verdict = f"FAILED (exit status {status})" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            if process.poll() is None:
                _stop(process)
    return Outcome(stage, verdict, time.monotonic() - start, log.read_text(errors="replace"))


def report(device: torch.device, stages: Sequence[Stage], outcomes: Sequence[Outcome]) -> str:
    lines = [
        f"# flagops {flagops.__version__} on {hardware.name(device)}\n",
        f"torch {torch.__version__}, Triton {triton.__version__}.\n",
    ]
    if device.type != "cuda":
        lines.append("A rehearsal: no GPU was used, so graphs and streams were not tested.\n")
    lines += ["| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {o.stage.name} | {o.verdict} | {o.seconds:.0f} |" for o in outcomes]
    lines += [f"| {stage.name} | NOT RUN | |" for stage in stages[len(outcomes) :]]
    for outcome in outcomes:
        lines += [f"\n## {outcome.stage.name}\n", f"The end of `{outcome.stage.log_name}`:\n"]
        lines += [f"    {line}" for line in outcome.log.splitlines()[-_LOG_LINES:]]
    return "\n".join(lines) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="ops or families (default: all)")
    parser.add_argument("--device", type=shared.device, default="cuda", help="cpu rehearses")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all stages")
    parser.add_argument("--jobs", type=int, default=4, help="test processes; 0 starts no others")
    options = parser.parse_args(arguments)
    folder, deadline = options.output.resolve(), time.monotonic() + 60 * options.minutes
    try:
        names = [op.name for op in registry.select(options.ops)]
        folder.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    stages = _stages(names, options.device, folder, options.jobs)
    outcomes: list[Outcome] = []
    for stage in stages:
        print(f"{stage.name}: ", end="", flush=True)
        outcomes.append(run(stage, folder, stage.share * (deadline - time.monotonic())))
        print(f"{outcomes[-1].verdict} in {outcomes[-1].seconds:.0f} s")
        write_text(folder / "report.md", report(options.device, stages, outcomes))
    print(f"wrote {folder / 'report.md'}")
    return 0 if all(outcome.verdict == "passed" for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
