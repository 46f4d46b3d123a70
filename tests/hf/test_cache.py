"""The cache object: turns, sharing, limits, rollback, saving."""

import copy
import zipfile

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation, tiny

import flagops.hf
from flagops.eviction import Eviction
from flagops.hf import PagedCache
from flagops.kv import CacheFullError

# The old name is the one that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def follow(inputs, first, more):
    """The whole conversation: a first turn's result, then `more`."""
    new = first.sequences.shape[1] - inputs["input_ids"].shape[1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, new), value=1)
    return {
        "input_ids": torch.cat([first.sequences, more["input_ids"]], 1),
        "attention_mask": torch.cat([mask, more["attention_mask"]], 1),
    }


def contents(cache, rows=2):
    held = [[t.tolist() for t in cache.kv.read(row)] for row in range(rows)]
    return cache.get_seq_length(), [cache.seen_tokens(row) for row in range(rows)], held


def test_padding_is_never_stored(model, device):
    cache = PagedCache(model)
    model(**batch([40, 3], device), past_key_values=cache)
    assert cache.get_seq_length() == 40
    assert [cache.cached_tokens(row) for row in (0, 1)] == [40, 3]
    assert cache.kv.read(1)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("masked_tail", [0, 5])
def test_second_turn_matches_a_fresh_run(model, stock, device, masked_tail):
    inputs, cache = batch([20, 7], device), PagedCache(model)
    first = model.generate(**inputs, past_key_values=cache, **GREEDY)
    whole = follow(inputs, first, batch([3, 9], device, seed=2))
    whole["attention_mask"][1, 32 - masked_tail : 32] = 0  # as after a row that ended early
    second = model.generate(**whole, past_key_values=cache, **GREEDY)
    same_generation(second, stock.generate(**whole, **GREEDY))
    assert cache.cached_tokens(1) == 7 + 12 - masked_tail + 9 + 11


SMALL = {"group_size": 4, "start_tokens": 4, "recent_tokens": 8}
FORGETFUL = {
    "shift": ({}, {"overflow": "shift", "context": 32}),
    "self-extend": ({}, {"overflow": "self-extend", "context": 64}),
    "window": ({"sliding_window": 8}, {"block_size": 4}),
    "adaptive-rkv": ({}, {"eviction": Eviction.preset("adaptive-rkv", 24, **SMALL)}),
    "h2o": ({}, {"eviction": Eviction.preset("h2o", 24, **SMALL)}),
}


@pytest.mark.parametrize("pad", [0, 95], ids=["own filler", "end token as filler"])
@pytest.mark.parametrize("name", FORGETFUL)
def test_a_row_that_ends_early_goes_on_as_it_would_alone(name, pad, device):
    changes, options = FORGETFUL[name]
    model = tiny("mistral", device, **{"sliding_window": None} | changes)
    flagops.hf.enable(model, **options)
    prompts = batch([24, 24], device)["input_ids"].clamp(max=94)

    def second_turn(prompts, end):
        def script(ids, scores):
            scores[:, [0, 95]] = -torch.inf
            scores[-1, 95] = 1e9 if ids.shape[1] == end else -torch.inf
            return scores

        cache, stops = PagedCache(model), {"eos_token_id": 95, "pad_token_id": pad}
        ids = model.generate(
            prompts, past_key_values=cache, max_new_tokens=14, logits_processor=[script], **stops
        )
        ids = torch.cat([ids, prompts[:, :5]], 1)
        inputs = {"input_ids": ids, "attention_mask": (ids != pad).long()}
        return model.generate(**inputs, past_key_values=cache, **GREEDY).logits[0][-1]

    for end in range(27, 34):
        close(second_turn(prompts, end), second_turn(prompts[1:], end))


def test_filler_after_any_stopping_criterion_is_not_stored(device):
    model, prompts = tiny("llama", device), batch([24, 24], device)["input_ids"].clamp(max=94)
    flagops.hf.enable(model, overflow="shift", context=32)

    def second_row_at_27(ids, scores):
        return torch.tensor([False, ids.shape[1] == 27], device=device)

    cache, stops = PagedCache(model), {"eos_token_id": 95, "stopping_criteria": [second_row_at_27]}
    model.generate(prompts, past_key_values=cache, max_new_tokens=30, suppress_tokens=[95], **stops)
    assert (cache.seen_tokens(0), cache.seen_tokens(1), cache.cached_tokens(1)) == (53, 27, 27)


