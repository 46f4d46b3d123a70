"""Every layer on registry ops, and a decode step as one replay."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation, tiny

import flagops
import flagops.hf
from flagops import families, graphs, weights
from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction import Eviction
from flagops.hf import PagedCache
from flagops.hf.sampling import Sampler
from flagops.registry import OPS

pytestmark = pytest.mark.filterwarnings(
    "ignore:`past_key_values` is deprecated", "error:.*needs the model's own layers"
)
REGIONS = {"group_size": 16, "start_tokens": 16, "recent_tokens": 16}


def varied(kind, device, **config):
    """Norms start as ones and biases as zeros, which would hide a mix-up."""
    model = tiny(kind, device, **config)
    for x in model.parameters():
        if x.ndim == 1:
            x.add_(torch.randn_like(x) / 8)
    return model


def fused(model, **options):
    model = copy.deepcopy(model)
    flagops.hf.enable(model, fused=True, **options)
    return model


def calls(op):
    return flagops.status()[op].calls


@pytest.mark.parametrize("kind", families.tested(families.FUSED))
def test_it_generates_as_stock_does(kind, device):
    stock, inputs = varied(kind, device), batch([21, 4], device)
    model, wanted = fused(stock), stock.generate(**inputs, **GREEDY)
    model(**inputs)  # which first compares the two
    before, layers = flagops.status(), stock.config.num_hidden_layers
    same_generation(model.generate(**inputs, **GREEDY), wanted)
    ran = {name: (op.calls - before[name].calls) / 12 for name, op in flagops.status().items()}
    assert ran["rms_norm"] + ran["gemma_rms_norm"] > 2 * layers
    if families.EXPERTS in families.FAMILIES[kind].layers:
        assert ran["fused_moe"] == ran["topk_softmax"] >= 2
    else:
        mixers = getattr(stock.config, "layer_types", []).count("linear_attention")
        assert ran["linear"] == 4 * layers + mixers + 1


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 7}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
    ],
    ids=["partial rotary", "yarn", "biases", "window", "no rotary"],
)
def test_variants_generate_as_stock_does(kind, config, device):
    stock, inputs = varied(kind, device, **config), batch([21, 4], device)
    same_generation(fused(stock).generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))


def test_embeddings_in_place_of_ids(stock, device):
    inputs = batch([9, 4], device)
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    same_generation(fused(stock).generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))


def stepwise(model, ids):
    start = model(ids[:, :8])
    steps = [model(x, past_key_values=start.past_key_values).logits for x in ids[:, 8:].split(1, 1)]
    return torch.cat([start.logits, *steps], 1).float()


def test_bfloat16_is_no_further_from_float32_than_stock_is(stock, device):
    narrow, ids = stock.bfloat16(), batch([40], device)["input_ids"]
    wanted = copy.deepcopy(narrow).float()(ids).logits
    ours, theirs = ((stepwise(x, ids) - wanted).abs().mean() for x in (fused(narrow), narrow))
    assert 0 < ours <= theirs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_narrow_cache_works_as_unfused(dtype, stock, device):
    model, ids = fused(stock, dtype=dtype), batch([14], device)["input_ids"]
    exact = stepwise(stock, ids)
    flagops.hf.enable(stock, dtype=dtype)
    actual = stepwise(model, ids)
    # A key that rounds the other way moves later tokens, so most must agree, not all.
    assert (actual - stepwise(stock, ids)).abs().median() < 1e-4 < (actual - exact).abs().median()


def test_no_python_runs_between_a_steps_launches(stock, device, monkeypatch):
    model, ids = fused(stock), batch([9], device)["input_ids"]
    cache = model(ids).past_key_values
    for _ in range(2):  # a GPU captures the second
        model(ids[:, :1], past_key_values=cache)
    seen, before = [], calls("paged_attention")
    monkeypatch.setattr(OPS["linear"].runner, "call", lambda *arguments: seen.append(arguments))
    monkeypatch.setattr(flagops.ops, "linear", lambda *arguments: seen.append(arguments))
    model.model(ids[:, :1], past_key_values=cache)
    assert (seen, calls("paged_attention") - before) == ([], stock.config.num_hidden_layers)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_one_capture_serves_pools_of_any_size(kind, device, monkeypatch):
    stock, captures, graph = tiny(kind, device), [], graphs.graph
    model = fused(stock)
    monkeypatch.setattr(graphs, "graph", lambda *given: captures.append(1) or graph(*given))
    for blocks, length in ((2, 9), (5, 60), (2, 9)):
        cache, inputs = PagedCache(model, num_blocks=blocks), batch([length], device) | GREEDY
        same_generation(model.generate(**inputs, past_key_values=cache), stock.generate(**inputs))
    assert len(captures) == (torch.device(device).type == "cpu")
    memory = weakref.ref(cache.kv._store.storage)
    del cache
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    ("options", "search"),
    [
        ({"eviction": Eviction.preset("adaptive-rkv", 64, **REGIONS)}, {}),
        ({"eviction": Eviction.preset("h2o", 64, rerotate=True, **REGIONS)}, {}),
        ({"eviction": Eviction.preset("rkv-paper", 64, buffer=8)}, {}),
        ({"context": 48, "overflow": "shift"}, {}),
        ({"context": 64, "overflow": "self-extend", "group_size": 4}, {}),
        ({"chunk_size": 1}, {"max_new_tokens": 2}),
        ({}, {"num_beams": 3}),
        ({}, {"max_new_tokens": 150}),  # the pool grows, and the tables widen
    ],
    ids=["adaptive-rkv", "rerotate", "by head", "shift", "grouping", "chunks", "beams", "growth"],
)
def test_the_caches_features_work_as_unfused(options, search, stock, device):
    model, inputs = fused(stock, **options), batch([75, 58], device)
    flagops.hf.enable(stock, **options)
    search = GREEDY | {"max_new_tokens": 30} | search
    actual, wanted = (x.generate(**inputs, **search) for x in (model, stock))
    same_generation(actual, wanted)
    for row in range(2):
        assert torch.equal(*(x.past_key_values.kept_positions(row, 1) for x in (actual, wanted)))


def test_caches_and_forks_take_turns(stock, device):
    model, ids = fused(stock), batch([12, 12, 12], device)["input_ids"]
    ids[1, :8] = ids[0, :8]
    first, other = (model(ids[row, None, :8]).past_key_values for row in (0, 2))
    caches, wanted = [first, first.fork(), other], stock(ids).logits
    for column in range(8, 12):
        for row, cache in enumerate(caches):
            logits = model(ids[row, None, column, None], past_key_values=cache).logits
            close(logits[0, 0], wanted[row, column])


class Rounding(torch.overrides.TorchFunctionMode):
    """Stock's products get dequantised weights, and inputs that are rounded to 8 bits."""

    def __init__(self, model, bits):
        self.head, self.bits, self.wholes = model.lm_head, bits, {}
        for module in model.modules():
            for names in "q_proj k_proj v_proj", "gate_proj up_proj", "in_proj_qkv in_proj_z":
                own = [x.weight for name, x in module.named_children() if name in names.split()]
                self.wholes |= {id(weight): torch.cat(own) for weight in own}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear or len(args[1]) <= 8:  # a router, or a gate
            return function(*args, **kwargs or {})
        x, weight = args[:2]
        bits = 8 if weight is self.head.weight else self.bits
        scales = weights.input_scales(self.wholes.get(id(weight), weight)) if bits == 4 else None
        runs = (x if scales is None else x * scales).unflatten(-1, (-1, 32))
        step = runs.abs().amax(-1, keepdim=True) / 127
        codes = weights.quantise(weight, bits, input_scales=scales)
        rounded = ((runs / step).round() * step).flatten(-2)
        return function(rounded, weights.dequantise(codes, *weight.shape), *args[2:])


