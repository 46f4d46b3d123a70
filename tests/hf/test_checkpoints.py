"""Models as people save, wrap and compile them."""

import warnings

import pytest
import torch
from tiny_models import GREEDY, attention_calls, batch, close, same_generation, tiny

import flagops.hf
from flagops.errors import FileFormatError, UnsupportedError
from flagops.eviction import Eviction
from flagops.hf import PagedCache
from flagops.kv.layers import Layers

# The old name is the one that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

RECENT = Eviction.preset("recent", 32, group_size=16, start_tokens=0, recent_tokens=16)


def test_a_checkpoint_without_use_cache_warns_or_uses_the_cache(device):
    model, inputs = tiny("llama", device, use_cache=False), batch([64], device)
    flagops.hf.enable(model, eviction=RECENT)
    with pytest.warns(UserWarning, match="generation config has use_cache=False.*eviction"):
        model.generate(**inputs, max_new_tokens=1)
    with pytest.warns(UserWarning, match="forward: the model's config has use_cache=False"):
        model(**inputs)
    with warnings.catch_warnings(action="error", category=UserWarning):
        output = model.generate(**inputs, use_cache=True, **GREEDY | {"max_new_tokens": 1})
        assert output.past_key_values.cached_tokens() == 32
        with torch.enable_grad():
            assert model.train()(**inputs).logits.requires_grad


def test_generate_without_a_cache_warns_only_if_options_are_lost(model, device):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.generate(**batch([5], device), use_cache=False, max_new_tokens=1)
    flagops.hf.enable(model, eviction=RECENT)
    with pytest.warns(UserWarning, match="the call has use_cache=False"):
        model.generate(**batch([5], device), use_cache=False, max_new_tokens=1)


def test_a_given_cache_is_used_whatever_the_checkpoint_says(stock, device):
    model, inputs = tiny("llama", device, use_cache=False), batch([9, 4], device)
    flagops.hf.enable(model)
    actual = model.generate(**inputs, past_key_values=PagedCache(model), **GREEDY)
    same_generation(actual, stock.generate(**inputs, **GREEDY))
    assert model.generation_config.use_cache is False


@pytest.mark.parametrize("enable_first", [True, False])
@pytest.mark.parametrize("part", ["forward", "model", "layers"])
def test_a_compiled_model_matches_stock(part, enable_first, stock, device):
    torch.compiler.reset()
    model = inner = tiny("llama", device)
    if enable_first:
        flagops.hf.enable(model)
    if part == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    elif part == "model":
        model = torch.compile(model, backend="eager")
    else:
        model.model.layers[0].compile(backend="eager")
    if not enable_first:
        flagops.hf.enable(model)
    inputs, before = batch([9], device), attention_calls()
    same_generation(model.generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))
    close(model(**inputs, past_key_values=PagedCache(model)).logits, stock(**inputs).logits)
    assert attention_calls() - before == 2 * 13
    flagops.hf.disable(model)
    assert "generate" not in vars(inner)


ROPES = {
    "dynamic": {},
    "longrope": {
        "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}


def growing(rope_type, device, theta=1e4):
    rope = {"rope_type": rope_type, "rope_theta": theta, "factor": 2.0, **ROPES[rope_type]}
    return tiny("llama", device, rope_parameters=rope, max_position_embeddings=64)


@pytest.mark.parametrize("long_prompt", ["before saving", "before loading", "in release 0.1.0"])
@pytest.mark.parametrize("rope_type", ROPES)
def test_a_file_loads_whatever_the_model_did_last(rope_type, long_prompt, device, tmp_path):
    model, ids = growing(rope_type, device), batch([12], device)["input_ids"]
    wanted = model(ids).logits[:, -1]
    flagops.hf.enable(model)
    if long_prompt != "before loading":
        model(**batch([100], device))
    cache = PagedCache(model)
    if long_prompt == "in release 0.1.0":  # which recorded the frequencies of that prompt
        Layers(cache.kv).ropes[:] = [flagops.kv.Rope(model.model.rotary_emb.inv_freq)] * 2
    model(ids[:, :-1], past_key_values=cache)
    cache.save(tmp_path / "chat")
    if long_prompt != "before saving":
        model(**batch([100], device))
    cache = PagedCache(model)
    cache.load(tmp_path / "chat")
    close(model(ids[:, -1:], past_key_values=cache).logits[:, -1], wanted)
    with pytest.raises(FileFormatError, match="inv_freq"):
        PagedCache(growing(rope_type, device, theta=5e4)).load(tmp_path / "chat")


@pytest.mark.parametrize(
    ("model_type", "stray"),
    [
        ("gpt_neox", {"num_key_value_heads": 2}),
        ("gpt_neox", {"head_dim": 32}),
        ("gpt_neox", {"sliding_window": 4}),
        ("llama", {"sliding_window": 4}),
    ],
)
def test_fields_that_the_attention_ignores_are_ignored(model_type, stray, device):
    model, inputs = tiny(model_type, device, **stray), batch([9, 4], device)
    wanted = tiny(model_type, device, **stray).generate(**inputs, **GREEDY, use_cache=False)
    flagops.hf.enable(model)
    same_generation(model.generate(**inputs, **GREEDY), wanted)


@pytest.mark.parametrize("part", ["model.layers.1", "model"])
def test_an_offloaded_model_is_named(part, stock):
    stock.get_submodule(part).to("meta")  # as accelerate leaves it between calls
    for call in (flagops.hf.enable, PagedCache):
        with pytest.raises(UnsupportedError, match="offloaded"):
            call(stock)


class Wrapper(torch.nn.Module):
    """Like PEFT's two classes, it answers for the model inside."""

    def __init__(self, **inside):
        super().__init__()
        self._modules.update(inside)

    def __getattr__(self, name):
        ((own, inner),) = self._modules.items()
        return inner if name == own else getattr(inner, name)


def test_a_lora_wrapper_is_named(stock):
    tuner = Wrapper(model=stock)
    for wrapper in (tuner, Wrapper(base_model=tuner)):
        for call in (flagops.hf.enable, PagedCache):
            with pytest.raises(UnsupportedError, match=r"Wrapper is a wrapper.*LoRA.*get_base_m"):
                call(wrapper)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_row_of_only_padding_is_named(beams, model, device):
    inputs, cache = batch([9, 0], device), PagedCache(model)
    with pytest.raises(UnsupportedError, match="row 1 of attention_mask is only padding"):
        model.generate(**inputs, past_key_values=cache, num_beams=beams, **GREEDY)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize(("options", "new"), [({}, 1), ({"context": 99}, 4)])
def test_a_row_of_only_padding_warns_where_generation_goes_on(options, new, model, stock, device):
    flagops.hf.enable(model, **options)
    inputs = batch([9, 0], device)
    with pytest.warns(UserWarning, match="row 1 of attention_mask is only padding"):
        actual = model.generate(**inputs, max_new_tokens=new)
    assert actual[0].tolist() == stock.generate(**inputs, max_new_tokens=new)[0].tolist()
