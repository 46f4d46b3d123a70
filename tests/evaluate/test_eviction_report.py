"""benchmark/eviction, which stands on this package, on a tiny model at small sizes."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from word_model import save_word_model

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "benchmark/eviction"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for file in FOLDER.glob("[a-z]*.py"):  # their names are too plain to leave behind
        sys.modules.pop(file.stem, None)


def test_the_reports_tables_are_those_of_the_results(load, tmp_path):
    page = ROOT / "docs/eviction-report.md"
    copy = shutil.copy(page, tmp_path)
    load("tables").write(load("store").Store(ROOT / "benchmark/results/eviction.json"), copy)
    assert Path(copy).read_text() == page.read_text()


@torch.no_grad()
def test_the_jobs_give_rows_like_the_published_ones(load, tmp_path):
    small = {"MODEL": str(save_word_model(tmp_path / "model")), "DEPTHS": (0.5,)}
    small |= {"PROMPT_TOKENS": 400, "TARGET_PASSKEY_TOKENS": 400, "SCORED_TOKENS": 64}
    small |= {"BUDGETS": (352,), "LATE_BUDGETS": (352,), "LATE_POLICIES": ("random",)}
    small |= {"POLICIES": dict.fromkeys(("snapkv+kvcrush", "rkv-paper")), "TARGET_BUDGET": 224}
    vars(load("settings")).update(small)
    sweep, targets, stores = load("sweep"), load("targets"), load("store")
    vars(targets).update(DECODE_AFTER=320, ROUNDS=1, SHARE_ROUNDS=1, GENERATED=4, STRETCH=4)
    store = stores.Store(tmp_path / "results.json")
    store.begin({})
    jobs = (sweep.passkey, sweep.late_question, sweep.long_passkey, sweep.perplexity)
    for job in 2 * (*jobs, targets.speed, targets.decode, targets.generation):
        job(store)
    counts = {"kept": 2, "passkey": 3, "late-question": 4, "long-passkey": 3, "perplexity": 4}
    counts |= {"speed": 3, "decode": 1, "generation": 1}
    assert {name: len(rows) for name, rows in store.results.items()} == counts
    published = stores.Store(ROOT / "benchmark/results/eviction.json")
    for name, rows in store.results.items():
        forms = [row.keys() - {"device"} for row in published.rows(name)]
        assert all(row.keys() in forms for row in rows), name
