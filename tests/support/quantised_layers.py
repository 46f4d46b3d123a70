"""vLLM's layers and engines on quantised checkpoints."""

import functools
import re
from pathlib import Path

import pytest
import quantised_checkpoints as checkpoints
import torch
from local_vllm import forking
from tiny_engines import _ENGINE, TOKENS, Engine

import flagops

WRITTEN = Path(__file__).parents[1] / "data/quantised"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
OPS = ["weight_only_linear", "scaled_mm"]
OUR_KERNELS = r"product|split|quant|per_token|(sort|gate|mix)_kernel"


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
        assert (error := self.error(replies)) < close, error
        assert all(calls[name] >= TOKENS * count for name, count in least.items()), calls

    def reload_from(self, folder):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def settings_of(config):
    from vllm.model_executor.layers.quantization import get_quantization_config

    name = config["quant_method"]
    is_fp4 = "NVFP4" in config.get("quant_algo", "")
    kind = get_quantization_config({"auto-round": "inc"}.get(name, name + "_fp4" * is_fp4))
    settings = kind() if "flagops" in name else kind.from_config(config)
    settings.packed_modules_mapping = {
        "gate_up_proj": ["gate_proj", "up_proj"],
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    }
    return settings


def build(config, sizes, inputs, rank=0, ranks=1, prefix="proj"):
    """One rank's share of two fused outputs, of heads of 32, or of one part's inputs."""
    from vllm.model_executor.layers import linear
    from vllm.model_executor.model_loader import reload

    named = {"quant_config": settings_of(config), "prefix": prefix, "params_dtype": torch.float16}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "get_tensor_model_parallel_rank", lambda: rank)
        patch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: ranks)
        if len(sizes) == 3:
            heads = sizes[0] // 32, sizes[1] // 32
            layer = linear.QKVParallelLinear(inputs, 32, *heads, bias=False, **named)
        elif len(sizes) == 2:
            layer = linear.MergedColumnParallelLinear(inputs, sizes, bias=False, **named)
        else:
            layer = linear.RowParallelLinear(inputs, sizes[0], bias=False, **named)
    reload.record_metadata_for_reloading(layer)
    return layer


def feed(layer, parts):
    for index, (tensors, _) in zip("qkv" if len(parts) == 3 else (0, 1), parts, strict=False):
        for name, tensor in tensors.items():
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.weight_loader(parameter, tensor, *[index] * (len(parts) > 1))


def layer_of(config, parts, *place, **named):
    sizes, inputs = [len(weight) for _, weight in parts], parts[0][1].shape[1]
    layer = build(config, sizes, inputs, *place, **named)
    feed(layer, parts)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def transfer(layer, parts):
    """Other weights, as a trainer sends them."""
    from vllm.model_executor.model_loader import reload

    reload.initialize_layerwise_reload(layer)
    feed(layer, parts)
    reload.finalize_layerwise_reload(layer, None)


def check_product(layer, x, weight, given=None, op="weight_only_linear"):
    before = flagops.status()[op].calls
    wanted = (checkpoints.rounded_input(x, given) if given else x.float()) @ weight.T
    result = layer.quant_method.apply(layer, x).float()
    torch.testing.assert_close(result, wanted, atol=4e-3, rtol=2e-3)
    assert (flagops.status()[op].calls, flagops.status()[op].fallbacks) == (before + 1, 0)
    assert sum(p.nbytes for p in layer.parameters()) < weight.numel() / 8, "held twice"


def check_dummy(config, inputs, op):
    from vllm.config import LoadConfig, get_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    dummy = LoadConfig(load_format="dummy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(get_current_vllm_config(), "load_config", dummy)
        layer = build(config, [72, 32], inputs)
    get_model_loader(dummy).load_weights(layer, None)
    layer.quant_method.process_weights_after_loading(layer)
    before = flagops.status()[op].calls
    assert layer.quant_method.apply(layer, torch.randn(5, inputs).half()).isfinite().all()
    assert (flagops.status()[op].calls, flagops.status()[op].fallbacks) == (before + 1, 0)


def check_layers(config, make, inputs=192, ranks=2, given=None, op="weight_only_linear"):
    """Fused outputs that no tile divides, and inputs that are shared out among ranks."""
    print(config)  # shown on failure
    old, new = ([make(size, inputs) for size in (72, 32)] for _ in range(2))
    x, cases = torch.randn(5, inputs).half(), [(layer_of(config, old), 2, slice(None))]
    for rank, share in enumerate(torch.arange(inputs).chunk(ranks)):
        cases += [(layer_of(config, old[:1], rank, ranks), 1, share)]
    for layer, count, share in cases:
        for parts in old[:count], new[:count]:
            if parts[0] is new[0]:
                transfer(layer, parts)
            weight = torch.cat([weight for _, weight in parts])
            check_product(layer, x[:, share], weight[:, share], given, op)
    check_dummy(config, inputs, op)