@pytest.mark.parametrize(("name", "bits"), [("int8", 8), ("int4", 4)])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_moe", "qwen3_5_moe_text"])
def test_quantised_weights_and_undoing_them(kind, name, bits, device):
    stock, ids = tiny(kind, device), batch([9], device)["input_ids"]
    stock.set_experts_implementation("eager")
    model, before = fused(stock, weights=name), calls("weight_only_linear")
    with Rounding(stock, bits):
        wanted = stock(ids, output_hidden_states=True).logits
    start = model(ids[:, :-1])
    actual = torch.cat(
        [start.logits, model(ids[:, -1:], past_key_values=start.past_key_values)[0]], 1
    )
    each = 2 if kind == "qwen3_moe" else 4
    assert calls("weight_only_linear") - before == 2 * (each * stock.config.num_hidden_layers + 1)
    with pytest.warns(UserWarning, match="output_hidden_states"):
        assert (model(ids, output_hidden_states=True).logits - wanted).abs().median() < 1e-4
    # An input that rounds the other way spoils its token, so most must agree, not all.
    assert (actual - wanted).abs().median() < 1e-4
    assert (actual - stock(ids).logits).abs().median() > 1e-3
    flagops.hf.disable(model)
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert [set(vars(x)) for x in model.modules()] == [set(vars(x)) for x in stock.modules()]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_team_of_any_size_gives_the_same_bits(threads, device):
    model = fused(tiny("llama", device, intermediate_size=8192))
    inputs, before = batch([9, 4], device), torch.get_num_threads()
    wanted = torch.stack(model.generate(**inputs, **GREEDY).logits)
    torch.set_num_threads(threads)
    try:
        assert torch.equal(torch.stack(model.generate(**inputs, **GREEDY).logits), wanted)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_too(clone, stock, device):
    twin, inputs, before = clone(fused(stock)), batch([9], device), calls("linear")
    same_generation(twin.generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))
    assert calls("linear") > before


