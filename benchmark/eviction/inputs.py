"""The model and the two kinds of prompt."""

import functools
import hashlib
import random
import runpy
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from settings import MODEL

from flagops.runtime import hardware

# "Special method names" from the Python Language Reference, (c) Python Software Foundation.
TEXT = topics["specialnames"]
_make_prompt = runpy.run_path(Path(__file__).parents[2] / "examples/passkey.py")["make_prompt"]


class Passkey(NamedTuple):
    ids: list[int]
    key: str
    span: list[int]  # the first token of the key's first copy, and the one after its last copy

    def judged(self, answer_ids):
        answer = tokenizer().decode(answer_ids)
        return {"tokens": len(self.ids), "answer": answer, "found": self.key in answer}


def setup():
    return {
        "model": MODEL,
        "dtype": "float32",
        "text_sha256": hashlib.sha256(TEXT.encode()).hexdigest()[:16],
        "device": hardware.name(torch.device("cpu")),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def threads():
    """Goes into each timed row."""
    return {"threads": torch.get_num_threads()}


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@functools.cache
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def text(tokens):
    ids = tokenizer()(TEXT, verbose=False).input_ids
    assert len(ids) >= tokens
    return ids[:tokens]


def passkey(tokens, depth):
    """The prompt and key of examples/passkey.py."""
    key = str(random.Random(depth).randint(10000, 50000))
    prompt = _make_prompt(tokenizer(), tokens, depth, key)
    encoded = tokenizer()(prompt)
    first, last = prompt.index(key), prompt.rindex(key) + len(key) - 1
    span = [encoded.char_to_token(first), encoded.char_to_token(last) + 1]
    return Passkey(encoded.input_ids, key, span)
