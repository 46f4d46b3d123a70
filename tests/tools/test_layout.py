"""`make lint` must notice each kind of crossing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import check_layout
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def source(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return shutil.copytree(ROOT / "src", tmp_path / "src")


def append(file, line):
    with file.open("a") as stream:
        stream.write(f"\n{line}\n")


def run(source, tool, *arguments):
    return subprocess.run(
        [Path(sys.executable).with_name(tool), *arguments],
        cwd=source.parent,
        env=os.environ | {"PYTHONPATH": str(source)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("file", "line", "contract"),
    [
        ("lowering/ir.py", "import flagops.runtime.plan", "Imports point down"),
        ("hf/models.py", "import flagops.vllm.installed", "Imports point down"),
        ("kv/tables/pool.py", "import flagops.kv.tables.ledger", "No cycles"),
        ("runtime/settings.py", "import flagops_triton", "above the runtime"),
        ("patch/calls.py", "import vllm", "import vLLM"),
    ],
)
def test_a_wrong_import_fails(source, file, line, contract):
    append(source / "flagops" / file, line)
    done = run(source, "lint-imports", "--no-cache")
    assert done.returncode == 1 and f"{contract} BROKEN" in done.stdout


def test_another_objects_private_member_fails(source):
    append(source / "flagops/hf/models.py", "print(KVCache._settled)")
    assert "SLF001" in run(source, "ruff", "check", "src").stdout


@pytest.mark.parametrize(
    "line",
    [
        "from flagops.kv._cache import KVCache",
        "from flagops.kv import _cache",
        "import flagops.kv._forks",
        "from flagops.checks import _hidden",
    ],
)
def test_another_packages_private_name_fails(source, line):
    assert not list(check_layout.problems(source))
    append(source / "flagops/hf/models.py", line)
    (problem,) = check_layout.problems(source)
    assert "is private to" in problem


def test_a_long_file_and_a_crowded_folder_fail(source):
    append(source / "flagops/errors.py", "\n" * 400)
    for number in range(16):
        (source / f"flagops/kv/extra{number}.py").touch()
    crowded, long = check_layout.problems(source)
    assert "at most 16" in crowded and "at most 400" in long
