"""When every resample of a few answers gives the same value, that is no interval."""

import math

import numpy as np
import pandas as pd
import pytest

from lm_eval_uspace import analyze, compare, interval
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.votes import votes
from lm_eval_uspace.analysis.numbers.within_questions import aurocs_within_questions
from lm_eval_uspace.analysis.options import ReportOptions
from lm_eval_uspace.report.content.metrics import SCORES_AND_LENGTH

REASON = "the resamples do not vary"


def answers(correct, **columns):
    """A score table in which `doubt` ranks perfectly."""
    n = len(correct)
    doubt = np.arange(n) / n - np.array(correct)
    values = {"id": range(n), "correct": correct, "length": range(1, n + 1), "doubt": doubt}
    return pd.DataFrame(values | columns)


def analysis_of(frame, **options):
    return Analysis([frame], ReportOptions(resamples=100, **options))


@pytest.mark.parametrize(("n_right", "n_wrong"), [(5, 5), (200, 5), (19, 200)])
def test_a_perfect_score_on_few_answers_has_no_interval(n_right, n_wrong):
    wrong = [0] * n_right + [1] * n_wrong
    actual = interval(wrong, range(len(wrong)))
    assert actual.value == 1
    assert np.isnan([actual.low, actual.high, actual.stderr]).all()
    assert REASON in actual.reason


def test_copies_of_few_questions_are_few_answers():
    questions = np.repeat(range(12), 10)
    assert REASON in interval(questions >= 6, questions, questions=questions).reason


def test_a_perfect_score_on_enough_answers_stays_above_chance():
    correct = [0, 1] * 20
    assert interval(1 - np.array(correct), answers(correct).doubt).low == 1
    (scope,) = analysis_of(answers(correct)).layout.tasks
    assert scope.estimate("doubt", "auroc").low == 1


def test_a_score_minus_itself_is_exactly_zero():
    actual = compare([0, 1] * 20, range(40), range(40))
    assert (actual.low, actual.high) == (0, 0)


@pytest.mark.parametrize("correct", [[1] * 3, [0] * 3, [1] * 50])
def test_an_accuracy_of_all_or_none_has_no_interval(correct):
    (scope,) = analysis_of(answers(correct)).layout.tasks
    actual = scope.estimate("answers", "acc")
    assert actual.value == correct[0]
    assert math.isnan(actual.low)
    assert REASON in actual.reason


def test_a_report_gives_a_perfect_score_on_few_answers_no_interval():
    analysis = analysis_of(answers([0, 1] * 15, length=7, topic=1), control=["topic"])
    (scope,) = analysis.layout.tasks
    assert REASON in scope.estimate("doubt", "auroc").reason
    assert REASON in analysis.controls["topic"].estimate(scope, "doubt", "auroc_lc").reason


def test_the_drop_within_a_single_bin_is_exactly_zero():
    (scope,) = analysis_of(answers([0, 1] * 15, length=7)).layout.tasks
    drop = scope.estimate("doubt", "auroc_drop")
    assert (drop.low, drop.high) == (0, 0)


@pytest.mark.parametrize(("second_length", "bound"), [(7, 0), (9, math.nan)])
def test_models_that_agree_on_few_items_have_an_interval_only_as_copies(second_length, bound):
    first = answers([0, 1] * 6, model="a", length=7)
    second = first.assign(model="b", length=second_length)
    gaps = analyze(pd.concat([first, second]), compare_models="a:b", resamples=100).models
    (accuracy,) = gaps.query("metric == 'acc'").itertuples()
    assert accuracy.value == 0
    assert [accuracy.low, accuracy.high] == pytest.approx([bound, bound], nan_ok=True)


def test_votes_on_few_items_that_all_go_alike_have_no_interval():
    seeds = [
        answers([correct] * 4, seed=seed, prediction="A" if correct else "B")
        for seed, correct in enumerate([1, 1, 1, 0])
    ]
    (scope,) = analysis_of(pd.concat(seeds)).layout.tasks
    results = votes(scope)
    assert REASON in results.accuracy["majority", 4].reason
    assert REASON in results.gains[2].reason
    assert REASON in results.against["majority"].reason
    assert REASON in aurocs_within_questions(scope)["doubt"].reason


def test_a_cascade_of_models_that_are_always_right_has_no_interval():
    frame = pd.concat([answers([1] * 5, model=model) for model in "ab"])
    (cascade,) = analysis_of(frame, cascade="a:b", cost=["a=1", "b=2"]).cascades
    assert REASON in cascade.curves["doubt"].accuracies[0].reason


@pytest.mark.parametrize(("pairs", "is_withheld"), [(15, True), (20, False)])
def test_the_main_section_says_why_an_interval_is_withheld(pairs, is_withheld):
    (part,) = SCORES_AND_LENGTH.section(analysis_of(answers([0, 1] * pairs, length=7))).parts
    assert (REASON in " ".join(part.text)) == is_withheld
