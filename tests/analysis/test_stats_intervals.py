"""Intervals and comparisons, held against simulations whose truth is known."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from lm_eval_uspace import UspaceError, auprc, aurc, auroc, compare, interval, length_controlled
from lm_eval_uspace.analysis.stats.arrays import Observations
from lm_eval_uspace.analysis.stats.bootstrap import resample


def longer_when_wrong(rng, n):
    wrong = rng.random(n) < 0.4
    return wrong, np.exp(6 + wrong + rng.normal(size=n))


def test_a_score_made_of_length_and_noise_loses_most_of_its_auroc():
    rng = np.random.default_rng(0)
    wrong, length = longer_when_wrong(rng, 5000)
    score = np.log(length) + 0.5 * rng.normal(size=5000)
    assert auroc(wrong, score) > 0.7
    assert length_controlled(wrong, score, length) - 0.5 < 0.2 * (auroc(wrong, score) - 0.5)


def test_a_score_independent_of_length_keeps_its_auroc():
    rng = np.random.default_rng(1)
    wrong, length = longer_when_wrong(rng, 5000)
    score = wrong + rng.normal(size=5000)
    assert length_controlled(wrong, score, length) == pytest.approx(norm.cdf(0.5**0.5), abs=0.02)
    assert length_controlled(wrong, score, length) == pytest.approx(auroc(wrong, score), abs=0.015)


@pytest.mark.parametrize("raw", [auroc, auprc, aurc])
def test_equal_lengths_make_the_control_a_no_op(raw):
    rng = np.random.default_rng(2)
    wrong = rng.random(60) < 0.5
    score = rng.integers(9, size=60)
    length = [7] * 60
    assert length_controlled(wrong, score, length, metric=raw.__name__) == raw(wrong, score)
    controlled = interval(wrong, score, length, metric=f"{raw.__name__}_lc")
    assert controlled == interval(wrong, score, metric=raw.__name__)


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "n"), [("auroc", 200), ("auroc_lc", 400)])
def test_paired_intervals_cover_the_truth_at_about_their_level(metric, n):
    """Both scores are normal with unit variance, so AUROC is Φ(shift / √2) in every bin."""
    rng = np.random.default_rng(3)
    truth = norm.cdf(1 / 2**0.5) - norm.cdf(0.6 / 2**0.5)
    covered = []
    for seed in range(200):
        wrong, length = longer_when_wrong(rng, n)
        common, first_noise, second_noise = rng.normal(size=(3, n))
        first = wrong + 0.8 * common + 0.6 * first_noise
        second = 0.6 * wrong + 0.8 * common + 0.6 * second_noise
        actual = compare(wrong, first, second, length, metric=metric, resamples=400, seed=seed)
        covered.append(actual.low <= truth <= actual.high)
    assert 0.91 <= np.mean(covered) <= 0.985


def test_the_standard_error_is_delongs():
    rng = np.random.default_rng(4)
    wrong = rng.random(600) < 0.3
    score = wrong + rng.normal(size=600)
    wins = score[wrong, None] > score[~wrong]
    variance = wins.mean(1).var(ddof=1) / wrong.sum() + wins.mean(0).var(ddof=1) / (~wrong).sum()
    actual = interval(wrong, score)
    assert actual.stderr == pytest.approx(variance**0.5, rel=0.08)
    assert actual.high - actual.low == pytest.approx(2 * 1.96 * variance**0.5, rel=0.1)


@pytest.mark.parametrize("metric", ["aurc", "auroc_lc"])
def test_the_order_of_items_changes_nothing(metric):
    rng = np.random.default_rng(5)
    columns = rng.integers([[2], [5], [5], [30]], size=(4, 300))
    shuffled = columns[:, rng.permutation(300)]
    assert compare(*columns, metric=metric) == compare(*shuffled, metric=metric)
    actual = interval(*columns[[0, 1, 3]], metric=metric)
    assert actual == interval(*shuffled[[0, 1, 3]], metric=metric)
    assert actual != interval(*columns[[0, 1, 3]], metric=metric, seed=1)


def test_verdicts_follow_the_interval_and_the_metrics_direction():
    rng = np.random.default_rng(6)
    wrong = rng.random(300) < 0.5
    noise = rng.normal(size=300)
    good = 2 * wrong + noise
    assert compare(wrong, good, noise).verdict == "better"
    assert compare(wrong, noise, good).verdict == "worse"
    lower = compare(wrong, good, noise, metric="aurc")
    assert lower.high < 0
    assert lower.verdict == "better"
    assert compare(wrong, good, 2 * good).verdict == "not distinguishable here"
    single = compare(wrong, good, noise)
    three = compare(wrong, good, noise, comparisons=3)
    assert three.level == pytest.approx(0.98333, abs=1e-5)
    assert three.low < single.low < single.high < three.high


def test_missing_scores_are_counted_and_pairs_use_shared_items():
    rng = np.random.default_rng(7)
    wrong = rng.random(100) < 0.5
    (first, second) = rng.normal(size=(2, 100))
    first[:10] = np.nan
    second[90:] = np.nan
    alone = interval(wrong, first)
    pair = compare(wrong, first, second)
    assert alone.n == 90
    assert alone.missing == 10
    assert pair.n == 80
    assert pair.missing == 20
    expected = auroc(wrong[10:90], first[10:90]) - auroc(wrong[10:90], second[10:90])
    assert pair.difference == pytest.approx(expected)


@pytest.mark.parametrize(
    ("wrong", "metric", "reason"),
    [
        ([], "aurc_lc", "no scored item"),
        ([1] * 30, "auroc", "every scored answer (30) is wrong"),
        ([0] * 30, "auprc", "every scored answer (30) is right"),
        ([0, 1] * 25, "auroc_lc", "needs about 200 scored items, and has 50"),
        ([0] * 150 + [1] * 150, "auroc_lc", "no length bin"),
    ],
)
def test_nan_comes_with_its_reason(wrong, metric, reason):
    order = range(len(wrong))
    actual = interval(wrong, order, order, metric=metric)
    assert math.isnan(actual.value)
    assert math.isnan(actual.stderr)
    assert reason in actual.reason
    pair = compare(wrong, order, order, order, metric=metric)
    assert pair.verdict == "undefined"
    assert reason in pair.reason


def test_a_single_error_gives_a_value_but_no_interval():
    actual = interval([0] * 29 + [1], range(30))
    assert actual.value == 1
    assert math.isnan(actual.low)
    assert "too few items" in actual.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [({"level": 95}, "0.95"), ({"resamples": 5}, "too few"), ({"metric": "auroc_lc"}, "`length`")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UspaceError, match=message):
        interval([0, 1], [0, 1], **options)


def test_intervals_of_controlled_auprc_are_centred_although_its_resamples_run_high():
    rng = np.random.default_rng(8)
    wrong, length = longer_when_wrong(rng, 300)
    score = rng.normal(size=300)
    plain = resample(Observations(wrong, length, score[None]), ["auprc_lc"], 500, seed=0)
    actual = interval(wrong, score, length, metric="auprc_lc")
    assert plain.mean() - actual.value > 0.02
    assert (actual.low + actual.high) / 2 == pytest.approx(actual.value, abs=0.005)
