"""The model, and the sweep's tasks and policies as `flagops evaluate` takes them."""

import functools
import hashlib
from dataclasses import replace
from pydoc_data.topics import topics

import torch
import transformers
from settings import DEPTHS, FULL, GROUP, MODEL, PROMPT_ONLY, PROMPT_TOKENS, SCORED_TOKENS

import flagops.hf
from flagops.evaluate.built_in import BuiltIn
from flagops.evaluate.contenders import Contender
from flagops.eviction import Eviction
from flagops.runtime import hardware

# "Special method names" from the Python Language Reference, (c) Python Software Foundation.
TEXT = topics["specialnames"]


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
    loaded = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    flagops.hf.enable(loaded)
    return loaded


def _built_in(tokens=PROMPT_TOKENS, samples=1):
    return BuiltIn(tokenizer(), TEXT, tokens, samples, SCORED_TOKENS)


def text(tokens):
    return _built_in().stretch(0, tokens)[0]


def passkeys(name="passkey", tokens=PROMPT_TOKENS):
    """A task with a sample for each of `DEPTHS`."""
    return _built_in(tokens, len(DEPTHS)).task(name)


def passage():
    return _built_in().task("perplexity")


def contender(policy, budget):
    if policy == FULL:
        return Contender()
    if policy == PROMPT_ONLY:
        return Contender(policy, budget, Eviction.preset("snapkv", budget, during_decode=False))
    preset, _, refiner = policy.partition("+")
    eviction = Eviction.preset(preset, budget)
    if refiner:  # a fixed share: an adaptive split seldom leaves it a place at these budgets
        groups = max(eviction.intermediate_tokens // GROUP // 4, 1)
        eviction = replace(eviction, refined_algorithm=refiner, refined_tokens=groups * GROUP)
    return Contender(policy, budget, eviction)
