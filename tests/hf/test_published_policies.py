"""Ratios, layers' own budgets, the published presets and a policy's state, under a model."""

import pytest
import torch
from tiny_models import GREEDY, batch, close, tiny
from transformers import DynamicCache

import flagops.hf
from flagops.errors import ArgumentError, UnsupportedError
from flagops.eviction import Eviction, Evictor, Policy, Traits
from flagops.hf import PagedCache
from flagops.kv import Rope

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:`past_key_values` is deprecated"
)
NAMES = ["keydiff", "knorm", "tova", "expected-attention", "pyramidkv"]


def preset(name, **changes):
    return Eviction.preset(name, **changes, window_size=4 if name == "pyramidkv" else None)


def kept(cache, row=0):
    return [cache.kept_positions(row, layer).expand(2, -1).tolist() for layer in (0, 1)]


def generate(model, inputs, cache=None, **options):
    return model.generate(**inputs, past_key_values=cache, **GREEDY | options)


def stock_prompt(stock, ids):
    """transformers' own cache of the prompt, and each layer's rotated queries."""
    cache, plain = DynamicCache(), []
    hooks = [
        layer.self_attn.q_proj.register_forward_hook(lambda _, __, out: plain.append(out[0]))
        for layer in stock.model.layers
    ]
    stock(ids, past_key_values=cache)
    for hook in hooks:
        hook.remove()
    cos, sin = stock.model.rotary_emb(plain[0], torch.arange(ids.shape[1], device=ids.device)[None])
    heads = [x.unflatten(1, (4, 16)).transpose(0, 1) for x in plain]
    return cache, [x * cos + torch.cat([-x[..., 8:], x[..., :8]], 2) * sin for x in heads]


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_equals_stocks_on_a_cache_that_was_cut_alike(name, model, stock, device):
    """tests/eviction holds an `Evictor` to kvpress's choices."""
    eviction, inputs = preset(name, ratio=0.5, during_decode=False), batch([100], device)
    cache = PagedCache(model, eviction=eviction, chunk_size=40)
    reply = generate(model, inputs, cache, max_new_tokens=4)
    cut, queries = stock_prompt(stock, inputs["input_ids"])
    rope = Rope(stock.model.rotary_emb.inv_freq)
    for i, (layer, ours) in enumerate(zip(cut.layers, kept(cache), strict=True)):
        evictor = Evictor(eviction, rope=rope, layer=i, num_layers=2)
        keep = evictor.step(queries[i], layer.keys[0], values=layer.values[0]).expand(2, -1)
        assert ours == [[*head, 100, 101, 102] for head in keep.tolist()]
        layer.keys, layer.values = (
            x.take_along_dim(keep[None, ..., None], 2) for x in (layer.keys, layer.values)
        )
    assert [len(x[0]) - 3 for x in kept(cache)] == ([96, 4] if name == "pyramidkv" else [50, 50])
    for step in range(3):
        token, position = reply.sequences[:, 100 + step, None], torch.tensor([[100 + step]])
        logits = stock(token, position_ids=position.to(device), past_key_values=cut).logits
        close(reply.logits[step + 1], logits[:, 0])


@pytest.mark.parametrize(
    "eviction",
    [
        preset("expected-attention", ratio=0.3, buffer=4),
        preset("pyramidkv", ratio=0.5, buffer=4),
        preset("adaptive-rkv", ratio=0.5, rerotate=True),
        preset("h2o", budget=[70, 21]),
    ],
    ids=["expected-attention", "pyramidkv", "rerotated", "by layer"],
)
def test_a_padded_row_goes_on_from_a_file_as_it_would_alone(
    eviction, model, device, tmp_path, monkeypatch
):
    monkeypatch.setattr("flagops.eviction.budgets.LEAST_FOR_A_REPLY", 0)  # so that replies evict
    inputs = batch([101, 58], device)
    first, second, alone = (PagedCache(model, eviction=eviction) for _ in range(3))
    ids = generate(model, inputs, first, max_new_tokens=7).sequences
    first.save(tmp_path / "cache")
    second.load(tmp_path / "cache")
    rest = generate(model, {"input_ids": ids, "attention_mask": ids != 0}, second, max_new_tokens=7)
    wanted = generate(model, {k: x[1:, -58:] for k, x in inputs.items()}, alone, max_new_tokens=14)
    close(torch.stack(rest.logits)[:, 1], torch.cat(wanted.logits[7:]))
    assert kept(second, 1) == kept(alone) and len(kept(alone)[1][0]) <= 30


