"""`tune` updates a config: it changes what it measured, and keeps the rest."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml

from flagops import registry
from flagops.bench.tune import config, search
from flagops.errors import FileFormatError
from flagops.patch.config import choose
from flagops.runtime import hardware

CPU = torch.device("cpu")
HERE = hardware.name(CPU)
FILE = Path("flagops.yaml")
WRITTEN = f"""\
# For the chat server.
version: 1
device: {HERE}
Register: ops-v1.yaml  # ours
include:
  - sampling  # the whole family
  - promised_silu
  - swap_blocks
# It upset the tests.
exclude: apply_min_p
verify: yes
tiles:
  rms_norm: {{block: 1024}}  # by hand
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("ops-v1.yaml").write_bytes((data / "ops-v1.yaml").read_bytes())
    with suppress(InterruptedError), registry.all_or_nothing():
        yield
        raise InterruptedError


@pytest.fixture
def run(flagops_command, data, medians):
    shapes = ("--shapes", data / "shapes-v1.yaml", "--device", "cpu")
    return lambda *more: flagops_command("tune", "swap_blocks", *shapes, *more)


def updated(text, wins=(), **tiles):
    FILE.write_text(text)
    notes = config.write(FILE, search.Tuning(dict(wins), tiles, []), CPU)
    return choose(None, None, FILE, False), " ".join(notes)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_run_that_finds_nothing_new_changes_no_byte(run, medians, newline):
    medians["PyTorch"] = 5e-3
    FILE.write_text(WRITTEN, newline=newline)
    assert run()[0] == 0
    recorded = FILE.read_bytes()
    assert recorded.startswith(f"{WRITTEN}known:".replace("\n", newline).encode())
    assert run()[0] == 0 and FILE.read_bytes() == recorded


def test_a_loser_leaves_and_all_else_stays(run, medians):
    medians["PyTorch"] = 5e-4
    FILE.write_text(WRITTEN, "utf-16")
    assert run()[0] == 0
    left = WRITTEN.replace("  - swap_blocks\n", "")
    kept = re.sub(r"(?m)^(known|evidence):\n( .*\n)+", "", FILE.read_text())
    assert yaml.safe_load(kept) == yaml.safe_load(left)
    assert sorted(kept.splitlines()) == sorted(left.splitlines())


def test_what_could_not_be_measured_stays(run, monkeypatch):
    monkeypatch.setattr(search, "too_large", lambda *_: "too large")
    monkeypatch.setattr("flagops.bench.ops.measure.too_large", lambda *_: "too large")
    text = f"version: 1\ndevice: {HERE}\ninclude: []\ntiles:\n  swap_blocks: {{BLOCK: 8}}\n"
    FILE.write_text(text)
    assert run()[0] == 0 and FILE.read_text() == text


def test_another_file_is_refused_before_any_work(run):
    FILE.write_text("services: {}")
    status, output = run()
    assert status == 2 and "unknown key 'services'" in output and "[1/" not in output
    assert FILE.read_text() == "services: {}"


def test_a_registered_file_is_added_once(run):
    FILE.write_text("# Nothing yet.\n")
    for _ in range(2):
        assert run("--register", "ops-v1.yaml")[0] == 0
    assert yaml.safe_load(FILE.read_text())["register"] == [str(Path("ops-v1.yaml").resolve())]
    assert FILE.read_text().count("# Nothing yet.") == 1


def test_a_family_loses_only_its_loser():
    wins = {"sample_tokens": False, "moe_sum": True, "apply_min_p": True}
    registry.register("ops-v1.yaml")
    chosen, notes = updated(f"{WRITTEN}known: {list(registry.OPS)}\n", wins)
    sampling = {op.name for op in registry.select("sampling")} - {"sample_tokens", "apply_min_p"}
    assert set(chosen.devices) == sampling | {"promised_silu", "swap_blocks", "moe_sum"}
    assert chosen.verify and notes.endswith("leaves them out: apply_min_p")
    assert "# the whole family" in FILE.read_text()


