"""The report's tables. Each replaces what stands between its two marks in the page."""

import math
import re

from settings import BUDGETS, DEPTHS, FULL, HAYSTACKS, LABELS, LATE_BUDGETS, TARGET_POLICY

from flagops.bench.reports.text import duration, markdown_table
from flagops.errors import FileFormatError
from flagops.files import read_text, write_text

MIB = 2**20


def _by_budget(store, measure, cell):
    """`cell` describes the rows of one policy and budget. The full cache may have no budget."""
    table = [["Budget", *(f"{budget:,}" for budget in BUDGETS)]]
    for policy, label in LABELS.items():
        if rows := store.rows(measure, policy=policy):
            cells = ([row for row in rows if row["budget"] in (b, None)] for b in BUDGETS)
            table.append([label, *(cell(own) if own else "not run" for own in cells)])
    return table


def _found(rows):
    return f"{sum(row['found'] for row in rows)} of {len(rows)}"


def passkey(store):
    return _by_budget(store, "passkey", _found)


def late_question(store):
    columns = [(haystack, budget) for haystack in HAYSTACKS for budget in LATE_BUDGETS]
    table = [["Text, budget", *(f"{text.capitalize()}, {size:,}" for text, size in columns)]]
    for policy, label in LABELS.items():
        if rows := store.rows("late-question", policy=policy):
            cells = (
                [row for row in rows if row["haystack"] == text and row["budget"] in (size, None)]
                for text, size in columns
            )
            table.append([label, *map(_found, cells)])
    return table


def perplexity(store):
    return _by_budget(store, "perplexity", lambda rows: f"{math.exp(rows[0]['loss']):.2f}")


def memory(store):
    def cell(rows):
        sizes = (rows[0][name] for name in ("prompt_bytes", "most_bytes") if name in rows[0])
        return " to ".join(dict.fromkeys(f"{size / MIB:.1f}" for size in sizes))

    return _by_budget(store, "perplexity", cell)


def speed(store):
    return _by_budget(store, "speed", lambda rows: f"{rows[0]['tokens_per_second']:.1f}")


def long_passkey(store):
    table = [["Depth of the key", *map(str, DEPTHS)]]
    for policy in (TARGET_POLICY, "recent", FULL):
        rows = (store.rows("long-passkey", policy=policy, depth=depth)[0] for depth in DEPTHS)
        table.append([LABELS[policy], *("found" if row["found"] else "missed" for row in rows)])
    return table


def _ranged(spread, form, scale=1):
    median, low, high = (format(spread[name] * scale, form) for name in ("median", "min", "max"))
    return f"{median} ({low} to {high})"


def decode(store):
    (row,) = store.rows("decode")
    used = f"{row['most_bytes'] / MIB:.1f} MiB, {row['most_bytes'] / row['full_bytes']:.1%}"
    return [
        ["What", "Median (range)"],
        ["Tokens per second", _ranged(row["flagops"], ".1f")],
        ["Tokens per second of stock transformers", _ranged(row["stock"], ".1f")],
        ["Their ratio", _ranged(row["ratio"], ".2f")],
        ["Eviction's share of decode time", _ranged(row["share"], ".1%")],
        ["Extra time of a step that evicts, ms", _ranged(row["eviction_seconds"], ".1f", 1000)],
        ["Pages in use while decoding, at most", f"{used} of the full cache"],
        ["Pages in use at the end of the prefill", f"{row['prefill_bytes'] / MIB:.1f} MiB"],
    ]


def generation(store):
    table = [["Up to token", "Pages in use, per layer", "Pages in the pool", "Process, MiB"]]
    for row in store.rows("generation"):
        used = f"{row['least_pages']} to {row['most_pages']}"
        process = f"{row['process_bytes'] / MIB:,.0f}"
        table.append([f"{row['tokens']:,}", used, str(row["pool_pages"]), process])
    return table


def single(store):
    forms = {
        "flagops": "flagops",
        "full_matrices": "PyTorch, full matrices",
        "primary_columns": "PyTorch, needed columns only",
    }
    table = [["Tokens", "Form", "Time", "Over flagops", "Extra memory, MB"]]
    for row in store.rows("single"):
        for name, label in forms.items():
            if seconds := row["seconds"].get(name):
                ratio = f"{seconds / row['seconds']['flagops']:.1f}x"
                extra = f"{row['extra_bytes'][name] / 1e6:,.1f}"
                table.append([f"{row['tokens']:,}", label, duration(seconds), ratio, extra])
    return table


def write(store, path):
    page = read_text(path)
    sweeps = (passkey, late_question, perplexity, memory, speed)
    for table in (*sweeps, long_passkey, decode, generation, single):
        start, end = f"<!-- {table.__name__} -->", "<!-- end -->"
        if not (found := re.search(f"{start}.*?{end}", page, re.DOTALL)):
            raise FileFormatError(f"{path}: expected the marks {start} and {end}")
        measure = "perplexity" if table is memory else table.__name__.replace("_", "-")
        content = markdown_table(table(store)) if store.rows(measure) else "Not run."
        page = page.replace(found[0], f"{start}\n\n{content}\n\n{end}")
    write_text(path, page)
