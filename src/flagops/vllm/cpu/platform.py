"""Runs vLLM's GPU wheel on a CPU: its CPU platform, with Triton kernels in place of its C++.

vLLM loads this under FLAGOPS_TRITON. A process keeps its platform, so nothing here is undone.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from flagops.errors import UnsupportedError
from flagops.kernels.moe.routing import grouped_topk_ref
from flagops.patch import dispatcher, functions
from flagops.patch.calls import alone, logger
from flagops.runtime import runner
from flagops.vllm import installed
from flagops.vllm.cpu import processes, refusals
from flagops.vllm.linear import plain
from flagops.vllm.recurrent import layers

_BASE = "vllm.platforms.cpu:CpuPlatform"
_WRITER = "vllm.v1.attention.ops.triton_reshape_and_cache_flash"
_MOE = "vllm.model_executor.layers.fused_moe"
_MAMBA = "vllm.model_executor.layers.mamba"
_CHUNK = "vllm.third_party.flash_linear_attention.ops.chunk:ChunkGatedDeltaRuleFunction"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TYPICAL_ROWS = 32
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

# vLLM's default, which its command would otherwise change as if the user had.
os.environ.setdefault(_START_METHOD, "fork")


def _replace(name: str, new: Any) -> None:
    functions.replace(*functions.find(name), new)


@functools.cache
def _define_ops() -> torch.library.Library:
    """The worker calls this one to bind its memory to a NUMA node, which is left to Linux."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library


