"""Serves an op's calls: checks and plans once per signature, then replays."""

from __future__ import annotations

import ctypes
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from flagops.checks import expected
from flagops.errors import ArgumentError, UnsupportedError
from flagops.runtime import driver, hardware, overlap, recording, settings, tensors
from flagops.runtime.functions import PlainFunction
from flagops.runtime.launcher import Draft, drafted
from flagops.runtime.plan import HostCall, Launch, Target
from flagops.runtime.plan_cache import Plan, PlanCache, signature
from flagops.runtime.schema import Schema
from flagops.runtime.spec import TensorSpec

if TYPE_CHECKING:
    from flagops.runtime.cpu.program import CpuProgram
    from flagops.runtime.gpu.program import GpuProgram

_REHEARSED_MULTIPROCESSORS = 108
_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


@contextmanager
def preparing() -> Iterator[None]:
    """Inside, in every thread, a call only plans and compiles. It neither runs nor counts.

    A CPU's builds go in parallel, and have ended when the block does. One that fails is left for
    the real call to report.
    """
    calls = {runner: runner.call for runner in _runners}
    with ThreadPoolExecutor(hardware.usable_cpus()) as pool:
        try:
            for runner in calls:
                runner.call = functools.partial(runner.prepare, pool)
            yield
        finally:
            for runner, call in calls.items():
                runner.call = call


def unavailable(device: torch.device) -> str | None:
    """Why no kernel can run on `device`, if that is so."""
    if device.type == "cuda":
        return None if torch.cuda.is_available() else "torch sees no GPU"
    if device.type != "cpu":
        return f"there is no back end for {device.type} devices"
    try:
        driver.library()
    except UnsupportedError as error:
        return str(error)
    return None


