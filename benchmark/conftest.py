import contextlib
import sys
from pathlib import Path
from typing import Any

import pytest
import torch

from flagops.bench.reports import text
from flagops.bench.results import Report, describe_machine
from flagops.cli import options

_TESTS = Path(__file__).resolve().parents[1] / "tests"
_REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="one shape per op, no Inductor")
    # tests/conftest.py has the same option, and may load before or after this file.
    if not any(Path(word).resolve().is_relative_to(_TESTS) for word in sys.argv[1:]):
        with contextlib.suppress(ValueError):
            parser.addoption("--device", default="cpu", help="cpu, cuda or cuda:N")


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> torch.device:
    return options.device(request.config.getoption("--device", "cpu"))


@pytest.fixture(scope="session")
def report(request: pytest.FixtureRequest, device: torch.device) -> Report:
    """Gathers every op's results for one table at the end."""
    return request.config.stash.setdefault(_REPORT, Report(describe_machine(device), complete=True))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _REPORT in config.stash:
        terminalreporter.section("flagops benchmark")
        terminalreporter.line(text.terminal(config.stash[_REPORT]))
