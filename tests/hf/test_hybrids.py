"""Recurrent layers, sinks and shared keys. The oracle is stock on each row alone, with no cache."""

import copy
import functools
import pickle

import pytest
import torch
from tiny_models import GREEDY, batch, tiny
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import flagops
import flagops.hf
from flagops import families
from flagops.errors import UnsupportedError
from flagops.eviction import Eviction
from flagops.hf import PagedCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
OPS = {
    families.DELTA: ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    families.MAMBA2: ("mamba_chunk_scan_combined_varlen", "selective_state_update"),
    families.CONVOLUTION: ("causal_conv1d_fn", "causal_conv1d_update"),
}
RECURRENT = families.tested(families.HF, *OPS)
CASES = [(kind, False) for kind in (*RECURRENT, "gpt_oss", "gemma4_text")]
CASES += [(kind, True) for kind in families.tested(families.FUSED, *OPS)]
ONE_OF_EACH = [("qwen3_5_text", True), ("granitemoehybrid", False), ("gemma4_text", False)]
SMALL = {"group_size": 16, "start_tokens": 0, "recent_tokens": 16}
built = functools.cache(tiny)


def pair(kind, device, **options):
    stock = built(kind, device)
    flagops.hf.enable(model := copy.deepcopy(stock), **options)
    return stock, model


def check(stock, ids, logits):
    """`logits` are those after the last of one row's `ids`."""
    wanted = stock(ids[ids > 0][None], use_cache=False).logits[0, -len(logits) :]
    torch.testing.assert_close(logits.log_softmax(1), wanted.log_softmax(1), atol=1e-3, rtol=0)


def generate(model, **arguments):
    """0 is the padding, so no reply has it."""
    return model.generate(**GREEDY | {"max_new_tokens": 4, "suppress_tokens": [0]} | arguments)


def check_reply(stock, reply):
    for ids, logits in zip(reply.sequences, torch.stack(reply.logits, 1), strict=True):
        check(stock, ids[:-1], logits)


@pytest.mark.parametrize(("kind", "fused"), CASES)
def test_two_turns_of_a_padded_batch_in_chunks(kind, fused, device):
    stock, model = pair(kind, device, fused=fused, chunk_size=20)
    model(**(inputs := batch([43, 1, 22], device)))  # a fused model is compared first
    before = flagops.status()
    check_reply(stock, first := generate(model, **inputs))
    ran = {name for name, op in flagops.status().items() if op.calls > before[name].calls}
    layers = families.FAMILIES[kind].layers
    assert ("linear" in ran, "rms_norm_gated" in ran) == (fused, fused)
    assert ran >= {"paged_attention", *(op for layer in layers for op in OPS.get(layer, ()))}
    ids = torch.cat([first.sequences, batch([2, 5, 5], device, seed=2)["input_ids"]], 1)
    cache = first.past_key_values
    check_reply(stock, generate(model, inputs=ids, attention_mask=(ids > 0).long(), cache=cache))
    flagops.hf.disable(model)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert [set(vars(x)) for x in model.modules()] == [set(vars(x)) for x in stock.modules()]


@pytest.mark.parametrize(("kind", "fused"), CASES)
def test_forks_and_a_loaded_file_go_their_own_ways(kind, fused, device, tmp_path):
    stock, model = pair(kind, device, fused=fused)
    ids = batch([30] * 4, device)["input_ids"]
    ids[:, :26] = ids[0, :26]
    start = model(ids[:1, :26])
    check(stock, ids[0, :26], start.logits[0])
    (first := start.past_key_values).save(tmp_path / "cache")
    caches = [first, first.fork(), copy.deepcopy(first), PagedCache(model)]
    caches[3].load(tmp_path / "cache")
    logits = [[], [], [], []]
    for columns in ([26], [27, 28], [29]):
        for row, cache in enumerate(caches):
            logits[row] += model(ids[row, None, columns], past_key_values=cache).logits[0]
    for row in range(4):
        check(stock, ids[row], torch.stack(logits[row]))


