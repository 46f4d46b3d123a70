"""The package works when installed outside the checkout, beside this environment's torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flagops.registry import OPS

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
USE = """
import sys, torch, flagops, flagops.registry
from flagops.cli import main
assert flagops.__file__.startswith(sys.argv[1]), flagops.__file__
assert str(flagops.registry._FILE).startswith(sys.argv[1]), flagops.registry._FILE
logits, seen = torch.tensor([[8.0, -8.0]]), torch.ones(1, 2, dtype=torch.bool)
flagops.ops.apply_repetition_penalties(logits, seen, seen, torch.tensor([2.0]))
print(logits.tolist())
sys.exit(main(["check", "swap_blocks", "--device=cpu", "--dtype=bfloat16"]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(folder):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("flagops-*.whl"))


def from_git(folder):
    """A repository of the working tree, so that changes not yet committed are tested too."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "ops.yaml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_installed_package_runs(source, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--no-compile", "--target", site, source(tmp_path / "source"))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    if source is from_wheel:  # an empty cache proves that the C sources are packaged
        outside["env"]["FLAGOPS_CACHE_DIR"] = str(tmp_path / "cache")
    output = run(sys.executable, "-c", USE, site, **outside)
    assert "[[4.0, -16.0]]" in output and "All match." in output
    listing = run(site / "bin" / "flagops", "list", "--device=cpu", **outside)
    assert all(name in listing for name in OPS) and "no kernel can run" not in listing
