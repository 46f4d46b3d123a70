"""One engine, whose requests choose their own eviction, against three oracles."""

import random

import pytest
import torch
from evicting_engine import BLOCKS, CLOSE, SMALL, asking, chosen, engine, prompt
from eviction_oracles import masked, shifted, through_hf

import flagops

SCORED = ["adaptive-rkv", "rkv", "snapkv", "h2o", "random"]
NONE = {"policy": "none"}


@pytest.fixture(scope="module")
def built():
    with engine({"policy": "recent", "budget": 192}) as built:
        yield built


@pytest.fixture
def llm(built):
    yield built
    built.reset()


def test_opting_out_is_full_attention(llm):
    (result,) = llm.run((prompt(300), asking(30, NONE)))
    assert llm.error(result, masked) < CLOSE


def test_recent_is_a_mask_with_a_budget_for_each_request(llm):
    cases = [(1, 64), (192, 192), (193, 192), (700, 192), (330, 320)]
    results = llm.run(*[(prompt(n, n), asking(80, {"budget": budget})) for n, budget in cases])
    for (_, budget), result in zip(cases, results, strict=True):
        assert llm.error(result, masked, budget) < CLOSE
        assert llm.error(result, masked) > 0.1


@pytest.mark.parametrize("length", [150, 500])
def test_scored_policies_agree_with_hf(llm, length):
    results = llm.run(*[(prompt(length), asking(110, SMALL | {"policy": x})) for x in SCORED])
    for name, result in zip(SCORED, results, strict=True):
        assert llm.error(result, through_hf, name, **SMALL) < CLOSE, name
    assert len({tuple(chosen(result.outputs[0]).tolist()) for result in results}) >= 3 + (
        length > 192
    )


@pytest.mark.parametrize(
    ("policy", "more"),
    [
        ("adaptive-rkv", {"rerotate": True}),
        ("random", {"rerotate": True, "seed": 7}),
        ("adaptive-rkv", {"keep_prompt": True, "budget": 96}),
        ("snapkv", {"prefill_step": 128, "refined_algorithm": "kvcrush", "refined_tokens": 32}),
        ("h2o", {"prefill_step": 96, "normalize_scores": True}),
        ("rkv", {"group_size": 64, "start_tokens": 64, "recent_tokens": 64, "window_size": 20}),
    ],
    ids=str,
)
def test_other_settings_agree_with_hf(llm, policy, more):
    (result,) = llm.run((prompt(300), asking(130, SMALL | {"policy": policy} | more)))
    assert llm.error(result, through_hf, policy, **SMALL | more) < CLOSE
    assert llm.error(result, masked) > 0.1


def test_a_kept_prompt_that_ends_inside_a_block(llm):
    keys = {"budget": 64, "granularity": "per_token", "keep_prompt": True}
    (result,) = llm.run((prompt(107), asking(150, keys)))
    assert llm.error(result, masked, 107 + 64, start=107 + 32) < CLOSE


@pytest.mark.parametrize("length", [100, 900])
def test_a_shift_is_llama_cpps(llm, length):
    (result,) = llm.run((prompt(length), asking(300, {"policy": "shift", "budget": 256})))
    assert llm.error(result, shifted, 257, 32, 96) < CLOSE
    assert llm.error(result, masked, 256, stride=96, prefill_step=1) > 0.1  # without the turn


def test_blocks_return_at_once_and_requests_are_scored_together(llm):
    llm.run((prompt(700), asking(70, SMALL | {"policy": "adaptive-rkv"})))
    assert llm.used[:5] == [8, 16, 22, 22, 6] and max(llm.used[5:]) == 7

    before = flagops.status()
    llm.run(*[(prompt(20, i), asking(70, {"policy": "rkv", "budget": 64})) for i in range(8)])
    for name in ("attention_mass", "copy_slots"):
        assert flagops.status()[name].calls - before[name].calls == 1


def test_a_prompt_longer_than_the_pool(llm):
    (result,) = llm.run((prompt(2000), asking(30, {"prefill_step": 128})))
    assert llm.error(result, masked, 192, prefill_step=128) < CLOSE


@pytest.mark.parametrize("policy", ["adaptive-rkv", "snapkv"])
def test_resuming_with_more_tokens_than_the_pool(llm, policy):
    ids, keys = prompt(1450), SMALL | {"policy": policy}
    (expected,), core = llm.run((ids, asking(130, keys))), llm.llm.llm_engine
    core.add_request("a", {"prompt_token_ids": ids}, asking(130, keys))
    while core.has_unfinished_requests():
        for result in core.step():
            if len(result.outputs[0].token_ids) == 110:
                assert llm.llm.reset_prefix_cache(reset_running_requests=True)
    assert llm.seen["preempted"] and BLOCKS * 32 < 1450 + 110
    torch.testing.assert_close(
        chosen(result.outputs[0]), chosen(expected.outputs[0]), atol=CLOSE, rtol=0
    )


def test_the_prefix_cache_is_safe_both_ways(llm):
    ids, keys = prompt(700), SMALL | {"policy": "adaptive-rkv"}
    (first,) = llm.run((ids, asking(50, keys)))
    (plain,) = llm.run((ids + list(first.outputs[0].token_ids), asking(10, NONE)))
    (again,) = llm.run((ids, asking(50, keys)))
    (last,) = llm.run((ids, asking(10, NONE)))
    assert max(llm.error(plain, masked), llm.error(last, masked)) < CLOSE
    assert llm.error(again, through_hf, "adaptive-rkv", **SMALL) < CLOSE
    assert [x.num_cached_tokens for x in (first, plain, again, last)] == [0, 544, 544, 672]


