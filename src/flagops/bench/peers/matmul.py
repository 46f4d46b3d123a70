"""Other matrix products, with our ops' arguments. Each packs its weights once, untimed."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from flagops.bench.peers import once, require
from flagops.kernels.matmul.linear import plain_ref
from flagops.registry import OPS

_GATES = {("silu", "halves", 0, 1, 0): "silu", ("silu", "interleaved", 7, 1.702, 1): "swigluoai"}


def _plain(weight: Tensor, outputs: int, inputs: int, rank: int = 2) -> Tensor:
    return plain_ref(weight, outputs, inputs, rank).contiguous()


def torch_linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    plain = once(weight, "torch", lambda: _plain(weight, out.shape[1], x.shape[1]).T)
    if bias is None:
        torch.mm(x, plain, out=out)
    else:
        torch.addmm(bias, x, plain, out=out)


def vllm_linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """What its CPU build gives a linear layer: oneDNN on packed weights, or failing that torch."""

    def prepare() -> Any:
        from vllm import _custom_ops

        require(x.is_cpu, "a CPU")
        with suppress(RuntimeError):  # as for 16 bits without AVX-512
            return _custom_ops.create_onednn_mm(_plain(weight, out.shape[1], x.shape[1]).T, 32)

    if handler := once(weight, "vLLM", prepare):
        torch.ops._C.onednn_mm(out, x, bias, handler.handler_tensor)  # noqa: SLF001
    else:
        torch_linear(out, x, weight, bias)


def vllm_scaled_mm(out: Tensor, a: Tensor, b: Tensor, *more: Any) -> None:
    from vllm import _custom_ops

    a_scales, b_scales, bias, azp_adj, _ = more
    require(a.is_cpu and b.ndim > 2 and azp_adj is None, "symmetric int8 on a CPU")

    def prepare() -> Any:
        plain = _plain(b, out.shape[1], a.shape[1]).T
        return _custom_ops.create_onednn_scaled_mm(plain, b_scales.T, out.dtype, True, False, 32)

    _custom_ops.onednn_scaled_mm(once(b, "vLLM", prepare), a, out, a_scales, None, None, bias)


def _gate(*arguments: Any) -> tuple[Any, Any, str]:
    """The biases, and vLLM's name for the gate."""
    w13_bias, w2_bias, *gate, weigh_input, expert_map = OPS["fused_moe"].schema.complete(arguments)[
        13:
    ]
    name = _GATES.get(tuple(gate), "")
    require(bool(name) and not weigh_input and expert_map is None, "SiLU's or gpt-oss's gate")
    return w13_bias, w2_bias, name


def _require_plain_gate(*arguments: Any) -> None:
    *biases, gate = _gate(*arguments)
    require(gate == "silu" and all(bias is None for bias in biases), "SiLU without biases")


def _experts(form: str, convert: Callable[[Tensor], Tensor], *arguments: Any) -> tuple[Any, ...]:
    out, x, w13, w2, shares, ids, width, scales, *_ = arguments
    require(scales is None, "plain experts")
    sizes = (w13, 2 * width, x.shape[1]), (w2, x.shape[1], width)
    weights = once(w13, form, lambda: [convert(_plain(*each, 3)) for each in sizes])
    return out, x, *weights, shares, once(ids, "int32", ids.int)


def vllm_moe(*arguments: Any) -> None:
    from vllm import _custom_ops

    isa = "amx" if torch.cpu._is_amx_tile_supported() else "vec"  # noqa: SLF001 (as vLLM asks)
    *biases, gate = _gate(*arguments)
    *tensors, shares, ids = _experts(
        isa, lambda x: _custom_ops.cpu_prepack_moe_weight(x, isa), *arguments
    )
    _custom_ops.cpu_fused_moe(*tensors, *biases, shares, ids, gate, isa)


def sglang_moe(*arguments: Any) -> None:
    """SGLang's kernel, which vLLM's CPU build carries for AVX-512 with bfloat16."""
    from vllm import _custom_ops

    _require_plain_gate(*arguments)
    tensors = _experts("SGLang", torch.ops._C.convert_weight_packed, *arguments)  # noqa: SLF001
    _custom_ops.fused_experts_cpu(*tensors, _custom_ops.CPUQuantMethod.UNQUANT, *[None] * 5)


def torch_moe(*arguments: Any) -> None:
    """An expert at a time, as transformers does it."""
    _require_plain_gate(*arguments)
    out, x, w13, w2, shares, ids = _experts("torch", lambda plain: plain, *arguments)
    out.zero_()
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, value = (x[tokens] @ w13[expert].T).chunk(2, 1)
        result = torch.nn.functional.silu(gate) * value @ w2[expert].T
        out.index_add_(0, tokens, result * shares[tokens, choices, None].to(x.dtype))