def test_a_failed_step_is_taken_back(stock, device):
    model, ids = fused(stock), batch([9], device)["input_ids"]
    cache = PagedCache(model)
    model(ids[:, :8], past_key_values=cache)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, :1], past_key_values=cache)
    close(model(ids[:, 8:], past_key_values=cache).logits, stock(ids).logits[:, 8:])


def test_refusals_change_nothing(stock, device):
    class Odd(torch.nn.Parameter):
        pass

    class Adapted(torch.nn.Linear):
        pass

    adapted = copy.deepcopy(stock)
    adapted.model.layers[0].mlp.up_proj.__class__ = Adapted
    odd = copy.deepcopy(stock)
    odd.lm_head.weight = Odd(odd.lm_head.weight)
    for model, options, error, message in [
        (stock, {"weights": "int3"}, ArgumentError, "weights: expected 'int8' or 'int4', got"),
        (stock, {"fused": "yes"}, ArgumentError, "fused: expected True or False, got 'yes'"),
        (stock, {"fused": False, "weights": "int8"}, ArgumentError, "weights='int8' needs"),
        (tiny("gpt_neox", device), {"fused": True}, UnsupportedError, "type 'gpt_neox'"),
        (tiny("llama", device, hidden_act="gelu"), {"fused": True}, UnsupportedError, "'gelu'"),
        (odd, {"fused": True}, UnsupportedError, "Odd at 'lm_head.weight', which is not a plain"),
        (adapted, {"fused": True}, UnsupportedError, "Adapted in place of a linear layer"),
    ]:
        with pytest.raises(error, match=message):
            flagops.hf.enable(model, **options)
        assert "forward" not in vars(model)


def test_the_sampler_draws_from_the_tempered_top(device):
    scores = torch.tensor([0.0, 1.0, 2.0, 3.0], device=device).repeat(4000, 1)
    ids = scores.new_zeros(4000, 3, dtype=torch.int64)
    drawn = Sampler(7, 2.0, top_k=3)(ids, scores).argmax(1)
    wanted = torch.tensor([-torch.inf, 0.5, 1.0, 1.5], device=device).softmax(0)
    assert (drawn.bincount(minlength=4) / 4000 - wanted).abs().max() < 0.03
    assert not torch.equal(drawn, Sampler(7, 2.0, top_k=3)(ids[:, :2], scores).argmax(1))
