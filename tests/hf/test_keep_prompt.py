"""`keep_prompt` and the policy `random` under a model."""

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation

from flagops.errors import ArgumentError
from flagops.eviction import Eviction
from flagops.hf import PagedCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def small(name="adaptive-rkv", **changes):
    regions = {"group_size": 4, "start_tokens": 4, "recent_tokens": 4}
    sizes = {"buffer": 4} if name == "rkv-paper" else regions
    return Eviction.preset(name, 12, **sizes | {"keep_prompt": True} | changes)


EVICTIONS = {
    "adaptive-rkv": small(),
    "h2o per token": small("h2o", granularity="per_token", start_tokens=0),
    "rkv-paper": small("rkv-paper"),
    "random, rerotated": small("random", rerotate=True),
}
each = pytest.mark.parametrize("eviction", EVICTIONS.values(), ids=EVICTIONS)


def kept(cache, row=0):
    return [cache.kept_positions(row, layer).tolist() for layer in (0, 1)]


def holds_prompt(cache, count, row=0):
    wanted = torch.arange(count)
    return all((cache.kept_positions(row, x)[..., :count].cpu() == wanted).all() for x in (0, 1))


def generate(model, inputs, cache, count=24, **options):
    return model.generate(
        **inputs, past_key_values=cache, **GREEDY | {"max_new_tokens": count} | options
    )


def going_on(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.parametrize(
    "eviction",
    [small(), small("random", granularity="per_token"), small("random", keep_prompt=False)],
    ids=["adaptive-rkv", "random per token", "random alone"],
)
def test_logits_are_those_of_stock_attention_over_the_survivors(eviction, model, stock, device):
    ids, cache = batch([60], device)["input_ids"], PagedCache(model, eviction=eviction)
    seen = torch.ones(2, 60, 60, dtype=torch.bool, device=device).tril()
    logits = [model(ids[:, :30], past_key_values=cache).logits]
    for at in range(30, 60):
        for layer, own in enumerate(kept(cache)):
            seen[layer, at, sorted(set(range(at)).difference(own))] = False
        logits.append(model(ids[:, at : at + 1], past_key_values=cache).logits)
    assert seen[:, 30:, :30].all() == eviction.keep_prompt
    assert seen[:, -1].sum(1).max() <= 30 + 12 + 1  # the prompt, the budget and the token itself
    masks = torch.where(seen, 0.0, -torch.inf)[:, None, None]
    for layer, mask in zip(stock.model.layers, masks, strict=True):
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, named, mask=mask: (args, named | {"attention_mask": mask}),
            with_kwargs=True,
        )
    close(torch.cat(logits, 1), stock(ids, use_cache=False).logits)


@each
def test_padded_rows_in_chunks_equal_their_solo_runs(eviction, model, device):
    lengths, cache = [41, 18], PagedCache(model, eviction=eviction, chunk_size=9)
    inputs = batch(lengths, device)
    together = torch.stack(generate(model, inputs, cache, prefill_chunk_size=20).logits)
    for row, length in enumerate(lengths):
        alone = PagedCache(model, eviction=eviction)
        own = {name: x[row, None, -length:] for name, x in inputs.items()}
        close(together[:, row], torch.cat(generate(model, own, alone).logits))
        assert kept(cache, row) == kept(alone) and holds_prompt(cache, length, row)
        assert cache.cached_tokens(row) < length + 12 + 4


def test_a_row_that_finishes_early_starts_its_next_turn_as_it_would_alone(model, device):
    inputs, cache = batch([30, 30], device), PagedCache(model, eviction=small())
    free = generate(model, inputs, PagedCache(model, eviction=small()), 40).sequences[:, 30:]
    first, second = free.tolist()
    count, end = max((second.index(x) + 1, x) for x in second[:30] if x not in first)
    ids = generate(model, inputs, cache, 40, eos_token_id=end).sequences
    more = batch([9, 9], device)["input_ids"]
    turn = going_on(torch.cat([ids, more], 1))
    turn["attention_mask"][1, 30 + count : 70] = 0
    generate(model, turn, cache)
    alone = PagedCache(model, eviction=small())
    ids = generate(model, going_on(ids[1:, :30]), alone, count).sequences
    assert alone.cached_tokens() < alone.seen_tokens()
    generate(model, going_on(torch.cat([ids, more[1:]], 1)), alone)
    assert kept(cache, 1) == kept(alone)


@each
def test_files_and_forks_know_where_the_prompt_ended(eviction, model, device, tmp_path):
    inputs = batch([30], device)
    straight, first, second = (PagedCache(model, eviction=eviction) for _ in range(3))
    wanted = generate(model, inputs, straight, 30)
    ids = generate(model, inputs, first, 19).sequences
    first.save(tmp_path / "cache")
    second.load(tmp_path / "cache")
    second.batch_repeat_interleave(2)
    rest = generate(model, going_on(ids.repeat(2, 1)), second, 11)
    close(torch.stack(rest.logits), torch.stack(wanted.logits[19:]).expand(-1, 2, -1))
    assert kept(second, 0) == kept(second, 1) == kept(straight)


@pytest.mark.parametrize("saved", [None, Eviction.preset("recent", group_size=4)])
def test_a_file_that_names_no_prompt_is_all_prompt(saved, model, device, tmp_path):
    old = PagedCache(model, eviction=saved, block_size=4)
    ids = generate(model, batch([10], device), old, 31).sequences
    old.save(tmp_path / "cache")
    cache = PagedCache(model, eviction=small("recent"))
    with pytest.warns(UserWarning, match="keep_prompt=True"):
        cache.load(tmp_path / "cache")
    generate(model, going_on(ids), cache, 20)
    assert kept(cache) == [[*range(44), *range(52, 60)]] * 2


def test_a_crop_shortens_the_prompt(model, device):
    cache, inputs = PagedCache(model, eviction=small("recent")), batch([40], device)
    model(**inputs, past_key_values=cache)
    cache.crop(-20)
    generate(model, going_on(inputs["input_ids"][:, :21]), cache, 24)
    assert kept(cache) == [[*range(24), *range(36, 44)]] * 2


def test_the_context_must_hold_the_prompt_and_the_budget(model, stock, device):
    with pytest.warns(UserWarning, match="setting during_prefill has no effect"):
        eviction = small(rerotate=True, during_prefill=True)
        cache = PagedCache(model, eviction=eviction, context=41, chunk_size=8)
    with pytest.raises(ArgumentError, match=r"needs 42 positions.*keep_prompt"):
        model(**batch([42], device), past_key_values=cache)
    generate(model, batch([31], device), cache, 40)
    assert holds_prompt(cache, 31) and cache.seen_tokens() == 70
    cache.reset()
    same_generation(
        generate(model, batch([32], device), cache, 10),
        generate(stock, batch([32], device), None, 10),
    )
    with pytest.raises(ArgumentError, match=r"needs 42 positions.*keep_prompt"):
        model(**batch([1], device), past_key_values=cache)
