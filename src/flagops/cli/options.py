"""Options that several commands share."""

from __future__ import annotations

import argparse
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from flagops import registry
from flagops.bench.ops import shapes
from flagops.errors import ArgumentError, UnsupportedError
from flagops.registry import Op
from flagops.registry.load import DTYPES
from flagops.runtime import runner

_Parser = Callable[[str], Any]
_DTYPE_NAMES = DTYPES | {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype(name: str) -> torch.dtype:
    if name.lower() not in _DTYPE_NAMES:
        raise argparse.ArgumentTypeError(f"expected {', '.join(DTYPES)}, got {name!r}")
    return _DTYPE_NAMES[name.lower()]


def device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(name)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {name!r}") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"torch sees {count} GPUs, so no {name}")
    return chosen


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=device, default="auto", help="cpu, cuda or cuda:N (default: a GPU if any)"
    )


def add_cache_dtype(parser: argparse.ArgumentParser) -> None:
    def cache_dtype(name: str) -> torch.dtype:
        if name.lower() not in (known := _DTYPE_NAMES | {"int8": torch.int8}):
            raise argparse.ArgumentTypeError(f"expected int8, {', '.join(DTYPES)}, got {name!r}")
        return known[name.lower()]

    about = "of keys and values; int8 takes half the memory of 16 bits (default: the model's)"
    parser.add_argument("--cache-dtype", type=cache_dtype, metavar="DTYPE", help=about)


def add_ops(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="ops or families (default: all)")
    add_device(parser)
    parser.add_argument(
        "--register", action="append", default=[], metavar="FILE", help="your own ops, as YAML"
    )


def add_shapes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="one shape per op, no Inductor")
    parser.add_argument("--shapes", type=Path, metavar="FILE", help="your own shapes, as YAML")


def add_dtypes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", type=dtype, action="append", help="may be repeated")


def chosen_ops(options: Namespace) -> list[Op]:
    for file in options.register:
        registry.register(file)
    if ops := registry.select(",".join(options.ops or registry.OPS)):
        return ops
    raise ArgumentError("expected the name of an op or family, got an empty one")


def require_device(options: Namespace) -> None:
    if reason := runner.unavailable(options.device):
        raise UnsupportedError(reason)


def chosen_shapes(options: Namespace) -> shapes.Shapes:
    ops = chosen_ops(options)
    if not options.shapes:
        return shapes.builtin(ops, options.quick)
    listed = shapes.load(options.shapes)
    if chosen := {op.name: listed[op.name] for op in ops if op.name in listed}:
        return chosen
    raise ArgumentError(f"{options.shapes}: shapes: has none for {', '.join(options.ops)}")


def number(kind: _Parser, wanted: str, accept: Callable[[Any], bool] = bool) -> _Parser:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if accept(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse
