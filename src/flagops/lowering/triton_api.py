"""Triton's front end: from a kernel, its argument types and its constants to IR."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import JITFunction

from flagops.errors import UnsupportedError
from flagops.lowering import LoweringError, tuples

_ELEMENTS = {
    **{torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"},
    **{torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5", torch.bool: "u1"},
    **{torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8"},
    **{torch.uint64: "u64", torch.uint32: "u32", torch.uint16: "u16", torch.uint8: "u8"},
}
MODULE = "flagops"  # what Triton is given as a loaded kernel's module
_OURS = "flagops"  # a key among the front end's hooks
_switch = threading.Lock()
_displaced: list[tuple[Any, bool]] = []  # a driver, and whether a back end was named "cpu"
_front_end = threading.Lock()  # it is not known to be thread-safe


@functools.cache
def _keep_loops_unsigned() -> None:
    """Triton's IR forgets that a loop's bounds are unsigned, which its interpreter honours.

    The front end says so only as it casts them. This listens there, in our own builds alone.
    """
    visit = CodeGenerator.visit_For

    def visit_for(generator: Any, node: Any) -> None:
        builder = generator.builder
        if _OURS not in builder.codegen_fns or "create_for_op" in vars(builder):
            return visit(generator, node)
        cast, create, unsigned = builder.create_int_cast, builder.create_for_op, []

        def create_int_cast(value: Any, type_: Any, is_signed: bool) -> Any:
            result = cast(value, type_, is_signed)
            unsigned.extend([result] * (not is_signed))
            return result

        def create_for_op(*arguments: Any) -> Any:
            loop = create(*arguments)
            if any(arguments[0] is value for value in unsigned):
                loop.set_attr("unsignedCmp", builder.get_unit_attr())
            return loop

        builder.create_int_cast, builder.create_for_op = create_int_cast, create_for_op
        try:
            visit(generator, node)
        finally:
            del builder.create_int_cast, builder.create_for_op

    CodeGenerator.visit_For = visit_for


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
        # Errors show a user's path. Ours go by module, so that environments share their builds.
        module = self.kernel.__module__
        place = module if module.startswith("flagops.") else self.kernel.fn.__code__.co_filename
        return repr((triton.__version__, place, self.kernel.cache_key, self.types, constants))

    def triton_ir(self) -> str:
        with _front_end:
            return self._triton_ir()

    def _triton_ir(self) -> str:
        # NVIDIA's options are borrowed, so that ops run even if our back end is not installed.
        # Nothing below touches a GPU.
        backend = make_backend(GPUTarget("cuda", 90, 32))
        settings = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
        options = backend.parse_options(settings)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options) | front_end_hooks()
        signature = dict(zip(self.kernel.arg_names, self.types, strict=True))
        source = ASTSource(self.kernel, signature, dict(self.constants))
        try:
            module = source.make_ir(
                backend.target, options, hooks, backend.get_module_map(), context
            )
        except triton.CompilationError as error:
            raise LoweringError(f"Triton cannot compile {self.name}: {error}") from error
        return simplified(module, context).str()


def front_end_hooks() -> dict[str, Any]:
    _keep_loops_unsigned()
    return {"min_dot_size": lambda *_: (1, 1, 1), _OURS: None}


def simplified(module: Any, context: Any) -> Any:
    """The front end's module with its calls inlined, and only plain pointers."""
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # later front ends do it themselves
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "flagops")
    return module


@functools.cache
def spare_our_kernels() -> None:
    """Triton unloads a kernel through the driver that is active by then, which may be a GPU's."""
    if unload := getattr(CompiledKernel, "__del__", None):
        CompiledKernel.__del__ = lambda kernel: kernel.module == MODULE or unload(kernel)


def has_back_end() -> bool:
    return "flagops" in triton.backends.backends


@contextmanager
def driving_the_cpu() -> Iterator[None]:
    """Triton has one driver for all threads, so the last to leave puts the earlier one back."""
    backends = triton.backends.backends
    with _switch:
        # Triton's public getter would look for a GPU.
        _displaced.append((triton.runtime.driver._active, "cpu" in backends))  # noqa: SLF001
        triton.runtime.driver.set_active(backends["flagops"].driver())
    try:
        yield
    finally:
        with _switch:
            earlier, was_named = _displaced.pop()
            triton.runtime.driver.set_active(earlier)
            if not was_named:
                del backends["cpu"]


def specialise(kernel: Any, values: Iterable[Any]) -> tuple[Specialisation, list[Any]]:
    """A call's specialisation and run-time arguments. As on a GPU, a 1 becomes a constant.

    `values` has one item for each parameter. Anything with a `dtype` stands for a pointer.
    """
    if not isinstance(kernel, JITFunction):
        raise UnsupportedError("CPU kernels cannot be built while TRITON_INTERPRET is set")
    constants, arguments = [], []

    def type_of(value: Any, path: tuple[int, ...], constant: bool, fold_ones: bool) -> Any:
        if isinstance(value, triton.language.constexpr):
            value, constant = value.value, True
        if isinstance(value, tuple) and not constant:
            kinds = (
                type_of(item, (*path, i), False, fold_ones and not tuples.varies(value, i))
                for i, item in enumerate(value)
            )
            return tuples.rebuilt(value, kinds)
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
        for parameter, value in zip(kernel.params, values, strict=True)
    )
    return Specialisation(kernel, types, tuple(constants)), arguments
