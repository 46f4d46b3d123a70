"""Models whose layers keep a state, against transformers. Each has an engine to itself."""

import tempfile
from collections import Counter
from unittest import mock

import pytest
import torch
from evicting_engine import asking, chosen, prompt
from safetensors.torch import load_file
from tiny_engines import Engine, check_replayed, logits_along, steps

import flagops
from flagops import families
from flagops.families import CONVOLUTION, DELTA, MAMBA2, OFFICIAL
from flagops.patch import verification

CLOSE, NEW = 1e-4, 8
BUDGET, REQUESTS = 48, 10  # of a step
STATEFUL = DELTA, MAMBA2, CONVOLUTION
KERNELS = {  # of vLLM's own, for a prompt and for a step
    "qwen3_5_text": ("chunk_fwd_kernel_o", "fused_recurrent_gated_delta_rule_packed_decode_kernel"),
    "granitemoehybrid": ("_chunk_scan_fwd_kernel", "_selective_scan_update_kernel"),
    "lfm2": ("_causal_conv1d_fwd_kernel", "_causal_conv1d_update_kernel"),
}


@pytest.fixture(scope="module", autouse=True)
def imported(forked):
    """Or else each child would import these. vLLM's modules then hold its C++, as in a server."""
    import transformers.models.qwen3_5.modeling_qwen3_5  # noqa: F401
    import vllm.model_executor.models.qwen3_5  # noqa: F401


class Hybrid(Engine):
    def __init__(self, kind, sizes=None, **settings):
        usual = {"max_model_len": 256, "max_num_seqs": REQUESTS, "max_num_batched_tokens": BUDGET}
        usual |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 128}
        super().__init__(kind, sizes, **usual | settings)
        self.core = self.llm.llm_engine.engine_core.engine_core
        layers = self.core.vllm_config.compilation_config.static_forward_context.values()
        caches = [getattr(layer, "kv_cache", None) for layer in layers]
        self.states = [x for cache in caches if isinstance(cache, tuple) for x in cache]
        kinds = {*families.FAMILIES[kind].layers} & {*STATEFUL}
        self.ops = {op for layer in kinds for op in families.LAYERS[layer]}

    def reload(self):
        """Through a checkpoint, whose names differ from transformers' own."""
        for parameter in self.model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            weights = load_file(f"{folder}/model.safetensors").items()
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})

    def counts(self):
        counts = Counter({name: op.calls for name, op in flagops.status().items()})
        for metric, label, value in self.llm.collective_rpc("flagops_counts")[0]:
            if "launches" in metric or "callbacks" in metric:
                counts[label or "callbacks"] = value
        return counts + steps(self.llm)

    def compare(self, asked, new=NEW):
        requests = [{"prompt_token_ids": tokens} for tokens in asked]
        self.results = self.llm.generate(requests, asking(new), use_tqdm=False)
        for tokens, result in zip(asked, self.results, strict=True):
            made = list(result.outputs[0].token_ids)
            rows = logits_along(self.model, tokens, made).log_softmax(-1)
            assert (chosen(result.outputs[0]) - rows[range(new), made]).abs().max() < CLOSE
        assert not any(op.fallbacks for op in flagops.status().values())

    def check(self, *lengths, seed=0, new=NEW):
        """What ran: calls of ops, launches of vLLM's kernels, and decode steps."""
        before = self.counts()
        self.compare([prompt(n, seed + i) for i, n in enumerate(lengths)], new)
        return self.counts() - before


def check_stale_states_and_padding(engine):
    """A prompt of one token looks like a decode step. Nine requests are padded to ten."""
    for states in engine.states:
        states.fill_(7)
    engine.check(1, 1)
    ran = engine.check(*[2] * 9, 40, 1)
    assert engine.ops <= ran.keys()
    ran = engine.check(*[3] * 9)
    assert ran["replayed"] >= NEW - 2 and not ran["eager"] and not ran["callbacks"], ran
    assert all((states[0] == 7).all() for states in engine.states)


def check_chunks_and_prefixes(engine):
    engine.check(BUDGET + 1, seed=20)  # its last chunk has one token
    engine.check(200, 7, seed=30)
    shared = prompt(200, 30)
    engine.compare([shared, shared[:150] + prompt(30)], new=40)  # they decode into a new block
    assert engine.results[0].num_cached_tokens >= 128


def check_preemption(engine):
    engine.llm.reset_prefix_cache()
    scheduler, pool = engine.core.scheduler, engine.core.scheduler.kv_cache_manager.block_pool
    groups = len(scheduler.kv_cache_config.kv_cache_groups)
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - 3 * groups)
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as spy:
        engine.check(*[scheduler.block_size - 4] * 3, seed=40)
    assert spy.called
    pool.free_blocks(taken)


def check_own_kernels(engine, kernels):
    """They take over the states that ours have cached, and the other way round."""
    flagops.enable(exclude="recurrent")
    ran = engine.check(200, 1, 9, seed=30)
    assert not engine.ops & ran.keys() and ran["replayed"]
    assert ran[kernels[0]] and ran[kernels[1]] >= 2 * (NEW - 2), ran
    flagops.disable()
    engine.compare([prompt(140, 50)])
    flagops.enable()
    ran = engine.check(140, seed=50)
    assert engine.results[0].num_cached_tokens and not ran.keys() & set(kernels)


@pytest.mark.parametrize("kind", families.tested(OFFICIAL, *STATEFUL))
def test_a_family(forked, kind):
    @forked
    def _():
        engine = Hybrid(kind)
        engine.generate(logprobs=None)
        assert not engine.newly_loaded  # every kernel was ready
        check_stale_states_and_padding(engine)
        check_chunks_and_prefixes(engine)
        check_preemption(engine)
        if kind in KERNELS:
            check_own_kernels(engine, KERNELS[kind])
        engine.reload()
        engine.llm.reset_prefix_cache()
        check_replayed(engine.check(20, 5))
        flagops.enable(verify=True)
        assert engine.ops <= engine.check(70, 5, seed=60).keys() and not verification.retired


@pytest.mark.parametrize("kind", KERNELS)
def test_drafts_that_are_accepted_and_rejected(forked, kind):
    """A vocabulary of eight makes n-grams recur."""
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}

    @forked
    def _():
        engine = Hybrid(kind, {"vocab_size": 8}, speculative_config=drafts, disable_log_stats=False)
        lengths, before = (1, 30, 5, 100, 60, 2), engine.counts()
        engine.compare([[x % 8 for x in prompt(n, n)] for n in lengths], new=40)
        ran = engine.counts() - before
        assert ran["replayed"] and not ran["eager"] and not ran.keys() & set(KERNELS[kind])
        metrics = {x.name.rpartition("num_")[2]: x for x in engine.llm.get_metrics()}
        assert 0 < metrics["accepted_tokens"].value < metrics["draft_tokens"].value


def test_enforce_eager_without_prefix_caching(forked):
    @forked
    def _():
        engine = Hybrid("qwen3_5_text", enforce_eager=True, enable_prefix_caching=False)
        ran = engine.check(1, BUDGET + 1, 20)
        assert engine.ops <= ran.keys() and not ran["replayed"]


def test_settings_that_need_a_gpu_are_refused(forked):
    @forked
    def _():
        for setting, words in (
            ({"use_replayssm": True}, "--use-replayssm"),
            ({"mamba_backend": "flashinfer"}, "--mamba-backend flashinfer"),
        ):
            with pytest.raises(Exception, match=f"NemotronHForCausalLM on a CPU with {words}"):
                Hybrid("nemotron_h", **setting)
