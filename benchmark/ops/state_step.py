"""A recurrent layer's step beside a copy of the states that it updates.

Each call takes the next slots of a pool that is far larger than the caches, as a model's layers do.
"""

import itertools

import torch

from flagops import ops
from flagops.bench import timing
from flagops.bench.reports import text
from flagops.cases import Inputs
from flagops.registry import OPS

POOL_BYTES = 384 << 20  # whole batches of either model's states
BATCHES = (1, 8, 32)
MODELS = {
    "Qwen3.5-9B": "fused_recurrent_gated_delta_rule",
    "Granite-4.0-H-Tiny": "selective_state_update",
}


def measure(model: str, batch: int, memory: torch.Tensor) -> list[str]:
    op = OPS[MODELS[model]]
    shape = op.cases.benchmark[f"{model}, a step of {batch}"]
    *inputs, states = op.cases.make(Inputs(torch.bfloat16), **shape)[:9]
    pool, step = memory.view(-1, *states.shape[1:]), getattr(ops, op.name)
    parts, slots = pool.split(batch), torch.arange(len(pool), dtype=torch.int32).split(batch)
    turns = itertools.cycle(range(len(parts)))
    calls: dict[str, timing.Call] = {
        "step": lambda: step(*inputs, pool, slots[next(turns)]),
        "copy": lambda: parts[next(turns)].copy_(parts[next(turns)]),
        "rewrite": lambda: parts[next(turns)].neg_(),
    }
    ours, *others = timing.medians(calls, 0.25)
    return [model, str(batch), text.duration(ours), *(text.times(x / ours) for x in others)]


if __name__ == "__main__":
    heading = ["Widths", "Batch", "Step", "Speed over a copy", "Over negating in place"]
    memory = torch.ones(POOL_BYTES // 4)
    rows = [measure(model, batch, memory) for model in MODELS for batch in BATCHES]
    print(text.markdown_table([heading, *rows]))
