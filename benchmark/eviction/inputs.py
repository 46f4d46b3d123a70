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
_EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/passkey.py")


class Passkey(NamedTuple):
    ids: list[int]
    key: str
    span: list[int]  # the first token of the key's first copy, and the one after its last copy
    question: int  # its first token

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


def _in_prose(tokens, depth, key):
    """The key is a paragraph of its own, after the one that lies at `depth`."""
    opening, needle, question = (_EXAMPLE[name] for name in ("OPENING", "KEY", "QUESTION"))
    needle = "\n\n" + needle.format(key=key).strip()
    prose = tokenizer().decode(
        text(tokens - len(tokenizer()(opening + needle + question).input_ids))
    )
    cut = prose.index("\n\n", round(len(prose) * depth))
    return opening + prose[:cut] + needle + prose[cut:] + question


def passkey(tokens, depth, haystack="filler"):
    """The prompt and key of examples/passkey.py, or the same with prose for its filler."""
    key = str(random.Random(depth).randint(10000, 50000))
    if haystack == "prose":
        prompt = _in_prose(tokens, depth, key)
    else:
        prompt = _EXAMPLE["make_prompt"](tokenizer(), tokens, depth, key)
    encoded = tokenizer()(prompt)
    first, last = prompt.index(key), prompt.rindex(key) + len(key) - 1
    span = [encoded.char_to_token(first), encoded.char_to_token(last) + 1]
    question = encoded.char_to_token(prompt.rindex(_EXAMPLE["QUESTION"].strip()))
    return Passkey(encoded.input_ids, key, span, question)
