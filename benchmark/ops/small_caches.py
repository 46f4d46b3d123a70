"""Decode attention over an int8 cache, and over uneven heads, beside bfloat16 with even heads.

Each side cycles through more layers than the CPU's caches hold, and has as many keys.
"""

import argparse
from functools import partial
from typing import Any

import torch
from matmul import race

from flagops import ops
from flagops.cases import MODELS, Inputs
from flagops.kernels.attention.cases import heads_of, paged_batch

SIDES: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int8": {"cache": "int8"},
    "uneven": {"uneven": True},
}
TARGETS = {"int8": 1.5, "uneven": 0.8}
HEADS = {
    "SmolLM2-360M": {"heads": 15, "kv_heads": 5, "head_size": 64},
    "Llama-3-8B": heads_of(MODELS["Llama-3-8B"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--megabytes", type=int, default=320, help="of bfloat16, in all layers")
    parser.add_argument("--seconds", type=float, default=0.5)
    options = parser.parse_args()
    for name, heads in HEADS.items():
        size = 4 * options.tokens * heads["kv_heads"] * heads["head_size"]
        calls = {}
        for side, shape in SIDES.items():
            made = paged_batch(Inputs(torch.bfloat16), 1, **heads, context=options.tokens, **shape)
            calls[side] = [
                partial(ops.paged_attention, *made[:2], *(x.clone() for x in made[2:4]), *made[4:])
                for _ in range(max(options.megabytes * 10**6 // size, 1))
            ]
        times = race(calls, options.seconds)
        figures = (f"{x} {times['bfloat16'] / times[x]:.2f} (target {TARGETS[x]})" for x in TARGETS)
        each = times["bfloat16"] / len(calls["bfloat16"])
        print(f"{name}: bfloat16 {each * 1e6:.0f} us a layer;", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
