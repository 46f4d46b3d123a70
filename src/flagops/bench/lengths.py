"""Counts a text's tokens in little memory. At once, a tokenizer takes over 100 bytes a letter."""

from __future__ import annotations

from typing import Any, NamedTuple

_PIECE = 1 << 15  # characters
_PER_CUT = 32  # more tokens than a cut in a word or in a run of spaces adds


class Counted(NamedTuple):
    characters: int  # that were read
    least: int  # of tokens in those


def counted(tokenizer: Any, text: str, enough: int) -> Counted:
    """Stops once there are over `enough` tokens. A short text's count is exact."""
    end = least = 0
    while end < len(text) and least <= enough:
        piece, end = text[end : end + _PIECE], min(end + _PIECE, len(text))
        least += len(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids)
        least -= _PER_CUT if end < len(text) else 0
    return Counted(end, max(least, 0))


def far_over(tokenizer: Any, text: str, most: int) -> int:
    """A number of tokens that a long text has at least, if that is over `most`. Otherwise 0."""
    least = counted(tokenizer, text, most).least if len(text) > _PIECE else 0
    return least if least > most else 0
