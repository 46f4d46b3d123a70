"""Launches that Triton itself makes, as `kernel[grid](...)`, through `flagops_triton`."""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.lowering import triton_api
from flagops.runtime import driver, recording, settings, tensors
from flagops.runtime.cpu.kernel import EVEN_SHARES, ON_DEMAND, SERIAL, Extent, HostKernel, extent
from flagops.runtime.driver.encoding import Encoder, check_argument_count, word
from flagops.runtime.spec import TensorSpec

UNFUSED = "// enable_fp_fusion=False\n"  # ends the IR of a kernel that was compiled so
_THREADED_SECONDS = 20e-6  # a launch that would take less stays on the calling thread
_FEW_PROGRAMS = 2048  # up to here they may be uneven, and handing them out singly costs little
_NARROW = {"fp16": torch.float16, "bf16": torch.bfloat16}
_HAS_TF32_FLAG = "round_f32_to_tf32" in {
    field.name for field in dataclasses.fields(TensorDescriptor)
}

# Written out for each signature, since a loop over the arguments would double a launch's cost.
_LAUNCH = """
def launch(x, y, z, stream, kernel, packed, metadata, enter, leave, {names}):
    if x <= 0 or y <= 0 or z <= 0:
        return
    self.count.calls += 1
    if settings.current().checked:
        return self.run_checked(kernel, (x, y, z), [{extents}])
    programs = x * y * z
    threads = programs > 1 and programs * self.seconds > {threshold}
    schedule = {serial} if not threads else {on_demand} if programs <= {few} else {even}
    plain = kernel.plain
    plan = pack(1, 0, 0, 0, 0, plain.address, x, y, z, schedule, plain.stack_bytes, {count},
                {words})
    start = clock()
    status = run_plan(plan, None)
    self.seconds = (clock() - start) / programs * (1 + threads)
    if status:
        raise plain.failure(status)
    if thread.listener:
        self.note(plain, (x, y, z), [{noted}])
"""


class _Count:
    calls = 0


counts: defaultdict[str, _Count] = defaultdict(_Count)  # of launches, by the kernel's name


@contextmanager
def on_cpu(checked: bool = False) -> Iterator[None]:
    if type(checked) is not bool:
        raise expected("on_cpu: checked", "True or False", repr(checked))
    if not triton_api.has_back_end():
        raise UnsupportedError(
            "on_cpu: Triton has not found the flagops back end: install flagops with pip, and "
            "leave TRITON_BACKENDS_IN_TREE unset"
        )
    with (
        triton_api.driving_the_cpu(),
        settings.configured(checked=checked or settings.current().checked),
    ):
        yield


@functools.cache
def hide_from_dynamo() -> None:
    """Without a GPU, Dynamo does not know a launch, and would trace into Triton's compiler.

    `torch.compiler.disable` would import all of Dynamo, and slow every launch.
    """
    frames = torch._C._dynamo.eval_frame  # noqa: SLF001 (see above)
    skip = frames._FrameAction.SKIP  # noqa: SLF001 (likewise)
    never = frames._FrameExecStrategy(skip, skip)  # noqa: SLF001 (likewise)
    for function in (triton.JITFunction.run, triton.runtime.Autotuner.run, triton.compile):
        frames.set_code_exec_strategy(function.__code__, never)


class Kernel:
    """What Triton holds as a loaded function. Each form is built when it is first needed."""

    def __init__(self, name: str, triton_ir: str) -> None:
        flags = ["-ffp-contract=off"] if triton_ir.endswith(UNFUSED) else []
        self._build = functools.partial(
            HostKernel, name.strip("_")[:100], triton_ir, lambda: triton_ir, flags=flags
        )

    @functools.cached_property
    def plain(self) -> HostKernel:
        return self._build(False)

    @functools.cached_property
    def checked(self) -> HostKernel:
        return self._build(True)


def _leaves(kind: Any, code: str, name: str) -> Iterator[tuple[str, str, str]]:
    """The type, Python expression and name of each word that the kernel takes."""
    if isinstance(kind, tuple):
        for index, item in enumerate(kind):
            yield from _leaves(item, f"{code}[{index}]", f"{name}[{index}]")
    elif kind.startswith("tensordesc"):
        axes = range(kind.partition("]")[0].count(",") + 1)
        layout = [("i64", f"{code}.{x}[{i}]", name) for x in ("shape", "strides") for i in axes]
        flags = [f"{code}.padding == 'nan'"]
        flags += [f"{code}.round_f32_to_tf32"] if _HAS_TF32_FLAG else []
        yield from [
            ("*", f"{code}.base", name),
            *layout,
            *(("u1", x, name) for x in flags),
            *layout,
        ]
    elif kind != "constexpr":
        yield kind, code, name


