"""Triton's compiler for the target "cpu".

Triton's cache keeps only the IR. The library goes to flagops' own, whose key covers the CPU.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import triton
from triton.backends.compiler import BaseBackend, GPUTarget

TARGET = GPUTarget("cpu", "flagops", 1)
# Every kernel claims all of it. Launchers divide the two, and rightly get one program for a thread.
SHARED_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    debug: bool = False
    sanitize_overflow: bool = False
    enable_fp_fusion: bool = True
    backend_name: str = "cpu"
    arch: str = "cpu"
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 0
    # A GPU's options mean nothing here, but Triton refuses a launch that names an unknown one.
    num_warps: int = 1
    num_ctas: int = 1
    num_stages: int = 1
    warp_size: int = 1
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False
    enable_reflect_ftz: None = None
    maxnreg: None = None
    ptx_options: None = None
    ptx_version: None = None
    sched4reg: None = None
    clc: None = None
    min_shared_mem: None = None
    extern_libs: None = None
    ir_override: None = None
    waves_per_eu: None = None
    matrix_instr_nonkdim: None = None
    kpack: None = None
    allow_flush_denorm: None = None
    schedule_hint: None = None
    llvm_fn_attrs: None = None
    wgp_cu_mode: None = None

    def hash(self) -> str:
        return repr(self)


def _simplified(module: Any, metadata: dict[str, Any]) -> Any:
    from flagops.lowering import triton_api

    module = triton_api.simplified(module, module.context)
    metadata.update(name=module.get_entry_func_name(), shared=SHARED_BYTES)
    return module


def _built(module: Any, metadata: dict[str, Any]) -> bytes:
    """Builds now, so that a refusal comes at once and a warm-up leaves nothing to do."""
    from flagops.runtime import settings
    from flagops.runtime.cpu import triton_launch

    text = module.str() + ("" if metadata["enable_fp_fusion"] else triton_launch.UNFUSED)
    kernel = triton_launch.Kernel(metadata["name"], text)
    _ = kernel.checked if settings.current().checked else kernel.plain
    return text.encode()


class Alias:
    """The compiler under the name "cpu". Triton wants only one to support a target."""

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return False


class Compiler(BaseBackend):
    binary_ext = "flagops"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        """Inductor writes a target of its own for a CPU. That is triton-cpu's, if installed."""
        named = triton.backends.backends.get("cpu")
        return target == TARGET or (
            target.backend == "cpu" and (not named or named.compiler is Alias)
        )

    def hash(self) -> str:
        from flagops.lowering import build

        return build.toolchain_digest().hex()

    def parse_options(self, options: dict[str, Any]) -> Options:
        fuses = options.get("enable_fp_fusion")
        fuses = triton.knobs.language.default_fp_fusion if fuses is None else fuses
        return Options(debug=bool(options.get("debug")), enable_fp_fusion=bool(fuses))

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any) -> None:
        stages.update({"ttir": _simplified, self.binary_ext: _built})

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        from flagops.lowering import triton_api

        return triton_api.front_end_hooks()

    def get_module_map(self) -> dict[str, Any]:
        from triton.language.extra.cuda import libdevice

        return {"triton.language.extra.libdevice": libdevice}

    def load_dialects(self, context: Any) -> None:
        """Triton's own are enough."""

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    # Alignment is of no use to the lowering, so one build serves every address and size.

    @staticmethod
    def parse_attr(description: str) -> list[Any]:
        return []

    @staticmethod
    def get_tensor_specialization(argument: Any, **_: Any) -> str:
        return ""

    supports_native_tensor_specialization = False