class _Overlay:
    """An object as one module of vLLM's is to see it."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _overlay(name: str, **changes: Any) -> None:
    setattr(*functions.find(name), _Overlay(functions.value(name), **changes))


def _can_pack(weight: torch.Tensor) -> bool:
    if weight.is_meta or weight.ndim != 2 or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001 (as Inductor asks)
    return weight.dtype == torch.float32 and weight.numel() > 0


def _use_onednn(original: Callable[..., None], layer: Any, remove_weight: bool) -> None:
    """Stands in for vLLM's choice of a product, which without its C++ is torch's plain one."""
    from vllm.config import get_current_vllm_config_or_none

    weight, config = layer.weight.detach(), get_current_vllm_config_or_none()
    if weight.ndim == 3:  # a convolution's, which it would pack for its C++
        return
    # Inductor takes no packed weights as a graph's inputs.
    if not (installed.is_eager(config) and _can_pack(weight)):
        original(layer, remove_weight)
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)  # noqa: SLF001
    product = torch.ops.mkldnn._linear_pointwise.default  # noqa: SLF001 (these are Inductor's)
    layer.cpu_linear = lambda x, _, bias: product(x, packed, bias, "none", [], "")
    layer.cpu_linear.plain_weight = lambda _: packed.to_dense()
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


def _choose_experts(scoring: str, original: Callable[..., None], *given: Any, **named: Any) -> None:
    """These two ops exist only while ours are enabled, and an engine outlives `disable()`."""
    if dispatcher.live_schema(f"_moe_C::topk_{scoring}"):
        return original(*given, **named)
    call = inspect.signature(original).bind(*given, **named).arguments
    weights, ids, _, logits = list(call.values())[:4]
    grouped_topk_ref(
        weights, ids, logits, call.get("renormalize", False), 1, 1, scoring,
        call.get("routed_scaling_factor", 1.0), call.get("e_score_correction_bias"),
        call.get("is_padding"),
    )  # fmt: skip


@functools.cache
def _open_gpu_paths() -> None:
    """Where vLLM asks for a GPU, or turns to its C++ on a CPU, it is to launch its kernels."""
    with alone("vLLM's own write to an fp8 cache on a CPU"):
        cuda = _Overlay(torch.cuda, get_device_capability=lambda _: (9, 0))
        _overlay(f"{_WRITER}:torch", cuda=cuda)
        _overlay(f"{_WRITER}:current_platform", has_device_capability=lambda _: True)
    with alone("the routing of experts on a CPU"):
        _overlay(f"{_MOE}.router.router_factory:current_platform", is_cpu=lambda: False)
        for scoring in "softmax", "sigmoid":
            place = functions.find(f"vllm._custom_ops:topk_{scoring}")
            functions.wrap(*place, functools.partial(_choose_experts, scoring))
    with alone("vLLM's Triton kernel for experts on a CPU"):
        triton = functions.value(f"{_MOE}.oracle.unquantized:UnquantizedMoeBackend.TRITON")
        _replace(f"{_MOE}.oracle.unquantized:_get_priority_backends", lambda _: [triton])
        experts = f"{_MOE}.experts.triton_moe:TritonExperts"
        _replace(f"{experts}._supports_current_device", staticmethod(lambda: True))
    with alone("vLLM's own top-k and top-p on a CPU"):
        sampler = "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p"
        _replace(f"{sampler}_cpu", functions.value(f"{sampler}_pytorch"))
    with alone("keeping small weights from vLLM's C++ on a CPU with AMX"):
        _replace("vllm.model_executor.layers.utils:check_cpu_sgl_kernel", lambda *_: False)
    with alone("the choice of a product for linear layers"):
        dispatch = "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm"
        original = functools.partial(_use_onednn, functions.value(dispatch))
        _replace(dispatch, functools.partial(plain.dispatch, original))


def _import_as_on_a_gpu(name: str, *swapped: str) -> None:
    """Such a module ends by swapping these functions for C++, unless it thinks it is elsewhere."""
    module = importlib.import_module(name)
    earlier = {function: getattr(module, function) for function in swapped}
    with ExitStack() as undo:
        platform = functions.value("vllm.platforms:current_platform")
        functions.replace(platform, "is_cpu", lambda: False, undo)
        importlib.reload(module)
    for function, old in earlier.items():
        new = getattr(module, function)
        setattr(module, function, old)
        functions.replace(module, function, new)  # wherever it has been imported to


@functools.cache
def open_recurrent_paths() -> None:
    """Layers with a state launch vLLM's Triton kernels, whenever our ops do not serve them."""
    ops, delta = f"{_MAMBA}.ops", f"{_MAMBA}.gdn.qwen_gdn_linear_attn"
    with alone("vLLM's Triton kernels for convolutions on a CPU"):
        _import_as_on_a_gpu(f"{ops}.causal_conv1d", "causal_conv1d_fn", "causal_conv1d_update")
        _overlay(f"{_MAMBA}.short_conv:current_platform", is_cpu=lambda: False)
    with alone("vLLM's Triton kernels for Mamba2 on a CPU"):
        _import_as_on_a_gpu(f"{ops}.mamba_ssm", "selective_state_update")
        _import_as_on_a_gpu(f"{ops}.ssd_combined", "_mamba_chunk_scan_combined_fwd")
        backends = functions.value(f"{ops}.ssu_dispatch:_BACKEND_REGISTRY")
        names = functions.value("vllm.config.mamba:MambaBackendEnum")
        backends[names.CPU] = backends[names.TRITON]
    with alone("vLLM's Triton kernels for delta nets on a CPU"):
        _overlay(f"{delta}:current_platform", is_cpu=lambda: False)
        _overlay(f"{delta}:envs", VLLM_GDN_DECODE_KERNEL="triton")
        _replace(f"{delta}:ChunkGatedDeltaRule.forward_native", _chunk_in_any_dtype)
        if installed.is_among("<0.36"):  # whose own assert a GPU
            _replace(f"{delta}:gather_initial_states", _gather_states)
            _replace(f"{delta}:scatter_states", lambda x, new, at: x.__setitem__(at, new.to(x)))
    with alone("ending a prompt's step where its state is cached"):  # our ops keep only the last
        for layer in ("short_conv:ShortConv", "mamba_mixer2:MambaMixer2"):
            _replace(f"{_MAMBA}.{layer}.get_cache_checkpoint_alignment", lambda _: None)
    layers.reach()


def _chunk_in_any_dtype(_: Any, **given: Any) -> Any:
    """vLLM's wrapper refuses float32, which only a GPU's products would round."""
    chunk = functions.value(_CHUNK)
    first = map(given.get, ("q", "k", "v", "g", "beta"))
    states = given["initial_state"], given["output_final_state"]
    rest = "cu_seqlens", "chunk_indices", "chunk_offsets", "use_qk_l2norm_in_kernel"
    return chunk.apply(*first, given["k"].shape[-1] ** -0.5, *states, *map(given.get, rest))


