"""The `doctor` command."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from flagops import doctor
from flagops.cli import options as shared
from flagops.doctor import machine, warm
from flagops.doctor.findings import Finding, isolated
from flagops.doctor.model import Model
from flagops.errors import ArgumentError

_WIDTH, _MARGIN = 100, 18


def _show(start: str, text: str) -> None:
    indents: dict[str, Any] = {"initial_indent": start.ljust(_MARGIN)}
    indents |= {"subsequent_indent": " " * _MARGIN, "break_long_words": False}
    print(textwrap.fill(text, _WIDTH, break_on_hyphens=False, **indents), flush=True)


def _report(findings: Iterable[Finding]) -> int:
    """Returns how many things are broken."""
    broken = 0
    for level, subject, text, cure in findings:
        _show(f"{level:8}{subject}", text)
        if cure:
            _show("", f"Cure: {cure}")
        broken += level == "BROKEN"
    return broken


def run(options: argparse.Namespace) -> int:
    if options.dtype and not (options.warm or options.model):
        raise ArgumentError("doctor: --dtype: expected --warm too, got none")
    arguments = [*options.arguments, *options.passed_on]
    if arguments and not options.model:
        raise ArgumentError(f"doctor: expected --model with vLLM's {arguments[0]}, got none")
    if options.model and options.dtype:
        raise ArgumentError("doctor: --dtype: with --model, expected it after --, as vLLM's")
    # With --warm, the engine itself says whether it starts.
    asked = [] if options.warm or options.model is None else [Model(options.model, arguments)]
    broken = _report(doctor.examine(options.verbose, *asked))
    if options.warm and broken:
        _report([Finding("note", "warm", "not tried, since something is broken")])
    elif options.warm and options.model:
        broken = _report([warm.for_model(options.model, arguments)])
    elif options.warm:
        dtypes = options.dtype or (torch.bfloat16, torch.float32)
        broken = _report(isolated("warm", lambda: warm.common(dtypes), machine.compiler_cure()))
    print(f"Broken: {broken}." if broken else "Nothing is broken.")
    return int(broken > 0)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="one line for each patch target")
    parser.add_argument("--warm", action="store_true", help="build the common CPU kernels")
    shared.add_dtypes(parser)
    parser.add_argument("--model", help="say from its config how it runs; with --warm, start it")
    parser.add_argument("arguments", nargs="*", metavar="ARG", help="after --: vLLM's arguments")
