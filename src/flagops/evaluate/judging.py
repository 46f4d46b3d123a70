"""When a reply is right: where it holds an answer, and cuts no word or number to do so.

Both are read as rows of units, whatever their letter case and spacing. A unit is a number with its
sign, a word, a sign of punctuation, or one letter with its marks in a script that has no spaces.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

Span = tuple[int, int]

# Korean and Tibetan do mark off words or syllables, but join their particles to them.
_UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Bopomofo}\p{Yi}\p{Hangul}\p{Tibetan}"
    r"\p{Javanese}\p{Balinese}\p{Line_Break=Complex_Context}]"
)
_WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
_GROUPED = (  # of thousands: 1,000 and 1,00,000 and 1 000 and 1'000 and 1.000.000
    r"[1-9]\d{0,2}(?:(?:,\d\d){0,8}(?:,\d{3})+|(?:[ ']\d{3})+|(?:\.\d{3}){2,})(?!\d)"
)
_UNIT = regex.compile(
    rf"""
    \d+(?=/\d+/\d) | (?<=\d/)\d+                # of a date, and no fraction
    | (?:
        (?: (?<![{_WORD})\]%°-]) (?P<minus>-) | (?<!\d\s)(?P<minus>minus|negative)\s )
        (?P<currency>\p{{Sc}})?
      )?
      (?: (?P<grouped>{_GROUPED}) | (?P<whole>\d+) | (?<![{_WORD}.)\]])(?=\.\d) )
      (?P<rest> (?:[.,:/]\d+|[e^][-+]?\d+)* (?:[ ]\d\d?/\d\d?(?![/\d]))? {_WORD}* )
    | (?P<percent>per[ ]?cent)(?!{_WORD})
    | (?:{_WORD}|(?<=\d)[.,](?=\d))+
    | [\p{{Katakana}}\u30fc]+
    | [\u0e40-\u0e44\u0ec0-\u0ec4]? \p{{L}}     # Thai and Lao write these vowels first,
      (?: [\u0e30\u0e32\u0eb0\u0eb2]            # and these last
        | [\u17d2\u1039]\p{{L}}                 # a Khmer or Burmese letter below
        | \p{{L}}\u1037?\u103a                  # a Burmese final consonant
        | \p{{M}} )*
    | [^\s\u0f0b]                               # Tibetan's dot between syllables is a space
    """,
    regex.VERBOSE | regex.VERSION1,
)
_LETTERS = regex.compile(r"(?P<power>(?<=\d)[⁰¹²³⁴-⁹⁻]+)|\X")
# Soft hyphens and the like, and the vowels that Arabic and Hebrew may leave out.
_OPTIONAL = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640\u064b-\u0652\u05b0-\u05bc]")
_SPELLINGS = str.maketrans(
    "\u2010\u2012\u2013\u2212\u2019\u2044\u2215\u066a\u066b\u066c\u200b", "----'//%., "
)
# Pairs of letters that an answer may not come between, at its start and at its end.
_NUMERAL = "[〇零一二两兩三四五六七八九十百千万萬亿億]"
_CUT_AT_START = regex.compile(
    r"(?<=\p{Hangul})\p{Hangul}|(?<=[\u0f40-\u0fbc])[\u0f40-\u0fbc]"
    rf"|(?<={_NUMERAL}){_NUMERAL}"
)
_CUT_AT_END = regex.compile(
    r"(?<=[\u0f40-\u0fbc])(?!(?:འ[\u0f72\u0f7cམང]|[རས])(?![\u0f40-\u0fbc]))[\u0f40-\u0fbc]"
    rf"|(?<={_NUMERAL}){_NUMERAL}"
)


@functools.lru_cache(4096)
def _spelling(letter: str) -> str:
    plain = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", letter).casefold())
    plain = _OPTIONAL.sub("", plain.translate(_SPELLINGS)).replace("i\u0307", "i")
    plain = "".join(str(unicodedata.decimal(x, x)) for x in plain)
    return f" {plain}" if unicodedata.decomposition(letter[0]).startswith("<fraction>") else plain


def _plain(text: str) -> tuple[str, list[Span]]:
    """In one spelling, with the place in `text` of each character."""
    parts, places = [], []
    for found in _LETTERS.finditer(text):
        plain = ("^" if found["power"] else "") + _spelling(found[0])
        if found[0] == "\uff0c" and not "\uff10" <= text[found.end() : found.end() + 1] <= "\uff19":
            plain += " "  # a Chinese comma parts two numbers
        parts.append(plain)
        places += [found.span()] * len(plain)
    return "".join(parts), places


def _unit(found: regex.Match) -> str:
    if found["rest"] is None:
        return "%" if found["percent"] else found[0]
    whole = re.sub(r"\D", "", found["grouped"] or found["whole"] or "0")
    rest = "" if found["rest"] in (".0", ".00", ":00") else found["rest"]
    currency = f"{found['currency']}\n" if found["currency"] else ""
    return currency + ("-" if found["minus"] else "") + whole + rest


class _Read(NamedTuple):
    plain: str
    places: list[Span]
    spans: list[Span]  # of each unit, in `plain`
    units: str  # each between two line ends
    starts: list[int]  # of each unit, in `units`


def _read(text: str) -> _Read:
    plain, places = _plain(text)
    found = list(_UNIT.finditer(plain))
    units = [f"\n{_unit(x)}" for x in found]
    starts = list(itertools.accumulate(map(len, units), initial=0))
    return _Read(plain, places, [x.span() for x in found], "".join(units) + "\n", starts)


_read_last = functools.lru_cache(1)(_read)  # a context is searched once for each of its questions


def mentions(text: str, answers: Sequence[str]) -> list[Span]:
    """The stretches of `text` that spell an answer."""
    read, spans = _read_last(text), []
    for answer in answers:
        wanted = _read(re.sub(r"(?<=.)[.。]$", "", answer.strip()))
        is_numeral = regex.fullmatch(f"{_NUMERAL}+", wanted.plain)
        at = read.units.find(wanted.units) if wanted.spans else -1
        while at >= 0:
            first = bisect.bisect_right(read.starts, at) - 1
            last = bisect.bisect_left(read.starts, at + len(wanted.units) - 1) - 1
            start, end = read.spans[first][0], read.spans[last][1]
            cuts = (_CUT_AT_START.match(read.plain, start), _CUT_AT_END.match(read.plain, end))
            # A name may begin or end with a numeral, and stand beside another.
            if not any(x and (is_numeral or x[0] not in _NUMERAL) for x in cuts):
                spans.append((read.places[start][0], read.places[end - 1][1]))
            at = read.units.find(wanted.units, at + 1)
    return spans


def first_mentions(text: str, answers: Sequence[str]) -> list[Span]:
    """As release 0.1.0 found them. The digests in its results depend on that."""

    def joins(character: str) -> bool:
        return character.isalnum() and unicodedata.east_asian_width(character) not in "WF"

    spans = []
    for answer in answers:
        words = (answer.strip().removesuffix(".") or answer).split()
        before = r"(?<!\d[.,])" if words[0][0].isdigit() else ""
        after = r"(?![.,]\d)" if words[-1][-1].isdigit() else ""
        pattern = before + r"\s+".join(map(re.escape, words)) + after
        for match in re.finditer(f"(?=({pattern}))", text, re.IGNORECASE):
            edges = (text[max(edge - 1, 0) : edge + 1] for edge in match.span(1))
            if not any(len(pair) == 2 and all(map(joins, pair)) for pair in edges):
                spans.append(match.span(1))
    return spans
