"""Options that several commands share."""

from __future__ import annotations

import argparse

import torch

from flagops.registry.load import DTYPES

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
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(
            f"torch sees {torch.cuda.device_count()} GPUs, so no {name}"
        )
    return chosen


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=device, default="auto", help="cpu, cuda or cuda:N (default: a GPU if any)"
    )
