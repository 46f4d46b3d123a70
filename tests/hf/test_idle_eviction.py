"""An eviction that will not do what it says warns, and one that will is silent."""

from pathlib import Path

import pytest
import torch
from tiny_models import batch, tiny

import flagops.hf
from flagops.eviction import H2O, Eviction
from flagops.hf import PagedCache

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:`past_key_values` is deprecated"
)


def small(name="h2o", budget=32, **changes):
    return Eviction.preset(name, budget, group_size=16, start_tokens=0, recent_tokens=16, **changes)


def feed(model, cache, *lengths):
    model(**batch(lengths, model.device), past_key_values=cache)
    return cache


def test_a_model_whose_layers_all_slide():
    sliding = tiny("mistral", sliding_window=8)
    for call in (flagops.hf.enable, PagedCache):
        with pytest.warns(UserWarning, match="no effect.*sliding window.*every layer"):
            call(sliding, eviction=True)
    mixed = tiny("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    flagops.hf.enable(mixed, eviction=True)


def test_a_budget_that_fills_the_context(model):
    flagops.hf.enable(model, eviction=small(), context=33)
    with pytest.warns(UserWarning, match="no effect: its budget of 32 tokens"):
        PagedCache(model, context=32)


def test_during_prefill_without_chunks():
    model = tiny(
        "llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    )
    PagedCache(model, eviction=small(during_prefill=True), chunk_size=16)
    with pytest.warns(UserWarning, match="during_prefill has no effect"):
        PagedCache(model, eviction=small(during_prefill=True))


@pytest.mark.parametrize(
    ("setting", "reads", "ignores"),
    [
        ({"buffer": 8}, {"algorithm": "rkv_paper"}, {}),
        ({"mix_lambda": 0.5}, {"algorithm": "rkv_paper"}, {}),
        ({"similarity_threshold": 0.1}, {"algorithm": "rkv_paper"}, {}),
        (
            {"start_tokens": 64},
            {"algorithm": "rkv_paper"},
            {"algorithm": "rkv_paper", "budget": 99},
        ),
        ({"normalize_scores": True}, {"algorithm": "h2o"}, {"algorithm": "rkv"}),
        ({"refined_tokens": 32}, {"refined_algorithm": "diversekv"}, {}),
        ({"attention_mass": 0.5}, {"refined_algorithm": "diversekv"}, {}),
        ({"kvcrush_anchor": "ones"}, {"refined_algorithm": "kvcrush"}, {}),
        ({"seed": 1}, {"refined_algorithm": "kvcrush", "kvcrush_anchor": "random"}, {}),
    ],
)
def test_a_field_that_the_policy_does_not_read(setting, reads, ignores, model):
    PagedCache(model, eviction=Eviction(**reads | setting))
    with pytest.warns(UserWarning, match=f"setting {next(iter(setting))} has no effect"):
        PagedCache(model, eviction=Eviction(**ignores | setting))


def test_a_cache_made_before_the_eviction_was_set(model):
    early, own = PagedCache(model), PagedCache(model, eviction=None)
    flagops.hf.enable(model, eviction=small())
    feed(model, own, 5)
    with pytest.warns(UserWarning, match="no effect on this PagedCache"):
        feed(model, early, 5)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (small(), small("snapkv")),
        (small(), small(budget=48)),
        (small(), small(rerotate=True)),
        (small(), None),
        (None, small()),
    ],
)
def test_a_file_saved_under_another_policy(saved, loaded, model, tmp_path):
    feed(model, PagedCache(model, eviction=saved), 0, 48).save(tmp_path / "chat")
    PagedCache(model, eviction=saved).load(tmp_path / "chat")
    cache = feed(model, PagedCache(model, eviction=loaded), 5)
    used = cache.kv.bytes_in_use
    with pytest.raises(
        UserWarning, match="chat was saved under"
    ):  # as an error, it changes nothing
        cache.load(tmp_path / "chat")
    assert (cache.seen_tokens(), cache.kv.bytes_in_use) == (5, used)
    with pytest.warns(UserWarning, match="chat was saved under"):
        cache.load(tmp_path / "chat")
    assert cache.seen_tokens(1) == 48
    cache.save(tmp_path / "chat")
    cache.load(tmp_path / "chat")


def test_a_policy_is_the_same_by_name_and_as_an_instance(model, tmp_path):
    feed(model, PagedCache(model, eviction=small()), 48).save(tmp_path / "chat")
    PagedCache(model, eviction=small(algorithm=H2O())).load(tmp_path / "chat")


@pytest.mark.parametrize(
    ("kind", "same", "other"),
    [
        ("plain", None, small()),
        ("h2o", small(), None),
        ("h2o", small(), small("rkv")),
        ("rkv-paper", Eviction.preset("rkv-paper", 9), small()),
    ],
)
def test_a_file_without_a_record(kind, same, other):
    model = tiny("llama", num_hidden_layers=1)
    path = Path(__file__).parents[1] / "data" / f"paged-{kind}-v1.kv"
    PagedCache(model, eviction=same).load(path)
    with pytest.warns(UserWarning, match="was saved under"):
        PagedCache(model, eviction=other).load(path)


@pytest.mark.parametrize("way", ["directly", "after a fork", "after loading"])
def test_cropping_the_step_that_evicted(way, model, tmp_path):
    flagops.hf.enable(model, eviction=small())
    cache = feed(model, PagedCache(model), 31)
    feed(model, cache, 1).crop(-1)
    for _ in range(3):
        feed(model, cache, 1)
    assert (cache.seen_tokens(), cache.cached_tokens()) == (34, 18)  # the 33rd evicted a group
    if way == "after a fork":
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices([1])
    elif way == "after loading":
        cache.save(tmp_path / "chat")
        cache = PagedCache(model)
        cache.load(tmp_path / "chat")
    cache.crop(-1)
    with pytest.raises(UserWarning, match="crop"):
        cache.crop(-1)
    assert cache.seen_tokens() == 33
    with pytest.warns(UserWarning, match="crop: .* row 0 .* cannot be brought back"):
        cache.crop(-1)
    assert (cache.seen_tokens(), cache.cached_tokens()) == (32, 16)
    feed(model, cache, 1).crop(-1)


def test_a_mask_that_hides_the_step_that_evicted(model, device):
    cache = feed(model, PagedCache(model, eviction=small("recent")), 33)
    mask = torch.tensor([[1] * 32 + [0, 1]], device=device)
    with pytest.warns(UserWarning, match="attention_mask: .* cannot be brought back"):
        model(mask[:, :1], attention_mask=mask, past_key_values=cache)


def test_cropping_to_before_a_shift(model):
    cache = feed(model, PagedCache(model, overflow="shift", context=32), 35)
    cache.crop(-3)  # whichever token comes next would shift too
    with pytest.warns(UserWarning, match="crop: .* shift"):
        cache.crop(-1)
