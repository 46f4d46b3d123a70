"""Code that was written for an op before it gained optional arguments."""

import pytest
import torch
import yaml

from flagops import registry
from flagops.errors import UnsupportedError

OLDER = """
from flagops.kernels.moe import routing

def launcher(target, input, output):
    yield from routing.moe_sum(target, input, output)

def plain(input, output):
    output.copy_(input.sum(1))
"""


@pytest.mark.parametrize("code", ["launcher", "plain"])
def test_it_serves_the_calls_that_it_always_did(code, tmp_path, monkeypatch):
    (tmp_path / "older_sum.py").write_text(OLDER)
    monkeypatch.syspath_prepend(tmp_path)
    entry = {"family": "mine", "schema": registry.OPS["moe_sum"].schema.text, "cases": "a:b"}
    entry |= {"implementation": f"older_sum:{code}", "reference": "older_sum:plain"}
    (tmp_path / "ops.yaml").write_text(yaml.safe_dump({"version": 1, "ops": {"older": entry}}))
    op = registry.load.load(tmp_path / "ops.yaml")["older"]
    for call in (op.runner.call, op.reference):
        rows, out = torch.ones(1, 3, 2), torch.zeros(1, 2)
        call(rows, out, None, None)
        assert out.tolist() == [[3, 3]]
        with pytest.raises(UnsupportedError, match="topk_ids: expected None"):
            call(rows, out, torch.zeros(1, 3, dtype=torch.int32), None)
