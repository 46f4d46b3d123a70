"""kvpress's side of beside_kvpress.py and kvpress_presets.py, in its own environment."""

import importlib.metadata
import itertools
from argparse import Namespace
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import kvpress
import torch
import transformers
from kvpress.utils import get_prerope_query_states
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

TINY_TOKENS, TINY_WINDOW = 81, 4
Case = tuple[int, dict[str, int]]  # a budget, and SnapKV's options
state = SimpleNamespace()
torch.set_grad_enabled(False)


def load(name: str) -> dict[str, str]:
    state.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return {x: importlib.metadata.version(x) for x in ("kvpress", "transformers")}


def press_for(case: Case, tokens: int) -> Any:
    budget, options = case
    ratio = 1 - (budget + 0.5) / tokens  # it rounds down
    return kvpress.SnapKVPress(compression_ratio=ratio, **options)


def compressed(ids: list[int], cases: dict[str, Case]) -> tuple[torch.Tensor, dict[str, Any]]:
    """The prompt's last logits, and a cache for each case, from one prefill.

    A press runs after its layer's attention, so it changes nothing else in the prefill.
    """
    model, caches = state.model, {name: DynamicCache() for name in cases}

    def hook(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        layer = kwargs["past_key_values"].layers[module.layer_idx]
        for name, cache in caches.items():
            cache.update(layer.keys, layer.values, module.layer_idx)
            own = kwargs | {"past_key_values": cache}
            press_for(cases[name], len(ids)).forward_hook(module, args, own, output)

    hooks = [x.self_attn.register_forward_hook(hook, with_kwargs=True) for x in model.model.layers]
    logits = model(torch.tensor([ids]), past_key_values=DynamicCache(), logits_to_keep=1).logits
    for handle in hooks:
        handle.remove()
    assert all(caches[name].get_seq_length() == budget for name, (budget, _) in cases.items())
    return logits[0, -1], caches


def extend(cache: Any, ids: list[int], seen: int) -> torch.Tensor:
    """Positions go on from the tokens seen, as in kvpress's pipeline."""
    positions = torch.arange(seen, seen + len(ids))[None]
    return state.model(torch.tensor([ids]), past_key_values=cache, position_ids=positions).logits[0]


def size(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def passkey(ids: list[int], cases: dict[str, Case], new_tokens: int) -> dict[str, list[int]]:
    logits, caches = compressed(ids, cases)
    answers = {name: [int(logits.argmax())] for name in cases}
    for name, answer in answers.items():
        for seen in range(len(ids), len(ids) + new_tokens - 1):
            answer.append(int(extend(caches[name], answer[-1:], seen)[-1].argmax()))
    return answers


def perplexity(ids: list[int], cases: dict[str, Case], rest: list[int]) -> dict[str, Any]:
    caches, first, usual = compressed(ids, cases)[1], next(iter(cases)), DynamicCache()
    with press_for(cases[first], len(ids))(state.model):
        state.model(torch.tensor([ids]), past_key_values=usual, logits_to_keep=1)
    for ours, theirs in zip(caches[first].layers, usual.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys), "sharing the prefill changed what is kept"
    rows = {}
    for name, cache in caches.items():
        held, logits = size(cache), extend(cache, rest[:-1], len(ids))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(rest[1:]))
        rows[name] = {"loss": float(loss), "prompt_bytes": held, "most_bytes": size(cache)}
    return rows


def begin(ids: list[int], prompt: int, cases: dict[str, Case]) -> None:
    """Compresses the first tokens. Each `step` of a case then reads one of the rest."""
    state.caches = compressed(ids[:prompt], cases)[1]
    state.rests = {name: enumerate(ids[prompt:], prompt) for name in cases}


def step(name: str) -> None:
    seen, token = next(state.rests[name])
    extend(state.caches[name], [token], seen)


def _model_and_prompt(options: Namespace) -> tuple[Any, torch.Tensor]:
    if options.record:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=3,
            num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2,
        )  # fmt: skip
        return transformers.LlamaForCausalLM(config), torch.randperm(96)[None, :TINY_TOKENS]
    load(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids
    return state.model, ids[:, : options.tokens]


def _places(kept: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[kv_heads, tokens]: which of `keys` a press has returned."""
    mask = torch.zeros(keys.shape[:2], dtype=torch.bool)
    for head, (some, every) in enumerate(zip(kept.numpy(), keys.numpy(), strict=True)):
        places = {key.tobytes(): place for place, key in enumerate(every)}
        mask[head, [places[key.tobytes()] for key in some]] = True
    assert mask.sum() == kept[..., 0].numel(), "two tokens have the same key"
    return mask


def presses(options: Namespace, kinds: dict[str, str], ratios: list[float]) -> dict[str, Any]:
    """Each layer's queries, keys and values, and what each press keeps of them."""
    (model, ids), noted = _model_and_prompt(options), dict[str, list[torch.Tensor]]()

    def note(module: Any, _: Any, kwargs: Any, __: Any) -> None:
        module.rotary_emb, hidden = model.model.rotary_emb, kwargs["hidden_states"]
        layer = kwargs["past_key_values"].layers[module.layer_idx]
        plain = get_prerope_query_states(module, hidden)
        queries, _ = apply_rotary_pos_emb(plain, plain, *kwargs["position_embeddings"])
        found = {"queries": queries[0], "keys": layer.keys[0], "values": layer.values[0]}
        inputs = module, hidden, layer.keys, layer.values, None, kwargs
        for (name, kind), ratio in itertools.product(kinds.items(), ratios):
            more = {"window_size": TINY_WINDOW} if options.record and name == "pyramidkv" else {}
            press = getattr(kvpress, kind)(compression_ratio=1 - ratio, **more)
            found[f"{name} {ratio}"] = _places(press.compress(*inputs)[0][0], layer.keys[0])
            if not options.record and name not in found:
                found[name] = press.score(*inputs)[0]
        for name, tensor in found.items():
            noted.setdefault(name, []).append(tensor)

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(note, with_kwargs=True)
    model.eval()(ids, use_cache=True, logits_to_keep=1)
    tensors = {name: torch.stack(layers) for name, layers in noted.items()}
    return tensors | {"inv_freq": model.model.rotary_emb.inv_freq}
