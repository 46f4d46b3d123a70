"""What an evicting engine must give: log-probabilities along a reply, from transformers."""

import copy

import torch
from transformers import AttentionInterface, DynamicCache

import flagops.hf
from flagops.eviction import Eviction, Policy
from flagops.eviction.policies.base import ALGORITHMS, PRESETS

WITHOUT_A_MODEL = [
    k for k, x in PRESETS.items() if not ALGORITHMS[x["algorithm"]].why_model_is_needed
]


class ShortKeys(Policy):
    """A user's policy. It centres its scores over all the layers that it is shown."""

    def scores(self, tokens):
        lengths = tokens.keys().norm(dim=3).mean(1)
        return -lengths - lengths.mean(0)


def _last_rows(logits, reply):
    return logits[-len(reply) :].float().log_softmax(-1)


@torch.no_grad()
def masked(model, prompt, reply, budget=None, start=32, stride=32, prefill_step=0):
    """One pass, under the mask of a cache that drops what follows its start when over budget."""
    ids, held = prompt + reply[:-1], []
    mask = torch.full((len(ids), len(ids)), -torch.inf)
    for t in range(len(ids)):
        may_drop = t >= len(prompt) or (prefill_step and t % prefill_step == 0)
        while budget and may_drop and len(held) > budget:
            del held[start : start + stride]
        held.append(t)
        mask[t, held] = 0
    return _last_rows(model(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0], reply)


@torch.no_grad()
def with_masks(model, prompt, reply, held, stored=lambda x: x):
    """One pass. `held[layer][t]` lists, or lists by KV head, the tokens before t that stay."""
    ids, model = prompt + reply[:-1], copy.deepcopy(model)
    ages = torch.arange(len(ids))[:, None] - torch.arange(len(ids))

    def attention(module, q, k, v, _, scaling, sliding_window=None, s_aux=None, **__):
        seen = ((ages >= 0) & (ages < (sliding_window or len(ids)))).repeat(k.shape[1], 1, 1)
        for t, kept in held.get(module.layer_idx, {}).items():
            for head, own in enumerate(
                torch.atleast_2d(torch.as_tensor(kept)).expand(len(seen), -1)
            ):
                seen[head, t:, :t] &= torch.isin(torch.arange(t), own)
        k, v, seen = (
            x.repeat_interleave(q.shape[1] // len(x), 0) for x in (stored(k[0]), stored(v[0]), seen)
        )
        logits = (q[0] @ k.mT * scaling).masked_fill(~seen, -torch.inf)
        sinks = torch.full((len(k),), -torch.inf) if s_aux is None else s_aux
        logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(ids), 1)], 2)
        return (logits.softmax(2)[..., :-1] @ v).transpose(0, 1)[None], None

    AttentionInterface.register("with_masks", attention)
    model.config._attn_implementation = "with_masks"
    return _last_rows(model(torch.tensor([ids]), use_cache=False).logits[0], reply)


@torch.no_grad()
def shifted(model, prompt, reply, context, keep, discard):
    """llama.cpp's way: a full context loses `discard` after `keep`, and the rest turn back."""
    cache, waiting, rows = DynamicCache(), prompt + reply[:-1], []
    turn = torch.polar(
        torch.tensor(1.0).double(), -discard * model.model.rotary_emb.inv_freq.double()
    )
    while waiting:
        if cache.get_seq_length() == context:
            for layer in cache.layers:
                pairs = (
                    torch.complex(*layer.keys[:, :, keep + discard :].double().chunk(2, -1)) * turn
                )
                turned = torch.cat([pairs.real, pairs.imag], -1).to(layer.keys.dtype)
                layer.keys = torch.cat([layer.keys[:, :, :keep], turned], 2)
                values = layer.values
                layer.values = torch.cat([values[:, :, :keep], values[:, :, keep + discard :]], 2)
        room = context - cache.get_seq_length()
        rows.append(model(torch.tensor([waiting[:room]]), past_key_values=cache).logits[0])
        waiting = waiting[room:]
    return _last_rows(torch.cat(rows), reply)


@torch.no_grad()
def through_hf(model, prompt, reply, policy, budget, prefill_step=None, **fields):
    """flagops.hf shares the scoring, and nothing of the schedule, the cache or the moves."""
    model = copy.deepcopy(model)
    flagops.hf.enable(model)
    eviction = Eviction.preset(policy, budget, during_prefill=bool(prefill_step), **fields)
    cache = flagops.hf.PagedCache(model, eviction=eviction, chunk_size=prefill_step)
    steps = [prompt, *([token] for token in reply[:-1])]
    rows = [model(torch.tensor([ids]), past_key_values=cache).logits[0, -1] for ids in steps]
    return _last_rows(torch.stack(rows), reply)
