"""Hides a number in a text longer than the model's context, and asks for it with Self-Extend.

python examples/passkey.py --length 11000 --depths 0.2 0.5 0.8
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

OPENING = "A pass key is hidden in the long text below. Find it and remember it.\n\n"
FILLER = "The river is wide. The hills are green. The road goes on. Day follows night. "
KEY = "The pass key is {key}. Remember it. {key} is the pass key. "
QUESTION = "\n\nWhat is the pass key? The pass key is"


def make_prompt(tokenizer, length, depth, key):
    """About `length` tokens, with the key `depth` of the way through."""

    def count(text):
        return len(tokenizer(text, add_special_tokens=False).input_ids)

    needle = KEY.format(key=key)
    room = length - count(OPENING + needle + QUESTION)
    repeats = max(0, round(room / (count(2 * FILLER) - count(FILLER))))
    before = round(repeats * depth)
    return OPENING + FILLER * before + needle + FILLER * (repeats - before) + QUESTION


def ask(model, prompt, flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompt.txt")
        path.write_text(prompt, encoding="utf-8")
        command = [sys.executable, "-m", "flagops", "generate", "--model", model, "--json"]
        command += ["--prompt-file", str(path), "--max-new-tokens", "8", *flags]
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        sys.exit(run.returncode)
    return json.loads(run.stdout)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other flags go to `flagops generate`."
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=11000, help="tokens in the prompt")
    parser.add_argument("--depths", type=float, nargs="+", default=[0.2, 0.5, 0.8], help="0 to 1")
    parser.add_argument("--overflow", default="self-extend")
    options, flags = parser.parse_known_args()
    if not all(0 <= depth <= 1 for depth in options.depths):
        parser.error(f"--depths: expected numbers from 0 to 1, got {options.depths}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    missed = 0
    for depth in options.depths:
        key = random.Random(depth).randint(10000, 50000)
        prompt = make_prompt(tokenizer, options.length, depth, key)
        result = ask(options.model, prompt, ["--overflow", options.overflow, *flags])
        found = str(key) in result["text"]
        missed += not found
        print(
            f"depth {depth}: {'found' if found else 'MISSED'} {key} in {result['prompt_tokens']:,} "
            f"tokens, prefill {result['prefill_seconds']:.0f} s, answer {result['text']!r}",
            flush=True,
        )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
