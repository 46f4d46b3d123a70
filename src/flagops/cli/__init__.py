"""The `flagops` command. Exit status: 0 fine, 1 a miss or regression, 2 bad input."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import flagops
from flagops.checks import shortened
from flagops.cli import bench, check_ops, compare, doctor, evaluate, generate, listing, tune
from flagops.errors import FlagopsError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flagops", description="Triton kernels for LLM serving.")
    parser.add_argument("--version", action="version", version=f"flagops {flagops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (doctor, listing, check_ops, bench, compare, tune, generate, evaluate):
        module.add_command(commands)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # With a model, what follows `--` is for vLLM.
    has_model = words[:1] in (["bench"], ["doctor"]) and any(x.startswith("--model") for x in words)
    end = words.index("--") if has_model and "--" in words else len(words)
    options = parser.parse_args(words[:end], argparse.Namespace(passed_on=words[end + 1 :]))
    try:
        return options.run(options)
    except (FlagopsError, OSError) as error:
        print(f"flagops: {shortened(str(error), 1900)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
