"""The docs table, the scaffold and the validation run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import docs_tables
import gpu_validate
import new_op
import pytest
import torch

from flagops import families
from flagops.families import CONVOLUTION, DELTA, MAMBA2, OFFICIAL, VLLM_CPU

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", docs_tables.PAGES, ids=lambda path: path.name)
def test_a_generated_table_is_current(path):
    page, table = path.read_text(encoding="utf-8"), docs_tables.PAGES[path]()
    assert docs_tables.updated(page, table) == page, "run python tools/docs_tables.py"
    assert docs_tables.updated(page.replace(table, "| stale |\n"), table) == page


@pytest.mark.parametrize(("build", "folder"), [(OFFICIAL, "official"), (VLLM_CPU, "engine")])
def test_each_listed_type_has_an_engine_test(build, folder):
    """Those with states share one that is parametrised from the list. The others have theirs."""
    files = [x for part in (folder, "eviction") for x in (ROOT / "tests/vllm" / part).glob("*.py")]
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    shared = families.tested(build, DELTA, MAMBA2, CONVOLUTION) if build == OFFICIAL else []
    assert [
        kind for kind in families.tested(build) if f'{kind}"' not in code and kind not in shared
    ] == []


@pytest.fixture
def checkout(tmp_path):
    for folder in ("src", "tools", "tests/kernels", "tests/support"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("ops.yaml", "pyproject.toml", "tests/conftest.py"):
        shutil.copy(ROOT / file, tmp_path / file)
    return tmp_path


@pytest.mark.parametrize("family", ["example", "moe"])
def test_a_scaffolded_op_passes_validation_rehearsed_on_the_cpu(checkout, family):
    def python(*arguments):
        path = os.pathsep.join([str(checkout / "src"), *sys.path])
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    _, *sources = new_op.scaffold(checkout, "scale_rows", family)
    assert {path.parent for path in sources} == {checkout / "src/flagops/kernels" / family}
    python("-m", "ruff", "check", *sources)
    python("-m", "ruff", "format", "--check", *sources)
    python("tools/gpu_validate.py", "scale_rows", "--device=cpu", "--jobs=0", "--output=report")
    report = (checkout / "report" / "report.md").read_text()
    assert report.count("| passed |") == 3 and "no GPU was used" in report
    results = json.loads((checkout / "report" / "bench.json").read_text())["results"]
    assert {result["op"] for result in results} == {"scale_rows"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("swap_blocks", "already has"),
        ("sampling", "already has"),
        ("routing", "exists already"),
        ("cases", "file of cases"),
        ("Scale-Rows", "lower-case identifier"),
        ("class", "keyword"),
        ("torch", "imports"),
        ("null", "lower-case identifier"),
    ],
)
def test_the_scaffold_refuses_a_name_and_changes_nothing(checkout, name, message):
    def files():
        return {path: path.read_bytes() for path in checkout.rglob("*") if path.is_file()}

    before = files()
    with pytest.raises(ValueError, match=message):
        new_op.scaffold(checkout, name, "moe")
    assert files() == before


def test_validation_reports_failed_stuck_and_missing_stages(tmp_path):
    stages = [
        gpu_validate.Stage("wrong", ["-c", "print('a miss'); raise SystemExit(3)"], 1),
        gpu_validate.Stage("stuck", ["-c", "import time; time.sleep(600)"], 1),
        gpu_validate.Stage("later", [], 1),
    ]
    outcomes = [
        gpu_validate.run(stages[0], tmp_path, 60),
        gpu_validate.run(stages[1], tmp_path, 0.2),
    ]
    report = gpu_validate.report(torch.device("cpu"), stages, outcomes)
    for words in ("wrong | FAILED (exit status 3)", "a miss", "stuck | OUT OF", "later | NOT RUN"):
        assert words in report
