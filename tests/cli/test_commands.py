"""The commands, as a user runs them."""

import dataclasses
import itertools
import os
import runpy
import signal
import sys
import types
from pathlib import Path

import pytest
import torch
import yaml

import flagops
from flagops import registry
from flagops.bench import results, timing
from flagops.bench.ops import suite
from flagops.cases import Inputs
from flagops.errors import UnsupportedError
from flagops.runtime import hardware, settings

CPU = ("--device", "cpu")


@pytest.fixture
def bench(flagops_command, data, medians):
    shapes = ("--shapes", data / "shapes-v1.yaml")
    return lambda *arguments: flagops_command("bench", "--quick", *shapes, *CPU, *arguments)


def test_list_shows_every_op_and_target(flagops_command):
    status, output = flagops_command("list", *CPU)
    assert status == 0
    for op in registry.OPS.values():
        assert f"\n{op.name} " in output and all(target.name in output for target in op.targets)


def test_check_fails_on_a_wrong_kernel(flagops_command, after_kernel):
    command = ("check", "swap_blocks", "--dtype", "bf16", *CPU)
    status, output = flagops_command(*command)
    assert status == 0 and "bfloat16 0.0e+00 ok" in output
    after_kernel("swap_blocks", lambda src, dst, pairs: dst[pairs[0, 1], 0, 0, :1].fill_(100))
    status, output = flagops_command(*command)
    assert status == 1 and "MISSED: swap_blocks" in output


def test_check_does_not_pass_what_it_could_not_run(flagops_command, monkeypatch):
    def refuse(*_):
        raise UnsupportedError("not on this device")

    monkeypatch.setattr(registry.OPS["swap_blocks"].runner, "call", refuse)
    status, output = flagops_command("check", "swap_blocks", *CPU)
    assert status == 2 and "not on this device" in output and "All match" not in output


def test_an_op_without_usable_cases_passes_nothing(flagops_command, monkeypatch):
    code = registry.OPS["swap_blocks"].cases_code
    monkeypatch.setattr(code, "value", dataclasses.replace(code.value, accuracy=[]))
    status, output = flagops_command("check", "swap_blocks", *CPU)
    assert status == 2 and "no accuracy cases" in output and "All match" not in output
    monkeypatch.setattr(code, "value", [])
    status, output = flagops_command("bench", "swap_blocks", *CPU)
    assert status == 2 and "swap_blocks: cases: expected a Cases object, got list" in output


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["check", "rotary_shfit"], "did you mean 'rotary_shift'"),
        (["check", ""], "expected the name of an op"),
        (["bench", "--shapes", "absent.yaml"], "absent.yaml"),
        (["bench", "--json", "no/a.json"], "does not exist"),
        (["bench", "--html", "."], "not a regular file"),
        (["bench", "--json", "a", "--markdown", "./a"], "its own file"),
        (["tune", "-o", "."], "not a regular file"),
        (["compare", "a", "b", "--noise", "nan"], "--noise: expected"),
    ],
)
def test_bad_arguments_fail_before_any_work(flagops_command, arguments, words):
    status, output = flagops_command(*arguments)
    assert status == 2 and words in output and "[1/" not in output
    assert not os.listdir()


def test_a_report_never_replaces_a_special_file(bench):
    os.mkfifo("pipe")
    assert bench("--json", "pipe")[0] == 2 and Path("pipe").is_fifo()


def test_bench_writes_each_report(bench, medians):
    medians["PyTorch"] = 4e-3
    Path("a.md").touch(0o600)
    status, output = bench("--json", "a.json", "--markdown", "a.md", "--html", "a.html")
    assert status == 0 and "[3/3]" in output and "Inductor did not run" in output
    assert sorted(os.listdir()) == ["a.html", "a.json", "a.md"]
    assert Path("a.md").stat().st_mode & 0o777 == 0o600
    report = results.load("a.json")
    assert report.complete and [r.speedups["PyTorch"] for r in report.results] == [4] * 3
    assert report.machine["torch"].startswith(torch.__version__.partition("+")[0])
    for name in ("a.md", "a.html"):
        assert report.machine["device"] in Path(name).read_text("utf-8")


