"""kvpress's SnapKV on the prompts and at the budgets of eviction_report.py.

It needs an older transformers, and so an environment with `pip install kvpress==0.5.5`.
"""

import math
import statistics
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from eviction_report import BUDGETS, GROUP, SAMPLES, SCORED_TOKENS, TOKENS
from generating import Figures
from transformers import AutoTokenizer

from flagops.bench import child, scripts, timing
from flagops.evaluate.built_in import BuiltIn, default_text
from flagops.evaluate.tasks import is_right

PRESSES = {"its defaults": {}, "our window": {"window_size": 8, "kernel_size": 7}}
CASES = {f"{name}, {size}": (size, PRESSES[name]) for name in PRESSES for size in BUDGETS}


def passkey(_: Namespace, tasks: BuiltIn, ask: child.Call) -> Figures:
    task, found = tasks.task("passkey"), dict[str, Any]()
    for sample in task.samples:
        for case, ids in ask("passkey", sample.prompt, CASES, task.reply_tokens).items():
            right = is_right(tasks.tokenizer.decode(ids), sample.questions[0].answers)
            found.setdefault(case, {})[sample.name] = right
    return found


def perplexity(_: Namespace, tasks: BuiltIn, ask: child.Call) -> Figures:
    samples = tasks.task("perplexity").samples
    rows = [ask("perplexity", x.prompt, CASES, x.continuation) for x in samples]
    losses = {case: statistics.fmean(row[case].pop("loss") for row in rows) for case in CASES}
    return {case: rows[0][case] | {"perplexity": math.exp(x)} for case, x in losses.items()}


def speed(_: Namespace, tasks: BuiltIn, ask: child.Call) -> Figures:
    """Tokens a second. The caches take turns step by step, and the first step is not counted."""
    ask("begin", tasks.stretch(0, TOKENS + GROUP + 1)[0], TOKENS, CASES)
    steps = {case: timing.eager(partial(ask, "step", case)) for case in CASES}
    return {case: GROUP / sum(x[1:]) for case, x in timing.in_turns(steps, GROUP + 1).items()}


def main() -> None:
    parser = scripts.parser(__doc__, scripts.SMALL, passkey, perplexity, speed)
    parser.add_argument("--kvpress", required=True, metavar="PYTHON", help="one that has kvpress")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tasks = BuiltIn(tokenizer, default_text(), TOKENS, SAMPLES, SCORED_TOKENS)
    file = Path(__file__).with_name("kvpress_worker.py")
    with child.temporary_log() as log, child.started("kvpress", file, log, options.kvpress) as ask:
        scripts.run(options, tasks, ask, peer=ask("load", options.model))


if __name__ == "__main__":
    main()
