"""Tiny quantised checkpoints, written from the formats' definitions without flagops or vLLM.

A format is a function of a layer's shape. It draws the layer's tensors, and gives them with the
float32 [outputs, inputs] that they stand for.
"""

import json

import numpy
import torch
from safetensors.torch import save_file


def words(codes, bits, order=None):
    """Each run along the last axis as one int32: its `order[i]`th code lies `i` codes up."""
    runs = codes.numpy().astype(numpy.uint32).reshape(len(codes), -1, 32 // bits)
    total = sum(runs[..., j] << (bits * i) for i, j in enumerate(order or range(32 // bits)))
    return torch.from_numpy(total.astype(numpy.uint32).view(numpy.int32))


def draw(outputs, inputs, bits, size, symmetric, groups=None):
    """Unsigned codes, scales and zero points, and their weight. Every code occurs in each."""
    size = inputs if size == -1 else size
    groups = torch.arange(inputs) // size if groups is None else groups
    shape = outputs, -(-inputs // size)
    codes = torch.randint(2**bits, (outputs, inputs))
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    scales = (torch.randint(64, 128, shape) / 2 ** (bits + 9)).half()  # exact in bfloat16 too
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(outputs, inputs, size=32):
    codes, scales, zeros, weight = draw(outputs, inputs, 4, size, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return tensors | {"scales": scales.T}, weight


def gptq(outputs, inputs, bits=4, group_size=32, sym=True, desc_act=False, **config):
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:  # layers that share an input share its order
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    codes, scales, zeros, weight = draw(outputs, inputs, bits, group_size, sym, groups)
    stored = words(zeros.T, bits)
    if config.get("checkpoint_format") != "gptq_v2":  # as GPTQModel writes the first format
        stored = stored - words(torch.ones_like(zeros.T), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T}
    return tensors | {"g_idx": groups.int()}, weight


def packed(outputs, inputs, num_bits, symmetric, group_size=None, **_):
    """compressed-tensors' pack-quantized."""
    codes, scales, zeros, weight = draw(outputs, inputs, num_bits, group_size or -1, symmetric)
    tensors = {"weight_packed": words(codes, num_bits), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, num_bits).T
    return tensors | {"weight_shape": torch.tensor([outputs, inputs])}, weight


def eight_bits(outputs, inputs, weights, given):
    """compressed-tensors' int-quantized and float-quantized."""
    codes = torch.randint(-128, 128, (outputs, inputs))
    codes = codes.to(torch.int8 if weights["type"] == "int" else torch.float8_e4m3fn)
    shape = (outputs, 1) if weights["strategy"] == "channel" else (1,)
    scales = torch.randint(64, 128, shape) / 2**17
    tensors = {"weight": codes, "weight_scale": scales}
    if not given["dynamic"]:
        tensors["input_scale"] = torch.tensor([INPUT_SCALE])
        if not given["symmetric"]:
            tensors["input_zero_point"] = torch.tensor([INPUT_ZERO], dtype=torch.int8)
    return tensors, codes.float() * scales


def fp8(outputs, inputs, block, name="weight_scale"):
    """With a scale for each `block`, in which -1 is a whole axis. Every finite code occurs."""
    bits = torch.randint(127, (outputs, inputs)) + 128 * torch.randint(2, (outputs, inputs))
    codes = bits.byte().view(torch.float8_e4m3fn)
    rows, columns = (
        torch.arange(size) // (size if step == -1 else step)
        for size, step in zip(codes.shape, block, strict=True)
    )
    scales = torch.randint(32, 128, (rows[-1] + 1, columns[-1] + 1)) / 2**17
    stored = scales.reshape(()) if tuple(block) == (-1, -1) else scales
    return {"weight": codes, name: stored}, codes.float() * scales[rows][:, columns]


def _e2m1(outputs, inputs):
    """A sign, two bits of exponent with a bias of 1, and one of mantissa."""
    codes = torch.randint(16, (outputs, inputs))
    exponent, half = codes >> 1 & 3, (codes & 1) / 2
    sizes = torch.where(exponent > 0, (1 + half) * 2.0 ** (exponent - 1), half)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.where(codes > 7, -sizes, sizes)


def mxfp4(outputs, inputs):
    codes, values = _e2m1(outputs, inputs)
    exponents = torch.randint(120, 124, (outputs, inputs // 32))
    scales = 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    return {"weight_packed": codes, "weight_scale": exponents.byte()}, values * scales


def nvfp4(outputs, inputs, is_modelopt=False):
    codes, values = _e2m1(outputs, inputs)
    scales = torch.randint(64, 448, (outputs, inputs // 16)).to(torch.float8_e4m3fn)
    divisor = torch.randint(6000, 12000, (1,)).float()
    if is_modelopt:
        tensors = {"weight": codes, "weight_scale_2": 1 / divisor[0]}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": divisor}
    weight = values * scales.float().repeat_interleave(16, 1) / divisor
    return tensors | {"weight_scale": scales}, weight


def with_byte(byte):
    """What puts this byte into a column of codes or scales."""
    return lambda x: x.view(torch.uint8).index_fill(1, torch.tensor(1), byte).view(x.dtype)


INPUT_SCALE, INPUT_ZERO = 1 / 32, -20


def rounded_input(x, given):
    """What a W8A8 layer makes of its input."""
    x, is_fp8 = x.float(), given["type"] == "float"
    if not given["dynamic"]:
        scale, zero = INPUT_SCALE, 0 if given["symmetric"] else INPUT_ZERO
    elif given["symmetric"]:
        scale, zero = x.abs().amax(-1, keepdim=True) / (448 if is_fp8 else 127), 0
    else:
        low, high = x.aminmax(dim=-1, keepdim=True)
        scale = (high - low) / 255
        zero = (-128 - low / scale).round()
    if is_fp8:
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale


def weight_only(num_bits, group_size, symmetric):
    """A group of compressed-tensors' config, but for its targets."""
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": num_bits, "type": "int", "symmetric": symmetric, "strategy": strategy}
    return {"weights": weights | {"group_size": group_size}, "format": "pack-quantized"}


def w8a8(kind, strategy, dynamic, symmetric):
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": strategy}
    given = {
        "dynamic": dynamic,
        "symmetric": symmetric,
        "strategy": "token" if dynamic else "tensor",
    }
    return {"weights": weights, "input_activations": weights | given, "format": f"{kind}-quantized"}


def floats(strategy, size=None):
    """A group without activations: of fp8, or of 4 bits if the `strategy` has groups."""
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy}
    if "group" not in strategy:
        return {"weights": weights | {"block_structure": size}, "format": "float-quantized"}
    name = "mxfp4" if size == 32 else "nvfp4"
    weights |= {"num_bits": 4, "group_size": size}
    return {"weights": weights, "format": f"{name}-pack-quantized"}


def compressed(outputs, inputs, group):
    weights = group["weights"]
    if given := group.get("input_activations"):
        return eight_bits(outputs, inputs, weights, given)
    if weights["type"] == "int":
        return packed(outputs, inputs, **weights)
    if weights["num_bits"] == 4:
        return (mxfp4 if weights["group_size"] == 32 else nvfp4)(outputs, inputs)
    whole = 1 if weights["strategy"] == "channel" else -1, -1
    return fp8(outputs, inputs, weights["block_structure"] or whole)


def compressed_config(groups):
    """`groups` are by a pattern of layers' names."""
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "ignore": ["lm_head"],
        "config_groups": {
            f"group_{i}": group | {"targets": [f"re:{pattern}"]}
            for i, (pattern, group) in enumerate(groups.items())
        },
    }


def write(folder, model, config, make):
    """`make(name, outputs, inputs)` gives a layer, whose weight `model` takes too, or None."""
    state = dict(model.state_dict())
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            if not (made := make(name, *layer.weight.shape)):
                continue
            tensors, weight = made
            layer.weight.copy_(weight)
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    save_file(state, folder / "model.safetensors")
    settings = {"quantization_config": config, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | settings))
