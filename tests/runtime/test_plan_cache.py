"""Which plans a runner keeps."""

import torch

from flagops import registry
from flagops.runtime import plan_cache, runner


def test_a_full_cache_drops_only_its_oldest_plan(monkeypatch):
    op, planned = registry.OPS["silu_and_mul"], []

    def launcher(target, out, input):
        planned.append(out.shape[0])
        yield from op.implementation.value(target, out, input)

    monkeypatch.setattr(plan_cache, "_MAX_PLANS", 3)
    own = runner.Runner(op.name, op.schema, lambda: launcher)
    for rows in (2, 2, 3, 4, 5, 3, 4, 5, 2, 4, 5, 3):
        out = torch.empty(rows, 16)
        own.call(out, torch.full((rows, 32), 20.0))
        assert out.eq(400).all()
    assert planned == [2, 3, 4, 5, 2, 3]
    assert len(own._cache.native) == 3
