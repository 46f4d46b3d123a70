"""A fused model's generate() beside llama.cpp, on the same weights and threads, in turns.

llama.cpp is built for this CPU, in an environment of its own:

    python -m venv PEER
    export CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
    PEER/bin/pip install llama-cpp-python==0.3.38 gguf safetensors
    python benchmark/hf_llama_cpp.py --peer PEER --folder SCRATCH
"""

import argparse
import json
import math
import statistics
import subprocess
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from prose import prose

import flagops.hf
from flagops.bench.results import describe_machine
from flagops.eviction import Eviction

KINDS = {"BF16": None, "Q8_0": "int8", "Q4_0": "int4"}
PROMPT, LONG, BUDGET, STEPS = 512, 4000, 672, 33


class Clock(list):
    """A streamer. It gets the prompt, and then each token."""

    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def generate(model, prompt, cache=None, count=STEPS):
    """The seconds to the first token, and for each later one."""
    ids, clock, start = torch.tensor([prompt]), Clock(), time.perf_counter()
    prompt += model.generate(
        ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=count,
        do_sample=False, eos_token_id=None, streamer=clock,
    )[0, len(prompt) :].tolist()  # fmt: skip
    return clock[1] - start, (clock[-1] - clock[1]) / (count - 1)


def race(sides, rounds):
    """For each side, its rounds' times to the first token, and for each later one."""
    times = {name: [] for name in sides}
    for index in range(rounds):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            time.sleep(0.05)  # for the other side's threads to stop spinning
            times[name].append(sides[name]())
    return {name: list(zip(*each, strict=True)) for name, each in times.items()}


def compared(times, ours, phase, tokens=1):
    """Against the faster of llama.cpp's two attentions."""
    own = times[ours][phase]
    theirs = min((times[flash][phase] for flash in (True, False)), key=statistics.median)
    ratios = [a / b for a, b in zip(theirs, own, strict=True)]
    return {
        "tokens_per_second": round(tokens / statistics.median(own), 1),
        "llama_cpp": round(tokens / statistics.median(theirs), 1),
        "ratio": round(statistics.median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
    }


def short(model, ask, text, options):
    for kind in options.kinds:
        flagops.hf.enable(model, fused=True, weights=KINDS[kind])
        sides = {"ours": lambda: generate(model, text[:PROMPT])}
        for flash in (True, False):
            sides[flash] = partial(ask, "generate", kind, flash, text[:PROMPT], 0, STEPS)
        race(sides, 1)
        times = race(sides, options.rounds)
        yield f"{kind}, decoding", compared(times, "ours", 1)
        yield f"{kind}, prompt", compared(times, "ours", 0, PROMPT)


def long(model, ask, text, options):
    """Each side reads the prompt once. Eviction goes on, so that its cost is in the time."""
    flagops.hf.enable(model, fused=True)
    sides, prompt = {}, text[:LONG]
    for flash in (True, False):
        ask("generate", "BF16", flash, prompt, 0, 2)
        sides[flash] = partial(ask, "generate", "BF16", flash, prompt, LONG - 1, STEPS)
    evicting = flagops.hf.PagedCache(model, eviction=Eviction.preset("adaptive-rkv", BUDGET))
    whole = flagops.hf.PagedCache(model)

    def from_the_prompt():
        whole.crop(min(LONG - 1 - whole.get_seq_length(), 0))
        return generate(model, prompt[:], whole)

    sides |= {
        "whole": from_the_prompt,
        "budget": partial(generate, model, prompt[:], evicting, 129),
    }
    race(sides, 1)
    times = race(sides, options.rounds)
    yield f"BF16, decoding at {LONG}", compared(times, "whole", 1)
    yield f"BF16, decoding at {LONG}, budget {BUDGET}", compared(times, "budget", 1)


def perplexity(model, ask, text, options):
    windows = torch.tensor(text[: 8 * PROMPT]).view(8, 1, PROMPT)
    for kind in options.kinds:
        flagops.hf.enable(model, fused=True, weights=KINDS[kind])
        ours = math.exp(statistics.mean(float(model(x, labels=x).loss) for x in windows))
        theirs = math.exp(statistics.mean(ask("loss", kind, x[0].tolist()) for x in windows))
        figures = {"ours": ours, "llama_cpp": theirs, "ratio": ours / theirs}
        yield f"{kind}, perplexity", {name: round(x, 3) for name, x in figures.items()}


def main():
    parts = {part.__name__: part for part in (short, long, perplexity)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's environment")
    parser.add_argument("--folder", type=Path, required=True, help="keeps the converted weights")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, options.model)
    folder = options.folder / Path(options.model).name
    if not (folder / "model.safetensors").exists():
        load(dtype=torch.float32).save_pretrained(folder)
    text = transformers.AutoTokenizer.from_pretrained(options.model)(prose()).input_ids
    model, figures = load(dtype=torch.bfloat16), {}
    script = Path(__file__).with_name("llama_cpp_worker.py")
    command = [options.peer / "bin/python", script, folder, str(torch.get_num_threads())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (folder / "peer.log").open("w") as log,
        subprocess.Popen(command, stderr=log, **pipes) as peer,
    ):

        def ask(*request):
            print(json.dumps(request), file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                raise SystemExit(f"llama.cpp failed: see {log.name}")
            return json.loads(answer)

        for part in options.parts:
            for name, figure in parts[part](model, ask, text, options):
                figures[name] = figure
                print(name, json.dumps(figure), flush=True)
    if options.json:
        record = {"version": 1, "model": options.model, "machine": describe_machine(model.device)}
        options.json.write_text(json.dumps(record | {"figures": figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
