"""Users' registry files. Ops stay registered, so what succeeds runs in its own process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flagops
from flagops import registry

EXAMPLE = Path(__file__).parents[2] / "examples/own_ops/ops.yaml"

USE = f"""
import json, subprocess, sys, torch, flagops
from flagops.cli import main

assert flagops.register({str(EXAMPLE)!r}) == ["my_silu_and_mul", "cap_logits"]
assert flagops.register({str(EXAMPLE)!r}) == ["my_silu_and_mul", "cap_logits"]
assert "my_kernels" not in sys.modules

logits = torch.tensor([[1.0, 9.0]])
flagops.ops.cap_logits(logits, 5.0)
torch.ops.flagops.cap_logits(logits, 4.0)
assert logits.tolist() == [[1, 4]]

def served_by(**selection):
    before, out = flagops.status(), torch.empty(1, 1)
    with flagops.enabled(**selection):
        torch.ops._C.silu_and_mul(out, torch.tensor([[30.0, 2.0]]))
    assert out.item() == 60
    return [name for name, op in flagops.status().items() if op.calls > before[name].calls]

assert served_by() == ["my_silu_and_mul"]
assert served_by(exclude="my_silu_and_mul") == ["silu_and_mul"]

stock = torch.library.Library("_C", "FRAGMENT")
stock.define("silu_and_mul(Tensor(a!) out, Tensor input) -> ()")
stock.impl("silu_and_mul", flagops.registry.OPS["silu_and_mul"].reference, "CPU")
assert served_by(verify=True) == ["my_silu_and_mul"]

assert main(["check", "my_silu_and_mul", "mine"]) == 0
assert main(["bench", "my_silu_and_mul", "cap_logits", "--quick", "--json", sys.argv[1]]) == 0
mine = next(r for r in json.load(open(sys.argv[1]))["results"] if r["op"] == "my_silu_and_mul")
assert "extended op" in mine["timings"]

flagops.enable()
worker = '''
import flagops, flagops.vllm.plugin
flagops.vllm.plugin.load()
assert flagops.status()["my_silu_and_mul"].patched and not flagops.status()["silu_and_mul"].patched
'''
subprocess.run([sys.executable, "-c", worker], check=True)
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_is_called_checked_timed_patched_and_inherited(tmp_path):
    assert "All match" in python("-c", USE, tmp_path / "results.json")


def test_an_extension_may_leave_out_optional_arguments(tmp_path):
    (tmp_path / "ops.yaml").write_text(
        "version: 1\nops:\n"
        "  plain: {extends: paged_attention, implementation: 'brief:plain'}\n"
        "  planned:\n"
        "    {extends: paged_attention, implementation: 'brief:plan', reference: 'brief:plain'}\n"
    )
    names = ", ".join(x.name for x in registry.OPS["paged_attention"].schema.parameters[:15])
    (tmp_path / "brief.py").write_text(
        "from flagops.kernels.attention import paged\n"
        f"def plain({names}): paged.paged_attention_ref({names})\n"
        f"def plan(target, {names}): yield from paged.paged_attention(target, {names}, None)\n"
    )
    script = """
import sys, pytest, torch, flagops
from flagops.cases import Inputs
for op in map(flagops.registry.OPS.get, flagops.register(sys.argv[1])):
    out, *rest = op.cases.make(Inputs(torch.float32), **op.cases.accuracy[0])
    op.reference(wanted := out.clone(), *rest)
    with pytest.raises(NotImplementedError, match=op.name + ": sinks: expected None, since"):
        op.runner.call(out, *rest[:-1], torch.ones(6))
    assert (out == 1).all()
    op.runner.call(out, *rest)
    torch.testing.assert_close(out, wanted)
"""
    python("-c", script, tmp_path / "ops.yaml")


def test_a_config_and_a_command_register_files(tmp_path):
    entry = "version: 1\nops:\n  {}: {{extends: moe_sum, implementation: absent:code}}\n"
    for name in ("first", "second"):
        (tmp_path / f"{name}.yaml").write_text(entry.format(name))
    (tmp_path / "config.yaml").write_text("register: first.yaml\ninclude: first\n")
    script = """
import sys, flagops, flagops.cli
flagops.enable(config=sys.argv[1] + "/config.yaml")
assert flagops.status()["first"].patched
assert flagops.cli.main(["check", "--register", sys.argv[1] + "/second.yaml", "second"]) == 1
"""
    assert "cannot load absent:code" in python("-c", script, tmp_path)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rms_norm: {implementation: a:b}", "rms_norm: this op exists; .*extends: rms_norm"),
        ("mine: {extends: rms_nrom, implementation: a:b}", "extends: .*did you mean 'rms_norm'"),
        ("mine: {extends: rms_norm}", "mine: implementation: this field is required"),
        ("mine: {extends: rms_norm, implementation: a:b, schema: x}", "schema: expected none"),
        ("mine: {extends: rms_norm, implementation: a:b, peer: x}", "unknown key 'peer'"),
        ("norm: {extends: rms_norm, implementation: a:b}", "norm: expected a name that no family"),
        ("mine: {extends: rms_norm, implementation: a:b, family: moe_sum}", "family: .*no op has"),
        ("name: {extends: rms_norm, implementation: a:b}", "name: .*neither Python nor torch"),
        ("mine: {family: a, schema: '(Tensor(a!) lambda) -> ()'}", "schema: Python reserves"),
        ("mine: {family: a, schema: '.out(Tensor(a!) x) -> ()'}", "schema: not a torch schema"),
        ("mine: {summary: 2026-13-01}", "line 4: .*'2026-13-01' is not a valid timestamp"),
        ("mine: {mixed_devices: !!bool maybe}", "line 4: .*'maybe' is not a valid bool"),
        ("mine: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_wrong_file_adds_nothing(tmp_path, entry, message):
    file, before = tmp_path / "mine.yaml", list(registry.OPS)
    file.write_text(
        f"version: 1\nops:\n  good: {{extends: moe_sum, implementation: a:b}}\n  {entry}\n"
    )
    with pytest.raises(ValueError, match=f"mine.yaml: .*{message}"):
        flagops.register(file)
    assert list(registry.OPS) == before and not registry.FILES


@pytest.mark.parametrize("mistake", ["include: samplng", "  - ~nobody_here/ops.yaml"])
def test_a_config_that_fails_registers_nothing(tmp_path, mistake):
    before = list(registry.OPS)
    (tmp_path / "config.yaml").write_text(f"register:\n  - {EXAMPLE}\n{mistake}\n")
    with pytest.raises((ValueError, FileNotFoundError), match=r"samplng|~nobody_here"):
        flagops.enable(config=tmp_path / "config.yaml")
    assert list(registry.OPS) == before and not registry.FILES
    assert not hasattr(torch.ops.flagops, "cap_logits")
