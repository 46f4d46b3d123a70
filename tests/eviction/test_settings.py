"""Each rule of the settings, and bad input to an Evictor."""

import dataclasses

import pytest
import torch

from flagops.eviction import Eviction, Evictor, Policy

DIVERSE, CRUSH = {"refined_algorithm": "diversekv"}, {"refined_algorithm": "kvcrush"}
PAPER, TOKEN = {"algorithm": "rkv_paper"}, {"granularity": "per_token"}
NOTHING = {"start_tokens": 0, "intermediate_tokens": 0, "recent_tokens": 0}


@pytest.mark.parametrize(
    ("settings", "field", "hint"),
    [
        ({"algorithm": "rkv-paper"}, "algorithm", "did you mean 'rkv_paper'"),
        ({"algorithm": Policy}, "algorithm", "an instance of Policy"),
        ({"granularity": "token"}, "granularity", "did you mean 'per_token'"),
        ({"group_size": 0}, "group_size", "nearest valid: 1$"),
        ({"group_size": 2.5}, "group_size", "a whole number"),
        ({"start_tokens": 40}, "start_tokens", "nearest valid: 32 or 64$"),
        ({"start_tokens": -32}, "start_tokens", "nearest valid: 0$"),
        ({"intermediate_tokens": 500}, "intermediate_tokens", "nearest valid: 480 or 512$"),
        ({"recent_tokens": 100}, "recent_tokens", "nearest valid: 96 or 128$"),
        ({"recent_tokens": 0}, "recent_tokens", "nearest valid: 32$"),
        (TOKEN | NOTHING, "start_tokens", "at least 1"),
        ({"window_size": 0}, "window_size", "nearest valid: 1$"),
        ({"algorithm": "h2o", "window_size": 8}, "window_size", "None"),
        ({"refined_algorithm": "diverse"}, "refined_algorithm", "did you mean 'diversekv'"),
        (CRUSH | {"refined_tokens": 40}, "refined_tokens", "nearest valid: 32 or 64$"),
        (CRUSH | {"refined_tokens": 544}, "refined_tokens", "nearest valid: 512$"),
        (DIVERSE | {"refined_tokens": 512}, "refined_tokens", "nearest valid: 480$"),
        ({"kvcrush_anchor": "one"}, "kvcrush_anchor", "did you mean 'ones'"),
        (CRUSH | TOKEN | {"kvcrush_anchor": "mean"}, "kvcrush_anchor", "per token"),
        ({"attention_mass": 90}, "attention_mass", "from 0 to 1"),
        ({"mix_lambda": float("nan")}, "mix_lambda", "from 0 to 1"),
        ({"similarity_threshold": "0.5"}, "similarity_threshold", "from -1 to 1"),
        ({"rerotate": "no"}, "rerotate", "True or False"),
        ({"seed": -1}, "seed", "nearest valid: 0$"),
        ({"budget": 0}, "budget", "nearest valid: 1$"),
        ({"budget": 0.5}, "budget", "for a share, use ratio"),
        ({"budget": True}, "budget", "a whole number"),
        ({"budget": []}, "budget", "one for each layer"),
        ({"budget": [64, "64"]}, "budget", "a whole number"),
        ({"budget": 90, "recent_tokens": 96}, "budget", "nearest valid: 96$"),
        ({"budget": [64, 32], "rerotate": True}, "rerotate", "a budget for each layer"),
        *(({"ratio": x}, "ratio", "up to 1") for x in (0, 50, float("nan"), "50%", True, [0.5, 2])),
        ({"ratio": 0.5, "budget": 64}, "ratio", "None beside a budget"),
        ({"during_decode": 0}, "during_decode", "True or False"),
        ({"during_decode": False, "keep_prompt": True}, "during_decode", "nothing could be"),
        ({"algorithm": "knorm", "rerotate": True}, "rerotate", "False with knorm"),
        (PAPER | {"budget": 8}, "budget", "nearest valid: 9$"),
        (PAPER | {"buffer": 0}, "buffer", "nearest valid: 1$"),
        (PAPER | DIVERSE, "refined_algorithm", "None with rkv_paper"),
        (PAPER | {"rerotate": True}, "rerotate", "False with rkv_paper"),
    ],
)
def test_a_broken_rule_is_named(settings, field, hint):
    with pytest.raises(ValueError, match=f"^Eviction: {field}.*{hint}"):
        Eviction(**settings)


def test_defaults_and_presets():
    assert (Eviction().algorithm, Eviction().refined_algorithm) == ("snapkv", None)
    assert Eviction(refined_tokens=1000).max_tokens == 672  # ignored without a refiner
    assert Eviction.preset() == Eviction(algorithm="rkv", **DIVERSE)
    assert Eviction.preset("h2o", 256) == Eviction("h2o", intermediate_tokens=96)
    assert Eviction.preset("rkv", 201, **TOKEN).intermediate_tokens == 41
    assert Eviction.preset("rkv-paper", 77).max_tokens == 77
    assert dataclasses.replace(Eviction(), algorithm="h2o") == Eviction("h2o")
    for budget, most in ((700, 700), (64, 64), (torch.tensor([9, 70]), 70)):
        assert Eviction.preset(budget=budget).max_tokens == most
    assert Eviction.preset("h2o", ratio=0.5) == Eviction("h2o", ratio=0.5)
    with pytest.raises(ValueError, match="ratio: expected None beside a budget"):
        Eviction.preset("h2o", 672, ratio=0.5)
    with pytest.raises(ValueError, match="did you mean 'adaptive-rkv'"):
        Eviction.preset("adaptive_rkv")
    with pytest.raises(ValueError, match="follows from budget"):
        Eviction.preset(intermediate_tokens=64)


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [
        (torch.ones(4, 16), torch.ones(2, 4, 16), "queries: expected a tensor"),
        (torch.ones(3, 1, 16), torch.ones(2, 4, 16), "a multiple of 2 heads"),
        (torch.ones(2, 1, 16), torch.ones(2, 4, 16), "as before"),
        (torch.ones(4, 1, 16).half(), torch.ones(2, 4, 16), "like the keys"),
        (torch.ones(4, 1, 16).double(), torch.ones(2, 4, 16).double(), "keys: expected float32"),
        (torch.ones(4, 1, 16), torch.ones(2, 9, 16), "the 3 tokens kept so far and 1 new"),
    ],
)
def test_a_bad_step_changes_nothing(queries, keys, message):
    evictor = Evictor(Eviction("rkv"))
    evictor.step(torch.ones(4, 3, 16), torch.ones(2, 3, 16))
    with pytest.raises(ValueError, match=message):
        evictor.step(queries, keys)
    assert evictor.step(torch.ones(4, 1, 16), torch.ones(2, 4, 16)) is None
