"""Cases for the matrix products."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagops.cases import MODELS, Arguments, Cases, Inputs, Model, Shape, at_sizes, each_tensor_once
from flagops.kernels.matmul.packing import Quantised, pack, pack_codes, pack_floats
from flagops.kernels.moe.cases import has_experts

_AWKWARD = {"tokens": 3, "outputs": 150, "inputs": 603}
_RANGES = {"tokens": [1, 2, 5, 9, 17, 70], "outputs": [70, 129], "inputs": [33, 300, 603]}
_LLAMA = MODELS["Llama-3-8B"]
_MOST_SEQUENCES = 256


def _layers(model: Model, tokens: int, head: bool) -> dict[str, Shape]:
    """As vLLM merges them. The head sees a token for each sequence, and never a whole prompt."""
    sizes = {
        "up": ((1 + model.gated) * model.intermediate, model.hidden),
        "down": (model.hidden, model.intermediate),
    }
    if not model.latent:
        sizes["qkv"] = (model.heads + 2 * model.kv_heads) * model.head_size, model.hidden
        sizes["out"] = model.hidden, model.heads * model.head_size
    if head and tokens <= _MOST_SEQUENCES:
        sizes["head"] = model.vocab, model.hidden
    return {name: {"outputs": rows, "inputs": columns} for name, (rows, columns) in sizes.items()}


def _shapes(
    rows: tuple[int, ...], note: str = "", head: bool = False, **more: Any
) -> dict[str, Any]:
    layer = {"outputs": _LLAMA.intermediate, "inputs": _LLAMA.hidden}
    return at_sizes(
        lambda _: layer | more, {"Llama-3-8B": rows}, note, layers=partial(_layers, head=head)
    )


def _weight(given: Inputs, *shape: int, bits: int = 0, group: int = 32, zeros: bool = False) -> Any:
    """Packed, with the fields of a `Quantised`. Every code comes up, the extremes too."""
    dense, (*outer, inputs) = copy(given), shape
    dense.layout = "contiguous"
    if not bits:
        return pack(dense.normal(*shape, std=inputs**-0.5)), None, None, 0
    if bits not in (4, 8) or not group:
        raise ValueError(f"bits, group: expected 4 or 8, and a group's size, got {bits}, {group}")
    low, groups = -128 * (bits == 8), (*outer, -(-inputs // group))
    codes = dense.integers(low, low + 2**bits, *shape, dtype=torch.int8)
    scales = dense.uniform(0.5, 1, *groups).mul(inputs**-0.5 / 2 ** (bits - 1)).half()
    points = dense.integers(low, low + 2**bits, *groups, dtype=torch.int8) if zeros else None
    return pack_codes(codes, scales, points, bits, group)


def float_weight(given: Inputs, form: str, outputs: int, inputs: int) -> Quantised:
    """In "fp8" by blocks, "mxfp4" or "nvfp4"."""
    dense, e4m3 = copy(given), torch.float8_e4m3fn
    dense.layout, group = "contiguous", {"fp8": 128, "mxfp4": 32, "nvfp4": 16}[form]
    scales = dense.uniform(0.5, 1, outputs, -(-inputs // group)) * inputs**-0.5
    if form == "fp8":
        return pack_floats(dense.normal(outputs, inputs, dtype=e4m3), scales, group)
    pairs = dense.integers(0, 256, outputs, -(-inputs // 2), dtype=torch.uint8)
    scales = scales.to(e4m3) if form == "nvfp4" else (scales.log2() + 126.5).byte()
    return pack_floats(pairs, scales, group)


def _linear(
    given: Inputs, tokens: int, outputs: int, inputs: int, packed: bool = True, bias: bool = False
) -> Arguments:
    shape = outputs, inputs
    weight = _weight(given, *shape)[0] if packed else given.normal(*shape, std=inputs**-0.5)
    x = given.normal(tokens, inputs)
    return given.output(tokens, outputs), x, weight, given.normal(outputs) if bias else None


def _flops(out: Tensor, x: Tensor, *_: Any) -> int:
    return 2 * out.numel() * x.shape[1]


def _wild_rows(out: Tensor, x: Tensor, *_: Any, ties: bool) -> dict[str, Tensor]:
    """Whether such a sum overflows depends on its order. vLLM's dummy runs have these rows."""
    return {"out": ~(x.float().abs() < 1e15).all(1, keepdim=True)} if ties else {}


linear = Cases(
    make=_linear,
    accuracy=[_AWKWARD | {"bias": True}, _AWKWARD | {"tokens": 43, "packed": False}],
    benchmark=_shapes((32, 1, 512), head=True),
    ranges=_RANGES,
    flops=_flops,
    undecided=_wild_rows,
    averages=True,
    streams=False,
)


def _weight_only(
    given: Inputs,
    tokens: int,
    outputs: int,
    inputs: int,
    bias: bool = False,
    round_input: bool = False,
    bits: int = 8,
    group: int = 32,
    zeros: bool = False,
    floats: str = "",
    scaled: bool = False,
) -> Arguments:
    out, x = given.output(tokens, outputs), given.normal(tokens, inputs)
    if floats:
        weight = float_weight(given, floats, outputs, inputs)
    else:
        weight = _weight(given, outputs, inputs, bits=bits, group=group, zeros=zeros)
    around = (given.uniform(0.5, 1, size) if scaled else None for size in (inputs, outputs))
    return out, x, *weight, given.normal(outputs) if bias else None, round_input, *around


