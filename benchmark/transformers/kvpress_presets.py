"""Whether the published presets keep the tokens that kvpress does, on the same tensors.

kvpress needs an older transformers, and so an environment with `pip install kvpress==0.5.5`. There
a prompt's queries, keys and values are noted, and what each press keeps of them. This script then
feeds those tensors to a `KVCache`. `--record` writes the tests' fixture from a tiny random model.
"""

import itertools
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from flagops.bench import child, scripts
from flagops.bench.reports import text
from flagops.eviction import CacheEvictor, Eviction
from flagops.kv import Batch, KVCache, Rope, UBatch

PRESSES = {
    "keydiff": "KeyDiffPress",
    "knorm": "KnormPress",
    "tova": "TOVAPress",
    "expected-attention": "ExpectedAttentionPress",
    "pyramidkv": "PyramidKVPress",
}
RATIOS = (0.25, 0.5, 0.75)
TIE = 1e-5  # a score this close to the lowest one kept, relatively, is within float32's rounding


def ours(noted: dict[str, torch.Tensor], name: str, ratio: float) -> torch.Tensor:
    """[layers, kv_heads, tokens]: what a preset keeps of a prompt that comes in chunks."""
    layers, heads, tokens, size = noted["keys"].shape
    cache = KVCache(layers, heads, size, tokens // 16 + 1, rope=Rope(noted["inv_freq"]))
    evictor = CacheEvictor(cache, Eviction.preset(name, ratio=ratio))

    def compute(ubatch: UBatch) -> None:
        with evictor.watch(ubatch):
            for layer in range(layers):
                parts = (noted[x][layer, :, ubatch.indices] for x in ("queries", "keys", "values"))
                queries, keys, values = (x.transpose(0, 1).contiguous() for x in parts)
                ubatch.attend(layer, queries, keys, values)

    cache.decode(Batch([0] * tokens), compute)
    mask = torch.zeros(layers, heads, tokens, dtype=torch.bool)
    for layer, own in enumerate(mask):
        own.scatter_(1, evictor.kept_positions(0, layer).expand(heads, -1), True)
    return mask


def compare(noted: dict[str, torch.Tensor]) -> bool:
    rows = [["Preset", "Ratio", "Kept, in all layers and KV heads", "Not kvpress's", "Untied"]]
    agree = True
    for name, ratio in itertools.product(PRESSES, RATIOS):
        kept, theirs, scores = ours(noted, name, ratio), noted[f"{name} {ratio}"], noted[name]
        cut = scores.where(theirs, torch.inf).amin(2, keepdim=True)
        untied = int(((kept != theirs) & ((scores - cut).abs() > TIE * cut.abs())).sum())
        other = (kept & ~theirs).sum()
        agree &= not untied and torch.equal(kept.sum(2), theirs.sum(2))
        rows.append([name, f"{ratio}", *(f"{x:,}" for x in (kept.sum(), other, untied))])
    print(text.markdown_table(rows))
    return agree


def main() -> None:
    parser = scripts.parser(__doc__)
    parser.add_argument("--kvpress", required=True, metavar="PYTHON", help="one that has kvpress")
    parser.add_argument("--model", default=scripts.SMALL, help="a Llama")
    parser.add_argument("--tokens", type=int, default=2000, help="of the prompt")
    parser.add_argument("--record", metavar="FILE", help="write the fixture, and compare nothing")
    options = parser.parse_args()
    file = Path(__file__).with_name("kvpress_worker.py")
    with child.temporary_log() as log, child.started("kvpress", file, log, options.kvpress) as ask:
        noted = ask("presses", options, PRESSES, RATIOS)
    if options.record:
        save_file(noted, options.record)
    elif not compare(noted):
        sys.exit("some presets keep other tokens than kvpress")


if __name__ == "__main__":
    main()