@pytest.mark.parametrize(("kind", "fused"), ONE_OF_EACH)
def test_beams_and_a_turn_after_them(kind, fused, device):
    stock, model = pair(kind, device, fused=fused)
    inputs = batch([24], device)
    actual, wanted = (generate(x, **inputs, num_beams=3) for x in (model, stock))
    assert actual.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(
        torch.stack(actual.logits), torch.stack(wanted.logits), atol=1e-3, rtol=0
    )
    ids = torch.cat([actual.sequences, inputs["input_ids"][:, :3]], 1)
    mask, cache = torch.ones_like(ids), actual.past_key_values
    check_reply(stock, generate(model, inputs=ids, attention_mask=mask, cache=cache))


@pytest.mark.parametrize(("kind", "fused"), ONE_OF_EACH)
def test_a_failed_call_is_taken_back(kind, fused, device):
    stock, model = pair(kind, device, fused=fused, chunk_size=4)
    ids = batch([12], device)["input_ids"]
    cache = model(ids[:, :9]).past_key_values
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0):
        for width in (1, 6):
            with pytest.raises(ZeroDivisionError):
                model(ids[:, :width], past_key_values=cache)
    check(stock, ids[0], model(ids[:, 9:], past_key_values=cache).logits[0])


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_text"])
def test_drafts_work_without_states(kind, device):
    stock, model = pair(kind, device)
    ids = batch([9], device)["input_ids"].repeat(1, 3)
    check_reply(stock, generate(model, inputs=ids, prompt_lookup_num_tokens=3))


def test_what_a_state_cannot_follow_is_refused_and_changes_nothing(device):
    stock, model = pair("qwen3_5_text", device)
    ids = batch([9], device)["input_ids"].repeat(1, 2)
    cache = model(ids[:, :-1]).past_key_values
    for refused in (
        lambda: generate(model, inputs=ids, cache=cache, prompt_lookup_num_tokens=3),
        lambda: generate(model, inputs=ids, cache=cache, assistant_model=built("llama", device)),
        lambda: generate(model, inputs=ids, cache=cache, assistant_early_exit=1),
        lambda: cache.crop(-1),
        lambda: flagops.hf.enable(model, overflow="shift"),
        lambda: flagops.hf.enable(model, overflow="self-extend"),
        lambda: flagops.hf.enable(model, eviction=Eviction.preset(rerotate=True)),
    ):
        with pytest.raises(UnsupportedError, match="recurrent"):
            refused()
    check(stock, ids[0], model(ids[:, -1:], past_key_values=cache).logits[0])


@pytest.mark.parametrize(("kind", "fused"), [("qwen3_5_text", True), ("nemotron_h", False)])
def test_eviction_equals_masking_what_attention_dropped(kind, fused, device):
    stock, model = pair(kind, device, fused=fused, eviction=Eviction.preset("h2o", 32, **SMALL))
    ids = batch([65], device)["input_ids"]
    (layer,) = (x for x in stock.modules() if type(x).__name__.endswith("Attention"))
    cache = model(ids[:, :-1]).past_key_values
    kept = cache.kept_positions(layer=layer.layer_idx)
    assert len(kept) == 32
    mask = torch.ones(1, 1, 65, 65, dtype=torch.bool, device=device).tril()
    mask[..., 64, :64] = False
    mask[..., 64, kept] = True

    def hide(_, args, kwargs):
        return args, kwargs | {"attention_mask": torch.where(mask, 0, -torch.inf)}

    with layer.register_forward_pre_hook(hide, with_kwargs=True):
        check(stock, ids[0], model(ids[:, -1:], past_key_values=cache).logits[0])


