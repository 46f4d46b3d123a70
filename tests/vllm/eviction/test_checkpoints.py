"""Quantised checkpoints, and quantising at load. Each test has a process to itself."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import quantised_checkpoints as checkpoints
import torch
from local_vllm import forking
from quantised_checkpoints import w8a8, weight_only
from tiny_engines import _ENGINE, LAYERS, TOKENS, Engine, random_model

import flagops
from flagops import weights
from flagops.errors import FileFormatError, UnsupportedError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
OPS = ["weight_only_linear", "scaled_mm"]
OUR_KERNELS = r"product|split|quant|per_token|(list|gate|mix)_kernel"


def in_a_child(test):
    @functools.wraps(test)
    def run(**arguments):
        def without_amx():
            torch.cpu._is_amx_tile_supported = lambda: False  # or vLLM keeps some schemes
            test(**arguments)

        forking()(without_amx)

    return run


class Loaded(Engine):
    def __init__(self, model, folder, **settings):
        from vllm import LLM

        self.model, self.llm = model, LLM(str(folder), **_ENGINE | settings)

    def check(self, close, **least):
        """Each op ran at least so often in each step, and no kernel was built for a request."""
        replies, calls = self.generate()
        assert not [name for name in self.newly_loaded if re.search(OUR_KERNELS, name)]
        assert self.error(replies) < close
        assert all(calls[name] >= TOKENS * count for name, count in least.items()), calls


@contextmanager
def alone():
    """What vLLM's layers need, without an engine."""
    from types import SimpleNamespace

    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        config.model_config = SimpleNamespace(dtype=torch.float16)
        yield
        config.model_config = None


def layer_of(config, parts, rank=0, ranks=1):
    """A loaded layer: of these fused parts, or one rank's share of one part's inputs."""
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.quantization import get_quantization_config

    settings = get_quantization_config(config["quant_method"]).from_config(config)
    named = {"quant_config": settings, "prefix": "proj", "params_dtype": torch.float16}
    sizes, inputs = [len(weight) for _, weight in parts], parts[0][1].shape[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "get_tensor_model_parallel_rank", lambda: rank)
        patch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: ranks)
        if len(parts) > 1:
            layer = linear.MergedColumnParallelLinear(inputs, sizes, bias=False, **named)
        else:
            layer = linear.RowParallelLinear(inputs, sizes[0], bias=False, **named)
    for index, (tensors, _) in enumerate(parts):
        for name, tensor in tensors.items():
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.weight_loader(parameter, tensor, *[index][: len(parts) - 1])
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def check_layers(config, make, inputs=192, ranks=2, given=None, op="weight_only_linear"):
    """Fused outputs that no tile divides, and inputs that are shared out among ranks."""
    parts, x = [make(size, inputs) for size in (72, 32)], torch.randn(5, inputs).half()
    cases = [(layer_of(config, parts), x, torch.cat([weight for _, weight in parts]))]
    for rank, share in enumerate(torch.arange(inputs).chunk(ranks)):
        cases += [(layer_of(config, parts[:1], rank, ranks), x[:, share], parts[0][1][:, share])]
    for layer, x, weight in cases:
        before = flagops.status()[op].calls
        wanted = (checkpoints.rounded_input(x, given) if given else x.float()) @ weight.T
        result = layer.quant_method.apply(layer, x).float()
        torch.testing.assert_close(
            result, wanted, atol=4e-3, rtol=2e-3, msg=lambda m: f"{config}: {m}"
        )
        assert (flagops.status()[op].calls, flagops.status()[op].fallbacks) == (before + 1, 0)
        assert sum(p.nbytes for p in layer.parameters()) < weight.numel() / 8, "held twice"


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
        check_refusals()
    assert choices() == stock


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
    with pytest.raises(ValueError, match="desc_act=True"):  # vLLM's own refusal
        Loaded(model, tmp_path)


@in_a_child
def test_compressed_tensors_of_several_schemes_compiled(tmp_path):
    groups = {
        r".*0\.self_attn.*_proj": weight_only(4, 32, False),
        r".*0\.mlp.*_proj": weight_only(8, None, True),
        r".*1\.self_attn.*_proj": weight_only(4, 16, False),
        r".*1\.mlp.(gate|up)_proj": w8a8("int", "tensor", False, False),
        r".*1\.mlp.down_proj": w8a8("int", "channel", True, True),
    }
    model = random_model("llama")

    def make(name, *shape):
        (group,) = [group for pattern, group in groups.items() if re.match(pattern, name)]
        if given := group.get("input_activations"):
            layer = model.get_submodule(name)
            layer.register_forward_pre_hook(lambda _, x: checkpoints.rounded_input(*x, given))
        return checkpoints.compressed(*shape, group)

    checkpoints.write(tmp_path, model, checkpoints.compressed_config(groups), make)
    flagops.enable(OPS)
    engine = Loaded(model, tmp_path, enforce_eager=False)
    engine.check(0.05, weight_only_linear=6, scaled_mm=2)


def quantised_at_load(folder, model, bits, **settings):
    """An engine that was only given the name, and a model with the weights that it should have."""
    model.save_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith(("embed_tokens.weight", "gate.weight")):
            rounded = weights.quantise(weight, 8 if "lm_head" in name else bits)
            weight.copy_(weights.dequantise(rounded, *weight.shape[-2:]))
    engine = Loaded(model, folder, quantization=f"flagops_int{bits}", **settings)
    assert {name for name, op in flagops.status().items() if op.patched} <= {"topk_softmax"}
    (held,) = engine.llm.apply_model(lambda m: [n for n, p in m.named_parameters() if p.ndim > 1])
    assert all(name.endswith(("embed_tokens.weight", "gate.weight")) for name in held), held
    return engine


@in_a_child
def test_int4_at_load_with_a_tied_head(tmp_path):
    model = random_model("llama", tie_word_embeddings=True, intermediate_size=200)
    quantised_at_load(tmp_path, model, 4).check(0.15, weight_only_linear=4 * LAYERS + 1)


@in_a_child
def test_int8_at_load_with_experts(tmp_path):
    # Each token takes every expert, so that rounding cannot change its choice.
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    model = random_model("qwen2_moe", shared_expert_intermediate_size=64, **sizes)
    flagops.enable("topk_softmax")  # the official wheel has no router of its own on a CPU
    engine = quantised_at_load(tmp_path, model, 8)
    engine.check(0.15, weight_only_linear=4 * LAYERS + 1, fused_moe=LAYERS)


if __name__ == "__main__":
    awq_as_avx2(Path(sys.argv[1]))
