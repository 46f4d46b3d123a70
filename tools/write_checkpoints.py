"""Has each format's own tool quantise one tiny mixture of experts, for tests/data/quantised.

    pip install llmcompressor auto-round nvidia-modelopt
    python tools/write_checkpoints.py [NAME ...]

Neither flagops nor vLLM takes part. Beside each checkpoint goes `answer.pt`, from the weights as
that tool dequantises them: `tokens` and transformers' float32 `logits` for them, a `probe` of
inputs, and under each quantised layer's name the product of its weight with that probe.
"""

import argparse
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
Read = Callable[[str, Tensors], Tensor]  # a layer's weight, from its name and tensors

FOLDER = Path(__file__).parents[1] / "tests/data/quantised"
VOCABULARY, WIDTH = 64, 128
PLAIN = ["lm_head", "model.layers.0.mlp.gate"]
TEXTS = torch.randint(3, VOCABULARY, (4, 32), generator=torch.Generator().manual_seed(0))


def write_source(folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, head_dim=32, num_experts=3, num_experts_per_tok=2,
        moe_intermediate_size=WIDTH, max_position_embeddings=256, initializer_range=0.1,
    )  # fmt: skip
    model = transformers.Qwen3MoeForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():  # so that neighbouring blocks' and layers' scales differ
        if weight.ndim > 1:
            weight *= torch.rand(*weight.shape[:-2], 1, 1) + 0.5
            for axis in -1, -2:
                weight.movedim(axis, 0)[weight.shape[axis] // 2 :] *= 0.6
    model.bfloat16().save_pretrained(folder)
    words = {str(token): token for token in range(VOCABULARY)}
    transformers.Qwen2Tokenizer(vocab=words, merges=[]).save_pretrained(folder)


def load(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def layers(folder: Path) -> dict[str, Tensors]:
    """The tensors of each quantised layer."""
    found: dict[str, Tensors] = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        layer, _, name = key.rpartition(".")
        if layer.endswith("_proj"):
            found.setdefault(layer, {})[name] = tensor
    return found


def by_transformers(source: Path, folder: Path) -> Read:
    """Its quantiser wants a GPU for the layers, so only its converters are called."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = transformers.FineGrainedFP8Config(
        weight_block_size=(64, 64), modules_to_not_convert=PLAIN
    )
    config.save_pretrained(folder)
    owner = SimpleNamespace(quantization_config=config.quantization_config)
    state = load_file(source / "model.safetensors")
    state |= Fp8Quantize(owner).convert({k: x for k, x in state.items() if "_proj" in k})
    save_file(state, folder / "model.safetensors")
    read = Fp8Dequantize(owner).convert
    return lambda _, x: read({"weight$": x["weight"]} | x)["weight"]


def by_llm_compressor(scheme: str, source: Path, folder: Path) -> Read:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=PLAIN)
    texts = torch.utils.data.DataLoader(torch.utils.data.StackDataset(input_ids=TEXTS))  # type: ignore[arg-type]
    oneshot(load(source), recipe=recipe, dataset=texts).save_pretrained(folder)
    written = transformers.AutoConfig.from_pretrained(folder).quantization_config
    (group,) = QuantizationConfig.model_validate(written).config_groups.values()
    reader = BaseCompressor.get_value_from_registry(written["format"])
    return lambda _, tensors: reader.decompress(tensors, group)["weight"]


def by_modelopt(source: Path, folder: Path) -> Read:
    from modelopt.torch import export, quantization

    model = load(source)
    quantization.quantize(model, quantization.NVFP4_DEFAULT_CFG, lambda model: model(TEXTS))
    export.export_hf_checkpoint(model, export_dir=folder)

    def read(_: str, x: Tensors) -> Tensor:
        shape = torch.Size([len(x["weight"]), WIDTH])
        codes = quantization.qtensor.NVFP4QTensor(shape, torch.float32, x["weight"])
        return codes.dequantize(
            scale=x["weight_scale"], double_scale=x["weight_scale_2"], block_sizes={-1: 16}
        )

    return read


def by_auto_round(source: Path, folder: Path) -> Read:
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    wide = {"model.layers.0.self_attn.o_proj": {"bits": 8}}
    tool = AutoRound(str(source), scheme="W4A16", group_size=32, iters=0, layer_config=wide,
                     disable_opt_rtn=True, device_map="cpu")  # fmt: skip
    tool.quantize_and_save(str(folder), format="auto_round")
    written = next(folder.rglob("config.json")).parent
    if written != folder:
        shutil.copytree(written, folder, dirs_exist_ok=True)

    def read(name: str, x: Tensors) -> Tensor:
        layer = QuantLinear(8 if name in wide else 4, 32, WIDTH, x["scales"].shape[1], False)
        layer.load_state_dict(x)
        return layer.float()(torch.eye(WIDTH)).T

    return read


WRITERS: dict[str, Callable[[Path, Path], Read]] = {
    "transformers-fp8-block": by_transformers,
    **{
        f"llm-compressor-{name}": functools.partial(by_llm_compressor, scheme)
        for name, scheme in {
            "fp8-block": "FP8_BLOCK",
            "fp8-channel": "FP8_DYNAMIC",
            "mxfp4": "MXFP4A16",
            "nvfp4": "NVFP4",
            "int4": "W4A16_ASYM",
        }.items()
    },
    "modelopt-nvfp4": by_modelopt,
    "auto-round-mixed": by_auto_round,
}


def answer(source: Path, weights: Tensors) -> Tensors:
    """Overwrites `source` with the dequantised weights."""
    state = load_file(source / "model.safetensors")
    assert {f"{name}.weight" for name in weights} == {key for key in state if "_proj" in key}
    state |= {f"{name}.weight": weight.contiguous() for name, weight in weights.items()}
    save_file(state, source / "model.safetensors")
    logits = load(source, torch.float32)(TEXTS[:1]).logits[0]
    probe = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    products = {name: probe @ weight.T for name, weight in weights.items()}
    return {"tokens": TEXTS[0].clone(), "logits": logits.clone(), "probe": probe} | products


def write(name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, "written")
        write_source(source)
        read = WRITERS[name](source, folder)
        weights = {layer: read(layer, x).float() for layer, x in layers(folder).items()}
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            torch.save(answer(source, weights), FOLDER / name / "answer.pt")
        for file in "config.json", "hf_quant_config.json", "model.safetensors":
            if (folder / file).exists():
                shutil.copyfile(folder / file, FOLDER / name / file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WRITERS)}; by default all")
    for name in parser.parse_args().names or WRITERS:
        write(name)
