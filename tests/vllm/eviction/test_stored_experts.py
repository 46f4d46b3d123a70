"""Experts that a checkpoint holds quantised. Each test has a process to itself."""

import functools
import json
from unittest import mock

import pytest
import quantised_checkpoints as checkpoints
import torch
from quantised_checkpoints import floats, fp8, nvfp4, w8a8, weight_only, with_byte
from quantised_layers import AWQ, FP8, GPTQ, MODELOPT, WRITTEN, in_a_child, settings_of
from safetensors.torch import load_file
from tiny_engines import alone
from torch.nn import functional

import flagops
from flagops.errors import FileFormatError, UnsupportedError

EXPERTS, HIDDEN, NAME = 3, 160, "model.layers.0.mlp.experts"
BLOCKS = FP8 | {"weight_block_size": [64, 64]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
UNGATED = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
in_blocks = functools.partial(fp8, block=(64, 64), name="weight_scale_inv")


def compressed(group):
    make = functools.partial(checkpoints.compressed, group=group)
    return checkpoints.compressed_config({".*proj": group}), make


def gptq(**changes):
    return GPTQ | changes, functools.partial(checkpoints.gptq, **GPTQ | changes)


def draw(make, width=160, names=("gate_proj", "up_proj"), make_down=None):
    """A checkpoint's tensors, and each expert's matrices."""
    tensors, experts = {}, []
    for expert in range(EXPERTS):
        made = {name: make(width, HIDDEN) for name in names}
        made["down_proj"] = (make_down or make)(HIDDEN, width)
        for name, (own, _) in made.items():
            tensors |= {f"{expert}.{name}.{key}": tensor for key, tensor in own.items()}
        experts.append([weight.double() for _, weight in made.values()])
    return tensors, experts


def build(config, width=160, rank=0, ranks=1, hidden=HIDDEN, **more):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.model_loader import reload

    get_current_vllm_config().compilation_config.static_forward_context.clear()
    more |= {"quant_config": settings_of(config), "params_dtype": torch.float32, "prefix": NAME}
    with mock.patch.object(fused_moe.config, "get_tensor_model_parallel_rank", lambda: rank):
        runner = fused_moe.FusedMoEFactory(EXPERTS, 2, hidden, width, tp_size=ranks, **more)
    reload.record_metadata_for_reloading(runner.routed_experts)
    return runner.routed_experts


def load(layer, tensors):
    list(layer.load_weights(tensors.items()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def transfer(layer, tensors):
    """Other weights, as a trainer sends them."""
    from vllm.model_executor.model_loader import reload

    reload.initialize_layerwise_reload(layer)
    list(layer.load_weights(tensors.items()))
    reload.finalize_layerwise_reload(layer, None)


def check_sum(layers, experts):
    """Of the ranks, against float64."""
    x, shares = torch.randn(5, HIDDEN), torch.rand(5, 2)
    ids, wanted = torch.rand(5, EXPERTS).topk(2).indices.int(), torch.zeros(5, HIDDEN).double()
    for token, rank in torch.ones_like(ids).nonzero().tolist():
        *first, down = experts[ids[token, rank]]
        gate, *up = (weight @ x[token].double() for weight in first)
        hidden = functional.silu(gate) * up[0] if up else gate.relu() ** 2
        wanted[token] += shares[token, rank] * (down @ hidden)
    before = flagops.status()["fused_moe"].calls
    result = sum(layer.forward_modular(x, shares, ids) for layer in layers)
    assert (result - wanted).norm() < 1e-5 * wanted.norm()
    status = flagops.status()["fused_moe"]
    assert (status.calls, status.fallbacks) == (before + len(layers), 0)


def check_format(config, make, make_down=None, **settings):
    """The last of the blocks is short, and two ranks cannot have as many of them."""
    print(config)  # shown on failure
    names = settings.get("ckpt_names", ["gate_proj", "", "up_proj"])[::2]
    old, new = (draw(make, 160, list(filter(None, names)), make_down) for _ in range(2))
    for ranks in 1, 2:
        layers = [load(build(config, 160, x, ranks, **settings), old[0]) for x in range(ranks)]
        check_sum(layers, old[1])
        for layer in layers:
            transfer(layer, new[0])
            assert not any(parameter.numel() for parameter in layer.parameters()), "held twice"
            assert layer.flagops_w13.dtype.itemsize == layer.flagops_w2.dtype.itemsize == 1
        check_sum(layers, new[1])


def check_every_format():
    check_format(BLOCKS, in_blocks)
    check_format(BLOCKS, in_blocks, **UNGATED)
    check_format(FP8, functools.partial(fp8, block=(-1, -1)))
    check_format(MODELOPT | {"quant_algo": "FP8"}, functools.partial(fp8, block=(-1, -1)))
    check_format(MODELOPT, functools.partial(nvfp4, is_modelopt=True), **UNGATED)
    check_format(AWQ, checkpoints.awq)
    check_format(AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, checkpoints.awq)
    for changes in {"sym": True}, {"group_size": 64}, {"checkpoint_format": "gptq_v2"}:
        check_format(*gptq(**changes))
    for group in (
        floats("channel"),
        floats("block", [16, 32]),
        floats("group", 32),
        floats("tensor_group", 16),
        weight_only(4, None, False),
        weight_only(8, 32, True),
        w8a8("int", "channel", False, True),
    ):
        check_format(*compressed(group))
    mixed = AUTO_ROUND | {"extra_config": {".*down_proj": {"bits": 8}}}
    check_format(mixed, checkpoints.gptq, functools.partial(checkpoints.gptq, bits=8))


def check_other_ways_to_load(config):
    """Whole experts on each rank, a tensor for all experts, and no weights at all."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    settings, make = compressed(floats("tensor_group", 16))
    tensors, experts = draw(make)
    with mock.patch.object(config.parallel_config, "enable_expert_parallel", True):
        layers = [load(build(settings, 160, rank, 2), tensors) for rank in (0, 1)]
    assert [len(layer.flagops_w2) for layer in layers] == [2, 1]
    check_sum(layers, experts)
    with mock.patch.object(config, "load_config", LoadConfig(load_format="dummy")):
        layer = build(settings)
        get_model_loader(config.load_config).load_weights(layer, None)
    ones = torch.ones(1, 2)
    assert load(layer, {}).forward_modular(torch.ones(1, HIDDEN), ones, ones.int()).isfinite().all()


def check_layers_that_are_left_out():
    for config in (
        BLOCKS | {"modules_to_not_convert": [f"{NAME}.0.gate_proj"]},
        MODELOPT | {"ignore": ["model.layers.0*"]},
        AWQ | {"modules_to_not_convert": ["layers.0."]},
        GPTQ | {"dynamic": {"-:.*experts": {}}},
        AUTO_ROUND | {"extra_config": {".*experts.*": {"bits": 16}}},
        compressed(floats("channel"))[0] | {"ignore": ["re:.*experts.*"]},
    ):
        assert build(config).w2_weight.dtype == torch.float32, config


def check_what_the_tools_wrote():
    """Their answers hold a product for each matrix, as the tool itself dequantises it."""
    from flagops.weights import Quantised, dequantise

    folders = [path.parent for path in WRITTEN.glob("*/answer.pt")]
    assert len(folders) == 8
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        state, answer = load_file(folder / "model.safetensors"), torch.load(folder / "answer.pt")
        tensors = {k.removeprefix(f"{NAME}."): x for k, x in state.items() if NAME in k}
        layer = load(build(config, 128, hidden=128), tensors)
        for part, names in ("w13", ["gate", "up"]), ("w2", ["down"]):
            *held, factors = (
                getattr(layer, f"flagops_{part}{x}") for x in ("", "_scales", "_zeros", "_factors")
            )
            held = Quantised(*held, layer.quant_method.group_size)
            result = answer["probe"] @ dequantise(held, 128 * len(names), 128).mT
            result *= 1 if factors is None else factors[:, None]
            for expert in range(EXPERTS):
                wanted = torch.cat([answer[f"{NAME}.{expert}.{name}_proj"] for name in names], 1)
                assert (result[expert] - wanted).norm() < wanted.norm() / 2**8, folder.name


def check_bad_tensors():
    def refused(config, make, key, change, words):
        tensors, _ = draw(make)
        name = f"1.up_proj.{key}"
        tensors |= {name: change(tensors[name])} if change else {}
        with pytest.raises(FileFormatError, match=f"{NAME}.{name}: expected {words}"):
            load(build(config), {k: x for k, x in tensors.items() if change or k != name})

    blocks, mx = (BLOCKS, in_blocks), compressed(floats("group", 32))
    nv = compressed(floats("tensor_group", 16))
    for byte in 127, 255:
        refused(*blocks, "weight", with_byte(byte), "numbers, got NaN")
        refused(*nv, "weight_scale", with_byte(byte), "numbers, got NaN")
    refused(*mx, "weight_scale", with_byte(255), "numbers, got NaN")
    refused(*blocks, "weight_scale_inv", lambda x: x / 0, "numbers")
    refused(*nv, "weight_global_scale", torch.zeros_like, "numbers, got .* or 0")
    refused(*blocks, "weight", torch.Tensor.float, "float8_e4m3fn, got float32")
    refused(*blocks, "weight_scale_inv", torch.Tensor.byte, "floats, got uint8")
    refused(*blocks, "weight_scale_inv", lambda x: x[:2], r"shape \(3, 3\), got \(2, 3\)")
    refused(*mx, "weight_packed", lambda x: x[:, :64], r"shape \(160, 80\)")
    for format_, key in (nv, "weight_global_scale"), (gptq(), "qzeros"), (blocks, "weight"):
        refused(*format_, key, None, "it in the checkpoint, got none")


def check_bad_settings(config):
    def refused(words, *arguments):
        with pytest.raises(UnsupportedError, match=f"{NAME}: {words}"):
            build(*arguments)

    refused("desc_act: expected False", GPTQ | {"desc_act": True})
    refused("group_size: expected a multiple of 32, or -1, got 16", AWQ | {"group_size": 16})
    refused("bits: expected 4 or 8, got 3", AUTO_ROUND | {"bits": 3})
    refused("tensor_parallel_size: expected at most 3", BLOCKS, 160, 0, 4)
    for rule in {"group_size": 64}, {"bits": 16}:
        refused("group_size: expected one", AUTO_ROUND | {"extra_config": {".*down_proj": rule}})
    refused("format: expected", compressed(w8a8("int", "channel", True, True) | FOUR_BITS)[0])
    with mock.patch.object(config, "lora_config", mock.Mock(target_modules=None)):
        refused("expected quantised experts without LoRA", BLOCKS)


FOUR_BITS = {"weights": weight_only(4, 32, True)["weights"]}


@in_a_child
def test_layers_of_every_format_and_those_that_are_refused():
    torch.manual_seed(0)
    with alone() as config, flagops.enabled(["fused_moe", "weight_only_linear"]), torch.no_grad():
        config.model_config = None
        check_every_format()
        check_other_ways_to_load(config)
        check_layers_that_are_left_out()
        check_what_the_tools_wrote()
        check_bad_tensors()
        check_bad_settings(config)