class Marking(Policy):
    """Marks each token with its value, and checks at each call that the mark is still with it."""

    traits = Traits(window=0)
    fault = None

    def __init__(self):
        self.queries = None  # as of the last call

    def marks(self, tokens):
        return tokens.values().transpose(1, 2)

    def observe(self, tokens):
        marks, new = self.marks(tokens), tokens.queries.shape[1]
        state = tokens.state.setdefault("marks", torch.zeros_like(marks))
        axis = 1 + self.traits.per_head
        assert not state.narrow(axis, len(tokens) - new, new).any()
        state.narrow(axis, len(tokens) - new, new).copy_(marks.narrow(axis, len(tokens) - new, new))
        assert torch.equal(state, marks)
        tokens.summary.setdefault("queries", torch.tensor(0)).add_(new)
        self.queries = int(tokens.summary["queries"])

    def scores(self, tokens):
        scores = tokens.state["marks"].flatten(2 + self.traits.per_head).sum(-1)
        return self.fault(tokens, scores) if self.fault else scores


class MarkingHeads(Marking):
    traits = Traits(window=0, per_head=True)

    def marks(self, tokens):
        return tokens.values()


def marking(kind):
    policy = kind()
    return policy, Eviction(policy, budget=35, **{"buffer": 3} if kind is MarkingHeads else {})


@pytest.mark.parametrize("kind", [Marking, MarkingHeads])
def test_state_follows_its_token(kind, model, device, tmp_path):
    policy, eviction = marking(kind)

    def feed(cache, count):
        model(**batch([count], device, seed=count), past_key_values=cache)
        return policy.queries

    generate(model, batch([50], device), PagedCache(model, eviction=eviction), num_beams=3)
    assert policy.queries >= 59
    context = PagedCache(model, eviction=eviction, chunk_size=40)
    assert feed(context, 90) == 90
    before, fork = kept(context), context.fork()
    assert (feed(fork, 30), feed(fork, 11), kept(context)) == (120, 131, before)
    assert feed(context, 20) == 110
    feed(context, 1), feed(context, 1)
    context.crop(-1)
    observed = feed(context, 5)
    assert context.seen_tokens() == 116 <= observed <= 117
    context.save(tmp_path / "cache")
    fork.load(tmp_path / "cache")
    assert feed(fork, 9) == observed + 9 == feed(context, 9)
    assert kept(fork) == kept(context) and fork.cached_tokens() == 35


def misplaced(tokens, scores):
    tokens.state["marks"] = scores[..., 1:]
    return scores


@pytest.mark.parametrize("kind", [Marking, MarkingHeads])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _, x: x * torch.nan, r"\.scores: expected numbers, got NaN"),
        (lambda _, x: x[..., 1:], r"\.scores: expected a tensor of shape \(2, "),
        (lambda _, x: None, r"\.scores: expected a tensor .*, got NoneType"),
        (misplaced, r": tokens\.state\['marks'\]: expected a tensor whose shape begins"),
        (lambda t, x: t.summary.update(n=3) or x, r": tokens\.summary\['n'\]: .*, got int"),
    ],
)
def test_a_faulty_policy_is_named_and_changes_nothing(kind, fault, message, model, device):
    policy, eviction = marking(kind)
    cache = PagedCache(model, eviction=eviction, chunk_size=40)
    model(**batch([50], device), past_key_values=cache)
    before, policy.fault = (kept(cache), cache.kv.bytes_in_use, 50), fault
    for count in (7, 90):
        with pytest.raises(ArgumentError, match=f"^{kind.__name__}{message}"):
            model(**batch([count], device), past_key_values=cache)
        assert (kept(cache), cache.kv.bytes_in_use, cache.seen_tokens()) == before
    policy.fault = None
    model(**batch([7], device), past_key_values=cache)
    assert policy.queries == 57


def test_scores_for_each_head_need_the_trait(model, device):
    policy, eviction = marking(Marking)
    policy.fault = lambda tokens, _: tokens.keys().norm(dim=3)
    with pytest.raises(ArgumentError, match=r"got \(2, 2, 50\); .*Traits\(per_head=True\)"):
        model(**batch([50], device), past_key_values=PagedCache(model, eviction=eviction))


def test_layers_with_a_window_take_no_share_of_the_budget():
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    model = tiny(
        "qwen2", num_hidden_layers=3, layer_types=kinds, use_sliding_window=True, sliding_window=9
    )
    flagops.hf.enable(model)
    for eviction, wanted in (
        (preset("pyramidkv", ratio=0.5), [96, 4]),
        (preset("knorm", budget=[30, 1, 20]), [30, 20]),
    ):
        cache = PagedCache(model, eviction=eviction)
        model(**batch([100]), past_key_values=cache)
        assert [cache.kept_positions(0, layer).shape[1] for layer in (0, 2)] == wanted


def test_what_a_model_cannot_have_is_refused_at_once(model):
    with pytest.raises(ArgumentError, match=r"eviction\.ratio: .* each of 2 layers, got 3"):
        PagedCache(model, eviction=Eviction(ratio=[0.5] * 3))
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with pytest.raises(UnsupportedError, match=r"expected-attention .* 'dynamic'"):
        PagedCache(tiny("llama", rope_parameters=rope), eviction=preset("expected-attention"))