weight_only_linear = replace(
    linear,
    make=_weight_only,
    accuracy=[
        _AWKWARD | {"bits": 4, "group": 64, "zeros": True, "bias": True},
        _AWKWARD | {"tokens": 21, "bits": 8, "round_input": True},
        _AWKWARD | {"floats": "nvfp4", "scaled": True},
        _AWKWARD | {"floats": "fp8"},
    ],
    benchmark=_shapes((1, 32), "4 bits", bits=4, zeros=True, round_input=True)
    | _shapes((1, 32), "8 bits", bits=8, round_input=True),
)


def _scaled(
    given: Inputs, tokens: int, outputs: int, inputs: int, fp8: bool = False, zeros: bool = False
) -> Arguments:
    """int8 is packed, with a scale for each row and column. fp8 is plain, with one of each."""
    out, bias = given.output(tokens, outputs), given.normal(outputs)
    if fp8:
        a, b = (given.normal(n, inputs, dtype=torch.float8_e5m2) for n in (tokens, outputs))
        return out, a, b.T, given.scalar(0.5), given.scalar(0.1), bias, None, None
    a, b = (given.integers(-128, 128, n, inputs, dtype=torch.int8) for n in (tokens, outputs))
    scales = given.uniform(0.001, 0.002, tokens, 1), given.uniform(0.001, 0.002, 1, outputs)
    points = b.sum(1, dtype=torch.int32), given.integers(-128, 128, tokens, dtype=torch.int32)
    return out, a, pack(b), *scales, bias, *(points if zeros else (None, None))


scaled_mm = replace(
    linear,
    make=_scaled,
    accuracy=[_AWKWARD | {"zeros": True}, _AWKWARD | {"tokens": 21, "fp8": True}],
    benchmark=_shapes((32, 1), "int8"),
)


def _experts(
    given: Inputs,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    padding: bool = False,
    bits: int = 0,
    group: int = 32,
    zeros: bool = False,
    bias: bool = False,
    activation: str = "silu",
    gating: str = "halves",
    limit: float = 0.0,
    weigh_input: bool = False,
    mapped: bool = False,
    scaled: bool = False,
) -> Arguments:
    """With `limit`, the gate has gpt-oss's form. If `mapped`, the last expert is another rank's."""
    weight = partial(_weight, given, experts, bits=bits, group=group, zeros=zeros)
    ids = given.uniform(0, 1, tokens, experts + mapped).topk(top_k).indices
    if padding:
        ids[1::3, 0] = -1
    wide = width if gating == "none" else 2 * width
    up, down = weight(wide, hidden), weight(hidden, width)
    routes = given.uniform(0, 1, tokens, top_k), given.place(ids)
    out, x = given.output(tokens, hidden), given.normal(tokens, hidden)
    (w13, w2), scales, points, (run, _) = zip(up, down, strict=True)
    biases = (given.normal(experts, size) if bias else None for size in (wide, hidden))
    gate = activation, gating, *((limit, 1.702, 1.0) if limit else (0.0, 1.0, 0.0))
    places = given.place(experts - 1 - torch.arange(experts + 1)) if mapped else None
    sizes = wide, hidden, hidden, width
    around = (given.uniform(0.5, 1, experts, size) if scaled else None for size in sizes)
    settings = run, False, *biases, *gate, weigh_input, places, *around
    return out, x, w13, w2, *routes, width, *scales, *points, *settings


def _used_experts(*arguments: Any) -> int:
    """Only the chosen experts' weights are read."""
    out, x, w13, w2, shares, ids, _, *more = arguments
    used = min(ids.numel(), len(w13)) if ids.is_meta else len(ids.unique())
    read = each_tensor_once(w13, w2, *more) * used // len(w13)
    return each_tensor_once(out, x, shares, ids) + read


def _expert_flops(*arguments: Any) -> int:
    _, x, _, _, _, ids, width, *more = arguments
    is_gated = not any(isinstance(one, str) and one == "none" for one in more)
    return (6 if is_gated else 4) * ids.numel() * x.shape[1] * width


def _expert_sizes(model: Model) -> Shape:
    sizes = {"hidden": model.hidden, "width": model.expert_width}
    return sizes | {"experts": model.experts, "top_k": model.top_k}


_SMALL = {"tokens": 11, "hidden": 100, "width": 72, "experts": 5, "top_k": 3}
# None rounds its inputs: a last bit of the hidden state would then flip a whole code.
fused_moe = Cases(
    make=_experts,
    accuracy=[
        _SMALL | {"padding": True},
        _SMALL | {"bits": 4, "zeros": True, "scaled": True},
        _SMALL | {"bias": True, "gating": "interleaved", "limit": 1.5, "mapped": True},
    ],
    benchmark=at_sizes(_expert_sizes, {"Qwen3-30B-A3B": (1, 32)}, needs=has_experts),
    ranges={"tokens": [1, 4, 30, 120]},
    traffic=_used_experts,
    undecided=_wild_rows,
    flops=_expert_flops,
    averages=True,
    streams=False,
)