@pytest.mark.parametrize("name", ["plain", "window", "h2o"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_turn_after_a_beam_search_follows_its_answer(beams, name, device, tmp_path):
    changes, options = FORGETFUL.get(name, ({}, {}))
    model = tiny("mistral", device, **{"sliding_window": None} | changes)
    flagops.hf.enable(model, **options)
    inputs, cache, loaded = batch([20, 7], device), PagedCache(model), PagedCache(model)
    first = model.generate(**inputs, past_key_values=cache, num_beams=3, **GREEDY)
    with pytest.raises(NotImplementedError, match="last beams of a search"):
        model(first.sequences[:, -1:].repeat_interleave(3, 0), past_key_values=cache)
    cache.save(tmp_path / "chat")
    loaded.load(tmp_path / "chat")
    whole = follow(inputs, first, batch([3, 9], device, seed=2)) | GREEDY | {"num_beams": beams}
    wanted = model.generate(**whole)
    for each in (cache, loaded):
        same_generation(model.generate(**whole, past_key_values=each), wanted)


def test_end_tokens_are_real_in_direct_calls_after_generate(model, stock, device):
    flagops.hf.enable(model, context=200)
    cache, stops = PagedCache(model), {"eos_token_id": 95, "pad_token_id": 95}
    ids = model.generate(**batch([5, 5], device), past_key_values=cache, max_new_tokens=1, **stops)
    ids[:, -1] = 95
    ids = torch.cat([ids, ids[:, -1:]], 1)
    logits = [model(ids[:, [column]], past_key_values=cache).logits for column in (5, 6)]
    close(torch.cat(logits, 1), stock(ids).logits[:, 5:])


@pytest.mark.parametrize(
    ("stored", "autocast"),
    [(torch.float16, False), (torch.float32, True), (torch.float8_e4m3fn, True)],
)
def test_the_cache_and_the_model_may_differ_in_dtype(model, stock, device, stored, autocast):
    inputs, cache = batch([20], device), PagedCache(model, dtype=stored)
    with torch.autocast(device.type, torch.float16, autocast):
        actual, wanted = model(**inputs, past_key_values=cache).logits, stock(**inputs).logits
    assert actual.dtype == wanted.dtype and cache.kv.dtype == stored
    coarsest = max(torch.finfo(dtype).eps for dtype in (stored, torch.float16))
    assert (actual - wanted).norm() < 4 * coarsest * wanted.norm()


def test_a_row_that_the_cache_lacks_is_named(model, device):
    cache = PagedCache(model)
    model(**batch([5, 3], device), past_key_values=cache)
    assert cache.seen_tokens(-1) == 3
    for method in (cache.seen_tokens, cache.cached_tokens, cache.kept_positions):
        with pytest.raises(IndexError, match=f"{method.__name__}: row: .* 2 rows, got 2"):
            method(2)


def test_masking_the_middle_of_the_past_is_refused(model, device):
    cache, inputs = PagedCache(model), batch([9], device)
    model(**inputs, past_key_values=cache)
    mask = torch.tensor([[1, 0] + [1] * 8], device=device)
    with pytest.raises(NotImplementedError, match="attention_mask"):
        model(inputs["input_ids"][:, :1], attention_mask=mask, past_key_values=cache)


def test_prefill_chunk_size_with_chunks_of_padding_only(model, stock, device):
    inputs = {k: torch.nn.functional.pad(v, (8, 0)) for k, v in batch([20, 3], device).items()}
    actual = model.generate(**inputs, prefill_chunk_size=6, **GREEDY)
    same_generation(actual, stock.generate(**inputs, **GREEDY))


def test_hidden_states_and_embeddings(model, stock, device):
    inputs = batch([20, 3], device)
    real = inputs["attention_mask"].bool()
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    actual = model(
        **inputs, past_key_values=PagedCache(model, chunk_size=8), output_hidden_states=True
    )
    wanted = stock(**inputs, output_hidden_states=True)
    for ours, theirs in zip(actual.hidden_states, wanted.hidden_states, strict=True):
        close(ours[real], theirs[real])


@pytest.mark.parametrize("cached", [0, 150])
def test_samples_share_their_prompt(model, stock, device, cached):
    inputs, cache, alone = batch([192], device), PagedCache(model), PagedCache(model)
    model(**inputs, past_key_values=alone)
    if cached:
        model(inputs["input_ids"][:, :cached], past_key_values=cache)
    settings = inputs | GREEDY | {"do_sample": True, "num_return_sequences": 4}
    torch.manual_seed(3)
    wanted = stock.generate(**settings)
    torch.manual_seed(3)
    same_generation(model.generate(**settings, past_key_values=cache), wanted)
    assert cache.kv.bytes_in_use == alone.kv.bytes_in_use // 12 * (12 + 4)  # one own page each


@pytest.mark.parametrize("overflow", ["shift", "self-extend"])
def test_overflowing_rows_equal_their_solo_runs(model, device, overflow):
    flagops.hf.enable(model, context=48, overflow=overflow, chunk_size=10)
    inputs = batch([55, 42], device)
    together = torch.stack(model.generate(**inputs, **GREEDY).logits)
    for row, length in enumerate([55, 42]):
        alone = model.generate(inputs["input_ids"][row, None, -length:], **GREEDY)
        close(together[:, row], torch.stack(alone.logits)[:, 0])


@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [("llama", {}, {"context": 40, "overflow": "shift"}), ("mistral", {"sliding_window": 9}, {})],
)
def test_long_generation_fits_a_small_fixed_pool(model_type, changes, options, device):
    model = tiny(model_type, device, **changes)
    flagops.hf.enable(model, num_blocks=5, **options)
    cache = PagedCache(model)
    model.generate(**batch([5], device), past_key_values=cache, max_new_tokens=200)
    assert cache.seen_tokens() == 204
    assert cache.cached_tokens() <= 40


def test_an_fp8_cache_takes_a_quarter_of_the_memory(model, device):
    inputs = batch([40], device)
    full, small = PagedCache(model), PagedCache(model, dtype=torch.float8_e4m3fn)
    wanted, actual = (model(**inputs, past_key_values=c).logits.flatten() for c in (full, small))
    assert small.peak_bytes * 4 == full.peak_bytes
    assert torch.cosine_similarity(actual, wanted, dim=0) > 0.95


def test_generation_follows_an_edit_through_kv(device):
    """With one layer, cutting the middle out equals never having had it."""
    model, ids = tiny("llama", device, num_hidden_layers=1), batch([30], device)["input_ids"]
    wanted = model.generate(torch.cat([ids[:, :5], ids[:, 15:]], 1), **GREEDY)
    flagops.hf.enable(model)
    cache = model(ids[:, :-1]).past_key_values
    cache.kv.seq_rm(0, 5, 15)
    cache.kv.seq_add(0, 15, -1, -10)
    actual = model.generate(ids, past_key_values=cache, **GREEDY)
    close(torch.stack(actual.logits), torch.stack(wanted.logits))


def test_crop_counts_columns(model, stock, device):
    inputs, cache = batch([20, 4], device), PagedCache(model)
    model(**inputs, past_key_values=cache)
    cache.crop(-6)
    assert (cache.get_seq_length(), cache.cached_tokens(0), cache.cached_tokens(1)) == (14, 14, 0)
    actual = model.generate(**inputs, past_key_values=cache, **GREEDY)
    same_generation(actual, stock.generate(**inputs, **GREEDY))
    cache.reset()
    assert (cache.get_seq_length(), cache.kv.bytes_in_use) == (0, 0)


def test_crop_refuses_tokens_that_a_window_has_dropped(device):
    model = tiny("mistral", device, sliding_window=9)
    flagops.hf.enable(model, chunk_size=8)
    cache = PagedCache(model)
    model(**batch([60], device), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="crop"):
        cache.crop(-30)
    assert cache.seen_tokens() == 60


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("module", "width", "fails_at"),
    [("model.layers.1", 1, 1), ("model.layers.1", 30, 3), ("lm_head", 1, 1), ("lm_head", 30, 1)],
)
def test_an_exception_rolls_the_step_back(model, device, module, width, fails_at, error):
    cache = PagedCache(model, chunk_size=8)
    model(**batch([16, 7], device), past_key_values=cache)
    before, used, untouched = contents(cache), cache.kv.bytes_in_use, copy.deepcopy(cache)
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == fails_at:
            raise error

    ids = batch([width, width], device, seed=2)["input_ids"]
    with model.get_submodule(module).register_forward_hook(fail), pytest.raises(error):
        model(ids, past_key_values=cache)
    assert (contents(cache), cache.kv.bytes_in_use) == (before, used)
    assert model.config._attn_implementation == "sdpa"
    close(model(ids, past_key_values=cache).logits, model(ids, past_key_values=untouched).logits)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_blocks": 4, "chunk_size": 8}, CacheFullError, "num_blocks"),
        ({"context": 50}, ValueError, "shift.*self-extend"),
    ],
)
def test_a_full_cache_is_left_as_it_was(model, device, options, error, message):
    cache = PagedCache(model, **options)
    model(**batch([16, 7], device), past_key_values=cache)
    before = contents(cache)
    with pytest.raises(error, match=message):
        model(**batch([40, 40], device), past_key_values=cache)
    assert contents(cache) == before


