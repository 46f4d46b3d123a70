"""Triton's own compiler: binaries for this GPU, and for one that is absent."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from flagops.lowering import LoweringError, tuples

Options = Mapping[str, Any]  # such as num_warps
_NEEDS_TRITONS_LAUNCHER = (
    *("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"),
    "instrumentation_mode",
)


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor argument."""

    address: int
    dtype: torch.dtype
    span: int = 2**63  # bytes; AMD's back end has faster loads for less than 2 GiB

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.span


@contextmanager
def _compiling(kernel: Any, options: Options) -> Iterator[dict[str, Any]]:
    """Completes the compiler's options, and turns a compiler's failure into our error."""
    try:
        yield {**options, "enable_fp_fusion": True}
    except (triton.TritonError, RuntimeError) as error:  # a failed MLIR pass is a RuntimeError
        raise LoweringError(f"Triton cannot compile {kernel.__name__}: {error}") from error


def _general(value: Any, varies: bool) -> Any:
    """What to compile for: where it varies, a value of its type that Triton finds nothing in."""
    if isinstance(value, tuple):
        items = (_general(item, varies or tuples.varies(value, i)) for i, item in enumerate(value))
        return tuples.rebuilt(value, items)
    if varies and type(value) is int:
        return value | 3
    if not (varies and isinstance(value, torch.Tensor | Pointer)):
        return value
    span = value.span if isinstance(value, Pointer) else value.untyped_storage().nbytes()
    return Pointer(1, value.dtype, span)


def _named(kernel: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    """By name, since `num_stages` may be both a parameter and an option."""
    return {
        p.name: _general(value, p.do_not_specialize) if isinstance(value, tuple) else value
        for p, value in zip(kernel.params, arguments, strict=False)
    }


@dataclass(frozen=True)
class PlainLaunch:
    """What CUDA's driver needs. Numbers among the arguments are bit patterns."""

    kernel: int
    threads: int
    shared: int
    arguments: list[Any]


def _run_time_arguments(kind: Any, value: Any) -> Iterator[tuple[int, Any]]:
    """The width and value of each argument that was not compiled in. 0 is an unknown width."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _run_time_arguments(*pair)
    elif kind == "fp32":
        yield 32, ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value
    elif kind != "constexpr":
        yield 64 if kind.startswith("*") else {"i32": 32, "i64": 64}.get(kind, 0), value


class GpuBinary:
    """A launch, compiled and loaded for the current GPU. `run` takes constants too."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], options: Options, arguments: Sequence[Any]
    ) -> None:
        with _compiling(kernel, options) as settings:
            self._binary = kernel.run(
                grid=grid, warmup=True, **_named(kernel, arguments) | settings
            )
            if self._binary.metadata.target.backend == "cpu":
                raise LoweringError(
                    f"{kernel.__name__}: a GPU's tensors cannot be used inside on_cpu()"
                )
            self.run: Callable[..., None] = self._binary[grid]

    def plain_launch(self, values: Sequence[Any]) -> PlainLaunch | None:
        """None where only Triton's own launcher will do, or its calling convention is unknown.

        `values` stand for the arguments, and those that were not compiled in are passed on.
        """
        binary, facts = self._binary, self._binary.metadata
        if facts.target.backend != "cuda" or facts.num_ctas != 1:
            return None
        if any(getattr(facts, name, False) for name in _NEEDS_TRITONS_LAUNCHER):
            return None
        kinds = binary.src.signature.values()
        # Triton appends two pointers, to scratch memory that such a kernel does not use.
        arguments = [*_run_time_arguments(tuple(kinds), tuple(values)), (64, 0), (64, 0)]
        entry = re.search(r"\.entry \w+\((.*?)\)", binary.asm.get("ptx", ""), re.DOTALL)
        widths = re.findall(r"\.param \.[a-z](\d+)", entry[1]) if entry else []
        if list(map(int, widths)) != [width for width, _ in arguments]:
            return None
        threads = 32 * facts.num_warps
        return PlainLaunch(binary.function, threads, facts.shared, [x for _, x in arguments])


class OfflineKernel:
    """What a launch on `arch` ("sm_90", "gfx942") would compile, without needing that GPU."""

    def __init__(self, arch: str, kernel: Any, options: Options, arguments: Sequence[Any]) -> None:
        is_nvidia = arch.startswith("sm_")
        target = GPUTarget("cuda", int(arch[3:]), 32) if is_nvidia else GPUTarget("hip", arch, 64)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        with _compiling(kernel, options) as settings:
            bound, specialisation, rest = bind(**_named(kernel, arguments) | settings)
            # Triton has no public way to specialise for a device that is absent.
            pack = kernel._pack_args  # noqa: SLF001
            parsed, *source = pack(backend, settings, bound, specialisation, rest)
        self.key = repr((arch, kernel.cache_key, specialisation, settings))  # equal: one binary
        self.name = kernel.__name__
        self._kernel, self._target, self._options = kernel, target, parsed.__dict__
        self._source = ASTSource(kernel, *source)

    def compile(self) -> Mapping[str, Any]:
        """Each stage's output: "ptx" and "cubin", or "amdgcn" and "hsaco", among others."""
        with _compiling(self._kernel, self._options) as options:
            return triton.compile(self._source, target=self._target, options=options).asm


@contextmanager
def recording_launches(arch: str) -> Iterator[list[OfflineKernel]]:
    """Inside, `kernel[grid](...)` runs nothing, and is listed as it would be compiled."""
    launched: list[OfflineKernel] = []

    def record(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        launched.append(OfflineKernel(arch, kernel, keywords, arguments))

    run, JITFunction.run = JITFunction.run, record
    try:
        yield launched
    finally:
        JITFunction.run = run


def ptxas_path(arch: str) -> str:
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(int(arch[3:])).path


def cuobjdump_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path
