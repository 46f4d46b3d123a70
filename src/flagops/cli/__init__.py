"""The `flagops` command. Exit status: 0 fine, 1 a miss or regression, 2 bad input."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import flagops
from flagops._errors import UnsupportedError
from flagops.cli import generate, kernels


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flagops", description="Triton kernels for LLM serving.")
    parser.add_argument("--version", action="version", version=f"flagops {flagops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    kernels.add_commands(commands)
    generate.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError, ImportError, UnsupportedError) as error:
        print(f"flagops: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
