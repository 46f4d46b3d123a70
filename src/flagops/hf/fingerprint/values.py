"""Digests of tensors' bits, at the pace of memory and alike on every device.

torch's count of changes misses a fused optimiser, `.data` and numpy, so only the bits can tell.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

# Saved files hold digests, so these two must stay.
_PIECE_BYTES = 4 << 20  # a piece is read twice, the second time from the processor's cache
_WIDTH = 1021  # a prime, so that a matrix's rows and columns run askew to the table's
_SAMPLE = 64


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided


def stored(x: Tensor) -> list[Tensor]:
    """The tensors that hold a weight's bits. A quantising library keeps them inside its own."""
    if is_plain(x):
        return [x]
    if x.layout != torch.strided:
        return [x.detach().to_dense()]
    inner = [
        y for _, own in sorted(vars(x).items()) if isinstance(own, Tensor) for y in stored(own)
    ]
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return inner
    with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
        return [x.detach().as_subclass(Tensor), *inner]


def sample(x: Tensor) -> Tensor:
    """A view of a few elements, which shows a change to all."""
    row = torch.atleast_1d(x.detach())
    while row.ndim > 1:
        row = row[len(row) // 2]
    return row[:_SAMPLE]


def _table(piece: Tensor) -> tuple[Tensor, Tensor]:
    """Its 64-bit words in rows, and the bytes that are left over."""
    data = piece.contiguous().as_strided((piece.numel(),), (1,)).view(torch.uint8)
    whole = len(data) - len(data) % (8 * _WIDTH)
    words = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
    return (words.view(torch.int64) if whole else words).view(-1, _WIDTH), data[whole:]


class Piece:
    """Some rows of a tensor, as they are whenever it is asked."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self.nbytes = rows, rows.nbytes
        is_view = rows.is_contiguous() and not rows.storage_offset() * rows.itemsize % 8
        self._table = _table(rows) if is_view else None

    def sums(self) -> list[Tensor]:
        """As bytes. A change can cancel only in every row and every column that it touches."""
        table, rest = self._table or _table(self._rows)
        return [*(table.sum(axis).view(torch.uint8) for axis in (1, 0) if table.numel()), rest]


def pieces(x: Tensor) -> list[Piece]:
    rows = torch.atleast_1d(x.detach())
    return list(map(Piece, rows.split(max(_PIECE_BYTES * len(rows) // rows.nbytes, 1))))


def digests(parts: Sequence[Piece]) -> list[bytes]:
    """One for each. A GPU is waited for once."""
    if not (sums := [piece.sums() for piece in parts]):
        return []
    device = sums[0][0].device
    data = torch.cat([x.to(device) for own in sums for x in own]).cpu().numpy()
    ends = accumulate((sum(map(Tensor.numel, own)) for own in sums), initial=0)
    return [hashlib.sha256(data[start:end]).digest() for start, end in pairwise(ends)]
