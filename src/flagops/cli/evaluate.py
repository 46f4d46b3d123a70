"""The `evaluate` command. transformers is optional, so it is imported only when this runs."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from flagops.bench import outputs
from flagops.checks import expected, printable, quoted, suggestion
from flagops.cli import options as shared
from flagops.cli.checkpoint import Checkpoint
from flagops.errors import ArgumentError, UnsupportedError
from flagops.evaluate import built_in, contenders, judging, report, task_file
from flagops.evaluate.costs import Costs
from flagops.evaluate.findings import Findings
from flagops.evaluate.results import MOST_REPLIES, Results
from flagops.evaluate.tasks import Task
from flagops.eviction.policies.base import PRESETS
from flagops.files import expanded, read_text, writable, write_text

_TASKS = ("passkey", "late-passkey", "perplexity")
_POLICIES = ("adaptive-rkv", "snapkv")
_BUDGETS = ("25%", "50%")
# Options that only one kind of task reads, and their defaults.
_BUILT_IN = {"tokens": 2048, "samples": 10, "scored_tokens": 256, "text": None}
_OF_FILES = {"question": "after", "chat": False, "max_new_tokens": 32}
_OF_EVICTION = (
    "policy",
    "budget",
    "task",
    "evict_prompt_only",
    "cache_dtype",
    "tokens",
    *_OF_FILES,
)
_ABOUT = 100  # tokens by which a passkey's prompt may fall short of --tokens
_Files = dict[str, task_file.Contexts]


def _task_files(options: argparse.Namespace) -> _Files:
    """Also fills in the defaults of the tasks' options."""
    files = {}
    if options.weights:
        for name in (name for name in _OF_EVICTION if getattr(options, name)):
            raise ArgumentError(f"--{name.replace('_', '-')} applies to eviction, not to --weights")
    options.task = built_in.TEXTS if options.weights else [*dict.fromkeys(options.task or _TASKS)]
    for name in () if options.weights else (x for x in options.task if x not in built_in.NAMES):
        if not Path(name).suffix and not expanded(name).exists():
            hint = suggestion(name, built_in.NAMES)
            raise expected("--task", "a built-in task or a file", f"{quoted(name)}; {hint}")
        files[name] = task_file.read(Path(name))
    kinds: list[tuple[dict[str, Any], bool, str]] = [
        (_BUILT_IN, len(files) < len(options.task), "the built-in tasks"),
        (_OF_FILES, bool(files), "task files"),
    ]
    for defaults, is_used, kind in kinds:
        for name, default in defaults.items():
            if getattr(options, name) is None:
                setattr(options, name, default)
            elif not is_used:
                raise ArgumentError(f"--{name.replace('_', '-')} applies only to {kind}")
    return files


def _page_path(options: argparse.Namespace, inputs: list[Any]) -> Path:
    page, results = options.html or options.json.with_suffix(".html"), writable(options.json)
    outputs.check([options.json], inputs, options.model)
    try:
        outputs.check([page], [*inputs, results], options.model)
    except ArgumentError:
        got = f"{page}, which this command also uses"
        raise expected("--html", "a file of its own", got) from None
    if not options.html and writable(page).exists():
        if not report.is_page_of(writable(page), expanded(options.json)):
            raise ArgumentError(
                f"{page} exists, and is not the report of {options.json}; name one with --html"
            )
    return page


def _tasks(
    options: argparse.Namespace,
    files: _Files,
    text: str | None,
    checkpoint: Checkpoint,
    release: str,
) -> list[Task]:
    """Refuses those that the model's positions cannot hold; if it can, before tokenising them."""
    tokenizer, most = checkpoint.tokenizer, checkpoint.config.max_position_embeddings
    if options.weights:
        if options.scored_tokens >= most:
            raise expected(
                "--scored-tokens", f"fewer than the model's {most:,}", options.scored_tokens
            )
        return built_in.texts(tokenizer, text, options.samples, options.scored_tokens)
    text = built_in.default_text() if text is None else text
    for name in (name for name in options.task if name not in files):
        needed = options.tokens + (options.scored_tokens if name == "perplexity" else 0)
        if needed > most + _ABOUT:
            raise task_file.too_long(name, most, f"about {needed:,}; lower --tokens")
    for name, contexts in files.items():
        task_file.check_lengths(name, contexts, tokenizer, most, options.max_new_tokens)
    ours = built_in.BuiltIn(tokenizer, text, options.tokens, options.samples, options.scored_tokens)
    find = judging.first_mentions if release == "0.1.0" else judging.mentions
    asking = options.max_new_tokens, options.chat, options.question == "after", find
    tasks = [
        task_file.task(name, files[name], tokenizer, *asking) if name in files else ours.task(name)
        for name in options.task
    ]
    for task in tasks:
        for sample in task.samples:
            if (needed := task.positions(sample)) > most:
                raise task_file.too_long(f"{task.name}: {sample.name}", most, f"{needed:,}")
    return tasks


def _closed(results: Results, found: Findings | Costs, changed: int) -> None:
    """Says that another release measured what is reported. The file stays as it is."""
    if not found.done:
        results.refuse_to_add("none of them is what this command asks for")
    note = f"{results.name} is from flagops {results.release}, so nothing is measured or added"
    if changed:
        note += f"; today's rules judge {changed:,} of its replies otherwise"
    print(printable(note), file=sys.stderr)


