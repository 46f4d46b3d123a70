"""The tasks that need no file: passkeys, facts, and the perplexity of a text."""

from __future__ import annotations

import argparse
import inspect
import logging
import random
import re
import tarfile
from dataclasses import dataclass, field, replace
from typing import Any

from flagops.bench import lengths, scripts
from flagops.checks import expected
from flagops.evaluate.judging import mentions
from flagops.evaluate.tasks import Question, Sample, Task, encoded

_OPENING = "A pass key is hidden in the long text below. Find it and remember it.\n\n"
_FILLER = "The river is wide. The hills are green. The road goes on. Day follows night. "
_KEY = "The pass key is {key}. Remember it. {key} is the pass key. "
_QUESTION = "What is the pass key? The pass key is"
_ENDING = "\n\n" + _QUESTION
_FACTS = (
    *("code of the red locker", "number of the night train", "population of the old town"),
    *("password of the garden gate", "price of the grand piano", "postcode of the harbour office"),
)
REPLY_TOKENS = 8
_MARGIN = 1000  # tokens before the text is cut, so that the cut changes none that is used
# Chapters of Python's documentation, (c) Python Software Foundation, that do not overlap.
_TOPICS = (
    *("specialnames", "types", "compound", "string-methods", "formatstrings", "debugger"),
    *("typesseq", "typesmapping", "execmodel", "comparisons", "assignment", "calls", "strings"),
)
NAMES = ("passkey", "late-passkey", "prose-passkey", "late-prose-passkey", "facts", "perplexity")
TEXTS = ("prose", "code")  # on which quantised weights are compared
_CODE = (argparse.HelpFormatter, tarfile.TarFile, logging.Logger, argparse.ArgumentParser)


def default_text() -> str:
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in _TOPICS if name in topics)


def texts(tokenizer: Any, prose: str | None, samples: int, scored_tokens: int) -> list[Task]:
    """Passages with no prompt before them."""
    sources = scripts.prose() if prose is None else prose, "\n".join(map(inspect.getsource, _CODE))
    about = f"Passages of {scored_tokens:,} tokens."
    tasks = (BuiltIn(tokenizer, x, 0, samples, scored_tokens).task("perplexity") for x in sources)
    return [replace(task, name=name, about=about) for task, name in zip(tasks, TEXTS, strict=True)]


