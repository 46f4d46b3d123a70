"""`flagops bench`, an op at a time: `pytest benchmark/ -k rotary_shift`."""

import pytest
import torch

from flagops import registry
from flagops.bench.ops import shapes, suite
from flagops.bench.results import Report


@pytest.mark.parametrize("name", registry.OPS)
def test_op(
    name: str, device: torch.device, report: Report, request: pytest.FixtureRequest
) -> None:
    quick = request.config.getoption("--quick", False)
    run = suite.run(shapes.builtin([registry.OPS[name]], quick), (), device, {}, quick)
    report.results += run.results
    if not run.complete:
        report.complete = False
        raise KeyboardInterrupt
    assert not [f"{r.label}: {r.skipped}" for r in run.results if r.wrong]
    if not any(result.timings for result in run.results):
        pytest.skip(run.results[0].skipped)
