"""The report's quality figures, measured by `flagops evaluate`'s code and filed by depth."""

from dataclasses import replace

import inputs
from settings import (
    BUDGETS,
    DEPTHS,
    FULL,
    HAYSTACKS,
    LATE_BUDGETS,
    LATE_POLICIES,
    PICTURED_BUDGET,
    PICTURED_DEPTH,
    POLICIES,
    PROMPT_ONLY,
    TARGET_BUDGET,
    TARGET_PASSKEY_TOKENS,
    TARGET_POLICY,
)

from flagops.evaluate.measure import outcomes


def _missing(store, measure, task, sample, policies, budgets, **fields):
    """Measures the rows that the results file lacks. Gives the start of each, and its outcome."""
    cases = [(FULL, None), *((policy, budget) for budget in budgets for policy in policies)]
    rows = [{"policy": policy, "budget": budget, **fields} for policy, budget in cases]
    if rows := [row for row in rows if not store.rows(measure, **row)]:
        contenders = [inputs.contender(row["policy"], row["budget"]) for row in rows]
        measured = outcomes(inputs.model(), inputs.tokenizer(), task, sample, contenders)
        yield from zip(rows, measured, strict=True)


def _judged(sample, outcome):
    (reply,), (question,) = outcome.figures["replies"], sample.questions
    tokens = len(sample.prompt) + len(question.ids)
    return {"tokens": tokens, "answer": reply["text"], "found": reply["right"]}


def _runs(positions):
    """[start, end) of each stretch of consecutive positions."""
    runs = []
    for position in positions.tolist():
        if runs and runs[-1][1] == position:
            runs[-1][1] += 1
        else:
            runs.append([position, position + 1])
    return runs


def passkey(store):
    task = inputs.passkeys()
    for depth, sample in zip(DEPTHS, task.samples, strict=True):
        sample, evidence = replace(sample, seed=0), sample.questions[0].evidence
        for row, outcome in _missing(
            store, "passkey", task, sample, POLICIES, BUDGETS, depth=depth
        ):
            pictured = (row["budget"], depth) == (PICTURED_BUDGET, PICTURED_DEPTH)
            if pictured and not store.rows("kept", **row):
                drawn = {"tokens": len(sample.prompt), "key_span": [evidence[0], evidence[-1] + 1]}
                store.add("kept", row | drawn | {"runs": [_runs(x[0]) for x in outcome.kept]})
            store.add("passkey", row | _judged(sample, outcome))


def late_question(store):
    """Each of the ten prompts has its own seed."""
    for index, (haystack, name) in enumerate(HAYSTACKS.items()):
        task = inputs.passkeys(name)
        for depth, sample in zip(DEPTHS, task.samples, strict=True):
            sample = replace(sample, seed=index * len(DEPTHS) + sample.seed)
            cases = task, sample, LATE_POLICIES, LATE_BUDGETS
            fields = {"haystack": haystack, "depth": depth}
            for row, outcome in _missing(store, "late-question", *cases, **fields):
                store.add("late-question", row | _judged(sample, outcome))


def long_passkey(store):
    task = inputs.passkeys(tokens=TARGET_PASSKEY_TOKENS)
    for depth, sample in zip(DEPTHS, task.samples, strict=True):
        cases = task, sample, [TARGET_POLICY, "recent"], [TARGET_BUDGET]
        for row, outcome in _missing(store, "long-passkey", *cases, depth=depth):
            store.add("long-passkey", row | _judged(sample, outcome))


def perplexity(store):
    task = inputs.passage()
    cases = task, task.samples[0], [*POLICIES, PROMPT_ONLY], BUDGETS
    for row, outcome in _missing(store, "perplexity", *cases):
        names = (x for x in ("loss", "prompt_bytes", "most_bytes") if x in outcome.figures)
        store.add("perplexity", row | {name: outcome.figures[name] for name in names})
