"""Quantised checkpoints, and quantising at load. Each test has a process to itself."""

import functools
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import quantised_checkpoints as checkpoints
import torch
from local_vllm import forking
from quantised_checkpoints import floats, w8a8, weight_only
from quantised_layers import (
    AWQ,
    GPTQ,
    OPS,
    Loaded,
    build,
    check_layers,
    check_product,
    in_a_child,
    layer_of,
    settings_of,
    transfer,
)
from tiny_engines import COMPILED, LAYERS, alone, random_model

import flagops
from flagops import weights
from flagops.errors import ArgumentError, FileFormatError, UnsupportedError
from flagops.vllm.linear import names


def check_every_scheme():
    for size, ranks in (32, 2), (96, 2), (16, 2), (-1, 1):
        make = functools.partial(checkpoints.awq, size=size)
        check_layers(AWQ | {"group_size": size}, make, ranks=ranks)
    for changes in (
        {"sym": True},
        {"checkpoint_format": "gptq_v2"},
        {"bits": 8, "group_size": 128},  # whose last group is short
        {"bits": 8, "group_size": -1, "sym": True, "desc_act": True},
        {"group_size": 64, "desc_act": True},
        {"group_size": 16},
    ):
        check_layers(GPTQ | changes, functools.partial(checkpoints.gptq, **GPTQ | changes))
    check_layers(GPTQ, functools.partial(checkpoints.gptq, **GPTQ), inputs=80)
    for group in (
        weight_only(4, 32, True),
        weight_only(4, 16, False),
        weight_only(4, None, False),
        weight_only(8, 96, False),
        weight_only(8, None, True),
        w8a8("int", "channel", True, True),
        w8a8("int", "tensor", True, False),
        w8a8("int", "tensor", False, True),
        w8a8("int", "channel", False, False),
        w8a8("float", "channel", True, True),
        w8a8("float", "tensor", False, True),
    ):
        config, given = (
            checkpoints.compressed_config({"proj": group}),
            group.get("input_activations"),
        )
        make = functools.partial(checkpoints.compressed, group=group)
        check_layers(config, make, given=given, op=OPS[bool(given)])


def check_a_reload_of_another_layout():
    """Scales that float16 cannot hold, and inputs that move to other groups and ranks."""
    config = GPTQ | {"desc_act": True}
    layer = layer_of(config, [checkpoints.gptq(8, 192, **config)], 1, 2)
    tensors, weight = checkpoints.gptq(8, 192, **GPTQ)
    tensors["scales"] = tensors["scales"].float() * 1.0004
    transfer(layer, [(tensors, weight)])
    check_product(layer, torch.randn(5, 96).half(), weight[:, 96:] * 1.0004)
    assert layer.flagops_scales.dtype == torch.float32


def check_dynamic_rules():
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def fused(dynamic, **settings):
        parts = [checkpoints.gptq(size, 64, **GPTQ | settings) for size in (16, 8)]
        layer = layer_of(GPTQ | {"dynamic": dynamic}, parts, prefix="mlp.gate_up_proj")
        check_product(layer, torch.randn(5, 64).half(), torch.cat([weight for _, weight in parts]))

    eight = {"bits": 8, "group_size": 64}
    fused({r"+:.*\.(gate|up)_proj$": eight}, **eight)
    fused({r".*\.gate_proj": eight, r".*\.up_proj": eight | {"sym": False}}, **eight)
    fused({".*gate_up_proj": eight}, **eight)
    fused({r"-:.*\.(?!gate_proj|up_proj)": {}})
    skipped = GPTQ | {"dynamic": {r"-:.*\.(gate|up)_proj": {}}}
    layer = build(skipped, [16, 8], 64, prefix="mlp.gate_up_proj")
    assert type(layer.quant_method) is UnquantizedLinearMethod
    for dynamic in {".*up_proj": {"sym": True}}, {"-:.*gate_proj": {}}:
        with pytest.raises(UnsupportedError, match=r"one dynamic rule .* for mlp.up_proj"):
            fused(dynamic)