def test_bench_fails_on_a_wrong_kernel_and_times_the_rest(bench, after_kernel):
    after_kernel("swap_blocks", lambda src, dst, pairs: dst.zero_())
    status, output = bench("--json", "a.json")
    assert status == 1 and "WRONG RESULTS: swap_blocks" in output
    assert [r.op for r in results.load("a.json").results if r.timings] == ["rotary_embedding"] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_results_and_the_old_files(bench, monkeypatch, number):
    measure, saved = suite.measure, []

    def stop_at_the_second(*arguments, **options):
        if Path("a.partial.json").exists():  # what even SIGKILL would leave
            saved.extend(results.load("a.partial.json").results)
            signal.raise_signal(number)
        return measure(*arguments, **options)

    monkeypatch.setattr(suite, "measure", stop_at_the_second)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for name in ("a.json", "a.md"):
        Path(name).write_text("old")
    try:
        assert bench("--json", "a.json", "--markdown", "a.md")[0] == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert Path("a.json").read_text() == Path("a.md").read_text() == "old"
    partial = results.load("a.partial.json")
    assert not partial.complete and len(saved) == 1 and partial.results == saved
    assert "interrupted" in Path("a.partial.md").read_text("utf-8")


def test_a_failed_write_leaves_the_old_file(bench, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    Path("a.md").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert bench("--markdown", "a.md")[0] == 2
    assert os.listdir() == ["a.md"] and Path("a.md").read_text() == "old"


@pytest.mark.parametrize(
    "ours, others, spread, status",
    [(1.1, 1, 0, 0), (0.2, 1, 0, 0), (1.5, 1, 0, 1), (2, 2, 0, 0), (1.5, 1, 0.4, 0), (4, 2, 0, 1)],
    ids=["noise", "faster", "slower", "busy machine", "wide spread", "slower on a busy machine"],
)
def test_compare(flagops_command, data, report, ours, others, spread, status):
    timings = report.results[0].timings
    for name, old in timings.items():
        timings[name] = type(old)(old.median * (ours if "flagops" in name else others), spread)
    Path("new.json").write_text(report.to_json())
    code, output = flagops_command("compare", data / "results-v1.json", "new.json")
    assert (code, output.count("REGRESSION")) == (status, status)


@pytest.mark.parametrize(
    "threaded, alone, status",
    [
        (3, (1.1, 1.1, 0), 0),
        (1, (2, 1, 0), 0),
        (1, (1, 2, 0), 0),
        (1, (1.5, 1.5, 0.6), 0),
        (1, (1.5, 1.5, 0), 1),
        (5, (1, 1, 0), 1),
    ],
    ids=[
        "cores moved",
        "busy machine",
        "faster yardstick",
        "wide spread",
        "slower",
        "lost threads",
    ],
)
def test_compare_on_a_cpu(flagops_command, report, threaded, alone, status):
    first = report.results[0]
    first.one_thread = results.OneThread(1, 1, 0)
    Path("old.json").write_text(report.to_json())
    first.one_thread = results.OneThread(*alone)
    for name in (results.OURS, results.DIRECT):
        first.timings[name] = timing.Timing(first.timings[name].median * threaded, 0)
    Path("new.json").write_text(report.to_json())
    code, output = flagops_command("compare", "old.json", "new.json")
    assert (code, output.count("REGRESSION")) == (status, status)


def test_a_slowed_kernel_fails_compare(bench, flagops_command, after_kernel, monkeypatch):
    """The clock ticks once for each reading, and once more for a slowed call: half its speed."""
    ticks, threads = itertools.count(), set()
    clock = types.SimpleNamespace(perf_counter=lambda: next(ticks) / 1024)
    monkeypatch.setattr(timing, "time", clock)
    before = torch.get_num_threads()
    assert bench("--json", "a.json")[0] == bench("--json", "b.json")[0] == 0
    after_kernel("swap_blocks", lambda *_: (next(ticks), threads.add(torch.get_num_threads())))
    assert bench("--json", "slow.json")[0] == 0
    assert threads == {1, before} and torch.get_num_threads() == before
    assert flagops_command("compare", "a.json", "b.json")[0] == 0
    status, output = flagops_command("compare", "a.json", "slow.json")
    (line,) = (line for line in output.splitlines() if "REGRESSION" in line)
    assert status == 1 and line.startswith("swap_blocks") and "on one thread +100%" in line


def test_compare_fails_on_results_that_have_gone(flagops_command, data, report):
    old, all_of_them = data / "results-v1.json", report.results
    untimed = dataclasses.replace(all_of_them[2], timings={}, skipped="not on this device")
    for report.results in (all_of_them[:2], [*all_of_them[:2], untimed]):
        Path("new.json").write_text(report.to_json())
        status, output = flagops_command("compare", old, "new.json")
        (line,) = (line for line in output.splitlines() if "REGRESSION" in line)
        assert status == 1 and line.startswith("rotary_embedding")
        assert flagops_command("compare", old, "new.json", "cache")[0] == 0


def test_check_names_the_ops_that_it_did_not_run(flagops_command, monkeypatch):
    def decline(*arguments):
        raise UnsupportedError("not on this device")

    monkeypatch.setattr(registry.OPS["moe_sum"].runner, "call", decline)
    status, output = flagops_command("check", "moe_sum", "swap_blocks", "--dtype=bf16", *CPU)
    assert status == 0 and "Not run: moe_sum\n" in output and "All match" not in output


def test_bench_overwrites_neither_an_input_nor_a_file_beside_its_report(
    bench, flagops_command, data
):
    Path("a.partial.json").write_text("mine")
    assert bench("--json", "a.json")[0] == 0
    assert [x.read_text() for x in Path().glob("a.partial*")] == ["mine"]
    Path("in.yaml").write_text(shapes := (data / "shapes-v1.yaml").read_text())
    Path("link").symlink_to("in.yaml")
    Path("empty.yaml").write_text("")
    for flags in (
        "--shapes in.yaml --json link",
        "--model m --prompts in.yaml --html in.yaml",
        "--model m --config empty.yaml --markdown empty.yaml",
    ):
        status, output = flagops_command("bench", *flags.split())
        assert status == 2 and "got an input of this command" in output
    assert Path("in.yaml").read_text() == shapes


def test_compare_fails_on_a_wrong_result_and_on_nothing_in_common(flagops_command, data, report):
    first = report.results[0]
    first.timings, first.wrong, first.skipped = {}, True, "WRONG"
    unpaired = dataclasses.replace(first, shape={})
    for report.results, status in (([first], 1), ([unpaired], 1), ([], 2)):
        Path("new.json").write_text(report.to_json())
        assert flagops_command("compare", data / "results-v1.json", "new.json")[0] == status


@pytest.fixture
def tuned(flagops_command, data, medians):
    def run(name, status=0):
        shapes = ("--shapes", data / "shapes-v1.yaml")
        assert flagops_command("tune", name, *shapes, *CPU)[0] == status
        return yaml.safe_load(Path("flagops.yaml").read_text())

    return run


def test_tune_writes_the_best_tile_and_enable_loads_it(tuned, medians):
    op, cpu = registry.OPS["swap_blocks"], torch.device("cpu")
    arguments = op.cases.make(Inputs(op.dtypes[0]), **op.cases.accuracy[0])
    op.runner.launches(arguments, target := op.runner.target(cpu))
    best = next({name: sizes[1]} for name, sizes in target.choices.items() if sizes[1:])
    medians.update({str(best): 1e-4, "PyTorch": 5e-3})
    config = tuned(op.name)
    assert config["tiles"] == {op.name: best} and config["device"] == hardware.name(cpu)
    with flagops.enabled(config="flagops.yaml"):
        assert flagops.status()[op.name].patched and op.runner.target(cpu).tiles == best


def test_tune_leaves_out_an_op_that_loses(tuned, medians):
    medians["PyTorch"] = 5e-4
    assert tuned("swap_blocks")["tiles"] == {}
    with flagops.enabled(config="flagops.yaml"):
        status = flagops.status()
        assert not status["swap_blocks"].patched and status["copy_blocks"].patched


def test_tune_fails_on_a_wrong_op_and_leaves_it_out(tuned, after_kernel):
    after_kernel("swap_blocks", lambda src, dst, pairs: dst.zero_())
    assert "swap_blocks" not in tuned("swap_blocks", status=1)["include"]


def test_beating_pytorch_does_not_turn_on_an_op_that_is_off(tuned, medians, monkeypatch):
    monkeypatch.setattr(registry.OPS["swap_blocks"], "default", frozenset())
    medians["PyTorch"] = 5e-3
    assert "swap_blocks" not in tuned("swap_blocks")["include"]


def test_a_config_from_another_device_is_noticed(tuned, caplog):
    config = tuned("swap_blocks") | {"device": "Other", "tiles": {"swap_blocks": {"BLOCK": 8}}}
    Path("flagops.yaml").write_text(yaml.safe_dump(config))
    with flagops.enabled(config="flagops.yaml"):
        assert "tuned for Other" in caplog.text and not settings.configure().tiles


def test_the_demo_calls_vllms_names_and_writes_the_report(tmp_path, monkeypatch, capsys, medians):
    page, demo = tmp_path / "build/a.html", Path(__file__).parents[2] / "examples/demo.py"
    ops = ["rotary_embedding", "rotary_shift"]
    monkeypatch.setattr(sys, "argv", ["demo", *ops, "--html", str(page), *CPU])
    assert runpy.run_path(demo)["main"]() == 0
    output = capsys.readouterr().out
    assert "torch.ops._C.rotary_embedding" in output and "torch.ops.flagops.rotary_shift" in output
    assert output.count("matches") == 2 and "<svg" in page.read_text("utf-8")
