"""The `flagops` command. Exit status: 0 fine, 1 a miss or regression, 2 bad input."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import flagops
from flagops.checks import shortened
from flagops.cli import bench, check_ops, compare, doctor, evaluate, generate, listing, tune
from flagops.errors import FlagopsError
from flagops.runtime import hardware

# Each module has `add_options(parser)` and `run(options)`.
_COMMANDS = {
    "doctor": (doctor, "check this set-up, and fill the kernel cache"),
    "list": (listing, "show the ops, what they replace, and what runs on this device"),
    "check": (check_ops, "run each op against its reference on this device"),
    "bench": (bench, "time each op beside its peers, or a model in vLLM with and without flagops"),
    "compare": (compare, "flag regressions between two results of bench --json"),
    "tune": (tune, "write or update a config with the best tiles and the ops that win here"),
    "generate": (generate, "generate text with a transformers model on the paged cache"),
    "evaluate": (evaluate, "measure what eviction or quantising costs a transformers model"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flagops", description="Triton kernels for LLM serving.")
    parser.add_argument("--version", action="version", version=f"flagops {flagops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, purpose) in _COMMANDS.items():
        module.add_options(command := commands.add_parser(name, help=purpose, description=purpose))
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # With a model, what follows `--` is for vLLM.
    own = words[: words.index("--")] if "--" in words else words
    has_model = own[:1] in (["bench"], ["doctor"]) and any(x.startswith("--model") for x in own)
    end = len(own if has_model else words)
    options = parser.parse_args(words[:end], argparse.Namespace(passed_on=words[end + 1 :]))
    hardware.fit_threads()
    try:
        return options.run(options)
    except (FlagopsError, OSError) as error:
        print(f"flagops: {shortened(str(error), 1900)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
