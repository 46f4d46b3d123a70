"""Linear layers in fp8, MXFP4 and NVFP4, and AutoRound's. Each test has a process to itself."""

import functools
import json
import re

import pytest
import quantised_checkpoints as checkpoints
import torch
from quantised_checkpoints import INPUT_SCALE, floats, fp8, mxfp4, nvfp4, with_byte
from quantised_layers import (
    FP8,
    MODELOPT,
    OPS,
    WRITTEN,
    Loaded,
    build,
    check_layers,
    check_product,
    feed,
    in_a_child,
    layer_of,
)
from safetensors.torch import load_file, save_file
from tiny_engines import alone, random_model

import flagops
from flagops.errors import FileFormatError, UnsupportedError

BLOCKS = FP8 | {"weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
BY_TOKEN = {"type": "float", "dynamic": True, "symmetric": True}
in_blocks = functools.partial(fp8, block=(128, 128), name="weight_scale_inv")


def compressed(*group):
    return checkpoints.compressed_config({"proj": floats(*group)})


def static(outputs, inputs):
    tensors, weight = fp8(outputs, inputs, (-1, -1))
    return tensors | {"input_scale": torch.tensor(INPUT_SCALE)}, weight


def reshaped(block, shape):
    def make(*size):
        tensors, weight = fp8(*size, block)
        return tensors | {"weight_scale": shape(tensors["weight_scale"])}, weight

    return make


def check_every_format():
    """Their fused parts have different scales, and neither they nor the ranks fill a block."""
    check_layers(BLOCKS, in_blocks)
    for group in (
        ("tensor",),
        ("channel",),
        ("block", [16, 64]),
        ("group", 32),
        ("tensor_group", 16),
    ):
        make = functools.partial(checkpoints.compressed, group=floats(*group))
        check_layers(compressed(*group), make)
    check_layers(MODELOPT, functools.partial(nvfp4, is_modelopt=True))
    four_axes = reshaped((128, 128), lambda x: x[:, None, :, None])
    check_layers(MODELOPT | {"quant_algo": "FP8_PB_WO"}, four_axes)
    by_channel = MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    for config, make, dynamic in (
        (FP8, functools.partial(fp8, block=(-1, -1)), True),
        (FP8 | {"activation_scheme": "static"}, static, False),
        (MODELOPT | {"quant_algo": "FP8"}, static, False),
        (by_channel, reshaped((1, -1), torch.flatten), True),
    ):
        check_layers(config, make, given=BY_TOKEN | {"dynamic": dynamic}, op="scaled_mm")
    check_layers(AUTO_ROUND | {"data_type": "mx_fp"}, mxfp4)
    check_layers(AUTO_ROUND | {"data_type": "fp", "bits": 8, "group_size": [128, 128]}, in_blocks)
    wide = {"bits": 8, "sym": False}
    make = functools.partial(checkpoints.gptq, **wide)
    check_layers(AUTO_ROUND | {"extra_config": {"proj": wide}}, make)


def check_heads_on_two_ranks():
    """A checkpoint may have them as one tensor, whose blocks then run across q, k and v."""
    x, sizes = torch.randn(5, 64).half(), [192, 64, 64]
    for config, make in (BLOCKS, in_blocks), (compressed("tensor_group", 16), nvfp4):
        for parts in [make(size, 64) for size in sizes], [make(sum(sizes), 64)]:
            layer = build(config, sizes, 64, 1, 2)
            feed(layer, parts)
            layer.quant_method.process_weights_after_loading(layer)
            each = torch.cat([weight for _, weight in parts]).split(sizes)
            check_product(layer, x, torch.cat([weight.chunk(2)[1] for weight in each]))


def check_the_weight_that_latent_attention_reads():
    """A static scale would round the ones that vLLM multiplies to find it."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    for kind in "int", "float":
        group = checkpoints.w8a8(kind, "tensor", False, True)
        tensors, weight = checkpoints.compressed(64, 64, group)
        layer = build(checkpoints.compressed_config({"proj": group}), [64], 64)
        layer._cpu_skip_gemm_dispatch = True
        feed(layer, [(tensors | {"input_scale": torch.tensor([1e-3])}, weight)])
        layer.quant_method.process_weights_after_loading(layer)
        found = quant_utils.get_and_maybe_dequant_weights(layer, torch.float16)
        torch.testing.assert_close(found, weight.half())


def check_what_the_tools_wrote():
    folders = [path.parent for path in WRITTEN.glob("*/answer.pt")]
    assert len(folders) == 8
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        state, answer = load_file(folder / "model.safetensors"), torch.load(folder / "answer.pt")
        for fused in "qkv", "o":
            names = [f"model.layers.0.self_attn.{letter}_proj" for letter in fused]
            parts = [
                ({k.rpartition(".")[2]: x for k, x in state.items() if name in k}, None)
                for name in names
            ]
            sizes = [answer[name].shape[1] for name in names]
            layer = build(config, sizes, 128, prefix=f"model.layers.0.self_attn.{fused}_proj")
            layer._cpu_skip_gemm_dispatch = True  # the answers have exact inputs
            feed(layer, parts)
            layer.quant_method.process_weights_after_loading(layer)
            before = flagops.status()["weight_only_linear"].calls
            result = layer.quant_method.apply(layer, answer["probe"].half())
            wanted = torch.cat([answer[name] for name in names], 1)
            assert (result - wanted).norm() < wanted.norm() / 2**8, folder.name
            assert flagops.status()["weight_only_linear"].calls == before + 1


def check_refusals():
    def refused(words, config, made, *place, error=FileFormatError, **changes):
        tensors, weight = made
        tensors = tensors | {name: change(tensors[name]) for name, change in changes.items()}
        with pytest.raises(error, match=words):
            layer_of(config, [(tensors, weight)], *place)

    blocks, mx, nv = in_blocks(256, 256), mxfp4(8, 64), nvfp4(8, 96)
    as_mx, as_nv = compressed("group", 32), compressed("tensor_group", 16)
    for byte in 127, 255:
        refused("proj.weight: expected finite", BLOCKS, blocks, weight=with_byte(byte))
        refused("proj.weight_scale: expected finite", as_nv, nv, weight_scale=with_byte(byte))
    refused("weight_scale: expected finite", as_mx, mx, weight_scale=with_byte(255))
    refused("weight_scale_inv: expected finite", BLOCKS, blocks, weight_scale_inv=lambda x: x / 0)
    refused("global_scale: expected a positive", as_nv, nv, weight_global_scale=torch.zeros_like)
    refused("expected one number", as_nv, nv, weight_global_scale=lambda x: x.repeat(8))
    refused("expected float8_e4m3fn, got float32", BLOCKS, blocks, weight=torch.Tensor.float)
    refused("expected uint8, got float32", as_mx, mx, weight_scale=torch.Tensor.float)
    refused("expected a matrix of 32 columns", as_mx, mx, weight_packed=lambda x: x.repeat(1, 2))
    refused(r"suits \[8\] outputs", as_mx, mx, weight_packed=lambda x: x[:4])
    for block in (64, 128), (128, 64):
        made = fp8(256, 256, block, "weight_scale_inv")
        refused(r"weight_scale_inv: expected shape \(2, 2\)", BLOCKS, made)
    sizes = functools.partial(refused, error=UnsupportedError)
    sizes("multiple of 32 inputs on each rank, got 48", BLOCKS, in_blocks(8, 96), 0, 2)
    sizes("multiple of 16 inputs on each rank, got 24", as_nv, nv, 0, 4)
    sizes(r"blocks of .* got \[128, 16\]", FP8 | {"weight_block_size": [128, 16]}, blocks)
    sizes("proj: bits: expected 4 or 8, got 2", AUTO_ROUND | {"bits": 2}, blocks)


@in_a_child
def test_layers_of_every_format_and_those_that_are_refused():
    with alone(), flagops.enabled(OPS):
        check_every_format()
        check_heads_on_two_ranks()
        check_the_weight_that_latent_attention_reads()
        check_what_the_tools_wrote()
        check_refusals()


def check_missing_tensors(folder, config):
    """Only the model is loaded, as an engine would."""
    from vllm.model_executor.model_loader import get_model

    file = folder / "model.safetensors"
    whole = load_file(file)
    whole = {name: tensor.clone() for name, tensor in whole.items()}
    for lost, words in {
        "0.self_attn.k_proj.weight_scale": r"qkv_proj.weight_scale: .* only for \['q', 'v'\]",
        "0.self_attn.v_proj.bias": "qkv_proj.bias: expected this tensor",
        "0.mlp.up_proj.weight_global_scale": r"gate_up_proj.weight_global_scale: .* for \[0\]",
        "0.mlp.down_proj.weight_packed": "down_proj.weight_packed: expected .* got none",
        "1.mlp.down_proj.weight_zero_point": "down_proj.weight_zero_point: expected this tensor",
    }.items():
        save_file({name: x for name, x in whole.items() if not name.endswith(lost)}, file)
        config.compilation_config.static_forward_context.clear()
        with pytest.raises(FileFormatError, match=words):
            get_model(vllm_config=config)
    plain = "model.layers.1.self_attn.o_proj.weight"
    save_file(whole | {plain: whole[plain].to(torch.float8_e4m3fn)}, file)
    config.compilation_config.static_forward_context.clear()
    with pytest.raises(FileFormatError, match=f"{plain}: expected a plain weight"):
        get_model(vllm_config=config)


@in_a_child
def test_an_engine_records_and_reloads_them(tmp_path):
    from vllm.config import set_current_vllm_config

    groups = {
        r".*0\.self_attn.*_proj": floats("block", [128, 128]),
        r".*0\.mlp.(gate|up)_proj": floats("tensor_group", 16),
        r".*0\.mlp.down_proj": floats("group", 32),
        r".*1\.self_attn.[qkv]_proj": floats("tensor"),
        r".*1\.mlp.(gate|up)_proj": floats("channel"),
        r".*1\.mlp.down_proj": checkpoints.weight_only(4, 32, False),
    }
    model, config = (
        random_model("llama", attention_bias=True),
        checkpoints.compressed_config(groups),
    )

    def make(name, *shape):
        for pattern, group in groups.items():
            if re.match(pattern, name):
                return checkpoints.compressed(*shape, group)

    checkpoints.write(tmp_path, model, config, make)
    flagops.enable()
    engine = Loaded(model, tmp_path)
    engine.check(1e-3, weight_only_linear=7)
    state = load_file(tmp_path / "model.safetensors")
    state = {
        name: x.flip(0) if x.dtype in (torch.uint8, torch.float32) else x
        for name, x in state.items()
    }
    state["model.layers.1.mlp.up_proj.weight_scale"][3] = torch.nan
    with pytest.raises(FileFormatError, match=r"weight_scale \(part 1\): expected finite"):
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": [*state.items()]})
    engine.check(1e-3, weight_only_linear=7)
    checkpoints.write(tmp_path, model, config, make)
    engine.reload_from(tmp_path)
    engine.check(1e-3, weight_only_linear=7)
    with set_current_vllm_config(config := engine.llm.llm_engine.vllm_config):
        check_missing_tensors(tmp_path, config)
