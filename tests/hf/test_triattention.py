"""TriAttention, beside its definition in terms of a model's own projections."""

import pytest
import torch
from eviction_oracles import with_masks
from tiny_models import batch, close, tiny

import flagops.hf
from flagops.errors import UnsupportedError
from flagops.eviction import Eviction
from flagops.eviction.policies.triattention import calibration_ids
from flagops.hf import PagedCache

EVICTION = Eviction.preset("triattention", 40, start_tokens=2, recent_tokens=6, buffer=8)
TEXT = batch([100])["input_ids"]


def projected(model, name, ids):
    """Each layer's queries or keys before their rotation, as complex [tokens, heads, pairs]."""
    found = []
    parts = (getattr(layer.self_attn, name) for layer in model.model.layers)
    hooks = [x.register_forward_hook(lambda _, __, out: found.append(out[0])) for x in parts]
    model(torch.as_tensor(ids).view(1, -1))
    for hook in hooks:
        hook.remove()
    return [torch.complex(*x.unflatten(1, (-1, 16)).double().chunk(2, 2)) for x in found]


def expected(model):
    """As the paper has it: a series in the distance, with amplitudes and phases."""
    queries, kept = projected(model, "q_proj", calibration_ids(96, 255)), []
    distances = 99 + 2.0 ** torch.arange(10)[:, None] - torch.arange(100)
    angles = distances[..., None, None] * model.model.rotary_emb.inv_freq
    for asked, keys in zip(queries, projected(model, "k_proj", TEXT), strict=True):
        mean, keys = asked.mean(0), keys.repeat_interleave(2, 1)
        series = mean.abs() * keys.abs() * (angles + mean.angle() - keys.angle()).cos()
        logits = (series.mean(0) + (asked.abs().mean(0) - mean.abs()) * keys.abs()).sum(2)
        scores = (logits / 4).softmax(0).mean(1)
        scores[:2] = scores[-6:] = torch.inf
        kept.append(scores.topk(40).indices.sort().values.tolist())
    return kept


def kept(model, **options):
    model(TEXT, past_key_values=(cache := PagedCache(model, eviction=EVICTION, **options)))
    return [cache.kept_positions(0, layer).tolist() for layer in range(2)], cache


@pytest.mark.parametrize("fused", [False, True])
def test_it_follows_its_definition_and_the_weights(fused):
    model, stock = tiny("llama"), tiny("llama")
    flagops.hf.enable(model, fused=fused)
    assert kept(model)[0] == (first := expected(stock))
    for each in (model, stock):
        each.model.layers[1].self_attn.q_proj.weight.neg_()
    assert kept(model)[0] == expected(stock) != first


def test_a_reply_is_cut_every_few_steps_without_any_query():
    flagops.hf.enable(model := tiny("llama"))
    (_, cache), counts = kept(model, dtype=torch.int8), []
    before = flagops.status()
    for _ in range(16):
        model(TEXT[:, :1], past_key_values=cache)
        counts.append(cache.cached_tokens())
    assert counts == [*range(41, 48), 40] * 2
    calls = {name: flagops.status()[name].calls - x.calls for name, x in before.items()}
    assert (calls["attention_mass"], calls["paged_attention"]) == (0, 2 * 16)


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "qwen3_5_text", "granitemoehybrid"])
def test_other_families_match_transformers_under_its_mask(kind):
    flagops.hf.enable(model := tiny(kind))
    model(TEXT, past_key_values=(cache := PagedCache(model, eviction=EVICTION)))
    held = {i: {100: cache.kept_positions(0, i)} for i in cache._batch.layers.unbounded}
    assert {len(x[100]) for x in held.values()} == {40}
    wanted = with_masks(tiny(kind), [*TEXT[0].tolist(), 5], [0], held)
    close(model(torch.tensor([[5]]), past_key_values=cache).logits[0].log_softmax(1), wanted)


def test_a_rotation_that_it_cannot_follow_is_refused_at_the_start():
    scaled = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(
        UnsupportedError, match=r"triattention turns its queries ahead, .*'dynamic'"
    ):
        flagops.hf.enable(tiny("llama", rope_parameters=scaled), eviction=EVICTION)
