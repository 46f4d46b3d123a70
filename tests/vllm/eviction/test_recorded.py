"""Recorded decode steps through faults and a soak. Each test has a process to itself."""

import gc
import random
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest
import torch
from evicting_engine import asking, chosen, prompt
from safetensors.torch import save_file
from tiny_engines import TOKENS, Engine, logits_along, random_model, steps

import flagops
from flagops.graphs.capture import Capture
from flagops.graphs.steps import Run
from flagops.vllm import installed
from flagops.vllm.cpu import steps as recording

LONG = {"max_position_embeddings": 1024}
NEW = 8


class Faulty(Engine):
    def __init__(self):
        # Nine requests are padded to ten. Eleven would be to twelve, for which there is no room.
        sizes = {"max_num_seqs": 11, "max_num_batched_tokens": 11, "max_model_len": 320}
        super().__init__("qwen3", LONG, num_gpu_blocks_override=40, **sizes)
        self.core = self.llm.llm_engine
        self.runner = self.core.engine_core.engine_core.model_executor.driver_worker.model_runner
        self.served = self.runner.get_model()
        self.layers = installed.attention_layers(self.runner.vllm_config)

    def check(self, requests=9, length=1, new=NEW):
        """How the steps ran."""
        asked = [{"prompt_token_ids": prompt(length, seed)} for seed in range(requests)]
        before = steps(self.llm)
        for result in self.llm.generate(asked, asking(new), use_tqdm=False):
            self.compare(result)
        return steps(self.llm) - before

    def compare(self, result):
        ids = list(result.outputs[0].token_ids)
        rows = logits_along(self.model, list(result.prompt_token_ids), ids).log_softmax(-1)
        assert (chosen(result.outputs[0]) - rows[range(len(ids)), ids]).abs().max() < 1e-4

    def forget(self):
        self.runner.flagops_recorder._changes += 1


@contextmanager
def warnings():
    with mock.patch.object(recording.logger, "warning", wraps=recording.logger.warning) as spy:
        yield (lines := [])
    lines += [call.args[0] % call.args[1:] for call in spy.call_args_list]


FRESH, KNOWN = Counter(recorded=1, replayed=NEW - 1), Counter(replayed=NEW)


def check_padding_and_widths(engine):
    engine.forget()
    for layer in engine.layers:
        layer.kv_cache.data.fill_(7)
    assert engine.check() == FRESH
    for layer in engine.layers:
        keys, _ = layer.impl.halves(layer.kv_cache)
        assert (keys != 7).any(-1).any(-1).sum() == 9 * NEW
    assert engine.check(10) == KNOWN and engine.check(11) == FRESH
    assert engine.check(1, 250, 20) == Counter(recorded=2, replayed=17)


def check_replaced_memory(engine):
    """The old memory lives on, so a stale address would go unnoticed."""
    for by_data in False, True:
        old = [layer.kv_cache.data for layer in engine.layers]
        for layer, cache in zip(engine.layers, old, strict=True):
            setattr(*(layer.kv_cache, "data") if by_data else (layer, "kv_cache"), cache.clone())
            cache.fill_(7)
        assert engine.check() == FRESH and all((cache == 7).all() for cache in old)
    old = engine.served.model.norm.weight
    engine.served.model.norm.weight = torch.nn.Parameter(2 * old, requires_grad=False)
    engine.model.model.norm.weight *= 2
    assert engine.check() == FRESH


def check_hooks(engine):
    rows = []
    with (
        warnings() as lines,
        engine.served.model.norm.register_forward_hook(
            lambda _, inputs, __: rows.append(len(inputs[0]))
        ),
    ):
        assert engine.check() == Counter(eager=NEW)
    assert rows == [9] * NEW and len(lines) == 1 and "a hook on a layer" in lines[0]
    assert engine.check() == KNOWN


def check_failures(engine):
    norm = engine.served.model.norm

    def reads(x, *more, forward=norm.forward):
        x.sum().item()
        return forward(x, *more)

    def hates_padding(x, *more, forward=norm.forward):
        if len(x) == 10:
            raise RuntimeError("ten rows")
        return forward(x, *more)

    for words, fault in {
        "a read of values": mock.patch.object(norm, "forward", reads),
        "RuntimeError: ten rows": mock.patch.object(norm, "forward", hates_padding),
        "OSError: disk": mock.patch.object(Capture, "_torch_steps", side_effect=OSError("disk")),
        "MemoryError": mock.patch.object(recording, "Pinned", side_effect=MemoryError),
    }.items():
        engine.forget()
        with fault, warnings() as lines:
            assert engine.check() == Counter(eager=NEW)
        assert len(lines) == 1 and words in lines[0], lines
    assert engine.check(2) == FRESH  # other shapes have not given up
    with mock.patch.object(recording, "_PATIENCE", 1):
        assert engine.check() == Counter(eager=1, recorded=1, replayed=NEW - 2)
    with mock.patch.object(Run, "__call__", side_effect=RuntimeError("in a replay")):
        assert not engine.check()["replayed"]
    engine.forget()


def check_interrupts(engine):
    """vLLM's own state does not outlive one, so the model's call is made again instead."""
    forward, met = engine.served.forward, []

    def interrupted(**inputs):
        fault = faults[len(met) % 2]
        real = getattr(*fault)

        def once_through(*arguments):
            real(*arguments)
            raise KeyboardInterrupt

        with mock.patch.object(*fault, once_through), pytest.raises(KeyboardInterrupt):
            forward(**inputs)
        met.append(fault)
        return forward(**inputs)

    faults = (Capture, "call_op"), (Run, "__call__")
    engine.forget()
    with mock.patch.object(engine.served, "forward", interrupted):
        assert engine.check(new=2) == Counter(recorded=1, replayed=1)
    assert len(met) == 2 and "data_ptr" not in vars(torch.Tensor)
    assert engine.check() == KNOWN


