"""One engine in this process, built before flagops is enabled."""

import pytest

import flagops
from flagops.patch import verification
from flagops.registry import OPS

PROMPTS = ["The capital of France is", "Bread is made from", "One, two, three,"]
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1}
TOKENS, LAYERS = 10, 30
EACH_STEP = {
    "rms_norm": 1,
    "fused_add_rms_norm": 2 * LAYERS,
    "silu_and_mul": LAYERS,
    "rotary_embedding": LAYERS,
}


@pytest.fixture(scope="module")
def generate(smollm):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        from vllm import LLM, SamplingParams

        llm = LLM(
            smollm,
            dtype="float32",
            enforce_eager=True,
            max_model_len=128,
            num_gpu_blocks_override=16,
            enable_prefix_caching=False,
            distributed_executor_backend="uni",
        )

    def generate(**settings):
        """The tokens, and the calls that our kernels served meanwhile. None may fall back."""
        before = flagops.status()
        sampling = SamplingParams(max_tokens=TOKENS, ignore_eos=True, **settings)
        answers = llm.generate(PROMPTS, sampling, use_tqdm=False)
        after = flagops.status()
        assert all(after[name].fallbacks == op.fallbacks for name, op in before.items())
        calls = {name: after[name].calls - op.calls for name, op in before.items()}
        tokens = [answer.outputs[0].token_ids for answer in answers]
        return tokens, {name: count for name, count in calls.items() if count}

    return generate


@pytest.mark.parametrize("penalties", [{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}])
def test_greedy_tokens_equal_stock(generate, penalties):
    stock, _ = generate(temperature=0, **penalties)
    with flagops.enabled(include=OPS):
        ours, calls = generate(temperature=0, **penalties)
    assert ours == stock
    for name, each_step in EACH_STEP.items():
        assert calls[name] == each_step * TOKENS
    assert calls.get("apply_penalties") == (TOKENS if penalties else None)


def test_the_sampler_is_reached_and_disable_gives_stock_back(generate):
    stock = generate(**SAMPLED)
    flagops.enable()
    try:
        _, calls = generate(**SAMPLED)
    finally:
        flagops.disable()
    assert calls["apply_penalties"] == calls["apply_top_k_top_p"] == TOKENS
    assert stock[1] == {}
    assert generate(**SAMPLED) == stock


@pytest.mark.parametrize("top_k", [0, 40])
def test_verify_retires_nothing(generate, top_k):
    with flagops.enabled(include=OPS, verify=True):
        _, calls = generate(**SAMPLED, top_k=top_k, presence_penalty=0.3, min_p=0.05)
        assert {"apply_min_p", *EACH_STEP} <= calls.keys()
        assert not verification.retired
        assert list(verification.checked.values()).count(verification.CHECKED_CALLS) >= 7
        assert all(flagops.status()[name].patched for name in calls)
