"""Engines of other kinds. Each has a process to itself.

They come before test_requests.py, since a process that has had an engine cannot fork another.
"""

import functools
import json
import os
import re
import sys
import time
import urllib.error
import urllib.request
from collections import Counter

import pytest
import torch
from evicting_engine import CLOSE, SIZES, SMALL, asking, engine, prompt
from eviction_oracles import ShortKeys, masked, shifted, through_hf
from local_vllm import PATIENCE, forking, free_port, running, wait_for
from tiny_engines import COMPILED, random_model

import flagops
from flagops.eviction import Policy

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


def in_a_child(test):
    @functools.wraps(test)
    def run(**arguments):
        forking()(functools.partial(test, **arguments))

    return run


def check_policies(llm, names=("adaptive-rkv", "snapkv", "h2o")):
    """More than the pool holds, so some are preempted. Two are compared for each policy."""
    jobs = [(name, prompt(n, n)) for n in (300, 1, 170, 180) for name in names]
    results = llm.run(*[(ids, asking(90, SMALL | {"policy": name})) for name, ids in jobs])
    for (name, ids), result in zip(jobs, results, strict=True):
        if len(ids) in (300, 180):
            assert llm.error(result, through_hf, name, **SMALL) < CLOSE, name
    (result,) = llm.run((prompt(300), asking(60, {"policy": "shift", "budget": 128})))
    assert llm.error(result, shifted, 129, 32, 32) < CLOSE


@pytest.mark.parametrize("mode", [{}, COMPILED], ids=["recorded", "compiled"])
@in_a_child
def test_drafts(mode):
    with engine({}, speculative_config=NGRAM, **mode) as llm:
        check_policies(llm)
        assert llm.seen["drafts"]
        (result,) = llm.run((prompt(800), asking(5)))  # here a request has to ask
        assert llm.error(result, masked) < CLOSE


@in_a_child
def test_async_scheduling_on_the_other_attention(monkeypatch):
    from vllm.platforms import current_platform as platform

    def keep_it_on(config, original=platform.check_and_update_config):
        original(config)
        config.scheduler_config.async_scheduling = True  # as on a GPU

    monkeypatch.setattr(platform, "check_and_update_config", keep_it_on)
    # The official wheel has ours by default, and the CPU build has its own.
    ours = ["paged_attention", "reshape_and_cache_flash"]
    is_official = flagops.vllm.installed.has_our_platform()
    with engine({}, include="sampling" if is_official else ours) as llm:
        assert getattr(llm.worker.layers[0].impl, "serves", False) != is_official
        check_policies(llm)
        assert llm.seen["ahead"]


@in_a_child
def test_two_ranks_give_one_ranks_output_with_a_users_policy():
    with engine(SMALL | {"policy": ShortKeys()}, tensor_parallel_size=2) as llm:
        for result in llm.run(*[(prompt(300, seed), asking(50)) for seed in range(2)]):
            assert llm.error(result, through_hf, "rkv", algorithm=ShortKeys(), **SMALL) < CLOSE
        check_policies(llm)


@in_a_child
def test_triattention_is_calibrated_as_in_transformers_and_again_after_a_reload():
    with engine({"policy": "triattention", "budget": "25%", "stride": 32}) as llm:
        for _ in range(2):
            (result,) = llm.run((prompt(768), asking(40)))
            assert llm.error(result, through_hf, "triattention", 192, recent_tokens=64) < CLOSE
            for parameter in llm.model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
            llm.reset()
            weights = {"weights_iterator": llm.model.named_parameters()}
            llm.llm.collective_rpc("reload_weights", kwargs=weights)
        llm.run((prompt(9), asking(2)))
        llm.reset()


@in_a_child
def test_a_shift_outruns_the_trained_length():
    from vllm.exceptions import VLLMValidationError

    with engine({"policy": "shift"}, sizes={"max_position_embeddings": 256}) as llm:
        assert llm.llm.model_config.max_model_len == 2**17
        flagops.disable()  # an engine keeps the settings that it was built with
        (result,) = llm.run((prompt(3000), asking(150)))
        assert llm.error(result, shifted, 225, 32, 96) < CLOSE
        with pytest.raises(VLLMValidationError, match="the model's 256 positions"):
            llm.run((prompt(250), asking(20, {"policy": "rkv"})))
        (result,) = llm.run((prompt(250), asking(None, {"policy": "none"})))
        assert len(result.outputs[0].token_ids) == 6


@in_a_child
def test_a_window_that_hides_nothing_a_kept_prompt_and_embeddings():
    sizes = {"max_position_embeddings": 256, "sliding_window": 256}
    eviction = {"policy": "shift", "keep_prompt": True}
    with engine(eviction, "mistral", sizes, enable_prompt_embeds=True) as llm:
        (result,) = llm.run((prompt(64), asking(250)))
        assert llm.error(result, shifted, 225, 64 + 32, 64) < CLOSE
        # 0.36 sends a worker only those of a prompt's embeddings that are not cached.
        ids, keys = prompt(200), {"policy": "recent", "budget": 64, "keep_prompt": False}
        embedded = {"prompt_embeds": llm.model.get_input_embeddings().weight[ids]}
        for is_cached in (False, True):
            (result,) = llm.llm.generate(embedded, asking(40, keys), use_tqdm=False)
            result.prompt_token_ids = ids
            assert bool(result.num_cached_tokens) == is_cached
            assert llm.error(result, masked, 64) < CLOSE