class Runner:
    """`call(*arguments)` runs the op. It becomes native code after the first call."""

    def __init__(
        self,
        name: str,
        schema: Schema,
        launcher: Callable[[], Callable[..., Any]],
        mixed_devices: bool = False,
    ) -> None:
        self.name = name
        self.schema = schema
        self.call: Callable[..., Any] = self._call_in_python
        self.tiles: Mapping[str, int] | None = None  # overrides the process's settings
        self._launcher = launcher
        self._mixed_devices = mixed_devices
        self._function = PlainFunction(schema)
        self._counter = ctypes.c_int64()
        self._cache = PlanCache()
        _runners.add(self)

    @property
    def calls(self) -> int:
        return self._counter.value

    @calls.setter
    def calls(self, count: int) -> None:
        self._counter.value = count

    @property
    def plans(self) -> bool:
        """Whether the implementation yields launches. If not, it is a plain function of tensors."""
        return inspect.isgeneratorfunction(self._launcher())

    def forget(self) -> None:
        self._cache.clear()

    def target(self, device: torch.device) -> Target:
        tiles = settings.current().tiles.get(self.name, {}) if self.tiles is None else self.tiles
        if device.type == "cuda":
            from flagops.runtime.gpu.program import describe

            arch, workers = describe(device)
            return Target(arch, True, workers, tiles)
        if device.type != "cpu":
            raise UnsupportedError(unavailable(device))
        if settings.current().gpu_tiles:
            return Target("cpu", True, _REHEARSED_MULTIPROCESSORS, tiles)
        return Target("cpu", False, torch.get_num_threads(), tiles)

    def launches(
        self, arguments: Sequence[Any], target: Target | None = None
    ) -> tuple[list[Launch | HostCall], torch.device]:
        """Check the arguments and plan for `target`, by default their own device."""
        described, specs = self.schema.describe(arguments)
        overlap.sharing(specs, ())
        return self._run_launcher(described, specs, target)[:2]

    def _run_launcher(
        self, described: list[Any], specs: list[TensorSpec], target: Target | None = None
    ) -> Draft:
        device = self._device(specs)
        target = target or self.target(device)
        launcher = self._launcher()(target, *described)
        return drafted(launcher, target, device, len(specs), self.schema.returns)

    def _device(self, specs: list[TensorSpec]) -> torch.device:
        for spec in specs:
            if spec.device != specs[0].device and not self._mixed_devices:
                raise spec.error(f"device {specs[0].device}, as for {specs[0].name}", spec.device)
        return next((s.device for s in specs if s.device.type != "cpu"), torch.device("cpu"))

    def _draft(self, arguments: Sequence[Any]) -> Draft | frozenset[int]:
        described, specs = self.schema.describe(arguments)
        given = list(tensors.each(arguments))
        if lazy := frozenset(slot for slot, x in enumerate(given) if tensors.is_lazy(x)):
            return lazy
        target = self.target(self._device(specs))
        placed = overlap.placing(given)
        # The launcher may need other strides than a view has, so what is copied anyway comes first.
        if copied := overlap.sharing(specs, placed, [set(range(len(specs)))]).copied:
            return copied
        draft = self._run_launcher(described, specs, target)
        copied, groups = overlap.sharing(specs, placed, target.in_place)
        return copied or draft._replace(groups=groups)

    def _plan(self, arguments: Sequence[Any]) -> Plan | frozenset[int]:
        if isinstance(draft := self._draft(arguments), frozenset):
            return draft
        actions, device, results, groups = draft
        if len(draft.launches) == len(actions):
            return Plan([_program(draft.launches, device, groups)], results, set())
        each = [
            x.run if isinstance(x, HostCall) else _program([x], device, groups) for x in actions
        ]
        return Plan(each, results, set())

    def prepare(self, pool: Executor, *arguments: Any) -> None:
        if not self.plans:
            return
        if isinstance(draft := self._draft(arguments), frozenset):
            return self.prepare(pool, *tensors.with_copies(arguments, draft))
        _, device, results, groups = draft
        if device.type == "cuda":
            from flagops.runtime.gpu.program import GpuProgram

            with torch.cuda.device(device):
                given = [*tensors.each(arguments), *_allocated(results)]
                GpuProgram(draft.launches, device).compiled_for(given)
            return
        from flagops.runtime.cpu.program import start_builds

        start_builds(pool, draft.launches, settings.current().checked, groups)

    def _call_in_python(self, *arguments: Any) -> Any:
        return self._serve(None, arguments)

    def _serve(self, native_key: bytes | None, arguments: tuple[Any, ...], failure: int = 0) -> Any:
        if listener := recording.thread.listener:
            return listener.call_op(self, arguments)
        try:
            if native_key is None and tensors.belongs_to_dispatcher(arguments):
                return self._dispatch(arguments)
            written = self.schema.outputs(arguments)
            result = self._run(native_key, arguments, failure)
        except (ArgumentError, UnsupportedError) as error:
            if not str(error).startswith(f"{self.name}: "):
                error.args = (f"{self.name}: {error}",)
            raise
        torch.autograd.graph.increment_version(written)
        self._counter.value += 1
        return result

    def _dispatch(self, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(torch.ops.flagops, self.name)(*arguments)
        except (TypeError, NotImplementedError):  # how a subclass says that it lacks an op
            self.schema.describe(arguments)
            raise

    def _find(
        self, arguments: tuple[Any, ...], given: list[torch.Tensor]
    ) -> tuple[Any, Plan | frozenset[int] | None]:
        """The call's signature, and its plan unless the op has none. Fills `given`."""
        try:
            key = signature(arguments, given), overlap.placing(given)
            plan = self._cache.plans.get(key)
        except (TypeError, RuntimeError):
            self.schema.describe(arguments)  # names the argument that has no signature
            kinds = ", ".join(type(value).__name__ for value in arguments)
            raise expected("arguments", "dense tensors and plain values", kinds) from None
        if plan is None and self.plans:
            plan = self._plan(arguments)
            self._cache.add(key, plan)
        return key, plan

    def recorded(
        self, arguments: tuple[Any, ...]
    ) -> tuple[recording.Encoded | None, list[torch.Tensor]]:
        """What the driver would replay for this call, if it can; and the call's tensors."""
        given: list[torch.Tensor] = []
        _, plan = self._find(arguments, given)
        if not isinstance(plan, Plan) or plan.results or len(plan.programs) != 1:
            return None, given
        return getattr(plan.programs[0], "recorded", lambda: None)(), given

    def _run(self, native_key: bytes | None, arguments: tuple[Any, ...], failure: int = 0) -> Any:
        given: list[torch.Tensor] = []
        key, plan = self._find(arguments, given)
        if plan is None:
            return self._function(key, self._launcher(), arguments)
        if isinstance(plan, frozenset):
            return self._run(None, tensors.with_copies(arguments, plan))
        programs, results = plan.programs, _allocated(plan.results)
        if failure > 0:  # a replay has written something, so it must not be repeated
            raise programs[0].failure(failure, given)
        for program in programs:
            program(given + results)
        if results:
            return tuple(results) if len(results) > 1 else results[0]
        if len(programs) == 1 and (encoded := getattr(programs[0], "encoded", None)):
            if native_key:
                plan.native_keys.add(native_key)
                self._cache.native[native_key] = encoded
            elif self.call == self._call_in_python:
                writes = bytes(parameter.mutated for parameter in self.schema.parameters)
                replay = driver.make_replay(self._cache.native, self._serve, self._counter, writes)
                self.call = replay or self.call


def _allocated(results: list[TensorSpec]) -> list[torch.Tensor]:
    return [torch.empty(spec.shape, dtype=spec.dtype, device=spec.device) for spec in results]


def _program(
    launches: list[Launch], device: torch.device, groups: Mapping[int, int]
) -> CpuProgram | GpuProgram:
    if device.type == "cuda":
        from flagops.runtime.gpu.program import GpuProgram

        return GpuProgram(launches, device)
    from flagops.runtime.cpu.program import CpuProgram

    return CpuProgram(launches, settings.current().checked, groups)
