"""The tables' arrays as tensors."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import torch

from flagops.kv.tables.view import HOLE


def upload(numbers: array[int], device: torch.device) -> torch.Tensor:
    """On a CPU the tensor shares the array's memory, so the array must be left alone."""
    dtype = torch.int32 if numbers.typecode == "i" else torch.int64
    tensor = torch.frombuffer(numbers, dtype=dtype) if numbers else torch.empty(0, dtype=dtype)
    return tensor if tensor.device == device else tensor.to(device)


def matrix(rows: Sequence[array[int]], width: int, device: torch.device) -> torch.Tensor:
    flat = array("i")
    for row in rows:
        flat += row
        flat += HOLE * (width - len(row))
    return upload(flat, device).view(len(rows), width)
