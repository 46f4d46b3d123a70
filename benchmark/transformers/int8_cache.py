"""The KL of a model with an int8 cache from the same with a plain one, and that cache's size."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flagops import hf
from flagops.bench import scripts
from flagops.evaluate import built_in
from flagops.evaluate.prefill import extend


@torch.no_grad()
def main() -> None:
    parser = scripts.parser(__doc__, scripts.MEDIUM)
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    # In float32, so that the model's own rounding does not count.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    hf.enable(model)
    figures = {}
    for task in built_in.texts(
        AutoTokenizer.from_pretrained(options.model), None, 1, options.tokens
    ):
        ids = (task.samples[0].prompt + task.samples[0].continuation)[: options.tokens]
        plain, narrow = (hf.PagedCache(model, dtype=x) for x in (torch.float32, torch.int8))
        exact, found = (extend(model, x, ids, len(ids)).log_softmax(1) for x in (plain, narrow))
        figures[task.name] = {
            "kl (target 0.002)": float((exact.exp() * (exact - found)).sum(1).mean()),
            "share of 16 bits (target 0.56)": 2 * narrow.kv.bytes_in_use / plain.kv.bytes_in_use,
        }
        print(task.name, figures[task.name], flush=True)
    scripts.record(options, **figures)


if __name__ == "__main__":
    main()
