"""Eviction under a model's generate()."""

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation, tiny

import flagops.hf
from flagops.eviction import Eviction
from flagops.hf import PagedCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def small(name="adaptive-rkv", **changes):
    regions = {"group_size": 16, "start_tokens": 16, "recent_tokens": 16}
    sizes = {"buffer": 8} if name == "rkv-paper" else regions
    return Eviction.preset(name, 64, **sizes | changes)


EVICTIONS = {
    "adaptive-rkv": small(),
    "h2o": small("h2o", normalize_scores=True),
    "snapkv per token": small("snapkv", granularity="per_token"),
    "rkv-paper": small("rkv-paper"),
    "rerotate": small(rerotate=True, during_prefill=True),
    "random, rerotated": small("random", seed=3, rerotate=True),
}
each = pytest.mark.parametrize("eviction", EVICTIONS.values(), ids=EVICTIONS)


def kept(cache, row=0):
    return [cache.kept_positions(row, layer).tolist() for layer in (0, 1)]


def generate(model, inputs, cache=None, **options):
    return model.generate(**inputs, past_key_values=cache, **GREEDY | options)


@each
def test_a_budget_that_is_never_reached(eviction, model, stock, device):
    inputs = batch([52, 1], device)
    flagops.hf.enable(model, eviction=eviction)
    same_generation(generate(model, inputs), stock.generate(**inputs, **GREEDY))


@each
def test_padded_rows_equal_their_solo_runs(eviction, model, device):
    lengths = [121, 58]
    flagops.hf.enable(model, eviction=eviction, chunk_size=40)
    inputs, cache = batch(lengths, device), PagedCache(model)
    together = torch.stack(generate(model, inputs, cache).logits)
    for row, length in enumerate(lengths):
        alone, own = PagedCache(model), {k: x[row, None, -length:] for k, x in inputs.items()}
        close(together[:, row], torch.cat(generate(model, own, alone).logits))
        assert kept(cache, row) == kept(alone)
        assert cache.cached_tokens(row) < cache.seen_tokens(row) == length + 11
        wanted = cache.cached_tokens(row) if eviction.rerotate else length + 11
        assert cache.kv.seq_pos_max(row) + 1 == wanted


@pytest.mark.parametrize("name", ["adaptive-rkv", "snapkv", "random"])
def test_chunks_change_nothing(name, model, device):
    inputs, results = batch([121], device), []
    for ours, theirs in ((None, None), (40, None), (None, 40)):
        cache = PagedCache(model, eviction=small(name, granularity="per_token"), chunk_size=ours)
        generate(model, inputs, cache, prefill_chunk_size=theirs, max_new_tokens=2)
        results.append(kept(cache))
    assert results[0] == results[1] == results[2]


@each
def test_save_and_load_mid_generation(eviction, model, device, tmp_path):
    flagops.hf.enable(model, eviction=eviction)
    inputs, straight, first, second = batch([100], device), *(PagedCache(model) for _ in range(3))
    wanted = generate(model, inputs, straight, max_new_tokens=20)
    ids = generate(model, inputs, first, max_new_tokens=11).sequences
    first.save(tmp_path / "cache")
    second.load(tmp_path / "cache")
    rest = generate(model, {"input_ids": ids, "attention_mask": ids >= 0}, second, max_new_tokens=9)
    close(rest.logits, wanted.logits[11:])
    assert kept(second) == kept(straight)


@each
def test_beams_score_as_they_would_alone(eviction, model, device):
    flagops.hf.enable(model, eviction=eviction)
    inputs = batch([90], device)
    beams = generate(model, inputs, num_beams=3, length_penalty=0.0, output_scores=True)
    cache, ids, total = PagedCache(model), inputs["input_ids"], 0
    for token in beams.sequences[0, 90:]:
        total += model(ids, past_key_values=cache).logits[0, -1].log_softmax(0)[token]
        ids = token.view(1, 1)
    close(beams.sequences_scores[0], total)


