"""Counts a text's tokens in little memory. At once, a tokenizer takes over 100 bytes a letter."""

from __future__ import annotations

from typing import Any, NamedTuple

_PIECE = 1 << 15  # characters
_CUT_ADDS = 32  # more tokens than a cut in a word or in a run of spaces adds


class Counted(NamedTuple):
    characters: int  # that were read
    least: int  # of tokens in those
    most: int


def counted(tokenizer: Any, text: str, enough: int, **options: Any) -> Counted:
    """Stops once there are over `enough` tokens. A short text's count is exact."""
    end = tokens = cuts = 0
    while end < len(text) and tokens - cuts * _CUT_ADDS <= enough:
        piece, end = text[end : end + _PIECE], min(end + _PIECE, len(text))
        ids = tokenizer(piece, add_special_tokens=False, verbose=False, **options).input_ids
        tokens += len(ids)
        cuts += end < len(text)
    return Counted(end, max(tokens - cuts * _CUT_ADDS, 0), tokens + cuts)


def far_over(tokenizer: Any, text: str, most: int) -> int:
    """A number of tokens that a long text has at least, if that is over `most`. Otherwise 0."""
    least = counted(tokenizer, text, most).least if len(text) > _PIECE else 0
    return least if least > most else 0
