"""kvpress's SnapKV. `peer.py` runs this in kvpress's own environment.

It reads one JSON request from standard input, and prints one JSON reply.
"""

import importlib.metadata
import json
import sys
import time

import torch
from kvpress import SnapKVPress
from transformers import AutoModelForCausalLM, DynamicCache


def press_for(case, tokens):
    budget, options = case
    return SnapKVPress(compression_ratio=1 - (budget + 0.5) / tokens, **options)  # it rounds down


def compressed(model, ids, cases):
    """The prompt's last logits, and a cache for each case, from one prefill.

    A press runs after its layer's attention, so it changes nothing else in the prefill.
    """
    caches = [DynamicCache() for _ in cases]

    def hook(module, args, kwargs, output):
        layer = kwargs["past_key_values"].layers[module.layer_idx]
        for case, cache in zip(cases, caches, strict=True):
            cache.update(layer.keys, layer.values, module.layer_idx)
            own = kwargs | {"past_key_values": cache}
            press_for(case, len(ids)).forward_hook(module, args, own, output)

    hooks = [x.self_attn.register_forward_hook(hook, with_kwargs=True) for x in model.model.layers]
    logits = model(torch.tensor([ids]), past_key_values=DynamicCache(), logits_to_keep=1).logits
    for handle in hooks:
        handle.remove()
    assert [cache.get_seq_length() for cache in caches] == [budget for budget, _ in cases]
    return logits[0, -1], caches


def extend(model, cache, ids, seen):
    """Positions go on from the tokens seen, as in kvpress's pipeline."""
    positions = torch.arange(seen, seen + len(ids))[None]
    return model(torch.tensor([ids]), past_key_values=cache, position_ids=positions).logits[0]


def size(cache):
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def passkey(model, ids, cases, new_tokens):
    logits, caches = compressed(model, ids, cases)
    answers = [[int(logits.argmax())] for _ in caches]
    for cache, answer in zip(caches, answers, strict=True):
        for seen in range(len(ids), len(ids) + new_tokens - 1):
            answer.append(int(extend(model, cache, answer[-1:], seen)[-1].argmax()))
    return answers


def perplexity(model, ids, cases, rest):
    _, caches = compressed(model, ids, cases)
    usual = DynamicCache()
    with press_for(cases[0], len(ids))(model):
        model(torch.tensor([ids]), past_key_values=usual, logits_to_keep=1)
    for ours, theirs in zip(caches[0].layers, usual.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys), "sharing the prefill changed what is kept"
    rows = []
    for cache in caches:
        held = size(cache)
        logits = extend(model, cache, rest[:-1], len(ids))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(rest[1:]))
        rows.append({"loss": float(loss), "prompt_bytes": held, "most_bytes": size(cache)})
    return rows


def speed(model, ids, cases, rest):
    _, caches = compressed(model, ids, cases)
    seconds = [0.0] * len(caches)
    for step, token in enumerate(rest):
        for index, cache in enumerate(caches):
            start = time.perf_counter()
            extend(model, cache, [token], len(ids) + step)
            seconds[index] += (time.perf_counter() - start) * (step > 0)
    return [(len(rest) - 1) / total for total in seconds]


@torch.no_grad()
def main():
    request = json.load(sys.stdin)
    model = AutoModelForCausalLM.from_pretrained(request["model"], dtype=torch.float32)
    job = {"passkey": passkey, "perplexity": perplexity, "speed": speed}[request["job"]]
    versions = {name: importlib.metadata.version(name) for name in ("kvpress", "transformers")}
    results = [job(model, **call) for call in request["calls"]]
    print(json.dumps({"versions": versions, "results": results}))


if __name__ == "__main__":
    main()
