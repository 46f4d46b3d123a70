"""llama.cpp's side of hf_llama_cpp.py. It answers a line of JSON with a line of JSON."""

import ctypes
import functools
import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors import safe_open

FOLDER, THREADS = Path(sys.argv[1]), int(sys.argv[2])  # the folder has a float32 checkpoint


def convert(target):
    config = json.loads((FOLDER / "config.json").read_text())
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
    with safe_open(FOLDER / "model.safetensors", "numpy") as file:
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
def load(kind, flash=True, logits_all=False):
    source, path = FOLDER / "F32.gguf", FOLDER / f"{kind}.gguf"
    if not source.exists():
        convert(source)
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert not llama_cpp.llama_model_quantize(
            bytes(source), bytes(path), ctypes.byref(settings)
        )
    return llama_cpp.Llama(
        str(path), n_ctx=512 if logits_all else 4608, n_threads=THREADS, n_threads_batch=THREADS,
        flash_attn=flash, logits_all=logits_all, use_mmap=False, verbose=False,
    )  # fmt: skip


def generate(kind, flash, prompt, cached, count):
    """The seconds to the first token, and for each later one. `cached` tokens are kept."""
    llm, given, marks = load(kind, flash), prompt[cached:], []
    llm.n_tokens = cached
    for _ in range(count):
        marks.append(time.perf_counter())
        llm.eval(given)
        logits = llama_cpp.llama_get_logits_ith(llm.ctx, -1)
        given = [int(np.ctypeslib.as_array(logits, (llm.n_vocab(),)).argmax())]
    return marks[1] - marks[0], (time.perf_counter() - marks[1]) / (count - 1)


def loss(kind, window):
    llm = load(kind, logits_all=True)
    llm.reset()
    llm.eval(window)
    logprobs = llm.logits_to_logprobs(llm.scores[: len(window) - 1])
    return -float(logprobs[np.arange(len(logprobs)), window[1:]].mean())


for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(json.dumps({"generate": generate, "loss": loss}[name](*arguments)), flush=True)
