"""KVzip, beside transformers' own attention weights and a model whose heads are masked."""

import pytest
import torch
from eviction_oracles import with_masks
from tiny_models import GREEDY, batch, close, same_generation, tiny
from word_model import save_word_model, word_tokenizer

import flagops.hf
from flagops import ops
from flagops.errors import ArgumentError, CacheFullError, UnsupportedError
from flagops.eviction import Eviction
from flagops.hf import PagedCache
from flagops.hf.cache import zipping

WORDS, TEXT = word_tokenizer(), batch([90])["input_ids"]
QUESTION = torch.tensor([[5, 9, 7]])
LONG = {"max_position_embeddings": 1024}


def kvzip(*budget, **changes):
    return Eviction.preset(
        "kvzip", *budget, tokenizer=WORDS, **({} if budget else {"ratio": 0.5}) | changes
    )


def zipped(model, eviction=None, text=TEXT, **options):
    cache = PagedCache(model, eviction=eviction or kvzip(), **{"block_size": 4} | options)
    model(text.to(model.device), past_key_values=cache)
    return cache


def kept(cache, layers=(0, 1)):
    return [[x[x >= 0].tolist() for x in cache.kept_positions(0, i)] for i in layers]


def ask(model, cache):
    return model(QUESTION.to(model.device), past_key_values=cache).logits[0].log_softmax(1)


def spelt(text):
    return WORDS.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("chunk", [2048, 45])
def test_it_keeps_the_keys_that_a_repeat_attends_to_most(model, chunk):
    stock, text, scores = tiny("llama"), TEXT[0].tolist(), []
    stock.set_attn_implementation("eager")
    for first in range(0, 90, chunk):
        request = (
            spelt(zipping._LATER) + text[first - 8 : first] if first else spelt(zipping._FIRST)
        )
        repeat = request + spelt("<end> w8") + text[first : first + chunk]
        weights = torch.cat(stock(torch.tensor([text + repeat]), output_attentions=True).attentions)
        weights, span = weights[:, :, 90:], slice(first, min(first + chunk, 90))
        counted = torch.zeros(weights.shape[3])
        counted[:4] = counted[span] = counted[90:] = 1
        weights = weights[..., span] / (weights * counted).sum(3, keepdim=True)
        scores.append(weights.amax(2).unflatten(1, (2, 2)).amax(2))
    scores = torch.cat(scores, 2)
    scores[..., :4] = scores[..., -16:] = torch.inf
    stays = scores >= scores.flatten().topk(4 * 45).values[-1]
    found = kept(zipped(model, kvzip(ratio=0.5, chunk=chunk), chunk_size=32))
    assert found == [[head.nonzero()[:, 0].tolist() for head in layer] for layer in stays]
    assert len({len(head) for layer in found for head in layer}) > 1


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "lfm2"])
def test_forks_answer_as_a_model_whose_heads_are_masked(kind):
    flagops.hf.enable(model := tiny(kind))
    cache, full = zipped(model), zipped(model, kvzip(ratio=1.0))
    assert cache.kv.bytes_in_use < full.kv.bytes_in_use
    held = {i: {90: cache.kept_positions(0, i)} for i in cache._batch.layers.unbounded}
    ids = torch.cat([TEXT, QUESTION], 1)[0].tolist()
    wanted = with_masks(tiny(kind), ids[:91], [*ids[91:], 0], held)
    for _ in range(2):
        close(ask(model, cache.fork()), wanted)
    assert cache.seen_tokens() == 90


def test_layers_that_share_keys_all_have_a_say():
    flagops.hf.enable(model := tiny("gemma4_text"))
    before = flagops.status()["attention_mass"].calls
    assert len(kept(zipped(model), [1])[0][0]) == 45
    assert flagops.status()["attention_mass"].calls == before + 2


def test_the_memory_is_freed_and_int8_halves_what_is_left():
    flagops.hf.enable(model := tiny("llama", **LONG))
    text, eviction = batch([480])["input_ids"], kvzip(ratio=0.3)
    full, cache = zipped(model, kvzip(ratio=1.0), text), zipped(model, eviction, text)
    assert cache.kv.bytes_in_use <= 0.31 * full.kv.bytes_in_use
    assert cache.kv.num_blocks < full.kv.num_blocks / 2
    narrow = zipped(model, eviction, text, dtype=torch.int8)
    assert narrow.kv.bytes_in_use <= 0.31 * full.kv.bytes_in_use * (16 + 4) / 64
    assert (ask(model, narrow) - ask(model, cache)).abs().mean() < 0.2