@pytest.mark.parametrize(
    ("kind", "changes", "options", "reason"),
    [
        ("gemma4_text", {}, {"eviction": True}, "layers share keys"),
        ("gpt_oss", {}, {"fused": True}, "model type 'gpt_oss'"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, {}, "'qwen3_5_text' model.*activation 'gelu'"),
    ],
)
def test_enable_names_what_it_cannot_serve(kind, changes, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        flagops.hf.enable(model := tiny(kind, **changes), **options)
    assert "forward" not in vars(model)


def test_a_recurrent_layer_that_computes_otherwise_is_refused(monkeypatch):
    """As in a release of transformers that has changed it."""
    monkeypatch.setattr(torch.nn.functional, "softplus", torch.exp)
    with pytest.raises(UnsupportedError, match="GatedDeltaNet that computes otherwise"):
        flagops.hf.enable(tiny("qwen3_5_text"))


@pytest.mark.filterwarnings("ignore:.*needs the model's own layers")
@pytest.mark.parametrize("fused", [False, True])
def test_a_recurrent_layers_hooks_are_obeyed_and_patches_refused(fused, device, monkeypatch):
    stock, model = pair("qwen3_5_text", device, fused=fused)
    ids, mixers = (
        batch([9], device)["input_ids"],
        [x.model.layers[0].linear_attn for x in (stock, model)],
    )
    cache = model(ids[:, :-1]).past_key_values
    for owner, name in [(type(mixers[1]), "forward"), (qwen, "l2norm")]:
        with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match=name):
            patch.setattr(owner, name, lambda *_, **__: None)
            model(ids[:, -1:], past_key_values=cache)
    check(stock, ids[0], model(ids[:, -1:], past_key_values=cache).logits[0])
    first, second = (x.norm.register_forward_hook(lambda *given: -given[2]) for x in mixers)
    with first, second:
        check(stock, ids[0], model(ids).logits[0])


def test_a_later_mask_can_hide_a_rows_end_token_from_its_state(device, tmp_path):
    stock, model = pair("qwen3_5_text", device)
    inputs = batch([7, 9], device)
    end = int(generate(model, **inputs).sequences[0, -3])
    first = generate(model, **inputs, eos_token_id=end, max_new_tokens=5)
    assert first.sequences[0, -1] == 0 and first.sequences[1, -1] != 0
    first.past_key_values.save(tmp_path / "cache")
    (loaded := PagedCache(model)).load(tmp_path / "cache")
    ids = torch.cat([first.sequences, batch([2, 2], device, seed=2)["input_ids"]], 1)
    hidden = ids.clone()
    hidden[0, 9:-2] *= hidden[0, 9:-2] != end
    for cache, own in ((first.past_key_values, ids), (loaded, hidden)):
        check_reply(
            stock, generate(model, inputs=own, attention_mask=(own > 0).long(), cache=cache)
        )


def test_rows_share_states_and_their_pool_follows_them(device):
    stock, model = pair("qwen3_5_text", device, num_blocks=64)
    ids = batch([11] * 12, device)["input_ids"]
    ids[:, :9] = ids[0, :9]
    cache = model(ids[:1, :9]).past_key_values
    context, used = cache.fork(), cache.kv.bytes_in_use
    cache.batch_repeat_interleave(12)
    assert cache.kv.bytes_in_use == used
    model(ids[:, 9:10], past_key_values=cache)
    assert cache.kv.num_states >= 13
    for _ in range(3):
        cache.batch_select_indices([7, 2] if cache.batch_size > 2 else [1, 0])
    cache = pickle.loads(pickle.dumps(cache))
    for row, logits in zip(
        (7, 2), model(ids[[7, 2], 10:], past_key_values=cache).logits, strict=True
    ):
        check(stock, ids[row], logits)
    check(stock, ids[5], model(ids[5:6, 9:], past_key_values=context).logits[0])
    cache.reset()
    assert cache.kv.bytes_in_use == 0 and cache.kv.num_states < 12
    check(stock, ids[1], model(ids[1:2], past_key_values=cache).logits[0])