def test_several_seeded_samples(llm):
    params = asking(45, SMALL | {"policy": "rkv", "prefill_step": 64}, n=2, temperature=1, seed=1)
    (result,) = llm.run((prompt(400), params))
    assert result.outputs[0].token_ids != result.outputs[1].token_ids
    for which in range(2):
        assert llm.error(result, through_hf, "rkv", prefill_step=64, which=which, **SMALL) < CLOSE


def test_bad_requests_are_refused_and_the_engine_lives(llm):
    from vllm.exceptions import VLLMValidationError

    for length, keys, words in [
        (50, {"budget": 100}, "flagops_budget: expected a multiple of group_size"),
        (50, {"policy": "os:getcwd"}, "flagops_policy: expected a policy's name"),
        (50, {"bugdet": 1}, "flagops_bugdet: unknown key; did you mean 'budget'"),
        (50, {"policy": "shift", "budget": 4096}, "flagops_budget: expected room within .* 4,096"),
        (50, {"budget": 2048}, "the 1,536 tokens of the pool"),
        (1600, {}, "flagops_prefill_step"),
        (1600, NONE, "the 1,536 tokens of the pool"),
    ]:
        with pytest.raises(VLLMValidationError, match=words):
            llm.run((prompt(length), asking(2000, keys)))
    (result,) = llm.run((prompt(1530), asking(None, NONE)))  # an open length ends with the pool
    assert len(result.outputs[0].token_ids) == 7
    (result,) = llm.run((prompt(250), asking(10)))
    assert llm.error(result, masked, 192) < CLOSE


def test_the_core_refuses_what_another_front_end_would_let_through(llm):
    from vllm.exceptions import VLLMValidationError

    core = llm.llm.llm_engine
    ids = {"type": "token", "prompt_token_ids": prompt(50)}
    request = core.input_processor.process_inputs("a", ids, asking(9), ("generate",))
    request.sampling_params.extra_args = {"flagops_budget": 100}
    with pytest.raises(VLLMValidationError, match="flagops_budget: expected a multiple"):
        core.engine_core.add_request(request)


def test_the_buffers_that_a_graph_reads_stay_put(llm, monkeypatch):
    """As on a GPU: every step gives attention the same table and lengths, and writes the ring."""
    (worker,), places = llm.worker.groups, set()
    monkeypatch.setattr(worker, "for_graphs", True)

    def prepare(batch, running, original=worker.prepare):
        batch = original(batch, running)
        read = batch.block_table_tensor, batch.seq_lens, worker.slots, worker.compactor.ring
        places.add((*(tensor.data_ptr() for tensor in read), worker.records))
        return batch

    monkeypatch.setattr(worker, "prepare", prepare)
    plain, scored = llm.run(
        (prompt(9), asking(70, NONE)), (prompt(170), asking(40, SMALL | {"policy": "rkv"}))
    )
    assert len(places) == 1
    assert max(llm.error(plain, masked), llm.error(scored, through_hf, "rkv", **SMALL)) < CLOSE


def test_a_soak(llm, request):
    """Crowded, aborted and preempted, a request gives what it gave with room in a fresh cache."""
    draw, core, jobs = random.Random(0), llm.llm.llm_engine, []
    for number in range(40):
        keys = {"policy": [*SCORED, "recent", "shift", "none"][number % 8]}
        keys |= {"budget": draw.choice([96, 128, 160]), "recent_tokens": 32}
        keys |= draw.choice([{}, {}, {"prefill_step": 64}, {"keep_prompt": True}, {"stride": 64}])
        jobs.append((prompt(draw.randrange(1, 250), seed=number % 4), keys))  # starts are shared
    for first in range(0, len(jobs), 4):  # four at a time have room, and nothing in common
        results = llm.run(*[(ids, asking(60, keys)) for ids, keys in jobs[first : first + 4]])
        for number, result in enumerate(results, first):
            jobs[number] += (result.outputs[0],)
        assert not llm.seen["preempted"]
        llm.reset()

    total, live, sent, finished = request.config.getoption("--soak"), {}, 0, 0
    while sent < total or core.has_unfinished_requests():
        while sent < total and len(live) < 20:
            ids, keys, alone = draw.choice(jobs)
            core.add_request(
                str(sent), {"prompt_token_ids": ids}, asking(draw.randint(1, 60), keys)
            )
            live[str(sent)], sent = alone, sent + 1
        for result in core.step():
            if result.finished:
                reply, alone = result.outputs[0], live.pop(result.request_id)
                assert list(reply.token_ids) == list(alone.token_ids[: len(reply.token_ids)])
                assert (chosen(reply) - chosen(alone)[: len(reply.token_ids)]).abs().max() < CLOSE
                finished += 1
        if live and draw.random() < 0.03:
            core.abort_request([name := draw.choice(sorted(live))])
            del live[name]
    print(f"{finished} of {total} finished, with {llm.seen['preempted']} preemptions")
    assert total / 2 < finished < total and llm.seen["preempted"] > total / 20
    llm.run((prompt(5), asking(2, NONE)))
    assert not llm.worker.groups[0].held and len(llm.worker._timetables) <= 1
