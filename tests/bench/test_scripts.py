"""benchmark/transformers on a tiny model at small sizes, and the pipe to a script's worker."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import tiny
from word_model import word_tokenizer

from flagops.bench import child, timing
from flagops.errors import UnsupportedError

FOLDER = Path(__file__).parents[2] / "benchmark/transformers"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for file in FOLDER.glob("*.py"):  # their names are too plain to leave behind
        sys.modules.pop(file.stem, None)


@pytest.fixture
def run(load, tmp_path, monkeypatch):
    """Gives what a script has recorded."""
    for part in (word_tokenizer(), tiny("llama", max_position_embeddings=1024)):
        part.save_pretrained(tmp_path / "model")
    files = [f"--model={tmp_path / 'model'}", f"--json={tmp_path / 'out.json'}"]
    small = {"TOKENS": 400, "SAMPLES": 1, "SCORED_TOKENS": 64, "BUDGETS": (352,)}
    vars(load("eviction_report")).update(small)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *files, *arguments])
        assert not load(name).main()
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_the_eviction_report_is_a_run_of_evaluate(load, run):
    rows, script = run("eviction_report", "--device=cpu")["rows"], load("eviction_report")
    assert {row["policy"] for row in rows} == {*script.POLICIES, "full", "recent", "random"}
    assert {row["task"] for row in rows} == set(script.TASKS)


def test_the_speed_of_eviction(load, run):
    small = {"BUDGET": 224, "DECODE_AFTER": 320, "GENERATED": 5, "ROUNDS": 1, "SHARE_ROUNDS": 1}
    vars(load("eviction_speed")).update(small)
    found = run("eviction_speed")
    assert len(rates := found["policies"]["352"]) == 11 and min(rates.values()) > 0
    assert found["decode"]["most_bytes"] < found["decode"]["full_bytes"]
    assert [row["new_tokens"] for row in found["generation"]["stretches"]] == [1, 2, 3, 4, 5]


def test_the_paged_cache_beside_stock(run):
    found = run("paged_cache", "--tokens=60", "--context=32", "--rounds=1", "--device=cpu")
    assert found["speed"]["decode"]["ratio"]["median"] > 0
    assert found["shift"]["kept_tokens"] == 32 and len(found["long"]["stretches"]) == 5


def test_long_runs_take_turns_to_go_first():
    order = []
    runs = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert timing.in_turns(runs, 3) == {"a": [1, 4, 5], "b": [2, 3, 6]}


def test_a_worker_answers_fails_by_name_and_ends(tmp_path):
    (worker := tmp_path / "worker.py").write_text(
        "from os import _exit, getpid\nsame = lambda x: x"
    )
    with child.started("it", worker, log := tmp_path / "log") as call:
        assert call("same", torch.ones(2)).tolist() == [1, 1]
        with pytest.raises(UnsupportedError, match=r"it failed: .*missing 1 required"):
            call("same")
        assert "Traceback" in log.read_text()
        pid = call("getpid")
    assert not os.path.exists(f"/proc/{pid}")
    with child.started("it", worker, log) as call:
        with pytest.raises(UnsupportedError, match="it failed: its process ended"):
            call("_exit", 1)
