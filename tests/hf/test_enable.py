"""Switching a model on and off, and what is refused."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import GREEDY, attention_calls, batch, close, same_generation, tiny
from transformers import AutoModelForCausalLM, DynamicCache

import flagops.hf
from flagops.hf import PagedCache

# The old name is the one that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def test_disable_undoes_everything(stock, device):
    def state():
        return [set(vars(module)) for module in stock.modules()], dict(vars(stock.config))

    inputs = batch([9, 4], device)
    wanted = stock.generate(**inputs, **GREEDY)
    before = state()
    flagops.hf.enable(stock)
    flagops.hf.enable(stock, chunk_size=4)
    assert isinstance(stock.generate(**inputs, **GREEDY).past_key_values, PagedCache)
    flagops.hf.disable(stock)
    flagops.hf.disable(stock)
    calls = attention_calls()
    actual = stock.generate(**inputs, **GREEDY)
    assert torch.equal(torch.stack(actual.logits), torch.stack(wanted.logits))
    assert (state(), attention_calls()) == (before, calls)


def test_a_model_that_shares_the_config_is_unaffected(stock, device):
    other = AutoModelForCausalLM.from_config(stock.config).eval().to(device)
    inputs = batch([9, 4], device)
    wanted = other(**inputs).logits
    flagops.hf.enable(stock)
    assert isinstance(stock(**inputs).past_key_values, PagedCache)
    calls = attention_calls()
    assert torch.equal(other(**inputs).logits, wanted)
    assert attention_calls() == calls


def test_threads_can_share_a_model(model, stock, device):
    prompts = [batch([length], device) for length in (5, 30, 17)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda inputs: model.generate(**inputs, **GREEDY), prompts))
    for inputs, actual in zip(prompts, results, strict=True):
        same_generation(actual, stock.generate(**inputs, **GREEDY))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_enabled_model_is_its_own(model, stock, device, clone):
    inputs, twin = batch([9], device), clone(model)
    flagops.hf.disable(model)
    model.lm_head.weight.zero_()
    actual = twin.generate(**inputs, **GREEDY)
    assert isinstance(actual.past_key_values, PagedCache)
    same_generation(actual, stock.generate(**inputs, **GREEDY))


def test_positional_arguments_and_tuples(model, stock, device):
    inputs = batch([9], device).values()
    logits, cache = model(*inputs, return_dict=False)
    close(logits, stock(*inputs).logits)
    assert cache.get_seq_length() == 9


def test_training_needs_use_cache_false(model, device):
    ids = batch([9], device)["input_ids"]
    with torch.enable_grad():
        for result in (model(ids).logits.mul_(2), model(ids, labels=ids, return_dict=False)[0]):
            with pytest.raises(NotImplementedError, match="use_cache=False"):  # not half of one
                (result.sum() + model.lm_head.weight.norm()).backward()
        assert not copy.deepcopy(model).requires_grad_(False)(ids).logits.requires_grad
        with pytest.raises(NotImplementedError, match="use_cache=False"):
            model.train()(ids)
        model(ids, labels=ids, use_cache=False).loss.backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.abs().sum() > 0


def test_unsupported_models_are_refused_by_name(stock):
    with pytest.raises(NotImplementedError, match=r"'bloom'.*ALiBi"):
        flagops.hf.enable(tiny("bloom"))
    with pytest.raises(NotImplementedError, match="LlamaModel"):
        flagops.hf.enable(stock.model)
    with pytest.raises(ValueError, match="a transformers model, got str"):
        flagops.hf.enable("llama")
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with pytest.raises(NotImplementedError, match="'dynamic'"):
        flagops.hf.enable(tiny("llama", rope_parameters=dynamic), overflow="shift")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contxt": 4}, "did you mean 'context'"),
        ({"num_blocks": 0}, "num_blocks: expected"),
        ({"chunk_size": 1.5}, "chunk_size: expected"),
        ({"overflow": "wrap"}, "overflow: expected"),
        ({"overflow": "shift", "context": 5}, "context: expected"),
        ({"overflow": "self-extend", "context": 5}, "context: expected"),
        ({"dtype": torch.int32}, "dtype"),
    ],
)
def test_bad_options_enable_nothing(stock, options, message):
    with pytest.raises(ValueError, match=message):
        flagops.hf.enable(stock, **options)
    assert "forward" not in vars(stock)


def test_unsupported_features_are_refused_by_name(model, stock, device):
    ids = batch([4], device)["input_ids"]
    for name, arguments in {
        "output_attentions": {"output_attentions": True},
        "attention_mask": {"attention_mask": torch.zeros(1, 1, 4, 4)},
        "position_ids": {"position_ids": torch.tensor([[0, 1, 0, 1]])},
        "DynamicCache": {"past_key_values": DynamicCache()},
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            model(ids, **arguments)
    with pytest.raises(NotImplementedError, match="cache_implementation='static'"):
        model.generate(ids, cache_implementation="static", **GREEDY)
    with pytest.raises(ValueError, match=r"flagops\.hf\.enable"):
        stock(ids, past_key_values=PagedCache(model))
    with pytest.raises(ValueError, match="another model"):
        model(ids, past_key_values=PagedCache(tiny("llama", device, num_hidden_layers=3)))
    cache = model(**batch([4, 3], device)).past_key_values
    with pytest.raises(ValueError, match="2 rows"):
        model(ids, past_key_values=cache)