def check_an_abort_and_preemption(engine):
    forward, finished = engine.served.forward, []

    def aborting(**inputs):
        engine.core.abort_request(["0"])
        return forward(**inputs)

    for number in range(9):
        engine.core.add_request(str(number), {"prompt_token_ids": prompt(1, number)}, asking(NEW))
    engine.core.step()
    with mock.patch.object(engine.served, "forward", aborting):
        engine.core.step()
    engine.core.step()
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    while engine.core.has_unfinished_requests():
        finished += [result for result in engine.core.step() if result.finished]
    assert len(finished) == 8
    for result in finished:
        engine.compare(result)


def check_the_bound(engine):
    engine.forget()
    with mock.patch.object(recording, "MOST_RECORDINGS", 3):
        for requests in range(1, 9):
            assert engine.check(requests) == FRESH
    gc.collect()
    assert sum(type(x) is flagops.Graph for x in gc.get_objects()) == 3


def test_faults(forked):
    @forked
    def _():
        # The CPU build's own attention takes no padding.
        flagops.enable(None if installed.has_our_platform() else list(flagops.status()))
        engine = Faulty()
        check_padding_and_widths(engine)
        check_replaced_memory(engine)
        check_hooks(engine)
        check_failures(engine)
        check_interrupts(engine)
        check_an_abort_and_preemption(engine)
        check_the_bound(engine)

        held = weakref.ref(engine.served), weakref.ref(engine.layers[0].kv_cache.untyped_storage())
        engine.core.engine_core.shutdown()
        del engine
        gc.collect()
        assert [x() is None for x in held] == [True, True]


def test_an_eagle_head_is_recorded_too(forked, tmp_path):
    @forked
    def _():
        head = random_model("llama", 1, num_hidden_layers=1)
        weights = head.model.layers.state_dict(prefix="layers.")
        del weights["layers.0.input_layernorm.weight"]
        save_file(
            weights | {"fc.weight": torch.randn(128, 256) / 16}, tmp_path / "model.safetensors"
        )
        head.config.architectures = ["LlamaForCausalLM"]
        head.config.save_pretrained(tmp_path)
        flagops.enable()
        drafts = {"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 3}
        engine = Engine("llama", speculative_config=drafts)
        (runner,) = engine.llm.collective_rpc(lambda worker: worker.model_runner)
        model = (getattr(runner, "speculator", None) or runner.drafter).model

        def compared(forward=model.forward, **inputs):  # the target would hide a wrong draft
            result = forward(**inputs)
            torch.testing.assert_close(result, type(model).forward(model, **inputs))
            return result

        model.forward = compared
        assert engine.error(engine.generate()[0]) < 1e-4
        assert engine.steps["replayed"] > 2 * TOKENS


def soak(llm, total):
    """Each finished reply, what happened on the way, and the memory at each fifth of it."""
    draw, core, live, sent = random.Random(0), llm.llm_engine, set(), 0
    replies, seen, memory = {}, Counter(), {}
    scheduler = core.engine_core.engine_core.scheduler
    while sent < total or live:
        while sent < total and len(live) < 1 + (sent * 7 // 10) % 30:
            sampling = draw.choice(
                [
                    {},
                    {"repetition_penalty": 1.2, "logprobs": 3},
                    {"temperature": 1, "seed": sent},
                    {"temperature": 0.7, "seed": sent, "top_k": 20, "top_p": 0.9},
                ]
            )
            ids = prompt(draw.choice([1, 5, 20, 40, 100, 250]) + draw.randrange(9), sent % 4)
            params = asking(draw.randint(1, 40), **sampling)
            core.add_request(str(sent), {"prompt_token_ids": ids}, params)
            live.add(str(sent))
            sent += 1
            memory[5 * sent // total] = psutil.Process().memory_info().rss >> 20
        for result in core.step():
            if result.finished:
                live.remove(result.request_id)
                reply = result.outputs[0]
                replies[result.request_id] = hash((*reply.token_ids, *chosen(reply).tolist()))
                seen["prefix hits"] += bool(result.num_cached_tokens)
        seen["preempted"] += any(request.num_preemptions for request in scheduler.waiting)
        if live and draw.random() < 0.03:
            core.abort_request([name := draw.choice(sorted(live))])
            live.remove(name)
    return replies, seen, list(memory.values())


def test_a_soak_gives_the_bits_of_eager_steps(forked, request):
    @forked
    def _():
        flagops.enable()
        total = request.config.getoption("--recorded-soak")
        settings = {"dtype": "bfloat16", "max_model_len": 512, "max_num_seqs": 32}
        settings |= {"max_num_batched_tokens": 1024, "num_gpu_blocks_override": 40}
        settings |= {"enable_prefix_caching": True, "compilation_config": {}}
        engines = [Engine("llama", LONG, enforce_eager=x, **settings) for x in (False, True)]
        (replies, seen, memory), (wanted, *_) = (soak(x.llm, total) for x in engines)
        counts = steps(engines[0].llm)
        print(f"soak: {len(replies)} of {total} finished; {counts}; {seen}; MiB: {memory}")
        assert replies == wanted and total / 2 < len(replies) < total
        assert seen["prefix hits"] and seen["preempted"] and not steps(engines[1].llm)
        assert counts["replayed"] > 2 * counts["recorded"] and not counts["eager"]
        assert memory[-1] - memory[-3] < 32
