"""Kernels written for a GPU, run by the back end beside PyTorch's ops and Triton's interpreter."""

import functools
import os
import sys
from typing import Any

import gpu_style_kernels as kernels
import torch
from torch.nn import functional

import flagops
from flagops.bench import child, timing
from flagops.bench.reports import text
from flagops.runtime import hardware

# For each kernel: PyTorch's op, and its arguments' shapes.
WORK: dict[str, Any] = {
    "softmax": (lambda x: x.softmax(1), [(1024, 4096)]),
    "layer_norm": (
        lambda x, *rest: functional.layer_norm(x, x.shape[1:], *rest),
        [(1024, 4096), (4096,), (4096,)],
    ),
    "matmul": (torch.matmul, [(1024, 1024)] * 2),
    "attention": (
        functools.partial(functional.scaled_dot_product_attention, is_causal=True),
        [(1, 8, 1024, 64)] * 3,
    ),
}


def arguments(name: str, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.randn(shape).to(dtype) for shape in WORK[name][1]]


def once(name: str) -> float:
    kernels._matmul.configs[1:] = []
    return timing.eager(functools.partial(getattr(kernels, name), *arguments(name)))()


def interpreted() -> dict[str, float]:
    """Triton chooses its interpreter on import, so that runs in a process of its own."""
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        child.temporary_log() as log,
        child.started("the interpreter", __file__, log, None, variables) as ask,
    ):
        return {name: ask("once", name) for name in WORK}


def main() -> None:
    slow = {} if "--no-interpreter" in sys.argv else interpreted()
    rows = [["Kernel", "dtype", "flagops", "PyTorch", "Of PyTorch", "Of the interpreter"]]
    for name, (peer, _) in WORK.items():
        for dtype in (torch.float32, torch.bfloat16):
            given = arguments(name, dtype)
            ours, theirs = (functools.partial(f, *given) for f in (getattr(kernels, name), peer))
            wanted = peer(*(x.float() for x in given))
            error = (ours() - wanted).norm() / wanted.norm()
            assert error < (1e-5 if dtype == torch.float32 else 1e-2), (name, error)
            mine, other = timing.medians({"ours": ours, "theirs": theirs}, 0.5)
            faster = text.times(slow[name] / mine) if slow and dtype == torch.float32 else ""
            times = map(text.duration, (mine, other))
            rows.append([name, str(dtype)[6:], *times, text.times(other / mine), faster])
    print(hardware.name(timing.CPU), text.markdown_table(rows), sep="\n\n")
    out, x, y = torch.ones(3, 16)
    (launch,) = timing.medians({"launch": lambda: kernels.add[(1,)](out, x, y, 16, 16)}, 0.5)
    print(f"\nA warm launch: {text.duration(launch)}")


if __name__ == "__main__":
    with flagops.on_cpu():
        main()
