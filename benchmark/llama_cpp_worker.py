"""llama.cpp's side of the benchmarks, in a process without torch.

Build it for this CPU, in the benchmark's environment or in one of its own:

    python -m venv PEER
    export CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
    PEER/bin/pip install llama-cpp-python==0.3.38 gguf safetensors
"""

import ctypes
import functools
import hashlib
import itertools
import json
import statistics
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import llama_cpp
import numpy as np
import safetensors

TRIALS, TRIED_STEPS = 3, 4
state = SimpleNamespace(works={})


def set_up(source: Path, folder: Path, threads: int, kinds: list[str]) -> str:
    """Converts a checkpoint to the kinds that `folder` lacks. Returns llama.cpp's instructions."""
    files = [source / "config.json", *sorted(source.glob("*.safetensors"))]
    key = hashlib.sha256(str([(x.resolve(), x.stat().st_mtime) for x in files]).encode())
    state.folder, state.threads = folder / key.hexdigest()[:12], threads
    state.folder.mkdir(parents=True, exist_ok=True)
    if missing := [kind for kind in kinds if not (state.folder / f"{kind}.gguf").exists()]:
        plain, unfinished = state.folder / "F32.gguf", state.folder / "unfinished.gguf"
        convert(json.loads(files[0].read_text()), files[1:], plain)
        for kind in missing:
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if llama_cpp.llama_model_quantize(
                bytes(plain), bytes(unfinished), ctypes.byref(settings)
            ):
                raise RuntimeError(f"llama.cpp could not write {kind}")
            unfinished.rename(state.folder / f"{kind}.gguf")
        plain.unlink()
    llama_cpp.llama_backend_init()
    return llama_cpp.llama_print_system_info().decode()


def as_float32(tensor: dict[str, Any]) -> np.ndarray:
    if tensor["dtype"] == "BF16":  # which NumPy lacks
        x = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        x = np.frombuffer(tensor["data"], {"F16": np.float16, "F32": np.float32}[tensor["dtype"]])
    return x.astype(np.float32, copy=False).reshape(tensor["shape"])


def convert(config: dict[str, Any], files: list[Path], target: Path) -> None:
    if config["model_type"] != "llama":
        raise ValueError(f"expected a Llama to convert, got {config['model_type']}")
    layers, out = config["num_hidden_layers"], gguf.GGUFWriter(target, "llama", use_temp_file=True)
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    out.add_tokenizer_model("none")
    out.add_block_count(layers)
    out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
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
    for file in files:
        for name, tensor in safetensors.deserialize(file.read_bytes()):
            x = as_float32(tensor)
            if "q_proj" in name or "k_proj" in name:  # its rotary pairs are neighbours
                x = x.reshape(-1, 2, size // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
            out.add_tensor(names.get_name(name, (".weight",)), x)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@functools.lru_cache(2)
def load(kind: str, flash: bool = True, logits_all: bool = False, cells: int = 4608) -> Any:
    return llama_cpp.Llama(
        str(state.folder / f"{kind}.gguf"), n_ctx=cells, n_threads=state.threads, verbose=False,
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
    llm = load(kind, logits_all=True, cells=512)
    llm.reset()
    llm.eval(window)
    logprobs = llm.logits_to_logprobs(llm.scores[: len(window) - 1])
    return -float(logprobs[np.arange(len(logprobs)), window[1:]].mean())


class Sequences:
    """Prompts of one length that take their steps together, as in llama.cpp's server."""

    def __init__(self, llm: Any, prompts: list[list[int]], steps: int, **chosen: Any) -> None:
        self.prompts, self.chosen, self.vocabulary = prompts, chosen, llm.n_vocab()
        cells = len(prompts) * (len(prompts[0]) + steps)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = cells, cells, len(prompts)
        settings.n_threads = settings.n_threads_batch = state.threads
        for name, value in chosen.items():
            setattr(settings, name, value)
        self.context = llama_cpp.llama_init_from_model(llm.model, settings)
        self.batch = llama_cpp.llama_batch_init(cells, 0, 1)
        self.first = self.choose(prompts, 0) if steps else []

    def choose(self, rows: list[list[int]], start: int) -> list[int]:
        """Each sequence reads its row at position `start`, and takes the likeliest token."""
        batch, width = self.batch, len(rows[0])
        for at, token in enumerate(itertools.chain(*rows)):
            sequence, offset = divmod(at, width)
            batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, start + offset, 1
            batch.seq_id[at][0], batch.logits[at] = sequence, offset == width - 1
        batch.n_tokens = len(rows) * width
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        ends = range(width - 1, batch.n_tokens, width)
        logits = (llama_cpp.llama_get_logits_ith(self.context, end) for end in ends)
        return [int(np.ctypeslib.as_array(row, (self.vocabulary,)).argmax()) for row in logits]

    def seconds(self, steps: int) -> float:
        """Of the median step after the prompts, or with no steps, of the prompts."""
        kept, tokens, marks = len(self.prompts[0]) if steps else 0, self.first, []
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, kept, -1)
        marks.append(time.perf_counter())
        for step in range(steps or 1):
            tokens = self.choose([[x] for x in tokens] if steps else self.prompts, kept + step)
            marks.append(time.perf_counter())
        return statistics.median(b - a for a, b in itertools.pairwise(marks))


def prepare(work: str, kind: str, prompts: list[list[int]], steps: int) -> dict[str, Any]:
    """Keeps the fastest of llama.cpp's attentions and layouts of the cache, and names it."""
    llm, layouts = load(kind, cells=32), (True, False) if len(prompts) > 1 else (True,)
    tried = [
        Sequences(llm, prompts, steps, flash_attn_type=flash, kv_unified=unified)
        for flash, unified in itertools.product((1, 0), layouts)
    ]
    trials = [[x.seconds(min(steps, TRIED_STEPS)) for x in tried] for _ in range(TRIALS)]
    state.works[work] = tried.pop(np.min(trials, 0).argmin())
    for loser in tried:
        llama_cpp.llama_free(loser.context)
    return state.works[work].chosen


def seconds(work: str, steps: int) -> float:
    return state.works[work].seconds(steps)
