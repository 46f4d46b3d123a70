"""What a task is made of."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flagops.evaluate.judging import Span, mentions


class Question(NamedTuple):
    text: str
    ids: list[int]  # read after the compression; none if the question ends the prompt
    answers: list[str]  # any of them is right
    evidence: list[int]  # the prompt's tokens that spell an answer


@dataclass(frozen=True)
class Sample:
    """A prompt that is compressed, and then either questions or more text to predict."""

    name: str
    context: str  # samples of one context are not independent, so they count as one
    prompt: list[int]
    pieces: list[str]  # the text of each token of the prompt
    questions: list[Question] = field(default_factory=list)
    continuation: list[int] = field(default_factory=list)
    seed: int = 0  # of the policy `random`


@dataclass(frozen=True)
class Task:
    name: str
    about: str
    samples: list[Sample]
    reply_tokens: int = 0  # 0: the task measures perplexity
    pictured: int = 0  # the sample whose kept words the report shows

    def digest(self) -> str:
        """Of all that the task's results depend on."""
        samples = [
            (x.name, x.context, x.prompt, x.questions, x.continuation, x.seed) for x in self.samples
        ]
        return digest(json.dumps([self.reply_tokens, samples]).encode())

    def positions(self, sample: Sample) -> int:
        """How many the model needs. The last token of a reply is never read."""
        asked = max((len(question.ids) for question in sample.questions), default=0)
        return len(sample.prompt) + asked + len(sample.continuation) + self.reply_tokens - 1


def digest(*parts: bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part).digest())
    return total.hexdigest()[:16]


def is_right(reply: str, answers: Iterable[str]) -> bool:
    return bool(mentions(reply, list(answers)))


class Encoded(NamedTuple):
    ids: list[int]
    pieces: list[str]
    offsets: list[Span]

    def covering(self, spans: Iterable[Span]) -> list[int]:
        """The tokens that overlap these stretches of characters."""
        characters = {place for start, end in spans for place in range(start, end)}
        return [i for i, span in enumerate(self.offsets) if not characters.isdisjoint(range(*span))]


def encoded(tokenizer: Any, text: str, first: bool = True, markup: bool = False) -> Encoded:
    """Only in `markup` does a special token's spelling stand for it. `first` starts a prompt."""
    found = tokenizer(
        text,
        add_special_tokens=first,
        split_special_tokens=not markup,
        return_offsets_mapping=True,
        verbose=False,
    )
    pieces, done = [], 0
    for _, end in found.offset_mapping:  # of the tokens of one character, the first shows it
        pieces.append(text[done:end])
        done = max(done, end)
    return Encoded(found.input_ids, pieces, found.offset_mapping)
