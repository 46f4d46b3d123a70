"""llama.cpp's side of beside_llama_cpp.py, in a process without torch."""

import ctypes
import functools
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import llama_cpp
import numpy as np
from safetensors import safe_open

state = SimpleNamespace()


def set_up(folder: Path, threads: int) -> None:
    """The folder has a float32 checkpoint."""
    state.folder, state.threads = folder, threads


def convert(target: Path) -> None:
    config = json.loads((state.folder / "config.json").read_text())
    layers, out = config["num_hidden_layers"], gguf.GGUFWriter(target, "llama")
    out.add_tokenizer_model("none")
    out.add_block_count(layers)
    out.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    for add, key in (
        (out.add_vocab_size, "vocab_size"),
        (out.add_context_length, "max_position_embeddings"),
        (out.add_embedding_length, "hidden_size"),
        (out.add_feed_forward_length, "intermediate_size"),
        (out.add_head_count, "num_attention_heads"),
        (out.add_head_count_kv, "num_key_value_heads"),
        (out.add_layer_norm_rms_eps, "rms_norm_eps"),
    ):
        add(config[key])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    with safe_open(state.folder / "model.safetensors", "numpy") as file:
        for name in file.keys():
            x = file.get_tensor(name)
            if "q_proj" in name or "k_proj" in name:  # its rotary pairs are neighbours
                halves = x.reshape(-1, 2, config["head_dim"] // 2, x.shape[1])
                x = halves.swapaxes(1, 2).reshape(x.shape)
            out.add_tensor(names.get_name(name, (".weight",)), x)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@functools.lru_cache(2)
def load(kind: str, flash: bool = True, logits_all: bool = False) -> Any:
    source, path = state.folder / "F32.gguf", state.folder / f"{kind}.gguf"
    if not source.exists():
        convert(source)
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert not llama_cpp.llama_model_quantize(
            bytes(source), bytes(path), ctypes.byref(settings)
        )
    return llama_cpp.Llama(
        str(path), n_ctx=512 if logits_all else 4608, n_threads=state.threads, verbose=False,
        n_threads_batch=state.threads, flash_attn=flash, logits_all=logits_all, use_mmap=False,
    )  # fmt: skip


def generate(kind: str, flash: bool, given: list[int] | None, cached: int, count: int) -> None:
    """Keeps `cached` tokens, reads those given or else its last choice, and chooses `count`."""
    llm, state.given = load(kind, flash), given or state.given
    llm.n_tokens = cached
    for _ in range(count):
        llm.eval(state.given)
        logits = llama_cpp.llama_get_logits_ith(llm.ctx, -1)
        state.given = [int(np.ctypeslib.as_array(logits, (llm.n_vocab(),)).argmax())]


def loss(kind: str, window: list[int]) -> float:
    llm = load(kind, logits_all=True)
    llm.reset()
    llm.eval(window)
    logprobs = llm.logits_to_logprobs(llm.scores[: len(window) - 1])
    return -float(logprobs[np.arange(len(logprobs)), window[1:]].mean())
