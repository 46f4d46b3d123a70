"""Refuses a run that the model's `most` positions, or the results file, cannot hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flagops.checks import expected
from flagops.evaluate import task_file
from flagops.evaluate.built_in import NAMES, BuiltIn
from flagops.evaluate.results import MOST_REPLIES
from flagops.evaluate.tasks import Task

_ABOUT = 100  # tokens by which a passkey's prompt may fall short of --tokens


def check_before_tokenising(
    names: Sequence[str],
    ours: BuiltIn,
    files: Mapping[str, task_file.Contexts],
    contenders: int,
    reply_tokens: int,
    most: int,
) -> None:
    built_in = [name for name in names if name in NAMES]
    questions = sum(len(asked) for contexts in files.values() for asked in contexts.values())
    if (replies := contenders * (questions + len(built_in) * ours.samples)) > MOST_REPLIES:
        raise expected(
            "questions x policies x budgets", f"at most {MOST_REPLIES:,}", f"{replies:,}"
        )
    for name in built_in:
        needed = ours.tokens + (ours.scored_tokens if name == "perplexity" else 0)
        if needed > most + _ABOUT:
            raise task_file.too_long(name, most, f"about {needed:,}; lower --tokens")
    for name, contexts in files.items():
        task_file.check_lengths(name, contexts, ours.tokenizer, most, reply_tokens)


def check_positions(tasks: Sequence[Task], most: int) -> None:
    for task in tasks:
        for sample in task.samples:
            if (needed := task.positions(sample)) > most:
                raise task_file.too_long(f"{task.name}: {sample.name}", most, f"{needed:,}")