def test_a_persons_list_keeps_its_meaning():
    wins = {"moe_sum": True, "swap_blocks": False}
    chosen, notes = updated("include: rms_norm, swap_blocks", wins)
    assert list(chosen.devices) == ["rms_norm"] and chosen.named and "moe_sum" in notes
    assert updated(FILE.read_text(), wins)[0] == chosen
    assert not updated("verify: true", wins)[0].named


@pytest.mark.parametrize(
    "text",
    [
        "tiles:\n  RMS_norm: {a: 1, b: 2, c: 3}\n  moe_sum: {a: 1, b: 2, c: 3}  # mine",
        "tiles:\n  rms_norm: &t {A: 1, B: 2, C: 3}\n  moe_sum: *t  # mine",
        "tiles:\n  moe_sum: &t {A: 1, B: 2, C: 3}\n  rms_norm: {<<: *t}  # mine",
    ],
    ids=["letter case", "alias", "merge key"],
)
def test_only_measured_tiles_change(text):
    chosen, _ = updated(text, rms_norm={"A": 9, "B": None})
    assert chosen.tiles == {"rms_norm": {"A": 9, "C": 3}, "moe_sum": {"A": 1, "B": 2, "C": 3}}
    assert "# mine" in FILE.read_text()


def test_tiles_of_another_device_are_kept_and_named():
    chosen, notes = updated("device: Abacus\ntiles: {moe_sum: {A: 1}}", rms_norm={"A": 2})
    assert chosen.tuned_for == HERE and chosen.tiles == {"moe_sum": {"A": 1}, "rms_norm": {"A": 2}}
    assert notes.endswith("tuned for Abacus: moe_sum")


def selected(text):
    FILE.write_text(text)
    return choose(None, None, FILE, False)


def test_a_first_release_file_decides_only_on_the_ops_of_its_time(data):
    text = (data / "tuned-v1.yaml").read_text().replace("- moe_sum\n", "")
    text = text.replace("tiles:", "register: ops-v1.yaml\ntiles:")
    chosen = selected(text)
    assert "cpu" in chosen.devices["linear"] and not chosen.named
    assert not {"moe_sum", "promised_silu", "promised_penalties"} & chosen.devices.keys()
    chosen, _ = updated(text, {"linear": False})
    assert "mrope" in chosen.devices and not {"linear", "moe_sum"} & chosen.devices.keys()
    for exact in ("named: true\ndevice: Abacus\nknown: []", "named: false", ""):
        assert list(selected(f"include: moe_sum\n{exact}").devices) == ["moe_sum"]
    assert not selected("device: Abacus\ninclude: []").devices


def test_an_op_that_comes_after_tuning_keeps_its_default():
    updated("", {"moe_sum": False})
    registry.register("ops-v1.yaml")
    chosen = selected(FILE.read_text().replace("known:\n", "known:\n  - from_the_future\n"))
    assert chosen.devices["promised_penalties"] == ["cpu"] and not chosen.named
    assert "moe_sum" not in chosen.devices
    assert list(choose("rms_norm", None, FILE, False).devices) == ["rms_norm"]


def record(**evidence):
    return " ".join(config.write(FILE, search.Tuning({}, {}, [], evidence), CPU))


@pytest.mark.parametrize("name", ["no", "1.10", "2026-01-01", "a #b: [c", "1:30"])
def test_evidence_is_replaced_by_op_and_names_stay_text(name):
    text = "eviction:  # later\nevidence:\n  moe_sum: {date: 2026-01-01}  # old\n"
    FILE.write_text(text)
    for model in (name, "other"):
        record(rms_norm={"setting": {"model": model}})
        assert FILE.read_text().startswith(text) and FILE.read_text().count("#") == 2 + (
            "#" in model
        )
        assert yaml.safe_load(FILE.read_text())["evidence"]["rms_norm"]["setting"]["model"] == model


def test_the_file_stays_within_its_limits():
    FILE.write_text("evidence: {moe_sum: {mean: 2}}")
    assert "no room for the evidence of: rms_norm" in record(rms_norm={"note": "x" * 10_001})
    assert yaml.safe_load(FILE.read_text())["evidence"] == {"moe_sum": {"mean": 2}}
    with pytest.raises(FileFormatError, match="evidence: expected a mapping"):
        selected("evidence: 3")