def run(options: argparse.Namespace) -> int:
    files = _task_files(options)
    text = read_text(options.text) if options.text else None
    if options.weights:
        chosen = [contenders.PLAIN, *map(contenders.Contender, dict.fromkeys(options.weights))]
    else:
        policies, budgets = options.policy or _POLICIES, options.budget or _BUDGETS
        chosen = contenders.chosen(policies, budgets, options.evict_prompt_only)
    results = Results(options.json)
    page = _page_path(options, [*files, options.text, *(path for x in chosen for path in x.files)])
    if options.again is not None:
        names = [*options.task, *dict.fromkeys(x.policy for x in chosen)]
        for name in set(options.again).difference(names):
            raise expected("--again", "a task or a policy", f"{name}; {suggestion(name, names)}")
        results.discard(options.again)
        if results.is_closed:
            results.refuse_to_add("not measured again in part")
    shared.require_device(options)
    checkpoint = Checkpoint(options.model)
    from flagops import hf
    from flagops.evaluate import quantising, suite
    from flagops.hf.fused.weights import obstacle

    if options.weights and (what := obstacle(checkpoint.config)):
        raise UnsupportedError(f"--weights cannot serve {what}")
    if not checkpoint.tokenizer.is_fast:
        raise UnsupportedError(f"{options.model}: its tokenizer cannot say where a token stands")
    questions = sum(len(asked) for contexts in files.values() for asked in contexts.values())
    replies = len(chosen) * (questions + (len(options.task) - len(files)) * options.samples)
    if replies > MOST_REPLIES:
        wanted = f"at most {MOST_REPLIES:,}"
        raise expected("questions x policies x budgets", wanted, f"{replies:,}")
    tasks = _tasks(options, files, text, checkpoint, results.release)
    results.expect(tasks, chosen)
    model = checkpoint.model(options.dtype, options.device)
    hf.enable(model, fused=False, dtype=options.cache_dtype)
    for contender in chosen:  # which refuses now what the model cannot support
        hf.PagedCache(model, eviction=contender.eviction)
    results.expect_setup(suite.setup(options.model, model, options.cache_dtype))

    kind = Costs if options.weights else Findings
    evicting = partial(suite.evicting, model, checkpoint.tokenizer)

    def write_page(found: Findings | Costs) -> None:
        write_text(page, report.page(found, options.json.name).encode(errors="replace").decode())

    if results.is_closed:
        changed = results.judge_again(tasks, chosen)
        _closed(results, found := kind(tasks, chosen, results), changed)
        write_page(found)
        print(f"{report.terminal(found)}\n\nWrote {page}")
        if found.done < found.planned:
            results.refuse_to_add("not completed")
        return 0
    status = 0
    try:
        suite.run(
            quantising.Comparison(model) if options.weights else evicting, tasks, chosen, results
        )
    except KeyboardInterrupt:
        status = 130
    finally:  # a user's policy may raise anything
        found = kind(tasks, chosen, results)
        results.save(found.summary())
        write_page(found)
    print(f"{report.terminal(found)}\n\nWrote {options.json} and {page}")
    return status


def add_options(parser: argparse.ArgumentParser) -> None:
    def up_to(most: int) -> Any:
        return shared.number(int, f"a whole number from 1 to {most:,}", lambda n: 1 <= n <= most)

    def several(flag: str, metavar: str, about: str, default: tuple[str, ...]) -> None:
        about = f"{about} (default: {' '.join(default)})".replace("%", "%%")
        parser.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=about)

    add = parser.add_argument
    add("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    own = "your own as MODULE:NAME or FILE.py:NAME; full, recent and random always run"
    several("--policy", "NAME", f"{', '.join(PRESETS)}, or {own}", _POLICIES)
    several("--budget", "N", "tokens to keep, or a share of the prompt", _BUDGETS)
    several("--task", "NAME", f"{', '.join(built_in.NAMES)}, or a JSON-lines file", _TASKS)
    add("--evict-prompt-only", action="store_true", help="let the cache grow during a reply")
    about = "measure quantised weights on prose and code, in place of eviction"
    add("--weights", nargs="+", action="extend", choices=contenders.WEIGHTS, help=about)
    add("--dtype", type=shared.dtype, help="(default: float32 on a CPU, else the model's own)")
    shared.add_cache_dtype(parser)
    shared.add_device(parser)
    about = "the results; a run goes on from those that it holds (default: %(default)s)"
    add("--json", type=Path, default="evaluation.json", metavar="FILE", help=about)
    add("--html", type=Path, metavar="FILE", help="the report (default: beside the results)")
    about = "first discard the results of these policies and tasks, or all results"
    add("--again", nargs="*", metavar="NAME", help=about)

    add = parser.add_argument_group("built-in tasks").add_argument
    add("--tokens", type=up_to(2**20), metavar="N", help="in a prompt (default: 2048)")
    add("--samples", type=up_to(1000), metavar="N", help="prompts in a task (default: 10)")
    add("--scored-tokens", type=up_to(2**13), metavar="N", help="for perplexity (default: 256)")
    add("--text", type=Path, metavar="FILE", help="the prose (default: Python's documentation)")

    add = parser.add_argument_group("task files").add_argument
    add("--question", choices=("before", "after"), help="the compression (default: after)")
    add("--chat", action="store_true", default=None, help="use the model's chat template")
    add("--max-new-tokens", type=up_to(2**15), metavar="N", help="in a reply (default: 32)")
