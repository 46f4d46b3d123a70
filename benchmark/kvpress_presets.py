"""Whether the published presets keep the tokens that kvpress does, on the same tensors.

    python benchmark/kvpress_presets.py --kvpress ENV/bin/python

ENV needs `pip install kvpress==0.5.5`, and so an older transformers than flagops.hf. This script
runs there to note a prompt's queries, keys and values, and what each press keeps of them. It then
feeds those tensors to a `KVCache`. `--record` writes the tests' fixture from a tiny random model.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file

PRESSES = {
    "keydiff": "KeyDiffPress",
    "knorm": "KnormPress",
    "tova": "TOVAPress",
    "expected-attention": "ExpectedAttentionPress",
    "pyramidkv": "PyramidKVPress",
}
RATIOS = (0.25, 0.5, 0.75)
TIE = 1e-5  # a score this close to the lowest one kept, relatively, is within float32's rounding
TINY_TOKENS, TINY_WINDOW = 81, 4


def _model_and_prompt(options):
    import transformers

    transformers.logging.disable_progress_bar()
    if options.record:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=3,
            num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2,
        )  # fmt: skip
        return transformers.LlamaForCausalLM(config), torch.randperm(96)[None, :TINY_TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids
    return model, ids[:, : options.tokens]


def _places(kept, keys):
    """[kv_heads, tokens]: which of `keys` a press has returned."""
    mask = torch.zeros(keys.shape[:2], dtype=torch.bool)
    for head, (some, every) in enumerate(zip(kept.numpy(), keys.numpy(), strict=True)):
        places = {key.tobytes(): place for place, key in enumerate(every)}
        mask[head, [places[key.tobytes()] for key in some]] = True
    assert mask.sum() == kept[..., 0].numel(), "two tokens have the same key"
    return mask


@torch.no_grad()
def ask_kvpress(options):
    """Runs in kvpress's environment."""
    import kvpress
    from kvpress.utils import get_prerope_query_states
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    (model, ids), noted = _model_and_prompt(options), {}

    def note(module, _, kwargs, __):
        module.rotary_emb, hidden = model.model.rotary_emb, kwargs["hidden_states"]
        layer = kwargs["past_key_values"].layers[module.layer_idx]
        plain = get_prerope_query_states(module, hidden)
        queries, _ = apply_rotary_pos_emb(plain, plain, *kwargs["position_embeddings"])
        found = {"queries": queries[0], "keys": layer.keys[0], "values": layer.values[0]}
        inputs = module, hidden, layer.keys, layer.values, None, kwargs
        for (name, kind), ratio in itertools.product(PRESSES.items(), RATIOS):
            more = {"window_size": TINY_WINDOW} if options.record and name == "pyramidkv" else {}
            press = getattr(kvpress, kind)(compression_ratio=1 - ratio, **more)
            found[f"{name} {ratio}"] = _places(press.compress(*inputs)[0][0], layer.keys[0])
            if not options.record and name not in found:
                found[name] = press.score(*inputs)[0]
        for name, tensor in found.items():
            noted.setdefault(name, []).append(tensor)

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(note, with_kwargs=True)
    model.eval()(ids, use_cache=True, logits_to_keep=1)
    tensors = {name: torch.stack(layers) for name, layers in noted.items()}
    save_file(tensors | {"inv_freq": model.model.rotary_emb.inv_freq}, options.into)


def ours(noted, name, ratio):
    """[layers, kv_heads, tokens]: what a preset keeps of a prompt that comes in chunks."""
    from flagops.eviction import CacheEvictor, Eviction
    from flagops.kv import Batch, KVCache, Rope

    layers, heads, tokens, size = noted["keys"].shape
    cache = KVCache(layers, heads, size, tokens // 16 + 1, rope=Rope(noted["inv_freq"]))
    evictor = CacheEvictor(cache, Eviction.preset(name, ratio=ratio))

    def compute(ubatch):
        with evictor.watch(ubatch):
            for layer in range(layers):
                parts = (noted[x][layer, :, ubatch.indices] for x in ("queries", "keys", "values"))
                ubatch.attend(layer, *(x.transpose(0, 1).contiguous() for x in parts))

    cache.decode(Batch([0] * tokens), compute)
    mask = torch.zeros(layers, heads, tokens, dtype=torch.bool)
    for layer, own in enumerate(mask):
        own.scatter_(1, evictor.kept_positions(0, layer).expand(heads, -1), True)
    return mask


def compare(noted):
    print("| Preset | Ratio | Kept, over all layers and KV heads | Other than kvpress's | Untied |")
    print("|---|---|---|---|---|")
    agree = True
    for name, ratio in itertools.product(PRESSES, RATIOS):
        kept, theirs, scores = ours(noted, name, ratio), noted[f"{name} {ratio}"], noted[name]
        cut = scores.where(theirs, torch.inf).amin(2, keepdim=True)
        untied = int(((kept != theirs) & ((scores - cut).abs() > TIE * cut.abs())).sum())
        agree &= not untied and torch.equal(kept.sum(2), theirs.sum(2))
        print(f"| `{name}` | {ratio} | {kept.sum():,} | {(kept & ~theirs).sum()} | {untied} |")
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kvpress", required=True, metavar="PYTHON", help="one that has kvpress")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--tokens", type=int, default=2000, help="of the prompt")
    parser.add_argument("--record", metavar="FILE", help="write the fixture, and compare nothing")
    parser.add_argument("--into", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.into:
        return ask_kvpress(options)
    with tempfile.TemporaryDirectory() as folder:
        file = options.record or Path(folder, "noted.safetensors")
        if subprocess.run([options.kvpress, __file__, *sys.argv[1:], "--into", file]).returncode:
            sys.exit(f"--kvpress: {options.kvpress} failed; it needs `pip install kvpress==0.5.5`")
        if not options.record and not compare(load_file(file)):
            sys.exit("some presets keep other tokens than kvpress")


if __name__ == "__main__":
    main()
