"""A tiny engine that evicts, whose freed blocks are poisoned and whose steps are noted."""

import random
import tempfile
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from tiny_engines import VOCABULARY, check_replayed, random_model, steps

import flagops

BLOCK, BLOCKS, CLOSE = 32, 48, 1e-3
SIZES = {"num_hidden_layers": 3, "head_dim": 64, "max_position_embeddings": 4096}
SMALL = {"budget": 192, "recent_tokens": 32}
SETTINGS = {
    "dtype": "float32",
    "compilation_config": {"mode": 0},  # the default, unless only a few ops are enabled
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "num_gpu_blocks_override": BLOCKS + 1,
    "skip_tokenizer_init": True,
}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def asking(new, keys=None, **sampling):
    from vllm import SamplingParams

    extra = {f"flagops_{key}": value for key, value in (keys or {}).items()}
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    return SamplingParams(max_tokens=new, extra_args=extra, **settings | sampling)


def chosen(reply):
    """The log-probabilities of a reply's own tokens."""
    steps = zip(reply.logprobs, reply.token_ids, strict=True)
    return torch.tensor([step[token].logprob for step, token in steps])


@contextmanager
def engine(eviction, kind="llama", sizes=None, include=None, **settings):
    from vllm import LLM

    model = random_model(kind, **SIZES | (sizes or {}))
    with flagops.enabled(include, eviction=eviction), tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        built = Engine(model, LLM(folder, **SETTINGS | settings))
        try:
            yield built
            is_enabled = any(op.patched for op in flagops.status().values())
            if is_enabled and "compilation_config" not in settings:
                check_replayed(steps(built.llm))
        finally:
            with mock.patch("gc.unfreeze"):  # collecting all that was imported takes seconds
                built.llm.llm_engine.engine_core.shutdown()


class Engine:
    def __init__(self, model, llm):
        self.model, self.llm, self.seen, self.used = model, llm, Counter(), []
        core = llm.llm_engine.engine_core.engine_core
        self.scheduler = core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        worker = getattr(core.model_executor, "driver_worker", None)  # none if they are processes
        self.worker = worker and worker.model_runner.flagops_eviction
        self._schedule, self.scheduler.schedule = self.scheduler.schedule, self._noted
        self._free, self.pool.free_blocks = self.pool.free_blocks, self._poisoned

    def _poisoned(self, blocks, *more, **named):
        self._free(blocks := list(blocks), *more, **named)
        dead = [b.block_id for b in blocks if not (b.ref_cnt or b.block_hash or b.is_null)]
        for layer in self.worker.layers if self.worker else ():
            by_block = layer.kv_cache.data.unflatten(0, (self.pool.num_gpu_blocks, -1))
            by_block[dead] = 1e4 if by_block.itemsize > 1 else 119

    def _noted(self, *more, **named):
        output, scheduler = self._schedule(*more, **named), self.scheduler
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        full = [x for x in managers if type(x).__name__ == "FullAttentionManager"]
        for request in scheduler.running:
            table = scheduler.flagops_eviction.timetable(request)
            for manager in full if table else ():
                held = sum(not block.is_null for block in manager.req_to_blocks[request.request_id])
                peak = table.peak(scheduler.vllm_config.max_concurrent_batches)
                assert (held - 1) * manager.block_size < peak + 2 * (
                    manager.block_size - table.block
                )
            ahead = request.num_in_flight_tokens - output.num_scheduled_tokens.get(
                request.request_id, 0
            )
            self.seen["ahead"] += ahead > 0
        self.used.append(self.pool.num_gpu_blocks - 1 - self.pool.get_num_free_blocks())
        self.seen["preempted"] += len(output.preempted_req_ids or ())
        self.seen["drafts"] += len(output.scheduled_spec_decode_tokens)
        self.seen["idle"] = 0 if output.total_num_scheduled_tokens else self.seen["idle"] + 1
        assert self.seen["idle"] < 100, "it hangs"
        return output

    def reset(self):
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1, "a block is lost"
        assert self.llm.reset_prefix_cache()
        self.seen.clear()
        self.used.clear()

    def run(self, *jobs):
        """Each job is a prompt and what `asking` gives."""
        prompts = [{"prompt_token_ids": ids} for ids, _ in jobs]
        return self.llm.generate(prompts, [params for _, params in jobs], use_tqdm=False)

    def error(self, result, oracle, *more, which=0, **named):
        ids = list(result.outputs[which].token_ids)
        rows = oracle(self.model, list(result.prompt_token_ids), ids, *more, **named)
        return (chosen(result.outputs[which]) - rows[range(len(ids)), ids]).abs().max().item()
