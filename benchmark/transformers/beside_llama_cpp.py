"""A fused model's generate() beside llama.cpp, on the same weights and threads, in turns.

benchmark/llama_cpp_worker.py says how to build llama.cpp.
"""

import math
import statistics
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from generating import Figures, compared, generate, load

import flagops.hf
from flagops.bench import child, models, scripts, timing
from flagops.eviction import Eviction

KINDS = {"BF16": None, "Q8_0": "int8", "Q4_0": "int4"}
PROMPT, LONG, BUDGET, STEPS = 512, 4000, 672, 33
PAUSE = 0.05  # seconds
Rates = tuple[float, float]  # tokens a second, of the prompt and of decoding


def ours(model: Any, prompt: list[int], cache: Any = None, count: int = STEPS) -> Rates:
    """The prompt grows by the reply."""
    tokens, marks = generate(model, prompt, cache, count)
    rates = len(prompt) / marks[0], (count - 1) / (marks[-1] - marks[0])
    prompt += tokens
    return rates


def theirs(ask: child.Call, kind: str, flash: bool, prompt: list[int], cached: int = 0) -> Rates:
    reading = timing.eager(partial(ask, "generate", kind, flash, prompt[cached:], cached, 1))()
    decoding = timing.eager(partial(ask, "generate", kind, flash, None, len(prompt), STEPS - 1))()
    return len(prompt) / reading, (STEPS - 1) / decoding


def race(sides: dict[Any, Callable[[], Rates]], rounds: int) -> Callable[[str, int], Figures]:
    """Gives a side's figures in a phase, against the faster of llama.cpp's two attentions."""
    timing.in_turns(sides, 1)
    rates = timing.in_turns(sides, rounds, PAUSE)

    def figures(side: str, phase: int) -> Figures:
        own, *peers = ([x[phase] for x in rates[name]] for name in (side, True, False))
        return compared({"flagops": own, "llama_cpp": max(peers, key=statistics.median)})

    return figures


def short(options: Namespace, model: Any, text: list[int], ask: child.Call) -> Figures:
    found = {}
    for kind in options.kinds:
        flagops.hf.enable(model, fused=True, weights=KINDS[kind])
        sides: Any = {x: partial(theirs, ask, kind, x, text[:PROMPT]) for x in (True, False)}
        figures = race({"ours": lambda: ours(model, text[:PROMPT])} | sides, options.rounds)
        found[kind] = {"prompt": figures("ours", 0), "decoding": figures("ours", 1)}
    return found


def long(options: Namespace, model: Any, text: list[int], ask: child.Call) -> Figures:
    """Each side reads the prompt once. Eviction goes on, so that its cost is in the time."""
    flagops.hf.enable(model, fused=True)
    sides, prompt = dict[Any, Callable[[], Rates]](), text[:LONG]
    for flash in (True, False):
        ask("generate", "BF16", flash, prompt, 0, 1)
        sides[flash] = partial(theirs, ask, "BF16", flash, prompt, LONG - 1)
    evicting = flagops.hf.PagedCache(model, eviction=Eviction.preset("adaptive-rkv", BUDGET))
    whole = flagops.hf.PagedCache(model)

    def from_the_prompt() -> Rates:
        whole.crop(min(LONG - 1 - whole.get_seq_length(), 0))
        return ours(model, prompt[:], whole)

    sides |= {"whole": from_the_prompt, "budget": partial(ours, model, prompt[:], evicting, 129)}
    figures, name = race(sides, options.rounds), f"BF16, decoding at {LONG}"
    return {name: figures("whole", 1), f"{name}, budget {BUDGET}": figures("budget", 1)}


def perplexity(options: Namespace, model: Any, text: list[int], ask: child.Call) -> Figures:
    found, windows = {}, torch.tensor(text[: 8 * PROMPT]).view(8, 1, PROMPT)
    for kind in options.kinds:
        flagops.hf.enable(model, fused=True, weights=KINDS[kind])
        own = math.exp(statistics.mean(model(x, labels=x).loss.item() for x in windows))
        peer = math.exp(statistics.mean(ask("loss", kind, x[0].tolist()) for x in windows))
        figures = {"flagops": own, "llama_cpp": peer, "ratio": own / peer}
        found[kind] = {name: round(x, 3) for name, x in figures.items()}
    return found


def main() -> None:
    parser = scripts.parser(__doc__, scripts.MEDIUM, short, long, perplexity)
    parser.add_argument("--peer", metavar="PYTHON", help="one with llama.cpp (default: this one)")
    parser.add_argument("--folder", type=Path, required=True, help="keeps the converted weights")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    worker = Path(__file__).parents[1] / "llama_cpp_worker.py"
    with child.temporary_log() as log, child.started("llama.cpp", worker, log, options.peer) as ask:
        kinds = list({"BF16", *options.kinds})
        ask("set_up", models.located(options.model), options.folder, torch.get_num_threads(), kinds)
        scripts.run(options, *load(options.model, torch.bfloat16), ask)


if __name__ == "__main__":
    main()
