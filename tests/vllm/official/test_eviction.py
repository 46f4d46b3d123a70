"""Eviction beside windows, states and sinks, and in 8-bit caches."""

from unittest import mock

import pytest
from evicting_engine import CLOSE, SMALL, asking, engine, prompt
from eviction_oracles import masked, through_hf, with_masks
from tiny_families import FULL, SLIDING, own_sizes

from flagops.kernels.pages.codes import decoded, encoded
from flagops.runtime.spec import FP8
from flagops.vllm.eviction.compaction import Compactor

POOL = {"num_gpu_blocks_override": 200, "max_model_len": 1024}
# Gemma 3's layers without a window fill two of vLLM's groups.
GEMMA = {"layer_types": [FULL, SLIDING, FULL]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "truncate": False}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 1024}
FAMILIES = {
    "gemma3_text": GEMMA,
    "gpt_oss": {"rope_parameters": YARN},
    "qwen3_5_text": {},
    "lfm2": {"head_dim": 32},
    "granitemoehybrid": {"head_dim": 32},
    "gemma4_text": {"num_kv_shared_layers": 0},
}


def sizes_of(kind):
    layers = own_sizes(kind, {"hidden_size": 128, "vocab_size": 512})["num_hidden_layers"]
    return {"num_hidden_layers": 3 if kind == "gemma3_text" else layers} | FAMILIES[kind]


def noting(llm, job):
    """A request's result, and the positions that each layer held from each step on."""
    held, settle = {}, Compactor._settle
    groups = {id(group.compactor): group for group in llm.worker.groups}

    def noted(compactor, what, steps, table):
        settle(compactor, what, steps, table)
        (step,) = steps
        if not what.drop:
            return
        for layer, origins in zip(groups[id(compactor)].layers, step.held.origins, strict=True):
            number = int(layer.layer_name.split("layers.")[1].split(".")[0])
            held.setdefault(number, {})[step.t] = origins.tolist()

    with mock.patch.object(Compactor, "_settle", noted):
        (result,) = llm.run(job)
    return result, held


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_matches_transformers_under_its_mask(kind, forked):
    @forked
    def _():
        with engine({}, kind, sizes_of(kind), **POOL) as llm:
            names = ["adaptive-rkv", "h2o"] + ["triattention"] * (kind != "gemma4_text")
            for name in names:
                result, held = noting(llm, (prompt(600), asking(70, SMALL | {"policy": name})))
                assert len(held) == len(llm.worker.layers)
                assert all(len(x) <= 192 for layer in held.values() for x in layer.values())
                assert llm.error(result, with_masks, held) < CLOSE, name
                assert llm.error(result, with_masks, {}) > 10 * CLOSE
                if name != "triattention" and kind != "gemma4_text":
                    assert llm.error(result, through_hf, name, **SMALL) < CLOSE, name
                assert llm.used[-2] < max(llm.used)
                llm.reset()
            # What was computed after an eviction must not serve a request that has none.
            (result,) = llm.run((prompt(300), asking(400, SMALL | {"policy": "rkv"})))
            ids = [*result.prompt_token_ids, *result.outputs[0].token_ids]
            (result,) = llm.run((ids, asking(5)))
            assert llm.error(result, with_masks, {}) < CLOSE


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("int8_per_token_head", lambda x: decoded(encoded(x))),
        ("fp8", lambda x: x.to(FP8[0]).float()),
    ],
    ids=["int8", "fp8"],
)
def test_a_cache_of_8_bits(name, stored, forked):
    """A value that lies halfway may be rounded the other way, so the two agree less closely."""

    @forked
    def _():
        with engine({}, kv_cache_dtype=name) as llm:
            assert all(x.impl.serves and x.kv_cache.itemsize == 1 for x in llm.worker.layers)
            (result,) = llm.run((prompt(100), asking(20)))
            assert llm.error(result, with_masks, {}, stored) < llm.error(result, masked) < 1
            for policy in ("adaptive-rkv", "triattention"):
                result, held = noting(llm, (prompt(400), asking(50, SMALL | {"policy": policy})))
                error = llm.error(result, with_masks, held, stored)
                assert error < llm.error(result, with_masks, held) < llm.error(result, masked) / 2
            llm.reset()
