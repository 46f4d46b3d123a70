"""The perplexity of an eager vLLM engine on a CPU: stock bfloat16, and quantised at load."""

import math

import torch

import flagops
from flagops.bench import scripts
from flagops.bench.engine import process
from flagops.bench.engine.worker import Engine
from flagops.bench.reports import text

METHODS = ("", "flagops_int8", "flagops_int4")
WINDOW = 512


def losses(engine: Engine, windows: int, is_quantised: bool) -> list[float]:
    """Of each token but a window's first, given those before it in its window."""
    tokens = engine.vllm.get_tokenizer().encode(scripts.prose())[: windows * WINDOW]
    asked = [tokens[i : i + WINDOW] for i in range(0, len(tokens), WINDOW)]
    before = flagops.status()["weight_only_linear"].calls
    answers = engine.finished(asked, max_tokens=1, prompt_logprobs=0)
    op = flagops.status()["weight_only_linear"]
    assert (op.calls > before) == is_quantised and not op.fallbacks
    return [
        -given[token].logprob
        for ids, answer in zip(asked, answers, strict=True)
        for token, given in zip(ids[1:], answer.prompt_logprobs[1:], strict=True)
    ]


def main() -> None:
    parser = scripts.parser(__doc__, scripts.MEDIUM)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    options = parser.parse_args()
    shared = ["--dtype=bfloat16", "--max-num-seqs=1"]
    shared += [f"--max-model-len={WINDOW + 1}", f"--max-num-batched-tokens={WINDOW + 1}"]
    rows, stock = [("Weights", "Perplexity", "Change", "Its standard error")], None
    for method in METHODS:
        arguments = [f"--quantization={method}"] if method else []
        with process.eager(options.model, *arguments, *shared) as inside:
            each = torch.tensor(inside(losses, options.windows, bool(method))).double()
        stock = each if stock is None else stock
        change = each - stock
        error = change.std() / math.sqrt(len(change))  # as if tokens were independent
        figures = f"{each.mean().exp():.3f}", f"{change.mean().expm1():+.2%}", f"{error:.2%}"
        rows.append((method or "bfloat16", *figures))
    print(text.aligned(rows))
    scripts.record(options, tokens=len(each), table=rows)


if __name__ == "__main__":
    main()
