"""A real model on the paged cache, against stock transformers. Prints one JSON object a measure.

python benchmark/hf_generate.py speed   # prefill and decode at a long context
python benchmark/hf_generate.py shift   # one context shift against a new prefill
python benchmark/hf_generate.py long    # memory and speed while a small context keeps shifting
"""

import argparse
import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import flagops.hf
from flagops.cli import options as shared
from flagops.kv import context_shift
from flagops.runtime import hardware

KEEP = 4


def now(model):
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return time.perf_counter()


def spread(values):
    low, middle, high = min(values), statistics.median(values), max(values)
    return {"median": round(middle, 5), "min": round(low, 5), "max": round(high, 5)}


def real_text(model, tokenizer, tokens):
    """This project's docs, repeated if need be."""
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    ids = tokenizer("\n".join(page.read_text() for page in pages), verbose=False).input_ids
    return torch.tensor([(ids * (tokens // len(ids) + 1))[:tokens]], device=model.device)


def switch(model, side):
    (flagops.hf.enable if side == "flagops" else flagops.hf.disable)(model)


def prefill(model, side, ids):
    switch(model, side)
    cache = flagops.hf.PagedCache(model) if side == "flagops" else DynamicCache(config=model.config)
    start = now(model)
    model(ids, past_key_values=cache, logits_to_keep=1)
    return now(model) - start, cache


def decode(model, side, ids, cache, steps):
    """Runs generate() from a cache that lacks the last of `ids`, then cuts the cache back."""
    switch(model, side)
    start = now(model)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        do_sample=False,
        max_new_tokens=steps,
        eos_token_id=None,
    )
    seconds = now(model) - start
    cache.crop(-steps)
    return seconds, output[0, -steps:].tolist()


def turns(rounds):
    """Both sides in each round, taking turns to go first."""
    sides = ("stock", "flagops")
    return [side for index in range(rounds) for side in sides[:: -1 if index % 2 else 1]]


def compared(rates):
    ratios = [ours / stock for ours, stock in zip(rates["flagops"], rates["stock"], strict=True)]
    report = {f"{side}_tokens_per_second": spread(values) for side, values in rates.items()}
    return report | {"speedup": spread(ratios)}


def speed(model, tokenizer, options):
    tokens = options.tokens or 7000
    ids = real_text(model, tokenizer, tokens + 1)
    caches, texts = {}, {}
    prefills, decodes = ({"stock": [], "flagops": []} for _ in range(2))
    for side in turns(options.prefill_rounds):
        seconds, caches[side] = prefill(model, side, ids[:, :-1])
        prefills[side].append(tokens / seconds)
    for side in turns(1):  # a longer context can need a kernel that the warm-up did not
        _, texts[side] = decode(model, side, ids, caches[side], options.steps)
    if texts["flagops"] != texts["stock"]:
        sys.exit(f"the two sides disagree: {texts}")
    for side in turns(options.rounds):
        seconds, _ = decode(model, side, ids, caches[side], options.steps)
        decodes[side].append(options.steps / seconds)
    return {"tokens": tokens, "prefill": compared(prefills), "decode": compared(decodes)}


def shift(model, tokenizer, options):
    tokens = options.tokens or 4096
    ids = real_text(model, tokenizer, tokens)
    discard = (tokens - KEEP) // 2
    kept = torch.cat([ids[:, :KEEP], ids[:, KEEP + discard :]], 1)
    _, cache = prefill(model, "flagops", ids)
    kv = cache.kv
    _, keys, values = kv.read(0)
    shifts = []
    for _ in range(options.rounds + 1):
        kv.clear()
        kv.append(0, keys, values)
        start = now(model)
        context_shift(kv, 0, KEEP)
        kv.update()
        shifts.append(now(model) - start)
        assert kv.seq_pos_max(0) + 1 == kept.shape[1]
    del shifts[0]  # it builds the kernel
    again = {"stock": [], "flagops": []}
    for side in turns(options.prefill_rounds):
        again[side].append(prefill(model, side, kept)[0])
    return {
        "tokens": tokens,
        "kept_tokens": kept.shape[1],
        "shift_seconds": spread(shifts),
        **{f"{side}_prefill_seconds": spread(seconds) for side, seconds in again.items()},
        "speedup_over_fastest_prefill": min(map(min, again.values())) / statistics.median(shifts),
    }


def resident_bytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) * 1024


def long(model, tokenizer, options):
    tokens = options.tokens or 5000
    flagops.hf.enable(model, context=options.context, overflow="shift", keep=KEEP)
    cache = flagops.hf.PagedCache(model)
    ids = tokenizer("Once upon a time", return_tensors="pt").input_ids.to(model.device)
    every = max(1, tokens // 5)
    stretches, marks = [], [now(model)]

    def sample(input_ids, scores, **_):
        if (new := input_ids.shape[1] - ids.shape[1]) % every == 0:
            marks.append(now(model))
            stretches.append(
                {
                    "new_tokens": new,
                    "tokens_per_second": round(every / (marks[-1] - marks[-2]), 2),
                    "peak_cache_bytes": cache.peak_bytes,
                    "process_bytes": resident_bytes(),
                }
            )
        return torch.zeros(1, dtype=torch.bool, device=input_ids.device)

    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        do_sample=False,
        max_new_tokens=tokens,
        eos_token_id=None,
        stopping_criteria=[sample],
    )
    return {"tokens": tokens, "context": options.context, "stretches": stretches}


MEASURES = {"speed": speed, "shift": shift, "long": long}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, help="default: speed 7000, shift 4096, long 5000")
    parser.add_argument("--context", type=int, default=512, help="for long")
    parser.add_argument("--rounds", type=int, default=7, help="of decoding, or of shifting")
    parser.add_argument("--steps", type=int, default=16, help="tokens in a round of decoding")
    parser.add_argument("--prefill-rounds", type=int, default=2)
    shared.add_device(parser)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # older versions need it
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    ids = real_text(model, tokenizer, min(options.tokens or 600, 600))
    for side in turns(1):  # builds the kernels
        decode(model, side, ids, prefill(model, side, ids[:, :-1])[1], 2)
    setting = {
        "version": 1,
        "model": options.model,
        "dtype": "float32",
        "device": hardware.name(options.device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "stock_attention": model.config._attn_implementation,
    }
    for name in options.measures:
        result = MEASURES[name](model, tokenizer, options)
        print(json.dumps({"measure": name} | setting | result), flush=True)


if __name__ == "__main__":
    main()