class Flat(Policy):
    def scores(self, tokens):
        return tokens.positions[0]


@pytest.mark.parametrize(
    ("eviction", "settings", "words"),
    [
        ({}, {"kind": "mistral", "sizes": {"sliding_window": 64}}, "a sliding window"),
        ({}, {"kv_cache_dtype": "int4_per_token_head"}, "a KV cache in int4_per_token_head"),
        ({"budget": 256, "start_tokens": 32}, {"block_size": 64}, "start_tokens: expected whole"),
        ({"budget": 2048}, {}, "fits the pool of 1,536"),
        ({"policy": "shift"}, {"max_model_len": 2**21}, "at most 1,048,576"),
        ({"policy": Flat()}, {}, "Flat.scores: expected a tensor of shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@in_a_child
def test_what_cannot_work_is_refused_at_start(eviction, settings, words):
    with (
        pytest.raises((NotImplementedError, ValueError), match=words),
        engine(eviction, **settings),
    ):
        pass


def test_without_eviction_nothing_of_it_is_patched():
    from vllm.v1.core.sched.scheduler import Scheduler

    stock = Scheduler.__init__
    with flagops.enabled():
        assert Scheduler.__init__ is stock
        with flagops.enabled(eviction=True):
            assert Scheduler.__init__ is not stock
        assert Scheduler.__init__ is stock


def test_a_server_with_a_config_file_and_its_metrics(tmp_path):
    model, port, log = random_model("llama", **SIZES), free_port(), tmp_path / "log"
    model.save_pretrained(tmp_path / "model")
    (config := tmp_path / "flagops.yaml").write_text(
        "verify: yes\neviction: {policy: recent, budget: 192}"
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address, workers = f"http://127.0.0.1:{port}", 1 if "FLAGOPS_TRITON" in os.environ else 2

    def complete(**keys):
        body = {"prompt": prompt(300), "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        body = json.dumps(body | {"return_token_ids": True, "vllm_xargs": keys}).encode()
        request = urllib.request.Request(
            f"{address}/v1/completions", body, {"Content-Type": "application/json"}
        )
        with direct.open(request, timeout=PATIENCE) as response:
            return json.load(response)["choices"][0]["token_ids"]

    def metrics():
        with direct.open(f"{address}/metrics") as response:
            lines = re.findall(r"^flagops_(\S+) (\S+)$", response.read().decode(), re.MULTILINE)
        return Counter({name: float(value) for name, value in lines})

    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--host=127.0.0.1"]
    command += [f"--model={tmp_path / 'model'}", f"--port={port}", "--skip-tokenizer-init"]
    command += ["--dtype=float32", f"--tensor-parallel-size={workers}"]
    command += [
        "--max-num-batched-tokens=256",
        "--max-num-seqs=16",
        "--num-gpu-blocks-override=256",
        f"--shutdown-timeout={PATIENCE}",
    ]
    with running(command, log, FLAGOPS_ENABLE=str(config)) as server:
        wait_for(lambda: server.poll() is not None or "startup complete" in log.read_text())
        wait_for(metrics)
        before = metrics()
        with pytest.raises(urllib.error.HTTPError) as refusal:
            complete(flagops_stride=5)
        assert refusal.value.code == 400 and b"flagops_stride: expected" in refusal.value.read()
        for keys, budget in [
            ({}, 192),
            ({"flagops_budget": 96}, 96),
            ({"flagops_keep_prompt": True}, None),
            ({"flagops_policy": "none"}, None),
        ]:
            reply = complete(**keys)
            assert masked(model, prompt(300), reply, budget).argmax(1).tolist() == reply
        time.sleep(5)  # half of the delay that is promised
        after = metrics()
        server.terminate()
        server.wait(PATIENCE)

    assert after["replayed_steps_total"] > 40 and after["recorded_steps_total"]
    assert after["eager_steps_total"] and log.read_text().count("eagerly (logged once)") == workers
    assert "policy_failures_total" in after and not after["policy_failures_total"]
    assert (after["evicted_tokens_total"], after["freed_blocks_total"]) == (128 + 224, 11)
    own = re.findall(r"flagops worker \d+ called: .*?silu_and_mul=(\d+)", log.read_text())
    calls = 'calls_total{op="silu_and_mul"}'
    assert len(own) == workers and before[calls] < after[calls] == sum(map(int, own))
    assert {'fallbacks_total{op="silu_and_mul"}', 'retired{op="silu_and_mul"}'} <= after.keys()
    assert not any(
        value for name, value in after.items() if name.startswith(("fallbacks_total", "retired"))
    )
    assert log.read_text().count("silu_and_mul is verified") == workers
    assert "flagops, over all workers, called: " in log.read_text()
