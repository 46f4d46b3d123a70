"""A fused model follows every change to the model, and a cache knows whose keys it holds."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation, tiny
from transformers.models.llama import modeling_llama as llama

import flagops
import flagops.hf
from flagops.errors import ArgumentError, FileFormatError, UnsupportedError
from flagops.hf import PagedCache
from flagops.hf.fingerprint import following, values

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:`past_key_values` is deprecated"
)
OWN_LAYERS = "needs the model's own layers"


def enabled(model, **options):
    flagops.hf.enable(model := copy.deepcopy(model), **options)
    return model


def logits(model):
    """Of a prompt and of a recorded step."""
    ids = batch([9], model.device)["input_ids"]
    start = model(ids[:, :-1])
    step = model(ids[:, -1:], past_key_values=start.past_key_values)
    return torch.cat([start.logits, step.logits], 1)


def last(model):
    return model.model.layers[1]


def train(model):
    ids, optimiser = (
        batch([9])["input_ids"],
        torch.optim.AdamW(model.parameters(), 0.01, fused=True),
    )
    with torch.enable_grad():
        model.train()(ids.to(model.device), labels=ids, use_cache=False).loss.backward()
    optimiser.step()
    model.eval()


def one_element(model):
    last(model).mlp.down_proj.weight.data[3, 5] += 2


def swap_weights(model):
    mlp = last(model).mlp
    mlp.up_proj.weight, mlp.gate_proj.weight = mlp.gate_proj.weight, mlp.up_proj.weight


def add_bias(model):
    last(model).self_attn.v_proj.bias = torch.nn.Parameter(torch.ones(32, device=model.device))


def new_head(model):
    head = torch.nn.Linear(64, 96, bias=False, device=model.device)
    head.weight.data = model.lm_head.weight.flip(0)
    model.lm_head = head


STAYS_FUSED = {
    "a training step": train,
    "one element": one_element,
    "two signs": lambda m: last(m).mlp.up_proj.weight.data[9, 1:4:2].neg_(),
    "the head's row": lambda m: m.lm_head.weight.data[7].zero_(),
    "a norm": lambda m: m.model.norm.weight.data[3:5].zero_(),
    "a state dict": lambda m: m.load_state_dict({k: 0.9 * x for k, x in m.state_dict().items()}),
    "swapped weights": swap_weights,
    "a new bias": add_bias,
    "a new head": new_head,
    "an epsilon": lambda m: setattr(last(m).input_layernorm, "variance_epsilon", 0.5),
    "a scale": lambda m: setattr(last(m).self_attn, "scaling", 1.0),
    "fewer layers": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "frequencies": lambda m: m.model.rotary_emb.inv_freq.mul_(0.5),
}


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("change", STAYS_FUSED)
def test_a_change_has_the_effect_that_it_would_have_had_before_enable(change, weights, stock):
    model = enabled(stock, fused=True, weights=weights)
    before = logits(model)
    for each in (model, stock):
        STAYS_FUSED[change](each)
    close(after := logits(model), logits(enabled(stock, weights=weights) if weights else stock))
    assert (after - before).abs().max() > 1e-2


@pytest.mark.parametrize("where", ["generate", "step"])
def test_a_write_in_mid_conversation_is_obeyed_and_named(where, stock, monkeypatch):
    if where == "generate":  # as in a model of which a quick look reads next to nothing
        monkeypatch.setattr(following, "_SMALL", 0)
    model, ids = enabled(stock, fused=True), batch([9], stock.device)["input_ids"]
    results = []
    for each in (stock, model):
        cache = each(ids[:, :-1]).past_key_values
        one_element(each)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", UserWarning)
            if where == "generate":
                results.append(each.generate(ids, past_key_values=cache, **GREEDY).logits[0])
            else:
                results.append(each(ids[:, -1:], past_key_values=cache).logits)
    close(*results)
    assert sum("keys from when the model had other weights" in str(x.message) for x in told) == 1


def test_a_model_that_is_changed_between_two_steps(stock, monkeypatch):
    monkeypatch.setattr(following, "_SMALL", 0)
    model, ids, results = enabled(stock, fused=True), batch([9], stock.device)["input_ids"], []
    for each in (stock, model):
        cache = each(ids[:, :-1]).past_key_values
        each(ids[:, -1:], past_key_values=cache)
        for change in (train, STAYS_FUSED["a scale"], swap_weights, OTHER_MODELS["an activation"]):
            change(each)
            with warnings.catch_warnings(action="ignore"):
                results.append(each(ids[:, -1:], past_key_values=cache).logits)
    close(results[4:], results[:4])


def test_quick_looks_see_a_dense_change_at_once_and_any_other_in_a_round(stock, monkeypatch):
    monkeypatch.setattr(following, "_SMALL", 0)
    watching = following.Fingerprinter(stock, None)
    for change, tokens in (
        (lambda m: last(m).mlp.up_proj.weight.data.mul_(2), 1),
        (one_element, 256),
    ):
        watching.look()
        before = watching.fingerprint
        change(stock)
        for _ in range(tokens):
            watching.look(1)
        assert watching.fingerprint != before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_digest_tells_apart_what_plain_sums_would_not(dtype):
    def digests(*tensors):
        return values.digests([piece for x in tensors for piece in values.pieces(x)])

    def swapped(x, axis, first, second):
        order = torch.arange(x.shape[axis])
        order[[first, second]] = order[[second, first]]
        return x.index_select(axis, order)

    x = torch.randn(256, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    two_columns, last_bit = x.clone(), x.clone()
    two_columns[:, [3, 7]] *= -1
    last_bit.view(torch.uint8)[-1, -2] ^= 1
    others = [-x, swapped(x, 0, 1, 2), swapped(x, 1, 0, 4), two_columns, last_bit]
    assert len(set(digests(x, *others))) == 6
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert len(set(digests(x, x.T.contiguous().T, shifted))) == 1


def halved(function):
    return lambda *args, **kwargs: 0.5 * function(*args, **kwargs)


def late(function):
    """It leaves a few tokens alone, so no trial on those can show it."""
    return lambda self, x: function(self, x) * (1 if x.shape[1] == 4 else 0.5)


def steer(module, args, output):
    return output + 1 if isinstance(module, llama.LlamaMLP) else None


NEEDS_OWN_LAYERS = {
    "an activation": lambda m, set_: set_(last(m).mlp, "act_fn", torch.nn.GELU()),
    "a norm": lambda m, set_: set_(last(m), "input_layernorm", torch.nn.Identity()),
    "an adapter": lambda m, set_: set_(
        last(m).mlp, "up_proj", torch.nn.Sequential(last(m).mlp.up_proj, torch.nn.Tanh())
    ),
    "an instance": lambda m, set_: set_(last(m).mlp, "forward", torch.zeros_like),
    "a class": lambda m, set_: set_(llama.LlamaMLP, "forward", late(llama.LlamaMLP.forward)),
    "torch's class": lambda m, set_: set_(
        torch.nn.Linear, "forward", halved(torch.nn.Linear.forward)
    ),
    "a function": lambda m, set_: set_(llama, "rotate_half", halved(llama.rotate_half)),
    "torch's function": lambda m, set_: set_(torch.nn.functional, "silu", torch.relu),
    "the decoder": lambda m, set_: set_(
        llama.LlamaModel, "forward", sharpened(llama.LlamaModel.forward)
    ),
}
IN_ONE_MODEL = list(NEEDS_OWN_LAYERS)[:4]


def sharpened(function):
    def forward(self, position_ids=None, **kwargs):
        output = function(self, position_ids=position_ids, **kwargs)
        output["last_hidden_state"] = 2 * output.last_hidden_state
        return output

    return forward


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", NEEDS_OWN_LAYERS)
def test_other_code_is_obeyed_for_as_long_as_it_is_there(change, when, stock):
    model, plain = copy.deepcopy(stock), logits(stock)
    if when == "after":
        flagops.hf.enable(model, fused=True)
        logits(model)
    with contextlib.ExitStack() as undo:

        def patch(owner, name, value):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for each in (model, stock) if change in IN_ONE_MODEL else (model,):
            NEEDS_OWN_LAYERS[change](each, patch)
        if when == "before" and change in ("a norm", "an adapter"):
            with pytest.raises(UnsupportedError, match="fused=True cannot serve"):
                flagops.hf.enable(model, fused=True)
            return
        if when == "before":
            flagops.hf.enable(model, fused=True)
        with pytest.warns(UserWarning, match=OWN_LAYERS):
            close(actual := logits(model), logits(stock))
        assert (actual - plain).abs().max() > 1e-2
    vars(last(model).mlp).pop("forward", None)
    close(logits(model), plain)  # a warning would be an error


def test_a_hook_on_every_module_is_obeyed(stock):
    model = enabled(stock, fused=True)
    logits(model)
    with torch.nn.modules.module.register_module_forward_hook(steer):
        with pytest.warns(UserWarning, match="a hook on a layer"):
            close(logits(model), logits(stock))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_the_models_own_layers_keep_the_quantised_weights(weights, stock):
    model, inputs, seen = enabled(stock, weights=weights), batch([9], stock.device), []
    wanted, exact = model(**inputs).logits, stock(**inputs).logits
    with pytest.warns(UserWarning, match=f"output_hidden_states {OWN_LAYERS}.* {weights} weights"):
        results = [model(**inputs, output_hidden_states=True).logits]
    with last(model).register_forward_hook(lambda *_: seen.append(1)):
        before = flagops.status()["weight_only_linear"].calls
        with pytest.warns(UserWarning, match="a hook on a layer"):
            results.append(model(**inputs).logits)
        assert flagops.status()["weight_only_linear"].calls - before == 2 * 7 + 1
    assert torch.equal(model(**inputs).logits, wanted) and seen == [1]
    for actual in results:  # an input that rounds the other way spoils its token
        assert (actual - wanted).abs().median() < 1e-4 < (actual - exact).abs().median() / 10
    with pytest.warns(UserWarning, match="use_cache=False, .* quantised weights"):
        model(**inputs, use_cache=False)
    torch.nn.utils.parametrize.register_parametrization(
        last(model).mlp.up_proj, "weight", torch.nn.Tanh()
    )
    with pytest.warns(UserWarning), pytest.raises(UnsupportedError, match="cannot be quantised"):
        model(**inputs)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_an_early_exit_drafts_for_the_whole_model(kind, fused, device):
    stock, inputs = tiny(kind, device), batch([9], device) | GREEDY
    wanted = stock.generate(**inputs)
    same_generation(enabled(stock, fused=fused).generate(**inputs, assistant_early_exit=1), wanted)


class Codes(torch.Tensor):
    """A weight whose bits are in another tensor, as quantising libraries make them."""

    def __new__(cls, inner):
        (self := cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)).inner = inner
        return self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return function(args[0], args[1].inner)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op is torch.ops.aten.detach.default
        return cls(args[0].inner)


def wrap(model, factor):
    linear = last(model).self_attn.k_proj
    inner = vars(linear.weight).get("inner", linear.weight.data)
    linear.weight = torch.nn.Parameter(Codes(factor * inner), requires_grad=False)


def test_a_weight_that_becomes_a_subclass_is_obeyed_and_fingerprinted(stock, tmp_path):
    model = enabled(stock, fused=True)
    for each in (model, stock):
        wrap(each, 2)
    with pytest.warns(UserWarning, match="not a plain tensor"):
        close(logits(model), logits(stock))
        model(**batch([9], stock.device)).past_key_values.save(tmp_path / "chat")
    PagedCache(stock).load(tmp_path / "chat")
    wrap(stock, 2)
    with pytest.raises(FileFormatError, match="other weights"):
        PagedCache(stock).load(tmp_path / "chat")


OTHER_MODELS = {
    "one element": one_element,
    "an embedding": lambda m: m.model.embed_tokens.weight.data[90, :1].add_(1e-6),
    "an epsilon": STAYS_FUSED["an epsilon"],
    "an activation": lambda m: setattr(last(m).mlp, "act_fn", torch.nn.GELU()),
    "int8": lambda m: flagops.hf.enable(m, weights="int8"),
}


@pytest.mark.parametrize("change", OTHER_MODELS)
def test_files_and_pickles_are_refused_by_another_model(change, model, stock, tmp_path):
    inputs, other = batch([9, 4], model.device), enabled(stock)
    saved, cache = model(**inputs).past_key_values, PagedCache(other)
    saved.save(tmp_path / "chat")
    OTHER_MODELS[change](other)
    with pytest.raises(FileFormatError, match=r"chat: expected the keys of this cache's model"):
        cache.load(tmp_path / "chat")
    assert (cache.get_seq_length(), cache.kv.bytes_in_use) == (0, 0)
    orphan = pickle.loads(pickle.dumps(cache))  # which knows no model
    orphan.load(tmp_path / "chat")
    for each in (orphan, saved.fork(), pickle.loads(pickle.dumps(saved))):
        with pytest.raises(ArgumentError, match="holds the keys of a model with other"):
            other(inputs["input_ids"][:, -1:], past_key_values=each)
        assert each.get_seq_length() == 9


def test_a_file_names_the_weights_that_filled_it(model, stock, tmp_path):
    inputs, path = batch([9], model.device), tmp_path / "chat"
    cache = model(**inputs).past_key_values
    one_element(model)
    cache.save(path)
    with pytest.raises(FileFormatError, match="other weights"):
        PagedCache(model).load(path)
    stock.save_pretrained(tmp_path)
    twin = type(stock).from_pretrained(tmp_path, attn_implementation="eager").to(model.device)
    twin.lm_head.weight.data.zero_()  # no key depends on it
    PagedCache(enabled(twin, fused=True)).load(path)
    with pytest.warns(UserWarning, match="keys from when"):
        model(**inputs, past_key_values=cache)
    cache.save(path)
    with pytest.warns(UserWarning, match="the model changed while"):
        PagedCache(model).load(path)


def mixer(model):
    return model.model.layers[0].linear_attn


IN_NEWER_LAYERS = {  # and whether it stays fused
    "an expert": (lambda m: last(m).mlp.experts.down_proj.data[:, 3].add_(1), True),
    "a router": (lambda m: setattr(last(m).mlp.gate, "top_k", 1), True),
    "a convolution": (lambda m: mixer(m).conv1d.weight.data[:, 0, 1].neg_(), True),
    "a decay": (lambda m: setattr(mixer(m).A_log, "data", mixer(m).A_log + 2), True),
    "an epsilon": (lambda m: setattr(mixer(m).norm, "variance_epsilon", 0.5), True),
    "a norm's gate": (lambda m: setattr(mixer(m).norm, "activation", "sigmoid"), False),
    "an activation": (lambda m: setattr(last(m).mlp.experts, "act_fn", torch.nn.GELU()), False),
}


@pytest.mark.parametrize("change", IN_NEWER_LAYERS)
def test_changes_to_experts_and_recurrent_layers_are_followed(change, device):
    stock, (apply, stays) = tiny("qwen3_5_moe_text", device), IN_NEWER_LAYERS[change]
    before = logits(model := enabled(stock, fused=True))
    for each in (model, stock):
        apply(each)
    with contextlib.nullcontext() if stays else pytest.warns(UserWarning, match=OWN_LAYERS):
        after = logits(model)
    torch.testing.assert_close(after, logits(stock), atol=1e-3, rtol=0)
    assert (after - before).abs().max() > 1e-2
