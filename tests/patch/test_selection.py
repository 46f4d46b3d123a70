"""Choosing ops: by argument, config file and environment."""

import os
from importlib.metadata import entry_points

import pytest
import torch
from calling import patched

import flagops
from flagops import patch, registry
from flagops.runtime import hardware

pytestmark = pytest.mark.usefixtures("pristine")

CPU = torch.device("cpu")
DEFAULTS = {name for name, op in registry.OPS.items() if op.targets}  # see conftest.py
CONFIG = "version: 1\ninclude:\n  - rotary_embedding\n"


@pytest.fixture(autouse=True)
def vllm(install):
    return install()


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "flagops.yaml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


def load_plugin():
    (plugin,) = entry_points(group="vllm.general_plugins", name="flagops")
    plugin.load()()


def test_families_and_exclusions():
    flagops.enable(include=["Sampling", "rotary_embedding"], exclude="apply_penalties")
    assert {"apply_top_k_top_p", "rotary_embedding"} <= patched()
    assert not {"apply_penalties", "copy_blocks"} & patched()
    flagops.enable(include=[])
    assert not patched()


def test_an_op_that_is_off_by_default_needs_naming(monkeypatch):
    monkeypatch.setattr(registry.OPS["rotary_embedding"], "default", frozenset())
    flagops.enable()
    assert "off by default" in flagops.status()["rotary_embedding"].skipped["_C::rotary_embedding"]
    flagops.enable("rotary_embedding")
    assert patched() == {"rotary_embedding"}


@pytest.mark.parametrize("argument", ["include", "exclude"])
def test_a_misspelt_name_suggests_the_right_one_and_changes_nothing(argument):
    flagops.enable("copy_blocks")
    with pytest.raises(ValueError, match="'rotary_embeding'; did you mean 'rotary_embedding'"):
        flagops.enable(**{argument: ["rotary_embeding"]})
    assert patched() == {"copy_blocks"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CONFIG, "utf-8"),
        (CONFIG, "utf-8-sig"),
        (CONFIG, "utf-16"),
        (CONFIG.replace("\n", "\r\n"), "utf-8"),
        (CONFIG.upper(), "utf-8"),
        ("include: rotary_embedding", "utf-8"),
        ("include: rotary_embedding, copy_blocks\nexclude: copy_blocks", "utf-8"),
    ],
)
def test_spellings_of_one_config(config, text, encoding):
    flagops.enable(config=config(text, encoding))
    assert patched() == {"rotary_embedding"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inclde: [cache]", "unknown key 'inclde'; did you mean 'include'"),
        ("exclude: [copy_block]", "exclude: unknown op .* did you mean 'copy_blocks'"),
        ("include: [3]", r"include\[0\]: expected text, got 3"),
        ("include: cache\ninclude: rotary", "line 2: .*'include' appears twice"),
        ("include: [cache", "not valid YAML"),
        ("- cache", "expected a mapping"),
        ("version: 2", "version: expected a format version up to 1"),
        ("verify: maybe", "verify: expected true or false"),
        ("tiles: {copy_block: {BLOCK: 1}}", "tiles: unknown key 'copy_block'"),
        ("tiles: {copy_blocks: {BLOCK: big}}", "tiles: copy_blocks: BLOCK: expected a whole"),
    ],
)
def test_a_wrong_config_names_its_file_and_field(config, text, message):
    with pytest.raises(ValueError, match=f"flagops.yaml: .*{message}"):
        flagops.enable(config=config(text))
    assert not patched()


def test_a_missing_config_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        flagops.enable(config=tmp_path / "absent.yaml")


def test_include_replaces_the_files_and_exclusions_add_up(config):
    path = config("include: rotary\nexclude: copy_blocks")
    flagops.enable("copy_blocks,swap_blocks,apply_penalties", "swap_blocks", path)
    assert patched() == {"apply_penalties"}


@pytest.mark.parametrize("is_ours", [True, False])
def test_tiles_apply_only_on_the_device_they_were_tuned_for(config, caplog, is_ours):
    device = hardware.name(CPU) if is_ours else "Abacus 9000"
    flagops.enable(config=config(f"device: {device!r}\ntiles: {{apply_penalties: {{block: 128}}}}"))
    runner = registry.OPS["apply_penalties"].runner
    assert runner.target(CPU).tiles == ({"BLOCK": 128} if is_ours else {})
    assert ("tuned for Abacus 9000" in caplog.text) != is_ours
    flagops.disable()
    assert not runner.target(CPU).tiles


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        *((value, set()) for value in (None, "", "0", "off", "False")),
        *((value, DEFAULTS) for value in ("1", "TRUE", " on ")),
        ("copy_blocks, Rotary_Embedding", {"copy_blocks", "rotary_embedding"}),
    ],
)
def test_forms_of_the_variable(monkeypatch, value, wanted):
    if value is not None:
        monkeypatch.setenv("FLAGOPS_ENABLE", value)
    load_plugin()
    # The mock lacks the targets of some ops, which are then skipped for that reason.
    status = flagops.status()
    chosen = {name for name in DEFAULTS if status[name].patched or status[name].skipped}
    assert chosen == wanted and bool(patched()) == bool(wanted)


def test_the_variable_can_name_a_config(monkeypatch, config):
    monkeypatch.setenv("FLAGOPS_ENABLE", str(config(CONFIG)))
    load_plugin()
    assert patched() == {"rotary_embedding"}


@pytest.mark.parametrize("value", ["rotery", "absent.yaml"])
def test_a_wrong_value_names_the_variable(monkeypatch, value):
    monkeypatch.setenv("FLAGOPS_ENABLE", value)
    with pytest.raises((ValueError, OSError), match=f"FLAGOPS_ENABLE={value}"):
        load_plugin()


def test_a_worker_inherits_the_selection_and_needs_no_file(monkeypatch, config):
    monkeypatch.setenv("FLAGOPS_ENABLE", "1")
    path = config(CONFIG + "verify: true")
    flagops.enable(config=path)
    selection, inherited = patch._state.selection, os.environ[patch.INHERITED]
    flagops.disable()
    path.unlink()
    load_plugin()
    assert not patched()  # disable() outranks the variable
    os.environ[patch.INHERITED] = inherited
    load_plugin()
    assert patched() == {"rotary_embedding"} and patch._state.selection == selection
