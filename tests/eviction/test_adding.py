"""A new policy takes one file in `policies/`, and the line that imports it."""

import importlib
import sys
from contextlib import suppress

import pytest
import torch

from flagops import cli
from flagops.errors import ArgumentError
from flagops.evaluate import contenders
from flagops.eviction import Eviction, Evictor, policies
from flagops.eviction.policies.base import ALGORITHMS, PRESETS
from flagops.eviction.settings import changed_fields
from flagops.vllm.eviction import settings

FILE = """
from flagops.eviction.policies.base import Policy, Traits, built_in


@built_in("oldest_first")
class OldestFirst(Policy):
    traits = Traits(window=0, per_head={per_head})
    eviction_fields = ("mix_lambda",)

    def scores(self, tokens):
        return -tokens.positions * tokens.eviction.mix_lambda
"""


@pytest.fixture
def add(tmp_path, monkeypatch):
    def add(per_head=False):
        (tmp_path / "oldest.py").write_text(FILE.format(per_head=per_head))
        monkeypatch.setattr(policies, "__path__", [*policies.__path__, str(tmp_path)])
        importlib.import_module("flagops.eviction.policies.oldest")

    yield add
    del ALGORITHMS["oldest_first"], PRESETS["oldest-first"]
    del policies.oldest, sys.modules["flagops.eviction.policies.oldest"]


def test_a_new_policy_is_known_everywhere(add, capsys):
    add()
    eviction = Eviction.preset("oldest-first", 192, mix_lambda=0.5, similarity_threshold=0.1)
    kept = Evictor(eviction).step(torch.ones(2, 256, 16), torch.ones(2, 256, 16))
    assert kept.tolist() == [*range(64), *range(128, 256)]
    assert changed_fields(eviction, read=False) == {"similarity_threshold": 0.1}
    with suppress(SystemExit):
        cli.main(["generate", "--help"])
    assert "triattention,oldest-first}" in capsys.readouterr().out
    assert contenders.chosen(["oldest-first"], ["192"], False)[1].policy == "oldest-first"
    table = settings.timetable(settings.check({"policy": "oldest-first"}), 9, 32, 2048)
    assert table.eviction == Eviction("oldest_first")


def test_its_traits_decide_whether_vllm_serves_it(add):
    add(per_head=True)
    with pytest.raises(ArgumentError, match="policy: expected one whose heads keep the same"):
        settings.check({"policy": "oldest-first"})
