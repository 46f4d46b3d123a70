"""What the scripts in a checkout's benchmark/ share: options, a text, and a file of results."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from flagops.bench import timing
from flagops.bench.results import describe_machine
from flagops.files import write_text

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


def parser(
    about: str | None, model: str = "", *parts: Callable[..., Any]
) -> argparse.ArgumentParser:
    """With a default model, it takes `--model` and `--json`; with parts, `--parts` for `run`."""
    made = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if model:
        made.add_argument("--model", default=model)
        made.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    if parts:
        named = {part.__name__: part for part in parts}
        made.add_argument("--parts", nargs="+", choices=named, default=named)
        made.set_defaults(functions=named)
    return made


def record(options: argparse.Namespace, **figures: Any) -> None:
    if options.json:
        machine = describe_machine(getattr(options, "device", timing.CPU))
        head = {"version": 1, "model": options.model, "machine": machine}
        write_text(options.json, json.dumps(head | figures, indent=1) + "\n")


def run(options: argparse.Namespace, *given: Any, **figures: Any) -> None:
    """Calls each chosen part with the options and `given`, and shows and records its figures."""
    for name in options.parts:
        figures[name] = options.functions[name](options, *given)
        print(name, json.dumps(figures[name], indent=1), flush=True)
        record(options, **figures)


def prose() -> str:
    """The paragraphs of Python's reference that are not code, tables or titles, each once."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    plain = (p for p in paragraphs if len(p) > 200 and not re.search(r"^[ +|*]", p, re.MULTILINE))
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in plain))
