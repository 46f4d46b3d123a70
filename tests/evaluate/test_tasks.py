"""The built-in tasks, and task files."""

import json

import pytest
from word_model import VOCABULARY, word_tokenizer, words

from flagops.errors import ArgumentError, FileFormatError
from flagops.evaluate import task_file
from flagops.evaluate.built_in import BuiltIn

GOOD = {"context": "w1 w2 w3", "question": "w4", "answer": "w2"}
TEXT = words(i % 80 for i in range(400))


@pytest.mark.parametrize("name", ["passkey", "prose-passkey"])
def test_a_late_passkey_is_the_same_prompt_cut_before_its_question(name):
    ours = BuiltIn(word_tokenizer(), TEXT, 200, 4, 8)
    early, late = ours.task(name).samples, ours.task(f"late-{name}").samples
    for whole, cut in zip(early, late, strict=True):
        (question,) = cut.questions
        assert whole.prompt == cut.prompt + question.ids and not whole.questions[0].ids
        assert VOCABULARY[question.ids[0]] == "What" and abs(len(whole.prompt) - 200) <= 10
        assert "".join(VOCABULARY[cut.prompt[i]] for i in question.evidence) == (
            2 * question.answers[0]
        )
    places = [x.questions[0].evidence[0] for x in late]
    assert places == sorted(set(places)) and places[0] < 60 and places[-1] > 130
    assert len({x.questions[0].answers[0] for x in late}) == 4


def test_each_fact_stands_once_in_its_text_and_is_asked_for_afterwards():
    task = BuiltIn(word_tokenizer(), ". ".join([words(range(9))] * 200), 400, 3, 0).task("facts")
    for sample in task.samples:
        text = "".join(sample.pieces)
        assert abs(len(sample.prompt) - 400) < 5 and len(sample.questions) == 6
        for asking, ids, (answer,), evidence in sample.questions:
            assert text.count(f". {asking.partition('? ')[2]} {answer}.") == 1 and ids
            assert "".join(sample.pieces[i] for i in evidence).strip() == answer
    assert len({x.answers[0] for sample in task.samples for x in sample.questions}) == 18


def test_passages_follow_each_other_and_need_enough_text():
    first, second = BuiltIn(word_tokenizer(), TEXT, 20, 2, 5).task("perplexity").samples
    assert first.prompt + first.continuation + second.prompt == list(range(46))
    with pytest.raises(ArgumentError, match="at least 520 tokens, got 400"):
        BuiltIn(word_tokenizer(), TEXT, 20, 20, 5).task("perplexity")


def test_a_long_text_gives_the_tokens_that_it_would_as_a_whole():
    tokens = [i * i % 79 for i in range(100_000)]
    ours = BuiltIn(word_tokenizer(), words(tokens), 9000, 3, 5)
    ours.task("prose-passkey")
    samples = ours.task("perplexity").samples
    assert [x for one in samples for x in one.prompt + one.continuation] == tokens[: 3 * 9006]


def written(tmp_path, *lines, encoding="utf-8"):
    text = "\r\n".join(
        x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines
    )
    (tmp_path / "task.jsonl").write_bytes(text.encode(encoding))
    return tmp_path / "task.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_with_one_context_are_joined(tmp_path, encoding):
    several = {"Context": GOOD["context"], "questions": ["a", "b"], "answers": [7, ["x", "y"]]}
    other = {"id": 3, "context": "é\u2028é", "input": "c", "answers": ["p", "q"]}
    assert task_file.read(written(tmp_path, GOOD, "", other, several, encoding=encoding)) == {
        "w1 w2 w3": [
            ("line 1", "w4", ["w2"]),
            ("line 4, question 1", "a", ["7"]),
            ("line 4, question 2", "b", ["x", "y"]),
        ],
        "é\u2028é": [("line 3", "c", ["p", "q"])],
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"context": "a",', "not valid JSON"),
        (["a"], "expected an object"),
        ({"contxt": "a", "question": "b", "answer": "c"}, "expected the key 'context'.*contxt"),
        (GOOD | {"answers": "w3"}, "expected one answer"),
        (GOOD | {"context": " "}, "context: expected a context, got no text"),
        (GOOD | {"question": None}, "question: expected text"),
        (GOOD | {"answer": []}, "answer: expected 1 to 100 right answers"),
        (GOOD | {"answer": 2.5}, "answer: expected text, got 2.5"),
        (GOOD | {"answer": "x" * 1001}, "answer: expected at most 1,000 characters"),
        (GOOD | {"question": ["a", "b"]}, "expected as many questions as answers"),
        (json.dumps(GOOD | {"context": "\ud83d"}), "context: expected text, got half"),
        (GOOD | {"question": ["a"] * 10_000, "answer": ["b"] * 10_000}, "expected at most 10,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    with pytest.raises(FileFormatError, match=f"task.jsonl: line 3: {message}"):
        task_file.read(written(tmp_path, GOOD, "", line))


@pytest.mark.parametrize(
    ("lines", "message"),
    [([""], "no lines"), (["[", GOOD, "]"], "JSON lines"), ([GOOD] * 10_001, "10,000 lines")],
)
def test_a_file_of_another_kind_or_size_is_refused(tmp_path, lines, message):
    with pytest.raises(FileFormatError, match=message):
        task_file.read(written(tmp_path, *lines))


def test_only_the_template_holds_special_tokens(tmp_path):
    contexts = task_file.read(written(tmp_path, GOOD | {"context": "w1 <end> w2"}))
    for late in (True, False):
        (sample,) = task_file.task("mine", contexts, word_tokenizer(), 4, True, late).samples
        (question,) = sample.questions
        assert words(sample.prompt + question.ids) == "w7 w1 ? ? ? w2 w4 <end> w8"
        assert (len(question.ids), question.evidence) == (3 * late, [5])
        assert len(sample.pieces) == len(sample.prompt)
