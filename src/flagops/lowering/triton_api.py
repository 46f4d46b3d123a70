"""Every use of Triton's internals: getting a kernel's IR, and compiling without a GPU."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from flagops._errors import LoweringError, UnsupportedError
from flagops.runtime.plan import Launch

_ELEMENTS = {
    **{torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"},
    **{torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5", torch.bool: "u1"},
    **{torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8"},
    **{torch.uint64: "u64", torch.uint32: "u32", torch.uint16: "u16", torch.uint8: "u8"},
}
_NEEDS_TRITONS_LAUNCHER = (
    *("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"),
    "instrumentation_mode",
)


@dataclass(frozen=True)
class Specialisation:
    """A kernel with its argument types and compile-time constants, for the CPU."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]

    @property
    def name(self) -> str:
        return self.kernel.__name__.strip("_")

    def identity(self) -> str:
        """Text that changes whenever the IR could."""
        constants = [(path, getattr(v, "cache_key", None) or repr(v)) for path, v in self.constants]
        source = self.kernel.fn.__code__.co_filename, self.kernel.cache_key
        return repr((triton.__version__, source, self.types, constants))

    def triton_ir(self) -> str:
        # The front end needs some back end's options. Registering one of our own would make vLLM
        # send its kernels to it, so NVIDIA's are borrowed; nothing below touches a GPU.
        backend = make_backend(GPUTarget("cuda", 90, 32))
        settings = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
        options = backend.parse_options(settings)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options) | {"min_dot_size": lambda *_: (1, 1, 1)}
        signature = dict(zip(self.kernel.arg_names, self.types, strict=True))
        source = ASTSource(self.kernel, signature, dict(self.constants))
        try:
            module = source.make_ir(
                backend.target, options, hooks, backend.get_module_map(), context
            )
        except triton.CompilationError as error:
            raise LoweringError(f"Triton cannot compile {self.name}: {error}") from error
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        passes.common.add_canonicalizer(manager)
        passes.common.add_cse(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, "flagops")
        return module.str()


def specialise(launch: Launch) -> tuple[Specialisation, list[Any]]:
    """A launch's specialisation and run-time arguments. As on a GPU, a 1 becomes a constant."""
    if not isinstance(launch.kernel, JITFunction):
        raise UnsupportedError("CPU kernels cannot be built while TRITON_INTERPRET is set")
    constants, arguments = [], []

    def type_of(value: Any, path: tuple[int, ...], constant: bool, fold_ones: bool) -> Any:
        if isinstance(value, tuple) and not constant:
            return tuple(type_of(item, (*path, i), False, True) for i, item in enumerate(value))
        is_one = fold_ones and type(value) is int and value == 1
        if constant or is_one or value is None or isinstance(value, bool):
            constants.append((path, value))
            return "constexpr"
        arguments.append(value)
        if isinstance(value, int):
            return "i32" if -(2**31) <= value < 2**31 else "i64"
        return "fp32" if isinstance(value, float) else "*" + _ELEMENTS[value.dtype]

    types = tuple(
        type_of(value, (parameter.num,), parameter.is_constexpr, not parameter.do_not_specialize)
        for parameter, value in zip(launch.kernel.params, launch.arguments.values(), strict=True)
    )
    return Specialisation(launch.kernel, types, tuple(constants)), arguments


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor argument."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@contextmanager
def _compiling(launch: Launch) -> Iterator[dict[str, Any]]:
    """Gives the launch's compiler options, and turns a compiler's failure into our error."""
    try:
        yield launch.options | {"enable_fp_fusion": True}
    except (triton.TritonError, RuntimeError) as error:  # a failed MLIR pass is a RuntimeError
        raise LoweringError(f"Triton cannot compile {launch.kernel.__name__}: {error}") from error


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

    def __init__(self, launch: Launch, arguments: Sequence[Any]) -> None:
        self._launch = launch
        with _compiling(launch) as options:
            self._binary = launch.kernel.run(*arguments, grid=launch.grid, warmup=True, **options)
            self.run: Callable[..., None] = self._binary[launch.grid]

    def plain_launch(self) -> PlainLaunch | None:
        """None where only Triton's own launcher will do, or its calling convention is unknown."""
        binary, facts = self._binary, self._binary.metadata
        if facts.target.backend != "cuda" or facts.num_ctas != 1:
            return None
        if any(getattr(facts, name, False) for name in _NEEDS_TRITONS_LAUNCHER):
            return None
        kinds, values = binary.src.signature.values(), self._launch.arguments.values()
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

    def __init__(self, arch: str, launch: Launch, arguments: Sequence[Any]) -> None:
        is_nvidia = arch.startswith("sm_")
        target = GPUTarget("cuda", int(arch[3:]), 32) if is_nvidia else GPUTarget("hip", arch, 64)
        backend, kernel = make_backend(target), launch.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        with _compiling(launch) as settings:
            bound, specialisation, rest = bind(*arguments, **settings)
            options, *source = kernel._pack_args(backend, settings, bound, specialisation, rest)
        self.key = repr((arch, kernel.cache_key, specialisation, settings))  # equal: one binary
        self._launch, self._target, self._options = launch, target, options.__dict__
        self._source = ASTSource(kernel, *source)

    def compile(self) -> Mapping[str, Any]:
        """Each stage's output: "ptx" and "cubin", or "amdgcn" and "hsaco", among others."""
        with _compiling(self._launch):
            return triton.compile(self._source, target=self._target, options=self._options).asm


def ptxas_path(arch: str) -> str:
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(int(arch[3:])).path


def cuobjdump_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path
