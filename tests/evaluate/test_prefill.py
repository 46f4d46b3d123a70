"""A shared prefill changes nothing."""

import pytest
import torch
from tiny_models import attention_calls, batch, tiny
from word_model import word_tokenizer

import flagops.hf
from flagops.evaluate import prefill
from flagops.eviction import Eviction
from flagops.eviction.policies.base import PRESETS

OWN = {"kvzip": {"tokenizer": word_tokenizer()}}
IDS = batch([90])["input_ids"][0].tolist()


@pytest.fixture(scope="module")
def prompt(device):
    model = tiny("llama", device)
    flagops.hf.enable(model, chunk_size=64)
    return prefill.Prompt(model, IDS)


@pytest.mark.parametrize(
    "eviction",
    [
        None,
        *(Eviction.preset(name, 40, **OWN.get(name, {})) for name in PRESETS),
        Eviction.preset("recent", 24, during_prefill=True),
    ],
    ids=["full", *PRESETS, "during_prefill"],
)
def test_a_replay_gives_the_bits_of_a_prefill(prompt, eviction):
    model = prompt.model
    direct = flagops.hf.PagedCache(model, eviction=eviction)
    replayed, logits = prompt.compressed(eviction)
    assert torch.equal(logits, prefill.extend(model, direct, IDS))
    assert (replayed.cached_tokens() < len(IDS)) == bool(eviction)
    assert torch.equal(*(prefill.extend(model, cache, [5]) for cache in (direct, replayed)))


def test_a_replay_keeps_soft_caps_and_windows(device):
    model = tiny("gemma2", device, sliding_window=20, attn_logit_softcapping=1.0)
    flagops.hf.enable(model, chunk_size=64)
    eviction = Eviction.preset("snapkv", 40)
    direct = flagops.hf.PagedCache(model, eviction=eviction)
    prefill.extend(model, direct, IDS)
    replayed, _ = prefill.Prompt(model, IDS).compressed(eviction)
    assert torch.equal(*(prefill.extend(model, cache, [5]) for cache in (direct, replayed)))


def test_attention_runs_again_only_for_a_prompt_too_long_to_record(prompt, monkeypatch):
    prompt.compressed(None)
    before = attention_calls()
    prompt.compressed(Eviction.preset("recent", 40))
    assert attention_calls() == before
    monkeypatch.setattr(prefill, "_MOST_RECORDED_BYTES", 1000)
    prompt.compressed(Eviction.preset("recent", 40))
    assert attention_calls() == before + 2 * 2  # layers and chunks