def _gather_states(states: torch.Tensor, at: torch.Tensor, is_old: torch.Tensor) -> torch.Tensor:
    return torch.where(is_old[:, None, None, None], states[at], 0)


def has_states(config: Any) -> bool:
    model = config.model_config
    return bool(model and (model.has_inner_state or model.is_hybrid or model.is_attention_free))


def _check_states(config: Any) -> None:
    backend = config.mamba_config.backend.value
    refused = {
        "--use-replayssm": config.cache_config.use_replayssm,
        f"--mamba-backend {backend}": backend != "triton",
    }
    for setting in filter(refused.get, refused):
        raise UnsupportedError(
            f"flagops cannot run {config.model_config.architecture} on a CPU with {setting}: "
            "its recurrent layers have no such kernels here. Leave that setting out."
        )


def _keep_freed_memory() -> None:
    """Or else each layer's large tensors are fresh pages. vLLM's CPU builds preload tcmalloc."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def _can_fork(config: Any) -> bool:
    """A child has none of its parent's threads. Only newer releases stop OpenMP's beforehand."""
    from vllm.utils import system_utils

    return (
        os.environ.get(_START_METHOD, "fork") == "fork"
        and processes.has_lone_worker(config)
        and hasattr(system_utils, "_release_libgomp_threads")
        and not torch.distributed.is_initialized()
        and not (config.model_config and config.model_config.is_multimodal_model)  # Whisper hangs
    )


@functools.cache
def _refuse_early() -> None:
    with alone("the refusal of models that cannot start"):
        refusals.hook()


@functools.cache
def _announce() -> None:
    logger.warning("flagops: vLLM runs on the CPU here. FLAGOPS_TRITON=0 forbids that.")


class Platform(functions.value(_BASE)):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        _define_ops()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM calls this before it looks at the model."""
        super().pre_register_and_update(parser)
        with alone("looking at a model without another process"):
            processes.inspect_models_here()
        _refuse_early()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        for feature in ("use_sparse", "use_per_head_quant_scales"):
            if getattr(attn_selector_config, feature):
                raise UnsupportedError(f"FLAGOPS_TRITON: no attention on a CPU has {feature}")
        name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        backend = functions.value(
            f"vllm.v1.attention.backends.registry:AttentionBackendEnum.{name}"
        )
        if selected_backend not in (None, backend):
            raise UnsupportedError(
                f"FLAGOPS_TRITON: attention backend: expected {name} or none, "
                f"got {selected_backend.name}"
            )
        return backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if reason := runner.unavailable(torch.device("cpu")):
            raise UnsupportedError(f"flagops cannot run vLLM on this CPU: {reason}")
        if vllm_config.parallel_config.worker_cls == "auto":
            _announce()
            vllm_config.parallel_config.worker_cls = "flagops.vllm.cpu.worker.Worker"
        if has_states(vllm_config):
            _check_states(vllm_config)
        forks = _can_fork(vllm_config)
        processes.keep_worker(super().check_and_update_config, vllm_config)
        if forks:
            os.environ[_START_METHOD] = "fork"  # the engine need not import everything again
        ops = vllm_config.compilation_config.custom_ops
        if not {"+rotary_embedding", "-rotary_embedding"} & set(ops):
            ops.append("-rotary_embedding")  # its forward_cpu is C++
        if installed.is_eager(vllm_config):
            # Eager mode turns it off, and the first request would wait for a C compiler.
            vllm_config.kernel_config.enable_jit_warmup = True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Only a graph needs attention wrapped as an op, which costs two dispatches a layer."""
        config = functions.value("vllm.config:get_current_vllm_config_or_none")()
        return not (config and config.model_config and config.model_config.enforce_eager)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Each worker calls this before it loads the model."""
        super().register_triton_kernel_overrides()
        _open_gpu_paths()
        _keep_freed_memory()


for _name in vars(Platform):  # vLLM would never call the override of a method that has moved
    if not _name.startswith("_"):
        with alone(f"the platform's {_name}"):
            functions.find(f"{_BASE}.{_name}")
