"""Each supported architecture against stock transformers."""

import pytest
import torch
from huggingface_hub import snapshot_download
from tiny_models import GREEDY, attention_calls, batch, close, same_generation, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import flagops.hf

# The old name is the one that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {}),
    "llama-yarn": ("llama", {"rope_parameters": YARN}),
    "qwen2": ("qwen2", {}),
    "qwen2-mixed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {}),
    "mistral-window": ("mistral", {"sliding_window": 9}),
    "gpt_neox-partial": ("gpt_neox", {"rotary_pct": 0.5}),
}


@pytest.fixture(params=MODELS)
def any_model(request, device):
    model_type, changes = MODELS[request.param]
    return tiny(model_type, device, **changes)


@pytest.mark.parametrize("chunk_size", [None, 7])
def test_padded_batch_matches_stock(any_model, device, chunk_size):
    inputs = batch([37, 5, 20], device)
    wanted = any_model.generate(**inputs, **GREEDY)
    flagops.hf.enable(any_model, chunk_size=chunk_size)
    before = attention_calls()
    actual = any_model.generate(**inputs, **GREEDY)
    same_generation(actual, wanted)
    assert attention_calls() - before == 2 * (11 + (6 if chunk_size else 1))


LONG_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "original_max_position_embeddings": 512, **LONG_FACTORS},
    ],
)
def test_frequencies_that_follow_the_length_match_stock(rope, device):
    rope = {"rope_theta": 1e4, "factor": 2.0, **rope}
    stock, model = (
        tiny("llama", device, rope_parameters=rope, max_position_embeddings=512) for _ in range(2)
    )
    inputs = batch([700, 30], device)
    flagops.hf.enable(model)
    same_generation(model.generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))


def test_beam_search_matches_stock(any_model, device):
    settings = batch([21, 6], device) | GREEDY | {"num_beams": 3, "num_return_sequences": 2}
    wanted = any_model.generate(**settings)
    flagops.hf.enable(any_model)
    assert any_model.generate(**settings).sequences.tolist() == wanted.sequences.tolist()


def test_prompt_lookup_matches_greedy(any_model, device):
    ids = batch([70], device)["input_ids"] % 12 + 1
    ids = torch.cat(
        [ids, torch.arange(1, 96, device=device)[None]], 1
    )  # so every token has a draft
    wanted = any_model.generate(ids, **GREEDY).sequences
    flagops.hf.enable(any_model, chunk_size=ids.shape[1] + 2)  # a chunk would end in the draft
    cache = flagops.hf.PagedCache(any_model)
    actual = any_model.generate(ids, past_key_values=cache, prompt_lookup_num_tokens=4, **GREEDY)
    assert actual.sequences.tolist() == wanted.tolist()
    assert cache.seen_tokens() == wanted.shape[1] - 1


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_assisted_decoding_with_both_models_enabled(name, device):
    model_type, changes = MODELS[name]
    model = tiny(model_type, device, **changes)
    assistant = tiny(model_type, device, num_hidden_layers=1, **changes)
    assistant.generation_config.assistant_confidence_threshold = 0
    ids = batch([30], device)["input_ids"]
    wanted = model.generate(ids, **GREEDY).sequences
    flagops.hf.enable(model)
    flagops.hf.enable(assistant)
    actual = model.generate(ids, assistant_model=assistant, **GREEDY).sequences
    assert actual.tolist() == wanted.tolist()


@pytest.mark.parametrize("name", ["llama", "llama-yarn", "qwen3", "gpt_neox-partial"])
def test_context_shift_equals_a_fresh_run_of_the_kept_tokens(name, device):
    """With one layer a key depends on its token and position alone, so the two must agree."""
    model_type, changes = MODELS[name]
    model = tiny(model_type, device, num_hidden_layers=1, **changes)
    ids = batch([41], device)["input_ids"]
    wanted = model(torch.cat([ids[:, :4], ids[:, 4 + 18 :]], 1)).logits[:, -1]
    flagops.hf.enable(model, context=40, overflow="shift", keep=4)
    cache = flagops.hf.PagedCache(model)
    close(model(ids, past_key_values=cache).logits[:, -1], wanted)
    assert (cache.seen_tokens(), cache.cached_tokens(), cache.kv.seq_pos_max(0)) == (41, 23, 22)


def test_self_extend_equals_a_fresh_run_at_grouped_positions(device):
    model = tiny("llama", device, num_hidden_layers=1)
    inputs = batch([45], device)
    grouped = [t // 2 for t in range(40)] + [20, 21, 22, 23, 24]  # windows of 32 / 4 tokens
    wanted = model(**inputs, position_ids=torch.tensor([grouped], device=device)).logits[:, -1]
    flagops.hf.enable(model, context=32, overflow="self-extend")
    close(model(**inputs).logits[:, -1], wanted)
    with pytest.raises(ValueError, match="larger group_size"):
        model(**batch([70], device))


def test_smollm_gives_stock_tokens_alone_and_padded(device):
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    prompts = ["The capital of France is", "def add(a, b):\n    '''The sum of a and b.'''\n   "]
    batches = [
        tokenizer(texts, return_tensors="pt", padding=True).to(device)
        for texts in (prompts[:1], prompts)
    ]
    settings = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8}
    wanted = [model.generate(**inputs, **settings).tolist() for inputs in batches]
    flagops.hf.enable(model)
    before = attention_calls()
    assert [model.generate(**inputs, **settings).tolist() for inputs in batches] == wanted
    assert attention_calls() - before == 2 * 8 * model.config.num_hidden_layers
    assert "Paris" in tokenizer.decode(wanted[0][0])
