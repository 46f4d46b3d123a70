"""Judges each kernel by the cases that launched it, and writes the results page."""

import collections
from collections.abc import Iterable
from importlib.metadata import version

import torch
from cases import BF16, F16, F32, TOLERANCES
from census import PACKAGES, Census
from isolate import Outcome

import flagops
from flagops.runtime import hardware

PAGE = """\
# Liger-Kernel's and conch's Triton kernels on a CPU

{setup}

**{agreed} of {total} kernels ({share:.1%}) lower and agree with PyTorch.** \
Most cases are in float32; {narrow} of the kernels also ran in float16 or bfloat16.

| Package | Kernels | Agree | Left out for inline assembly |
|---|---|---|---|
{packages}

## The rest

{rest}

## How it is measured

`python benchmark/triton/foreign_kernels` writes this page.

- **A kernel** is any `@triton.jit` function in the packages' source, except the {helpers} helpers \
that other jitted functions use and nothing launches. Liger's back end for Ascend NPUs is left \
out. Its cuTile and CuTe back ends hold no Triton. Kernels that conch keeps under `reference` and \
`third_party` count.
- **It agrees** if a case that launched it agreed, and no case that launched it disagreed or \
stopped in it. A kernel that no case reaches counts as a failure.
- **The {cases} cases** call the packages' own functions, unchanged, on small inputs with awkward \
sizes, forward and backward. References are plain PyTorch in float64, or conch's own. Each kernel \
runs with a few of its options, and an autotuned one with its first config.
- **Inputs keep to two limits of conch's**, which its source shows. Its matrix product reads \
weights without a mask, so their sizes are multiples of 64. Its `varlen_attention` puts the first \
query at the first key, so prompts come whole.
- **The tolerance** bounds an output's largest error over its largest expected value: {f32:.0e} in \
float32, {f16:.1e} in float16 and {bf16:.1e} in bfloat16. Integers and fp8 must be equal. The \
worst case that agreed, `{worst}`, used {used:.0%} of it.
- **Stand-ins** answer Liger's questions about its GPU in four cases. `dyt` is told of a CUDA \
device with 3 multiprocessors, `kl_div_scaled` of a CUDA device, `swiglu_tiled` of a Blackwell, \
and `mlp` that its tensors are `is_cuda`.
"""
# What is known of a case that stops.
NOTES = {
    "conch.activations:bfloat16": (
        "It calls `libdevice.tanh` on bfloat16. Triton's table for NVIDIA, which flagops borrows, "
        "has no such entry, so Triton's front end refuses it. In float32 it agrees."
    ),
}


def cause(kernel: str, outcomes: dict[str, Outcome]) -> str | None:
    """Why the kernel does not count, or None if it does."""
    for name, outcome in outcomes.items():
        if outcome.unfinished == kernel:
            return f"did not lower or run in `{name}`: {outcome.failure}. {NOTES.get(name, '')}"
    ran = {name: outcome for name, outcome in outcomes.items() if kernel in outcome.ran}
    for name, outcome in ran.items():
        if outcome.disagreed:
            return f"ran in `{name}`, which disagreed: {outcome.failure}"
    if any(not outcome.failure for outcome in ran.values()):
        return None
    return f"ran only in `{next(iter(ran))}`, which stopped" if ran else "not reached"


def _by_package(kernels: Iterable[str]) -> collections.Counter[str]:
    return collections.Counter(kernel.partition(".")[0] for kernel in kernels)


def page(census: Census, outcomes: dict[str, Outcome]) -> str:
    causes = {kernel: cause(kernel, outcomes) for kernel in census.kernels}
    agreed = {kernel for kernel in causes if not causes[kernel]}
    causes |= dict.fromkeys(census.with_assembly, "has inline assembly, and is not counted")
    rest = [f"- `{kernel}`: {why.strip()}" for kernel, why in causes.items() if why]
    columns = [_by_package(kernels) for kernels in (census.kernels, agreed, census.with_assembly)]
    passed = {name: outcome for name, outcome in outcomes.items() if not outcome.failure}
    narrow = {k for name, outcome in passed.items() if name.endswith("16") for k in outcome.ran}
    worst = max(passed, key=lambda name: passed[name].error)
    setup = {"device": hardware.name(torch.device("cpu")), "threads": torch.get_num_threads()}
    setup["flagops"] = flagops.__version__
    setup |= {name: version(name) for name in ("torch", "triton", *PACKAGES.values())}
    return PAGE.format(
        setup="; ".join(f"{key}: {value}" for key, value in setup.items()),
        agreed=len(agreed),
        total=len(census.kernels),
        share=len(agreed) / len(census.kernels),
        narrow=len(narrow & agreed),
        packages="\n".join(
            f"| {name} | {' | '.join(str(column[package]) for column in columns)} |"
            for package, name in PACKAGES.items()
        ),
        rest="\n".join(rest) or "None.",
        helpers=len(census.helpers),
        cases=len(outcomes),
        f32=TOLERANCES[F32],
        f16=TOLERANCES[F16],
        bf16=TOLERANCES[BF16],
        worst=worst,
        used=passed[worst].error,
    )