@pytest.mark.parametrize("options", [{}, {"context": 48, "overflow": "self-extend"}])
def test_a_loaded_cache_goes_on_like_the_saved_one(model, device, tmp_path, options):
    flagops.hf.enable(model, **options)
    inputs, cache, loaded = batch([20, 7], device), PagedCache(model), PagedCache(model)
    first = model.generate(**inputs, past_key_values=cache, **GREEDY)
    cache.save(tmp_path / "chat.kv")
    model(**batch([3, 3, 2], device), past_key_values=loaded)
    loaded.load(tmp_path / "chat.kv")
    assert (contents(loaded), loaded.kv.seq_pos_max(2)) == (contents(cache), -1)
    whole = follow(inputs, first, batch([3, 9], device, seed=2)) | GREEDY
    same_generation(
        model.generate(**whole, past_key_values=loaded),
        model.generate(**whole, past_key_values=cache),
    )


@pytest.mark.parametrize("fault", ["truncated", "other model", "newer", "other overflow", "counts"])
def test_a_bad_file_leaves_the_cache_as_it_was(model, device, tmp_path, fault):
    path = tmp_path / "chat.kv"
    source = tiny("llama", device, num_hidden_layers=1 if fault == "other model" else 2)
    flagops.hf.enable(source, overflow="self-extend" if fault == "other overflow" else "error")
    saved = PagedCache(source)
    source(**batch([9, 5], device), past_key_values=saved)
    saved.save(path)
    edits = {"newer": (b'"version": 1', b'"version": 2'), "counts": (b'"seen": 9', b'"seen": 99')}
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-50])
    elif fault in edits:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content.replace(*edits[fault]))
    cache = PagedCache(model)
    model(**batch([16, 7], device), past_key_values=cache)
    before, used = contents(cache), cache.kv.bytes_in_use
    with pytest.raises(ValueError, match=r"chat\.kv"):
        cache.load(path)
    assert (contents(cache), cache.kv.bytes_in_use) == (before, used)


def test_any_flipped_bit_of_the_zip_directory_is_harmless_or_named(model, device, tmp_path):
    path, cache = tmp_path / "chat.kv", PagedCache(model)
    model(**batch([9], device), past_key_values=cache)
    cache.save(path)
    before, whole, refused = contents(cache, 1), path.read_bytes(), 0
    for bit in range(8 * whole.rindex(b"PK\x01\x02"), 8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            cache.load(path)
        except ValueError as error:
            refused += 1
            assert "chat.kv" in str(error)
    assert refused and contents(cache, 1) == before
