"""Intervals, and what the reports say of made-up rows."""

import math
from dataclasses import replace

import pytest

from flagops.bench import stats
from flagops.evaluate import contenders, report
from flagops.evaluate.findings import Findings
from flagops.evaluate.results import Results
from flagops.evaluate.tasks import Question, Sample, Task

MARKUP = "<img src=x onerror=alert(1)>"


def test_wilson_matches_published_intervals():
    """Newcombe 1998, Statistics in Medicine 17, table II."""
    for right, count, ends in ((81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))):
        estimate = stats.wilson([1] * right + [0] * (count - right))
        assert estimate == pytest.approx((right / count, *ends), abs=5e-5)


@pytest.mark.parametrize(("count", "tabled"), [(2, 12.706), (10, 2.262), (1000, 1.962)])
def test_student_matches_the_table(count, tabled):
    margin = tabled / (count - 1) ** 0.5
    assert stats.student([4, 6] * (count // 2)) == pytest.approx(
        (5, 5 - margin, 5 + margin), abs=5e-4
    )
    assert stats.student([4]) == (4, None, None)


@pytest.mark.parametrize(("up", "down", "sign"), [(5, 0, 0), (6, 0, 1), (1, 8, -1), (8, 2, 0)])
def test_the_sign_test_ignores_ties(up, down, sign):
    assert stats.sign_by_count([1] * up + [-1] * down + [0] * 20) == sign


def found(tmp_path, figures, count, reply_tokens=4, context=str):
    """`figures` gives a policy's row for a sample, or nothing."""
    questions = [Question(MARKUP, [], [MARKUP], [1])] * bool(reply_tokens)
    samples = [Sample(str(i), context(i), [1, 2], ["a", MARKUP], questions) for i in range(count)]
    task, chosen = (
        Task(MARKUP, "", samples, reply_tokens),
        contenders.chosen(["h2o"], ["50%"], False),
    )
    results = Results(tmp_path / "results.json")
    results.expect_setup({"model": MARKUP})
    for i, x in ((i, x) for i in range(count) for x in chosen):
        if row := figures(x.policy, i):
            sizes = {"prompt_tokens": 2, "kept_tokens": 1 if x.budget else 2}
            sizes["kept_percent"] = [100, 0]
            results.add(task.name, str(i), x, sizes | row)
    return Findings([task], chosen, results)


def replies(policy, index):
    return {"replies": [{"text": MARKUP, "right": policy in ("full", "h2o"), "answer_kept": 1}]}


def test_a_win_needs_enough_contexts_and_not_only_questions(tmp_path):
    clear = found(tmp_path, replies, 6)
    assert clear.verdict() == "h2o beats both recent and random beyond chance in 1 of 1 comparison."
    assert "h2o gets 6 of 6 right; recent 0 of 6, random 0 of 6" in report.terminal(clear)
    (tmp_path / "results.json").unlink()
    assert "h2o does not beat" in found(tmp_path, replies, 9, context=lambda i: i // 3).verdict()


def test_perplexity_is_compared_passage_by_passage(tmp_path):
    """The passages differ far more than the policies do."""
    rises = {"full": 0, "h2o": 0.2, "recent": 0.1, "random": 0.3}
    rows = found(tmp_path, lambda x, i: {"loss": i + rises[x] * (0.9 + i / 10)}, 3, 0).summary()
    assert rows[1]["perplexity"] == pytest.approx(math.exp(1.2))
    margin = 4.303 * 0.02 / 3**0.5
    wanted = [math.exp(0.2 + x) for x in (0, -margin, margin)]
    assert list(rows[1]["over_full"].values()) == pytest.approx(wanted, rel=1e-4)
    assert rows[1]["against"] == {"recent": "worse", "random": "better"}


def test_an_unfinished_sample_counts_for_nobody(tmp_path):
    part = found(tmp_path, lambda x, i: (x, i) != ("random", 2) and replies(x, i), 3)
    assert {row["contexts"] for row in part.summary()} == {2}
    assert all("Incomplete: 2 of 3" in form(part) for form in (report.terminal, report.page))


def test_a_policys_name_stays_text(tmp_path):
    result = found(tmp_path, replies, 1)
    score = result.standings[0].scores[1]
    score.contender = replace(score.contender, policy=f"mine.py:{MARKUP}")
    page = report.page(result)
    assert "<img" not in page and "mine.py:<wbr>&lt;img" in page


def test_the_page_shows_kept_words_and_users_text_stays_text(tmp_path):
    page = report.page(found(tmp_path, replies, 2))
    assert "<img" not in page
    assert '<span class="k4">a</span><span class="k0 answer">&lt;img src=x' in page
