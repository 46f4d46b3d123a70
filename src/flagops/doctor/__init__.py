"""What is wrong with this set-up, and how to cure it."""

from collections.abc import Iterator

from flagops.doctor import machine, serving
from flagops.doctor.findings import Finding, isolated
from flagops.doctor.model import Model


def examine(verbose: bool = False, model: Model | None = None) -> Iterator[Finding]:
    """Changes nothing in this process, and survives whatever the checks do."""
    yield machine.versions()
    yield machine.cache()
    yield from isolated("devices", machine.devices, "reinstall torch and the GPU's driver")
    yield from isolated("compiler", machine.compiler, machine.compiler_cure())
    yield from serving.settings()

    def in_vllm() -> Iterator[Finding]:
        has_vllm = yield from serving.plugin_in_vllm(verbose)
        if model:
            yield from model.examine(has_vllm)

    yield from isolated("vLLM", in_vllm, serving.REINSTALL)