@dataclass
class BuiltIn:
    tokenizer: Any
    text: str  # for perplexity, and to hide a key in
    tokens: int  # in a prompt, about
    samples: int
    scored_tokens: int
    _read: tuple[list[int], list[str]] = field(default=([], []), init=False)  # of the text

    def task(self, name: str) -> Task:
        if name == "perplexity":
            about = (
                f"The perplexity of {self.scored_tokens:,} tokens of text, after the "
                f"{self.tokens:,} before them were compressed."
            )
            self._read_up_to(self.samples * (self.tokens + self.scored_tokens + 1))
            return Task(name, about, [self._passage(i) for i in range(self.samples)])
        if name == "facts":
            about = (
                f"{len(_FACTS)} facts, which nothing announces, lie in about {self.tokens:,} "
                "tokens of prose. Each is asked for after the compression."
            )
            self._read_up_to(self.samples * self.tokens)
            return Task(name, about, [self._facts(i) for i in range(self.samples)], REPLY_TOKENS)
        in_prose, late = "prose" in name, name.startswith("late")
        about = (
            f"A five-digit key is hidden in about {self.tokens:,} tokens of "
            f"{'prose' if in_prose else 'repeated filler'}. The question comes "
            f"{'after' if late else 'before'} the compression."
        )
        samples = [self._passkey(in_prose, late, i) for i in range(self.samples)]
        return Task(name, about, samples, REPLY_TOKENS, pictured=self.samples // 2)

    def _read_up_to(self, needed: int) -> None:
        """Tokenises little more of the text than is used."""
        if len(self._read[0]) >= needed:
            return
        end, _, most = lengths.counted(
            self.tokenizer, self.text, needed + _MARGIN, split_special_tokens=True
        )
        got = f"{most:,} or fewer"
        if most >= needed:
            ids, pieces, _ = encoded(self.tokenizer, self.text[:end], first=False)
            sure = len(ids) - (0 if end == len(self.text) else _MARGIN // 2)
            self._read = ids[:sure], pieces[:sure]
            got = f"{len(self._read[0]):,}"
        if len(self._read[0]) < needed:
            option = "--tokens" if self.tokens else "--scored-tokens"
            got += f"; lower {option} or --samples, or give a longer --text"
            raise expected("the text", f"at least {needed:,} tokens", got)

    def stretch(self, start: int, count: int) -> tuple[list[int], list[str]]:
        """Some tokens of the text, and their words."""
        self._read_up_to(start + count)
        ids, pieces = self._read
        return ids[start : start + count], pieces[start : start + count]

    def _passage(self, index: int) -> Sample:
        """The first token of the continuation is not scored: it is predicted before eviction."""
        length, name = self.tokens + self.scored_tokens + 1, f"passage {index + 1}"
        ids, pieces = self.stretch(index * length, length)
        opening = encoded(self.tokenizer, "").ids[:1]  # the model's start token, if it has one
        prompt, pieces = opening + ids[: self.tokens], [""] * len(opening) + pieces[: self.tokens]
        return Sample(name, name, prompt, pieces, continuation=ids[self.tokens :], seed=index)

    def _count(self, text: str) -> int:
        return len(encoded(self.tokenizer, text, first=False).ids)

    def _facts(self, index: int) -> Sample:
        """Each is a sentence among the others, in a stretch of its own."""
        draw, name = random.Random(index), f"text {index + 1}"
        subjects = draw.sample(_FACTS, len(_FACTS))
        numbers = dict(
            zip(subjects, map(str, draw.sample(range(10000, 100000), len(_FACTS))), strict=True)
        )
        sentences = [f" The {subject} is {number}." for subject, number in numbers.items()]
        if (room := self.tokens - self._count("".join(sentences))) < 0:
            raise expected("--tokens", f"at least {self.tokens - room} for facts", self.tokens)
        prose, text, done = "".join(self.stretch(index * self.tokens, room)[1]), "", 0
        for number, sentence in enumerate(sentences):
            start, end = (int(0.9 * len(prose) * (number + i) / len(sentences)) for i in (0, 1))
            ends = [start + found.end() for found in re.finditer(r"\.(?=\s)", prose[start:end])]
            text, done = text + prose[done : (cut := draw.choice(ends or [end]))] + sentence, cut
        whole, questions = encoded(self.tokenizer, text := text + prose[done:]), []
        for subject, answer in numbers.items():
            asking = f"What is the {subject}? The {subject} is"
            ids = encoded(self.tokenizer, f"\n\n{asking}", first=False).ids
            questions.append(
                Question(asking, ids, [answer], whole.covering(mentions(text, [answer])))
            )
        return Sample(name, name, whole.ids, whole.pieces, questions, seed=index)

    def _hidden(self, in_prose: bool, depth: float, key: str) -> str:
        needle = "\n\n" + _KEY.format(key=key).strip() if in_prose else _KEY.format(key=key)
        room = self.tokens - self._count(_OPENING + needle + _ENDING)
        if room < 0:
            raise expected("--tokens", f"at least {self.tokens - room} for a passkey", self.tokens)
        if in_prose:  # the key is a paragraph of its own, if one ends soon enough
            prose = "".join(self.stretch(0, room)[1])
            wanted = round(len(prose) * depth)
            places = (prose.find(mark, wanted, wanted + 2000) for mark in ("\n\n", ". ", " "))
            cut = next((place for place in places if place >= 0), wanted)
            return prose[:cut] + needle + prose[cut:]
        repeats = round(room / (self._count(2 * _FILLER) - self._count(_FILLER)))
        before = round(repeats * depth)
        return _FILLER * before + needle + _FILLER * (repeats - before)

    def _passkey(self, in_prose: bool, late: bool, index: int) -> Sample:
        depth = (2 * index + 1) / (2 * self.samples)
        key = str(random.Random(depth).randint(10000, 50000))
        name = f"depth {round(depth, len(str(self.samples)) + 1)}"
        text = _OPENING + self._hidden(in_prose, depth, key) + _ENDING
        whole = encoded(self.tokenizer, text)
        end = len(whole.ids)
        if late:
            end = whole.covering([(len(text) - len(_QUESTION), len(text))])[0]
        evidence = whole.covering(mentions(text, [key]))
        question = Question(_QUESTION, whole.ids[end:], [key], evidence)
        return Sample(name, name, whole.ids[:end], whole.pieces[:end], [question], seed=index)
