"""Tiny random models in a vLLM engine, beside the same models in transformers."""

import tempfile
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from tiny_families import build

import flagops
from flagops.vllm.linear import plain

LAYERS, TOKENS, VOCABULARY = 2, 12, 512
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
COMPILED = {"compilation_config": {"mode": 3}}
_ENGINE = {
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
    "block_size": 32,
    "num_gpu_blocks_override": 512,  # zeroing a GiB takes seconds
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "compilation_config": {"mode": 0},  # the default, unless only a few ops are enabled
}


def random_model(kind, seed=0, **changes):
    """A size of None is left out."""
    common = {name: size for name, size in SIZES.items() if changes.get(name, size) is not None}
    changes = {name: size for name, size in changes.items() if size is not None}
    return build(kind, common, changes, seed, "eager").requires_grad_(False)


def prompts():
    """Together they take two steps' worth of tokens. The last repeats itself."""
    draw = torch.Generator().manual_seed(1)
    made = [torch.randint(3, VOCABULARY, (n,), generator=draw).tolist() for n in (5, 90, 17)]
    return [*made, made[0] * 6]


def logits_along(model, prompt, reply):
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]


def steps(llm):
    """The decode steps so far by how they ran, as /metrics has them."""
    if any(op.patched for op in flagops.status().values()):
        counts = llm.collective_rpc("flagops_counts")[0]
        return Counter({x.split("_")[1]: n for x, _, n in counts if x.endswith("_steps_total")})
    (recorder,) = llm.collective_rpc(lambda x: getattr(x.model_runner, "flagops_recorder", None))
    return Counter(recorder and recorder.counts)


def check_replayed(counts):
    assert counts["replayed"] > counts["recorded"] and not counts["eager"], counts


@contextmanager
def alone():
    """What vLLM's layers need, without an engine."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        config.model_config = SimpleNamespace(dtype=torch.float16, head_dtype=torch.float16)
        yield config
        config.model_config = None


def _libraries():
    with open("/proc/self/maps") as maps:
        return {line.split()[-1] for line in maps if ".so" in line}


class Engine:
    replays = True  # whether `generate` is to insist on it

    def __init__(self, kind, sizes=None, is_left=False, **settings):
        """Whatever this CPU has, the linear layers are ours, or with `is_left` the original's."""
        from vllm import LLM

        self.model = random_model(kind, **(sizes or {}))
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            with mock.patch.object(plain, "original_is_faster", lambda _: is_left):
                self.llm = LLM(folder, **_ENGINE | settings)

    def reload(self):
        """Gives both sides other weights."""
        for parameter in self.model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        self.llm.collective_rpc(
            "reload_weights", kwargs={"weights_iterator": self.model.named_parameters()}
        )

    def held(self):
        """The size of the engine's parameters, over that of transformers'."""

        def size(model):
            return sum(parameter.numel() for parameter in model.parameters())

        return self.llm.apply_model(size)[0] / size(self.model)

    def generate(self, **sampling):
        """The replies, and our ops' calls for them. No call has ever fallen back."""
        from vllm import SamplingParams

        sampling = {"temperature": 0, "logprobs": 0} | sampling
        settings = SamplingParams(max_tokens=TOKENS, ignore_eos=True, detokenize=False, **sampling)
        before, loaded, earlier = flagops.status(), _libraries(), steps(self.llm)
        asked = [{"prompt_token_ids": prompt} for prompt in prompts()]
        answers = self.llm.generate(asked, settings, use_tqdm=False)
        after, self.steps = flagops.status(), steps(self.llm) - earlier
        config = self.llm.llm_engine.vllm_config
        is_compiled, is_eager = config.compilation_config.mode, config.model_config.enforce_eager
        if (
            self.replays
            and any(op.patched for op in after.values())
            and not (is_compiled or is_eager)
        ):
            check_replayed(self.steps)
        assert not {name: op.fallbacks for name, op in after.items() if op.fallbacks}
        self.newly_loaded = {path.rpartition("/")[2] for path in _libraries() - loaded}
        calls = Counter({name: op.calls - before[name].calls for name, op in after.items()})
        return [answer.outputs[0] for answer in answers], dict(+calls)

    def error(self, replies):
        """How far the tokens' log-probabilities lie from transformers', and from its best."""
        errors = []
        for prompt, reply in zip(prompts(), replies, strict=True):
            tokens = list(reply.token_ids)
            assert len(tokens) == TOKENS
            rows = logits_along(self.model, prompt, tokens).log_softmax(-1)
            for row, token, given in zip(rows, tokens, reply.logprobs, strict=True):
                errors += [abs(row[token] - given[token].logprob), row.max() - row[token]]
        return torch.stack(errors).max().item()