def _word(kind: str, code: str, name: str) -> tuple[str, str]:
    """`struct`'s format, and the expression to pack."""
    if kind.startswith("*"):
        plain = f"type({code}) is Tensor and {code}.is_cpu and {code}.data_ptr()"
        return "q", f"({plain} or self.extent({code}, {name!r})[0])"
    if kind in ("i1", "u1"):
        return "q", f"(-1 if {code} else 0)"
    if kind in _NARROW:
        return "q", f"bits({code}, {kind!r})"
    if kind == "u64":
        return "q", f"({code} + 2**63) % 2**64 - 2**63"
    return ("d", f"float({code})") if kind.startswith("f") else ("q", code)


def _bits(number: float, kind: str) -> int:
    return int(torch.tensor(number, dtype=_NARROW[kind], device="cpu").view(torch.int16))


class _Launcher:
    def __init__(self, name: str) -> None:
        self.name, self.count = name, counts[name]
        self.seconds = 1.0  # that a program took last time

    def extent(self, value: Any, parameter: str) -> Extent:
        name = f"{self.name}: {parameter}"
        if value is None or isinstance(value, int):
            return value or 0, 2**63 - 1
        if type(value) is torch.Tensor and value.is_cpu and not value.numel():  # vLLM passes these
            return value.data_ptr(), value.data_ptr()
        tensor = getattr(value, "base", value)  # as from triton.reinterpret
        if str(device := getattr(tensor, "device", "cpu")) != "cpu":
            raise expected(
                name, "a tensor on the CPU, where flagops runs this kernel", f"one on {device}"
            )
        if not isinstance(tensor, torch.Tensor):
            return value.data_ptr(), 2**63 - 1
        if kind := tensors.lacks_memory(tensor):
            raise tensors.refusal(name, kind)
        if tensor.numel() and not tensor.data_ptr():
            raise tensors.refusal(name, "one without memory")
        return extent(tensor)

    def run_checked(self, kernel: Kernel, grid: tuple[int, ...], arguments: list[Extent]) -> None:
        recording.refuse("a kernel in the checked mode")
        if status := kernel.checked.run_checked(grid, arguments, arguments):
            raise kernel.checked.failure(status)

    def note(self, kernel: HostKernel, grid: tuple[int, ...], arguments: list[Any]) -> None:
        """Tells a capture of the launch. Each argument is a value, and the word that it became."""
        given: list[torch.Tensor] = []
        sources = []
        for value, number in arguments:
            if isinstance(tensor := getattr(value, "base", value), torch.Tensor):
                number = TensorSpec("", len(given), tensor.dtype, (), (), tensor.device)
                given.append(tensor)
            sources.append(number)
        programs, encoder = math.prod(grid), Encoder()
        schedule = ON_DEMAND if programs <= _FEW_PROGRAMS else EVEN_SHARES
        if programs == 1 or programs * self.seconds <= _THREADED_SECONDS:
            schedule = SERIAL
        encoder.add(kernel.address, grid, schedule, kernel.stack_bytes, sources)
        encoded = recording.Encoded(encoder.plan(False), 0, lambda code, _: kernel.failure(code))
        assert recording.thread.listener
        recording.thread.listener.note_launch(encoded, given, self.count)


def launcher(name: str, signature: dict[str, Any]) -> Callable[..., None]:
    """The function that Triton calls with a grid, a `Kernel` and every argument."""
    leaves = [
        leaf
        for i, (key, kind) in enumerate(signature.items())
        for leaf in _leaves(kind, f"a{i}", key)
    ]
    check_argument_count(name, len(leaves))
    words = [_word(*leaf) for leaf in leaves]
    extents = (
        f"self.extent({code}, {key!r})" if kind.startswith("*") else f"(word({packed}), 0)"
        for (kind, code, key), (_, packed) in zip(leaves, words, strict=True)
    )
    source = _LAUNCH.format(
        names=", ".join(f"a{i}" for i in range(len(signature))),
        extents=", ".join(extents),
        noted=", ".join(f"({x[1]}, {y[1]})" for x, y in zip(leaves, words, strict=True)),
        count=len(words),
        words=", ".join(code for _, code in words),
        threshold=_THREADED_SECONDS,
        serial=SERIAL,
        on_demand=ON_DEMAND,
        even=EVEN_SHARES,
        few=_FEW_PROGRAMS,
    )
    # In a plan, a constant is a word of zeros and then its value.
    pack = struct.Struct("12q" + "".join(f"8x{form}" for form, _ in words)).pack
    scope: dict[str, Any] = {"self": _Launcher(name), "settings": settings, "Tensor": torch.Tensor}
    scope |= {"pack": pack, "bits": _bits, "word": word, "clock": time.perf_counter}
    scope |= {"run_plan": driver.library().run_plan, "thread": recording.thread}
    exec(source, scope)
    return scope["launch"]
