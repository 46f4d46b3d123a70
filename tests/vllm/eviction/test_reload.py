"""Plain linear layers through reloads, good and bad, and through a saved state."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from tiny_engines import _ENGINE, LAYERS, TOKENS, Engine, random_model

import flagops
from flagops.errors import ArgumentError, FlagopsError, UnsupportedError
from flagops.vllm import installed

SIZES = {"tie_word_embeddings": True, "attention_bias": True, "intermediate_size": 200}
TABLE = "model.embed_tokens.weight"


def check(engine, is_ours=True):
    replies, calls = engine.generate()
    assert engine.error(replies) < 1e-3
    assert (calls.get("linear", 0) >= TOKENS * 4 * LAYERS) == is_ours


def send(engine, weights, **more):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights, **more})


def change(engine, *words):
    """The weights whose names hold one of the words, which transformers' model takes at once."""
    named = engine.model.named_parameters()
    chosen = [(name, weight) for name, weight in named if any(word in name for word in words)]
    for _, weight in chosen:
        weight += 0.05 * torch.randn_like(weight)
    return chosen


def through_one_buffer(weights):
    buffer = torch.empty(max(weight.numel() for _, weight in weights))
    for name, weight in weights:
        yield name, buffer[: weight.numel()].view_as(weight).copy_(weight)


def check_bad_reloads(engine, folder):
    other = list(random_model("llama", 1, **SIZES).named_parameters())

    def cut_short():
        yield from other[:-1]
        raise OSError("cut short")

    with pytest.raises(OSError, match="cut short"):
        send(engine, cut_short())
    with pytest.raises(ArgumentError, match=r"1.self_attn.qkv_proj: expected all of a layer"):
        send(engine, [pair for pair in other if "1.self_attn.k_proj.weight" not in pair[0]])
    with pytest.raises(AssertionError):  # vLLM's own
        send(engine, [*other[:-1], (other[-1][0], torch.ones(3))])
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        send(engine, None, weights_path=str(folder))
    with pytest.raises(UnsupportedError, match="is_checkpoint_format"):
        send(engine, other, is_checkpoint_format=False)


def check_a_failure_while_writing(engine):
    def fail(_):
        raise MemoryError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(flagops.weights, "pack", fail)
        engine.reload()
    send(engine, change(engine, TABLE))
    with pytest.raises(FlagopsError, match="both old and new weights"):
        engine.llm.collective_rpc(lambda worker: worker.execute_model(None))
    engine.reload()


def check_saved(engine, folder):
    engine.llm.collective_rpc("save_sharded_state", args=(str(folder),))
    (file,) = folder.glob("*.safetensors")
    saved, mlp = load_file(file), engine.model.model.layers[1].mlp
    assert saved["model.layers.1.mlp.down_proj.weight"].equal(mlp.down_proj.weight)
    sizes = [tensor.numel() for name, tensor in saved.items() if not name.endswith("_scale")]
    assert sum(sizes) == engine.model.num_parameters()


def test_packed_layers(forked, tmp_path):
    @forked
    def _():
        from vllm import LLM

        flagops.enable("linear")
        engine = Engine("llama", SIZES)
        check_bad_reloads(engine, tmp_path)
        check(engine)
        send(engine, through_one_buffer(change(engine, "")))
        send(engine, change(engine, "0.mlp", "1.self_attn.o_proj.bias", "0.self_attn.o_proj.w"))
        check(engine)
        check_a_failure_while_writing(engine)
        check(engine)
        check_saved(engine, tmp_path)
        saved = copy.deepcopy(engine.model)

        flagops.disable()
        for word in "", TABLE:  # while the layers are packed, and when they have gone back
            send(engine, change(engine, word))
            check(engine, is_ours=False)

        saved.config.save_pretrained(tmp_path)
        settings = {"load_format": "sharded_state", "quantization": "flagops_int8"}
        second = copy.copy(engine)  # dropping the first would shut down what they share
        second.model, second.llm = saved, LLM(str(tmp_path), **_ENGINE | settings)
        assert second.error(second.generate()[0]) < 0.3


def test_layers_that_stay_with_the_original(forked, tmp_path):
    @forked
    def _():
        flagops.enable(exclude=[name for name in flagops.status() if name != "linear"])
        engine = Engine("llama", SIZES, is_left=True)
        for word in "", TABLE:
            send(engine, change(engine, word))
            check(engine, is_ours=False)
        if installed.has_our_platform():
            return check_saved(engine, tmp_path)
        with pytest.raises(UnsupportedError, match="_proj: expected a layer that can give"):
            check_saved(engine, tmp_path)
