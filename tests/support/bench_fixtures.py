from pathlib import Path

import pytest

from flagops import cli, registry
from flagops.bench import results, timing


@pytest.fixture
def data():
    return Path(__file__).parents[1] / "data"


@pytest.fixture
def report(data):
    return results.load(data / "results-v1.json")


@pytest.fixture
def flagops_command(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = cli.main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def medians(monkeypatch):
    """Stands in for the clock. Each contender runs once, and takes the time set here or 1 ms."""
    seconds = {}

    def interleaved(stopwatches, _):
        for stopwatch in stopwatches.values():
            stopwatch()
        return {name: timing.Timing(seconds.get(name, 1e-3), 0.0) for name in stopwatches}

    monkeypatch.setattr(timing, "interleaved", interleaved)
    return seconds


@pytest.fixture
def after_kernel(monkeypatch):
    """`after_kernel(name, fault)` makes an op call `fault(*arguments)` after its kernel."""

    def install(name, fault):
        runner = registry.OPS[name].runner

        def call(*arguments):
            runner._call_in_python(*arguments)
            fault(*arguments)

        monkeypatch.setattr(runner, "call", call)

    return install
