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

POOL_BYTES = 384 << 20
BATCHES = (1, 8, 32)
MODELS = {
    "Qwen3.5-9B": "fused_recurrent_gated_delta_rule",
    "Granite-4.0-H-Tiny": "selective_state_update",
}


def measure(model: str, name: str) -> list[list[str]]:
    op, rows, pool = OPS[name], [], None
    for batch in BATCHES:
        shape = op.cases.benchmark[f"{model}, a step of {batch}"]
        *inputs, states = op.cases.make(Inputs(torch.bfloat16), **shape)[:9]
        if pool is None:
            pool = torch.ones(POOL_BYTES // states[0].nbytes, *states.shape[1:])
        parts = pool[: len(pool) // batch * batch].split(batch)
        slots = torch.arange(len(parts) * batch, dtype=torch.int32).split(batch)
        turns = itertools.cycle(range(len(parts)))

        def step(inputs=inputs, pool=pool, slots=slots, turns=turns):
            getattr(ops, name)(*inputs, pool, slots[next(turns)])

        def copy(parts=parts, turns=turns):
            parts[next(turns)].copy_(parts[next(turns)])

        def rewrite(parts=parts, turns=turns):
            parts[next(turns)].neg_()

        times = timing.medians({"step": step, "copy": copy, "rewrite": rewrite}, 0.25)
        speeds = (text.times(seconds / times[0]) for seconds in times[1:])
        rows.append([model, str(batch), text.duration(times[0]), *speeds])
    return rows


if __name__ == "__main__":
    heading = ["Widths", "Batch", "Step", "Speed over a copy", "Over negating in place"]
    print(text.markdown_table([heading, *(r for m in MODELS.items() for r in measure(*m))]))
