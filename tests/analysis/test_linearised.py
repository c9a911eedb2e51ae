"""The approximated resamples of large samples, against the full bootstrap and slow loops."""

import numpy as np
import pytest

from lm_eval_uspace import auprc, aurc, auroc, compare, interval, prr
from lm_eval_uspace.analysis.stats import bootstrap, jackknife
from lm_eval_uspace.analysis.stats.arrays import IN_BINS_METRICS, METRICS, Observations
from lm_eval_uspace.analysis.stats.balanced import balanced_lead
from lm_eval_uspace.analysis.stats.linearised import MIN_QUESTIONS

ALL_METRICS = (*METRICS, *IN_BINS_METRICS)


@pytest.fixture
def full_bootstrap(monkeypatch):
    """Give a function like `resample` that never approximates."""

    def resample(*args):
        with monkeypatch.context() as patched:
            patched.setattr(bootstrap, "is_large_sample", lambda wrong, questions: False)
            return bootstrap.resample(*args)

    return resample


def small_sample(seed):
    """Draw 60 answers in order of length. Scores and lengths may tie, and scores be infinite."""
    rng = np.random.default_rng(seed)
    wrong = rng.random(60) < rng.uniform(0.2, 0.8)
    length = np.sort(rng.integers(rng.choice([1, 3, 1000]), size=60)).astype(float)
    score = (wrong + rng.normal(size=60)).round(rng.choice([0, 5]))
    score[:2] = rng.choice([0, np.inf])
    return wrong, length, np.array([score, length])


def large_sample(n=4000, share_wrong=0.4):
    rng = np.random.default_rng(0)
    wrong = rng.random(n) < share_wrong
    length = 0.5 * wrong + rng.normal(size=n)
    scores = np.array([wrong + rng.normal(size=n), (length + rng.normal(size=n)).round()])
    return Observations(wrong, length, scores)


def assert_follows(approximated, full, min_correlation):
    """Check each score's and metric's resamples, draw by draw and in their spread."""
    for linear, exact in zip(np.vstack(approximated), np.vstack(full), strict=True):
        assert np.corrcoef(linear, exact)[0, 1] > min_correlation
        assert linear.std() == pytest.approx(exact.std(), rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("metric", [auroc, auprc, aurc, prr])
def test_the_jackknife_equals_deleting_each_item(metric, seed):
    wrong, _, scores = small_sample(seed)
    without_each = jackknife.ranking_metrics_without_each(wrong, scores)[metric.__name__]
    expected = [metric(np.delete(wrong, item), np.delete(scores[0], item)) for item in range(60)]
    assert without_each[0] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("most_by_listing", [400, 4])
def test_the_balanced_jackknife_equals_deleting_each_item(seed, most_by_listing, monkeypatch):
    monkeypatch.setattr(jackknife, "_MOST_BY_LISTING", most_by_listing)
    wrong, length, scores = small_sample(seed)
    all_but_one = 1 - np.eye(60, dtype=np.int16)
    expected = balanced_lead(wrong, length, scores, all_but_one)
    without_each = jackknife.balanced_lead_without_each(wrong, length, scores)
    np.testing.assert_allclose(without_each, expected, atol=1e-12)


def test_the_standard_error_of_auroc_is_delongs():
    data = large_sample(MIN_QUESTIONS)
    score = data.scores[0]
    wins = score[data.wrong, None] > score[~data.wrong]
    variance = wins.mean(1).var(ddof=1) / len(wins) + wins.mean(0).var(ddof=1) / len(wins.T)
    result = interval(data.wrong, score, resamples=4000)
    assert result.value == pytest.approx(wins.mean(), abs=1e-12)
    assert result.stderr == pytest.approx(variance**0.5, rel=0.03)


def test_each_resample_follows_the_full_bootstrap(full_bootstrap):
    arguments = (large_sample(), ALL_METRICS, 100, 1)
    approximated = bootstrap.resample(*arguments)
    full = full_bootstrap(*arguments)
    assert not np.array_equal(approximated, full)
    assert_follows(approximated, full, min_correlation=0.8)


def test_repeated_questions_and_missing_scores_follow_the_full_bootstrap(full_bootstrap):
    questions = np.repeat(np.arange(2500), 2)
    data = large_sample(2500).take(questions)
    data.scores[0, :500] = np.nan
    repeated = Observations(data.wrong, data.length, data.scores, questions)
    arguments = (repeated, ["auroc", "aurc", "prr"], 100, 1)
    assert_follows(bootstrap.resample(*arguments), full_bootstrap(*arguments), min_correlation=0.97)


def test_an_edge_jumps_over_tied_lengths_as_in_the_full_bootstrap(full_bootstrap):
    """Half of the resamples put the last two values of the control into one bin."""
    control = np.repeat([0.0, 1, 2], [2000, 200, 1800])
    wrong = np.random.default_rng(0).random(4000) < 0.1 + 0.4 * control
    arguments = (Observations(wrong, control, control[None]), ["auroc_lc"], 100, 1)
    full = full_bootstrap(*arguments)
    assert 0.3 < np.mean(full > 0.52) < 0.7
    assert_follows(bootstrap.resample(*arguments), full, min_correlation=0.99)


def test_a_bin_with_one_wrong_answer_drops_out_as_in_the_full_bootstrap(full_bootstrap):
    data = large_sample()
    control = np.repeat([0.0, 1], [1400, 2600])
    wrong = data.wrong & (control == 1)
    wrong[0] = True
    metrics = ["auroc_lc", "auroc_bal", "auprc_lc", "auprc_in_bins"]
    arguments = (Observations(wrong, control, data.scores[:1]), metrics, 100, 1)
    assert_follows(bootstrap.resample(*arguments), full_bootstrap(*arguments), min_correlation=0.99)


def test_without_a_usable_bin_the_controlled_resamples_are_undefined():
    wrong = np.arange(2000) >= 1050
    data = Observations(wrong, 1.0 * wrong, large_sample(2000).scores)
    resampled = bootstrap.resample(data, ["auroc_lc", "auroc_bal", "auroc_in_bins"], 20, 1)
    assert np.isnan(resampled).all()


@pytest.mark.parametrize("case", ["few answers", "few wrong", "few right", "few questions"])
def test_other_samples_get_the_full_bootstrap(case, full_bootstrap):
    data = large_sample()
    samples = {
        "few answers": large_sample(MIN_QUESTIONS - 1),
        "few wrong": large_sample(share_wrong=0.04),
        "few right": large_sample(share_wrong=0.96),
        "few questions": Observations(data.wrong, data.length, data.scores, np.arange(4000) % 900),
    }
    arguments = (samples[case], ["auroc", "aurc_lc"], 20, 1)
    np.testing.assert_array_equal(bootstrap.resample(*arguments), full_bootstrap(*arguments))


def test_the_balanced_interval_of_length_is_exactly_one_half():
    data = large_sample()
    result = interval(data.wrong, data.length, data.length, metric="auroc_bal", resamples=100)
    assert (result.low, result.high) == (0.5, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_scores_with_the_same_order_are_not_distinguishable(metric):
    data = large_sample(MIN_QUESTIONS)
    score = data.scores[0]
    result = compare(data.wrong, score, 2 * score, data.length, metric=metric, resamples=400)
    assert result.verdict == "not distinguishable here"
