"""Runs random kernels through the CPU lowering and through Triton's interpreter, and compares."""

from __future__ import annotations

import argparse
import faulthandler
import os
import pickle
import random
import runpy
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import random_kernels
import torch

from flagops.errors import UnsupportedError
from flagops.runtime.cpu.program import CpuProgram
from flagops.runtime.plan import Launch
from flagops.runtime.spec import TensorSpec

_INPUTS = 3  # for each kernel, since building it costs far more than running it


def _arguments(rng: random.Random, shift: int | None) -> dict[str, Any]:
    size, generator = random_kernels.SIZE, torch.Generator().manual_seed(rng.getrandbits(32))
    arrays: dict[str, Any] = {}
    for name, dtype in random_kernels.ARRAYS.items():
        values = torch.randint(-50, 50, (size,), generator=generator)
        if dtype.startswith("int"):
            edges = torch.tensor([random_kernels.edge_value(rng, dtype) for _ in range(16)])
            values = torch.where(values > 0, edges[values % 16], values)
        arrays[name] = values.to(getattr(torch, dtype))
    if shift is not None:
        arrays["b"] = arrays["a"][shift:]
    scalars = {name: random_kernels.edge_value(rng) for name in ("edge", "other_edge")}
    scalars |= {
        "count": rng.choice((0, 5, 16, 33, 63, 500)),
        "stride": rng.choice((0, 2, 3)),
    }
    return arrays | {name: value + (value == 1) for name, value in scalars.items()}  # 1 is constant


def _native(kernel: Any, arguments: dict[str, Any], aliased: bool) -> None:
    tensors = [arguments[name] for name in random_kernels.ARRAYS]
    specs: dict[str, Any] = {
        name: TensorSpec(name, slot, x.dtype, tuple(x.shape), x.stride(), x.device)
        for slot, (name, x) in enumerate(zip(random_kernels.ARRAYS, tensors, strict=True))
    }
    launch = Launch(kernel, (1,), **arguments | specs)
    CpuProgram([launch], shared={0: 0, 1: 0} if aliased else {})(tensors)


def _interpreted(kernel: Any, arguments: dict[str, Any], aliased: bool) -> None:
    kernel[(1,)](**arguments)


def _results(seed: int, folder: Path, run: Callable[..., None]) -> Iterator[dict[str, bytes]]:
    rng, file = random.Random(seed), folder / f"kernel{seed}.py"
    file.write_text(random_kernels.source(rng), encoding="utf-8")
    kernel, shift = runpy.run_path(str(file))["kernel"], rng.choice((None, None, 0, 1, 16))
    for _ in range(_INPUTS):
        arguments = _arguments(rng, shift)
        run(kernel, arguments, shift is not None)
        yield {name: arguments[name].long().numpy().tobytes() for name in random_kernels.ARRAYS}


def _oracle(seeds: range, folder: Path) -> None:
    warnings.simplefilter("ignore")  # numpy's, about the overflows that are the point
    with open(sys.stdout.fileno(), "wb") as pipe:  # an unbuffered stdout may write only a part
        for seed in seeds:
            pickle.dump(list(_results(seed, folder, _interpreted)), pipe)
            pipe.flush()


def _problem(seed: int, folder: Path, wanted: list[dict[str, bytes]]) -> str | None:
    try:
        pairs = list(zip(_results(seed, folder, _native), wanted, strict=True))
    except UnsupportedError as error:
        return f"is refused ({error})"
    names = sorted({name for a, b in pairs for name in a if a[name] != b[name]})
    return f"differs in {', '.join(names)}" if names else None


def _wrong_seeds(seeds: range, folder: Path) -> Iterator[int]:
    """Triton chooses between its interpreter and its compiler on import, so each has a process."""
    command = [sys.executable, __file__, f"--first={seeds.start}", f"--count={len(seeds)}"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    with subprocess.Popen(
        [*command, "--oracle"], stdout=subprocess.PIPE, env=environment
    ) as oracle:
        assert oracle.stdout
        for seed in seeds:
            if problem := _problem(seed, folder, pickle.load(oracle.stdout)):
                print(f"Seed {seed} {problem}:")
                print((folder / f"kernel{seed}.py").read_text(encoding="utf-8"), flush=True)
                yield seed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="kernels (default: %(default)s)")
    parser.add_argument("--oracle", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    seeds = range(options.first, options.first + options.count)
    faulthandler.enable()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if options.oracle:
            _oracle(seeds, Path(folder))
            return 0
        os.environ["FLAGOPS_CACHE_DIR"] = folder
        wrong = list(_wrong_seeds(seeds, Path(folder)))
    print(f"{len(seeds):,} kernels, each on {_INPUTS} inputs: {len(wrong)} wrong.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
