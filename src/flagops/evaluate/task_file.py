"""A user's contexts, questions and answers, from a JSON-lines file."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flagops.bench import lengths
from flagops.checks import expected, quoted, shortened
from flagops.errors import ArgumentError
from flagops.evaluate.judging import Span, mentions
from flagops.evaluate.tasks import Encoded, Question, Sample, Task, encoded
from flagops.files import Field, json_lines, lines, read_text

MOST_QUESTIONS = 10_000
_MOST_ANSWERS = 100
_ANSWER_LENGTH = 1_000
# The first name is ours. Data sets in wide use have the others.
_KEYS = {
    "context": ("context",),
    "question": ("question", "questions", "input"),
    "answer": ("answer", "answers"),
}
_NOTHING = Encoded([], [], [])


class Asked(NamedTuple):
    place: str  # such as "line 3"
    text: str
    answers: list[str]


Contexts = dict[str, list[Asked]]


def _text(field: Field, what: str) -> str:
    if not (text := field.of(str)).strip():
        field.fail(f"expected {what}, got no text")
    if found := re.search("[\ud800-\udfff]", text):
        field.fail(f"expected text, got half of a character: \\u{ord(found[0]):x}")
    return text


def _answers(field: Field) -> list[str]:
    if not 0 < field.count() <= _MOST_ANSWERS:
        field.fail(f"expected 1 to {_MOST_ANSWERS} right answers, got {field.count():,}")
    for item in (items := field.items()):
        if type(item.value) is int:
            item.value = str(item.value)
        elif type(item.value) in (float, bool):  # 2.50 and true can be spelt in several ways
            item.fail(f"expected text, got {quoted(item.value)}; quote it as a reply would say it")
        if len(_text(item, "an answer")) > _ANSWER_LENGTH:
            item.fail(f"expected at most {_ANSWER_LENGTH:,} characters, got {len(item.value):,}")
    return [item.value.strip() for item in items]


def _fields(line: Field) -> list[Field]:
    """The context, the question and the answer. Other keys, such as an id, are passed over."""
    entries, fields = line.entries(), []
    for name, spellings in _KEYS.items():
        given = [key for key in entries if key.strip().lower() in spellings]
        if not given:
            line.fail(f"expected the key {name!r}, got only {quoted(list(entries))}")
        if len(given) > 1:
            line.fail(f"expected one {name}, got {quoted(given[0])} and {quoted(given[1])}")
        fields.append(entries[given[0]])
    return fields


def read(path: Path) -> Contexts:
    """Lines with the same context are joined, so that it is compressed once."""
    written = lines(path, read_text(path), MOST_QUESTIONS)
    contexts: Contexts = {}
    count = 0
    for number, text in written.items():
        if (text := text.strip())[0] != "{" or text == "{":
            got = quoted(shortened(text, 60))
            Field(None, f"{path}: line {number}").fail(
                f"expected an object on each line, as in JSON lines, got {got}"
            )
    for line in json_lines(path, written):
        context, question, answer = _fields(line)
        place = line.place.rpartition(": ")[2]
        pairs = [(place, question, answer)]
        if (count := count + question.count()) > MOST_QUESTIONS:
            line.fail(f"expected at most {MOST_QUESTIONS:,} questions in the file, got more")
        if isinstance(question.value, list):
            if not 0 < question.count() == answer.count():
                got = f"{question.count():,} and {answer.count():,}"
                line.fail(f"expected as many questions as answers, and at least one, got {got}")
            questions, answers = question.items(), answer.items()
            places = (f"{place}, question {i + 1}" for i in range(len(questions)))
            pairs = list(zip(places, questions, answers, strict=True))
        contexts.setdefault(_text(context, "a context"), []).extend(
            Asked(name, _text(q, "a question"), _answers(a)) for name, q, a in pairs
        )
    if not contexts:
        Field(None, str(path)).fail("expected a context, a question and an answer, got no lines")
    return contexts


def _frame(tokenizer: Any) -> tuple[Encoded, Encoded]:
    """What the chat template puts before and after a user's message."""
    if not tokenizer.chat_template:
        raise ArgumentError(f"--chat: {tokenizer.name_or_path} has no chat template")
    mark = "FLAGOPS_MESSAGE"
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": mark}], add_generation_prompt=True, tokenize=False
    )
    if len(parts := turn.split(mark)) != 2:
        raise ArgumentError(f"--chat: the template must hold the message once, got {quoted(turn)}")
    before, after = (encoded(tokenizer, part, first=False, markup=True) for part in parts)
    return before, after


def check_lengths(name: str, contexts: Contexts, tokenizer: Any, most: int, reply: int) -> None:
    """Refuses a text that cannot fit before any tokens are kept. The longest come first."""
    longest = ((text, max(asked, key=lambda x: len(x.text))) for text, asked in contexts.items())
    for text, asked in sorted(longest, key=lambda x: -len(x[0]) - len(x[1].text)):
        if len(text.encode()) + len(asked.text.encode()) + reply <= most:
            continue  # a token is a byte or more
        least = sum(lengths.counted(tokenizer, x, most).least for x in (text, asked.text))
        if (needed := least + reply - 1) > most:
            raise too_long(f"{name}: {asked.place}", most, f"at least {needed:,}")


def too_long(place: str, most: int, got: str) -> ArgumentError:
    return expected(
        place, f"at most the model's {most:,} tokens, with all that follows a prompt", got
    )


def task(
    name: str,
    contexts: Contexts,
    tokenizer: Any,
    reply_tokens: int,
    chat: bool,
    late: bool,
    find: Callable[[str, list[str]], list[Span]] = mentions,
) -> Task:
    before, after = _frame(tokenizer) if chat else (_NOTHING, _NOTHING)
    samples = []
    for seed, (text, questions) in enumerate(contexts.items()):
        body = encoded(tokenizer, text, first=not chat)
        place = questions[0].place.partition(",")[0]
        if not (prompt := before.ids + body.ids):
            Field(None, f"{name}: {place}").fail("the tokenizer turns the context into no tokens")
        pieces, later = before.pieces + body.pieces, []
        for asked in questions:
            words = f"\n\n{asked.text}" if chat else f"\n\nQuestion: {asked.text}\nAnswer:"
            tail = encoded(tokenizer, words, first=False)
            ids = tail.ids + after.ids
            evidence = [len(before.ids) + i for i in body.covering(find(text, asked.answers))]
            question = Question(shortened(asked.text, 500), ids * late, asked.answers, evidence)
            if late:
                later.append(question)
            else:
                shown = pieces + tail.pieces + after.pieces
                samples.append(
                    Sample(asked.place, place, prompt + ids, shown, [question], [], seed)
                )
        if late:
            samples.append(Sample(place, place, prompt, pieces, later, [], seed))
    about = f"Your own questions. Each comes {'after' if late else 'before'} the compression."
    return Task(name, about, samples, reply_tokens)
