"""What is wrong with this set-up, and how to cure it."""

from collections.abc import Iterator

from flagops.doctor import machine, serving
from flagops.doctor.findings import Finding, isolated


def examine(verbose: bool = False) -> Iterator[Finding]:
    """Changes nothing in this process, and survives whatever the checks do."""
    yield machine.versions()
    yield machine.cache()
    yield from isolated("devices", machine.devices, "reinstall torch and the GPU's driver")
    yield from isolated("compiler", machine.compiler, machine.compiler_cure())
    yield from serving.settings()
    yield from isolated("vLLM", lambda: serving.plugin_in_vllm(verbose), serving.REINSTALL)