@pytest.mark.parametrize("masked", [True, False])
def test_a_finished_row_keeps_its_tokens_for_the_next_turn(masked, model, device):
    flagops.hf.enable(model, eviction=small())
    inputs, cache = batch([100, 70], device), PagedCache(model)
    free = generate(model, inputs, max_new_tokens=40).sequences[:, 100:].tolist()
    end = next(token for token in free[1] if token not in free[0])
    count = free[1].index(end) + 1
    ids = generate(model, inputs, cache, max_new_tokens=40, eos_token_id=end).sequences
    assert [cache.seen_tokens(row) for row in (0, 1)] == [139, 70 + count] and count < 10
    ids = torch.cat([ids, batch([20, 20], device)["input_ids"]], 1)
    mask = torch.ones_like(ids)
    mask[1, :30], mask[1, 100 + count : 140] = 0, not masked
    generate(model, {"input_ids": ids, "attention_mask": mask}, cache, max_new_tokens=1)
    assert cache.seen_tokens(1) == 70 + count + 20 + (not masked)
    assert cache.cached_tokens(1) <= 64


def test_pages_stay_flat_beyond_the_context(model, device):
    cache = PagedCache(model, eviction=small(rerotate=True), num_blocks=5, context=80)
    generate(model, batch([5], device), cache, max_new_tokens=300)
    assert (cache.seen_tokens(), cache.cached_tokens(), cache.kv.free_blocks) == (304, 64, 1)
    assert all(own[:16] + own[-16:] == [*range(16), *range(288, 304)] for own in kept(cache))


def test_during_prefill_the_peak_follows_the_budget(model, device):
    for during, tokens in ((False, 240), (True, 64 + 32)):
        cache = PagedCache(model, eviction=small(during_prefill=during), chunk_size=32)
        model(**batch([240], device), past_key_values=cache)
        assert (cache.peak_bytes, cache.kv.bytes_in_use) == (tokens * 512, 64 * 512)


def test_a_failed_call_takes_its_evictions_back(model, device):
    cache = PagedCache(model, eviction=small(during_prefill=True), chunk_size=32)
    model(**batch([100], device), past_key_values=cache)
    before, free = kept(cache), cache.kv.bytes_in_use
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    for count in (13, 100):
        with pytest.raises(ZeroDivisionError):
            model(**batch([count], device), past_key_values=cache)
        assert (kept(cache), cache.kv.bytes_in_use, cache.seen_tokens()) == (before, free, 100)


def test_crop_stops_at_evicted_tokens(model, device):
    cache = PagedCache(model, eviction=small("recent"))
    model(**batch([100], device), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="eviction"):
        cache.crop(-37)
    with pytest.warns(UserWarning, match="cannot be brought back"):
        cache.crop(-36)
    model(**batch([1], device), past_key_values=cache)
    assert kept(cache) == [[*range(16), 64]] * 2


def test_options(model, device):
    cache = PagedCache(model, eviction=True)
    assert (cache._feeder.watcher.eviction, cache.kv.block_size) == (Eviction.preset(), 32)
    with pytest.raises(NotImplementedError, match=r"prompt-lookup.*eviction"):
        generate(model, batch([9], device), cache, prompt_lookup_num_tokens=2)
    with pytest.raises(NotImplementedError, match="cannot be combined with eviction"):
        PagedCache(model, eviction=True, overflow="shift")
    with pytest.raises(ValueError, match="eviction: expected"):
        PagedCache(model, eviction="h2o")
    with pytest.raises(NotImplementedError, match=r"rerotate.*sliding window"):
        flagops.hf.enable(tiny("mistral", sliding_window=8), eviction=small(rerotate=True))


def test_a_short_prompts_ratio_leaves_the_reply_half_of_a_small_context(model, device):
    eviction = Eviction.preset("tova", ratio=0.5, rerotate=True)
    cache = PagedCache(model, eviction=eviction, context=48)
    model.generate(**batch([6], device), past_key_values=cache, max_new_tokens=60)
    assert (cache.seen_tokens(), cache.cached_tokens()) == (65, 24)
