"""Shifted keys against keys that were encoded at their new positions."""

import pytest
import torch
from kv_model import ROPE, encoded, fill, make

from flagops.kv import Rope

SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 4.0},
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def scaled(name, rotary_dim, is_neox=True):
    scaling = None if name == "default" else name
    return Rope.from_base(
        10000.0, rotary_dim, is_neox, scaling=scaling, original_context=256, **SCALINGS[name]
    )


def worst(cache, layer):
    """The largest error of a key, as a share of its length."""
    positions, keys, values = cache.read(0, layer)
    wanted = encoded(values, positions, cache._store.ropes[layer])
    return ((keys.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()


@pytest.mark.parametrize("name", SCALINGS)
def test_frequencies_are_those_of_transformers(name):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    parameters = {"rope_type": name, "rope_theta": 10000.0, **SCALINGS[name]}
    if name in ("llama3", "yarn"):
        parameters["original_max_position_embeddings"] = 256
    config = LlamaConfig(head_dim=64, max_position_embeddings=1024, rope_parameters=parameters)
    wanted = LlamaRotaryEmbedding(config).inv_freq
    torch.testing.assert_close(scaled(name, 64).inv_freq, wanted, rtol=1e-6, atol=0)


@pytest.mark.parametrize("truncate", [True, False])
@pytest.mark.parametrize(("base", "context"), [(150000.0, 4096), (10000.0, 128), (10.0, 2048)])
def test_yarn_with_a_rounded_or_exact_ramp(base, context, truncate):
    """The last two ramps run past the first and the last pair."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    both = {"factor": 32.0, "truncate": truncate}
    theirs = {"rope_type": "yarn", "rope_theta": base, "original_max_position_embeddings": context}
    config = LlamaConfig(
        head_dim=64, max_position_embeddings=32 * context, rope_parameters=theirs | both
    )
    rope = Rope.from_base(base, 64, scaling="yarn", original_context=context, **both)
    wanted = LlamaRotaryEmbedding(config).inv_freq
    torch.testing.assert_close(rope.inv_freq, wanted, rtol=1e-5, atol=0)
    with pytest.raises(ValueError, match="truncate: expected True or False, got 'no'"):
        Rope.from_base(base, 64, scaling="yarn", original_context=context, truncate="no")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_neox", [True, False])
def test_a_shifted_key_equals_one_encoded_there(dtype, is_neox):
    ropes = [None, *(scaled(name, 4, is_neox) for name in SCALINGS)]
    cache = make(layers=5, rope=ropes, dtype=dtype, k_scale=[0.5, 1, 2, 0.1, 1], v_scale=0.25)
    fill(cache, 0, 20)
    cache.seq_add(0, -1, -1, 100)
    cache.seq_add(0, 110, -1, -40)
    cache.seq_div(0, 0, 100, 3)
    # Three roundings of half an eps each: the value, the key, and the shifted key.
    bound = 1.5 * torch.finfo(dtype).eps + 1e-5
    assert all(worst(cache, layer) < bound for layer in range(5))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_drift_grows_no_faster_than_a_random_walk(dtype):
    cache = make(dtype=dtype, rope=ROPE)
    fill(cache, 0, 32)
    for step in range(100):
        cache.seq_add(0, -1, -1, 1 + step % 7)
        cache.update()
    angle_rounding = 400 * torch.finfo(torch.float32).eps
    assert worst(cache, 0) < 100**0.5 * torch.finfo(dtype).eps + angle_rounding
