"""The KL of our four bits, over that of rounding each weight to its nearest code."""

from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flagops import hf, weights
from flagops.bench import models, scripts
from flagops.bench.reports import text
from flagops.evaluate import built_in
from flagops.evaluate.contenders import Contender
from flagops.evaluate.quantising import Comparison

MOST_KL, MOST_BYTES = 0.55, 1.1
OURS, NEAREST = Contender("int4"), Contender("int4", 1)


def main() -> None:
    parser = scripts.parser(__doc__, scripts.MEDIUM)
    parser.add_argument("--samples", type=int, default=4, help="passages of prose, and of code")
    parser.add_argument("--tokens", type=int, default=256, help="in each")
    options = parser.parse_args()
    source = models.located(options.model)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    hf.enable(model, fused=False)
    compare, tokenizer = Comparison(model), AutoTokenizer.from_pretrained(source)
    nearest = lambda weight, bits, _: (weights.quantise(weight, bits), None)  # noqa: E731
    with mock.patch("flagops.hf.fused.products.for_serving", nearest):
        compare.model(NEAREST)
    rows, figures = [["Text", "Nearest", "Ours", "KL over it", "Bytes over it", "Target"]], {}
    for task in built_in.texts(tokenizer, None, options.samples, options.tokens):
        found = [dict(compare(task, sample, [NEAREST, OURS])) for sample in task.samples]
        theirs, ours = (sum(x[way]["kl"] for x in found) / len(found) for way in (NEAREST, OURS))
        size = found[0][OURS]["weight_bytes"] / found[0][NEAREST]["weight_bytes"]
        outcome = "met" if ours <= MOST_KL * theirs and size <= MOST_BYTES else "MISSED"
        figures[task.name] = {"nearest": theirs, "ours": ours, "bytes": size}
        cells = (f"{x:.3f}" for x in (theirs, ours, ours / theirs, size))
        rows.append([task.name, *cells, f"{MOST_KL} and {MOST_BYTES}, {outcome}"])
    print(text.markdown_table(rows))
    scripts.record(options, samples=options.samples, tokens=options.tokens, kl=figures)


if __name__ == "__main__":
    main()