def check_rules_for_renamed_layers_and_experts():
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models.utils import WeightsMapper

    rules = {r"stored\.proj": {"bits": 8}, r".*experts\.1\.up_proj": {"bits": 8}}
    listed = {"dynamic": rules, "modules_in_block_to_quantize": ["stored.proj"]}
    config = get_quantization_config("gptq").from_config(GPTQ | listed)
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"stored.": "renamed."}))
    method = config.get_quant_method(LinearBase.__new__(LinearBase), "renamed.proj")
    assert method.config.weight_bits == 8
    experts = RoutedExperts.__new__(RoutedExperts)
    names = {f"ckpt_{kind}_proj_name": f"{kind}_proj" for kind in ("gate", "up", "down")}
    vars(experts).update(names, global_num_experts=2)
    with pytest.raises(UnsupportedError, match=r"one dynamic rule .* for mlp.experts.1.up_proj"):
        config.get_quant_method(experts, "mlp.experts")


def check_a_layer_that_its_model_loads():
    """Mamba2 replaces the `weight_loader` under tensor parallelism, and others do without one."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import mamba_v2_sharded_weight_loader
    from vllm.model_executor.model_loader.reload import finalize_layerwise_processing

    whole = torch.randint(-127, 128, (32, 64)).index_fill(1, torch.tensor([0, 32]), 127) / 1024
    second_rank = torch.cat([whole[8:16], whole[24:]])
    for is_direct in False, True:
        layer = build({"quant_method": "flagops_int8"}, [8, 8], 64)
        if is_direct:
            layer.weight.data.copy_(second_rank)
        else:
            layer.weight.weight_loader = mamba_v2_sharded_weight_loader([(16, 0, False)] * 2, 2, 1)
            layer.weight.weight_loader(layer.weight, whole.half())
        finalize_layerwise_processing(layer, None)
        check_product(layer, torch.eye(64).half(), second_rank)


def check_refusals():
    def refused(error, words, config, parts, *place):
        with pytest.raises(error, match=words):
            layer_of(config, parts, *place)

    plain, shuffled = (checkpoints.gptq(8, 64, desc_act=order) for order in (False, True))
    ordered = GPTQ | {"desc_act": True}
    refused(UnsupportedError, "g_idx: expected one order", ordered, [plain, shuffled])
    del shuffled[0]["g_idx"]
    refused(FileFormatError, "g_idx: expected a group from 0 to 1", ordered, [shuffled])
    refused(UnsupportedError, "bits: expected 4 or 8, got 3", GPTQ | {"bits": 3}, [plain])
    refused(UnsupportedError, "got marlin", GPTQ | {"checkpoint_format": "marlin"}, [plain])
    refused(UnsupportedError, "multiples of 8", GPTQ, [checkpoints.gptq(8, 72)], 0, 2)
    either = UnsupportedError, ValueError  # 0.36 refuses these by itself
    refused(either, "divisor of the 48 inputs|not aligned", AWQ, [checkpoints.awq(8, 96)], 1, 2)
    whole = AWQ | {"group_size": -1}
    refused(either, "group_size of -1|not aligned", whole, [checkpoints.awq(8, 64, -1)], 1, 2)


@in_a_child
def test_layers_of_every_scheme_and_those_that_are_refused():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization import get_quantization_config

    def choices():
        lists = (
            linear._POSSIBLE_KERNELS,
            linear._POSSIBLE_INT8_KERNELS,
            linear._POSSIBLE_FP8_KERNELS,
        )
        return repr(lists), get_quantization_config("gptq")

    stock = choices()
    with alone(), flagops.enabled([*OPS, "static_scaled_fp8_quant"]):
        check_every_scheme()
        check_a_reload_of_another_layout()
        check_dynamic_rules()
        check_rules_for_renamed_layers_and_experts()
        check_refusals()
        names.register()
        check_a_layer_that_its_model_loads()
    assert choices() == stock


@in_a_child
def test_only_the_cpu_build_keeps_what_it_multiplies_better():
    from vllm.model_executor.kernels import linear

    def is_ours(config, dtype=torch.bfloat16):
        from vllm.model_executor.layers.linear import LinearBase

        engine.model_config.dtype = dtype
        method = settings_of(config).get_quant_method(LinearBase.__new__(LinearBase), "proj")
        return type(method).__name__.startswith("Flagops")

    def int8_is_ours():
        chosen = linear.init_int8_linear_kernel(True, False, True, "proj")
        return type(chosen).__name__.startswith("Flagops")

    flagops.enable(OPS)
    is_official = "FLAGOPS_TRITON" in os.environ
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    blocks = fp8 | {"weight_block_size": [128, 128]}
    with alone() as engine:
        assert int8_is_ours() and is_ours(fp8) and is_ours(blocks)
        with mock.patch.object(torch.cpu, "get_capabilities", lambda: {"architecture": "arm64"}):
            assert int8_is_ours() == is_official and is_ours(fp8) and is_ours(blocks)
        torch.cpu._is_amx_tile_supported = lambda: True
        assert int8_is_ours() == is_ours(fp8) == is_ours(blocks) == is_official
        assert is_ours(blocks, torch.float16) and is_ours(fp8 | {"weight_block_size": [64, 64]})
        assert is_ours({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16})


@in_a_child
def test_a_name_that_has_moved_costs_one_format():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization import get_quantization_config

    get_quantization_config("gptq")  # vLLM's own modules import the names
    for name in "Int8LinearKernel", "Int8ScaledMMLinearKernel", "MPLinearKernel":
        vars(linear).pop(name, None)
    flagops.enable(OPS)
    for op, moved in zip(OPS, ("MPLinearKernel", "Int8LinearKernel"), strict=True):
        status = flagops.status()[op]
        assert status.patched and len(status.skipped) == 1 and moved in str(status.skipped), status


def awq_as_avx2(folder):
    torch.cpu._is_avx512_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.cpu._is_amx_tile_supported = lambda: False
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again
    model = random_model("llama", attention_bias=True)
    checkpoints.write(folder, model, AWQ, lambda _, *shape: checkpoints.awq(*shape))
    Loaded(model, folder, dtype="float16").check(0.05, weight_only_linear=4 * LAYERS)
    assert not re.search(r"vllm/_C(_AVX512)?\.abi3", Path("/proc/self/maps").read_text())


def test_awq_on_a_cpu_with_only_avx2(tmp_path):
    """vLLM chooses its extension when it is imported, so a forked child would not do."""
    if "FLAGOPS_TRITON" in os.environ:  # no extension, and all its Triton would be built again

        def forked():
            flagops.enable(OPS)
            awq_as_avx2(tmp_path)

        return forking()(forked)
    variables = {
        "FLAGOPS_ENABLE": "weight_only_linear",
        "FLAGOPS_CFLAGS": "-march=x86-64-v3",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | variables, check=True)


@in_a_child
def test_gptq_with_desc_act_in_an_engine_that_outlives_disable(tmp_path):
    model, config = random_model("llama"), GPTQ | {"desc_act": True, "group_size": 64}
    eight = {"bits": 8, "group_size": 32}

    def make(name, *shape):
        return checkpoints.gptq(*shape, **config | (eight if "down_proj" in name else {}))

    checkpoints.write(tmp_path, model, config | {"dynamic": {".*down_proj": eight}}, make)
    with flagops.enabled(OPS):
        engine = Loaded(model, tmp_path)
        engine.check(1e-3, weight_only_linear=4 * LAYERS)
    engine.check(1e-3, weight_only_linear=4 * LAYERS)
    checkpoints.write(tmp_path, model, config | {"dynamic": {".*down_proj": eight}}, make)
    engine.reload_from(tmp_path)
    engine.check(1e-3, weight_only_linear=4 * LAYERS)
    with pytest.raises(ValueError, match="desc_act=True"):  # vLLM's own refusal
        Loaded(model, tmp_path)


@in_a_child
def test_compressed_tensors_of_several_schemes_compiled(tmp_path):
    groups = {
        r".*0\.self_attn.*_proj": weight_only(4, 32, False),
        r".*0\.mlp.(gate|up)_proj": floats("tensor_group", 16),
        r".*0\.mlp.down_proj": weight_only(8, None, True),
        r".*1\.self_attn.*_proj": weight_only(4, 16, False),
        r".*1\.mlp.(gate|up)_proj": w8a8("int", "tensor", False, False),
        r".*1\.mlp.down_proj": w8a8("int", "channel", True, True),
    }
    model = random_model("llama")

    def make(name, *shape):
        (group,) = [group for pattern, group in groups.items() if re.match(pattern, name)]
        layer = model.get_submodule(name)
        if (given := group.get("input_activations")) and not layer._forward_pre_hooks:
            layer.register_forward_pre_hook(lambda _, x: checkpoints.rounded_input(*x, given))
        return checkpoints.compressed(*shape, group)

    checkpoints.write(tmp_path, model, checkpoints.compressed_config(groups), make)
    flagops.enable(OPS)
    engine = Loaded(model, tmp_path, **COMPILED)
    engine.check(0.05, weight_only_linear=6, scaled_mm=2)
    checkpoints.write(tmp_path, model, checkpoints.compressed_config(groups), make)
    engine.reload_from(tmp_path)
    engine.check(0.05, weight_only_linear=6, scaled_mm=2)


def save_and_round(folder, model, bits, head_bits=8):
    """Leaves the model with the weights that an engine should make of the checkpoint."""
    model.save_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    fused = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith(("embed_tokens.weight", "gate.weight")):
            fused[re.sub(r"\.[qkv]_proj|\.(gate|up)_proj", "", name)].append(weight)
    for name, parts in fused.items():
        if own := head_bits if "lm_head" in name else bits:
            whole = torch.cat(parts)
            scales = weights.input_scales(whole) if own == 4 else None
            codes = weights.quantise(whole, own, input_scales=scales)
            whole = weights.dequantise(codes, *whole.shape[-2:])
            whole *= 1 if scales is None else scales[..., None, :]
            for part, rows in zip(parts, whole.split(list(map(len, parts))), strict=True):
                part.copy_(rows)
    return model


def check_at_load(folder, make, bits, head_bits=8, settings=None, **least):
    """An engine that was only given the name, before and after a reload."""
    model = save_and_round(folder, make(0), bits, head_bits)
    engine = Loaded(model, folder, quantization=f"flagops_int{bits}", **settings or {})
    assert not any(op.patched for op in flagops.status().values())
    engine.check(0.15, **least)
    engine.model = save_and_round(folder / "new", make(1), bits, head_bits)
    engine.reload_from(folder / "new")
    engine.check(0.15, **least)
    (held,) = engine.llm.apply_model(lambda m: [n for n, p in m.named_parameters() if p.ndim > 1])
    plain = ("embed_tokens.weight", "gate.weight", *["lm_head.weight"] * (not head_bits))
    assert all(name.endswith(plain) for name in held), held
    return engine


@in_a_child
def test_int4_at_load_with_a_tied_head(tmp_path):
    def make(seed):
        return random_model("llama", seed, tie_word_embeddings=True, intermediate_size=200)

    engine = check_at_load(tmp_path, make, 4, weight_only_linear=4 * LAYERS + 1)
    with pytest.raises(UnsupportedError, match=r"save_sharded_state: .*_proj"):
        engine.llm.collective_rpc("save_sharded_state", args=(str(tmp_path),))
    assert not list(tmp_path.glob("*rank*"))


@in_a_child
def test_int8_at_load_with_experts_and_a_float32_head(tmp_path):
    # Each token takes every expert, so that rounding cannot change its choice.
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96}

    def make(seed):
        return random_model("qwen2_moe", seed, shared_expert_intermediate_size=64, **sizes)

    settings = {"dtype": "float16", "hf_overrides": {"head_dtype": "float32"}}
    least = {"weight_only_linear": 4 * LAYERS, "fused_moe": LAYERS}
    engine = check_at_load(tmp_path, make, 8, None, settings, **least)
    one = [("model.layers.0.mlp.experts.1.down_proj.weight", torch.ones(128, 96))]
    with pytest.raises(ArgumentError, match="experts: expected all of a layer or none"):
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": one})
    engine.check(0.15, **least)


if __name__ == "__main__":
    awq_as_avx2(Path(sys.argv[1]))
