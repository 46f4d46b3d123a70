"""Kernels written for a GPU, run by the back end beside PyTorch's ops and Triton's interpreter."""

import functools
import json
import os
import subprocess
import sys
import timeit

import gpu_style_kernels as kernels
import torch
from torch.nn import functional

import flagops
from flagops.bench import timing
from flagops.bench.reports import text
from flagops.runtime import hardware

CPU = torch.device("cpu")
# For each kernel: PyTorch's op, and its arguments' shapes.
WORK = {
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


def arguments(name, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in WORK[name][1]]


def interpreted():
    """Triton chooses its interpreter on import, so that runs in a process of its own, once."""
    command, environment = [sys.executable, __file__], os.environ | {"TRITON_INTERPRET": "1"}
    return json.loads(subprocess.check_output(command, env=environment))


def medians(**calls):
    watches = {name: timing.eager(call, lambda: None, CPU) for name, call in calls.items()}
    return [result.median for result in timing.interleaved(watches, 0.5).values()]


def main():
    slow = {} if "--no-interpreter" in sys.argv else interpreted()
    rows = [("Kernel", "dtype", "flagops", "PyTorch", "Of PyTorch", "Of the interpreter")]
    for name, (peer, _) in WORK.items():
        for dtype in (torch.float32, torch.bfloat16):
            given = arguments(name, dtype)
            ours, theirs = (functools.partial(f, *given) for f in (getattr(kernels, name), peer))
            wanted = peer(*(x.float() for x in given))
            error = (ours() - wanted).norm() / wanted.norm()
            assert error < (1e-5 if dtype == torch.float32 else 1e-2), (name, error)
            mine, other = medians(ours=ours, theirs=theirs)
            faster = text.times(slow[name] / mine) if slow and dtype == torch.float32 else ""
            times = map(text.duration, (mine, other))
            rows.append((name, str(dtype)[6:], *times, text.times(other / mine), faster))
    print(hardware.name(CPU), text.markdown_table(rows), sep="\n\n")
    out, x, y = torch.ones(3, 16)
    (launch,) = medians(launch=lambda: kernels.add[(1,)](out, x, y, 16, 16))
    print(f"\nA warm launch: {text.duration(launch)}")


if os.environ.get("TRITON_INTERPRET"):
    kernels._matmul.configs[1:] = []
    calls = {name: functools.partial(getattr(kernels, name), *arguments(name)) for name in WORK}
    print(json.dumps({name: timeit.timeit(call, number=1) for name, call in calls.items()}))
elif __name__ == "__main__":
    with flagops.on_cpu():
        main()