def test_a_file_and_a_crop_go_on_alike(model, tmp_path):
    cache, loaded = zipped(model), PagedCache(model, eviction=kvzip())
    cache.save(tmp_path / "text")
    loaded.load(tmp_path / "text")
    first = ask(model, cache)
    cache.crop(-3)
    close(ask(model, cache), first)
    close(ask(model, loaded), first)
    assert kept(loaded) == kept(cache)
    with pytest.raises(UnsupportedError, match="an eviction"):
        cache.crop(-60)


def test_only_a_long_prompt_is_compressed_again_and_then_competes_with_the_old():
    flagops.hf.enable(model := tiny("llama", **LONG))
    cache = zipped(model, kvzip(60))
    before = kept(cache)
    ask(model, cache)
    assert kept(cache) == [[[*head, 90, 91, 92] for head in layer] for layer in before]
    model(batch([300])["input_ids"], past_key_values=cache)
    heads = [head for layer in kept(cache) for head in layer]
    assert sum(map(len, heads)) == 4 * 60 and all(x[0] == 0 and x[-1] == 392 for x in heads)
    assert any(4 <= position < 90 for head in heads for position in head)


@pytest.mark.parametrize("fused", [False, True])
def test_each_row_generates_as_it_would_alone(fused, device):
    flagops.hf.enable(model := tiny("llama", device), eviction=kvzip())
    inputs = batch([70, 40], device)
    alone = [
        model.generate(inputs["input_ids"][i : i + 1, -n:], **GREEDY)
        for i, n in enumerate((70, 40))
    ]
    flagops.hf.enable(model, eviction=kvzip(), fused=fused)
    both = model.generate(**inputs, **GREEDY)
    close(torch.stack(both.logits), torch.cat([torch.stack(x.logits) for x in alone], 1))
    same_generation(
        model.generate(inputs["input_ids"][:1], prefill_chunk_size=23, **GREEDY), alone[0]
    )
    assert model.generate(**inputs, num_beams=2, max_new_tokens=4).shape == (2, 74)


def test_a_full_pool_or_an_interrupt_leaves_the_cache_as_it_was(model, monkeypatch, tmp_path):
    def saved(cache):
        cache.kv.save(0, tmp_path / "row")
        return cache.seen_tokens(), cache.kv.bytes_in_use, ask(model, cache.fork()).tolist()

    def interrupt(*_):
        raise KeyboardInterrupt

    tight, roomy = (zipped(model, kvzip(40), TEXT[:, :9], num_blocks=x) for x in (30, None))
    before = saved(tight)
    with pytest.raises(CacheFullError, match="kvzip, repeating"):
        model(TEXT.to(model.device), past_key_values=tight)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ops, "attention_mass", interrupt)
        model(TEXT.to(model.device), past_key_values=roomy)
    assert saved(tight) == saved(roomy) == before


def test_the_tokenizer_comes_from_the_models_folder(tmp_path):
    model = type(tiny("llama")).from_pretrained(save_word_model(tmp_path))
    flagops.hf.enable(model)
    assert kept(zipped(model, Eviction.preset("kvzip", ratio=0.5))) == kept(zipped(model))


def test_what_it_cannot_do_is_refused_before_anything_changes(model):
    with pytest.raises(UnsupportedError, match=r"no tokenizer .* tokenizer=tokenizer"):
        PagedCache(model, eviction=Eviction.preset("kvzip"))
    with pytest.raises(UnsupportedError, match="rope type 'dynamic'"):
        scaled = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        flagops.hf.enable(tiny("llama", rope_parameters=scaled), eviction=kvzip())
    with pytest.raises(ArgumentError, match="whose ids are below 60"):
        flagops.hf.enable(tiny("llama", vocab_size=60), eviction=kvzip())
    for changes in ({"during_decode": True}, {"during_prefill": True}, {"ratio": [0.5, 0.2]}):
        with pytest.raises(ArgumentError, match=f"{next(iter(changes))}: expected .* with kvzip"):
            kvzip(**changes)
    cache = PagedCache(model, eviction=kvzip())
    with pytest.raises(UnsupportedError, match="not inputs_embeds"):
        model(inputs_embeds=torch.ones(1, 9, 64, device=model.device), past_key_values=cache)
    with pytest.raises(ArgumentError, match=r"at most 2\d\d tokens in row 0, of the model's 256"):
        model(**batch([240], model.device), past_key_values=cache)
    assert cache.get_seq_length() == cache.kv.bytes_in_use == 0
