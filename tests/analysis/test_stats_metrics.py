"""The metrics, held against scikit-learn and plain loops."""

import csv
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
from reference_data import reference_file
from sklearn.metrics import average_precision_score, roc_auc_score

from lm_eval_uspace import UspaceError, auprc, aurc, auroc, length_controlled
from lm_eval_uspace.analysis.stats.arrays import RAW_METRICS, Observations
from lm_eval_uspace.analysis.stats.bins import length_bins, usable_share
from lm_eval_uspace.analysis.stats.bootstrap import measure, resample

METRICS = (
    *RAW_METRICS,
    *(f"{name}_lc" for name in RAW_METRICS),
)  # test_balanced.py has the other two.


def slow_aurc(wrong, score):
    """Within a tie, every position is wrong with the tie's error rate."""
    expected = [wrong[score == value].mean() for value in sorted(score)]
    return np.mean(np.cumsum(expected) / np.arange(1, len(wrong) + 1))


def slow(metric, wrong, score, length):
    keep = ~np.isnan(score)
    wrong, score, length = wrong[keep], score[keep], length[keep]
    if metric == "auroc":
        return roc_auc_score(wrong, score) if 0 < wrong.sum() < len(wrong) else math.nan
    if metric == "auprc":
        return average_precision_score(wrong, score) if wrong.any() else math.nan
    if metric == "aurc":
        return slow_aurc(wrong, score)
    edges = np.quantile(length, np.linspace(0, 1, 11))
    values = []
    sizes = []
    for i in range(10):
        inside = (length >= edges[i]) & ((length < edges[i + 1]) | (i == 9))
        if inside.sum() >= 20:
            value = slow(metric[:-3], wrong[inside], score[inside], length[inside])
            if not math.isnan(value):
                values.append(value)
                sizes.append(inside.sum())
    return np.average(values, weights=sizes) if values else math.nan


def made(seed, n):
    """Items with, by turns, tied scores, tied lengths, missing scores and rare errors."""
    rng = np.random.default_rng(seed)
    length = rng.integers(1, [6, 40, 5000][seed % 3], n).astype(float)
    wrong = rng.random(n) < [0.4, 0.04, 0.95, 0.5][seed % 4]
    score = np.round(wrong + rng.normal(size=n), [0, 8][seed % 2])
    score[rng.random(n) < 0.1 * (seed % 5 == 0)] = np.nan
    return wrong, score, length


@pytest.mark.parametrize("seed", range(12))
def test_every_metric_matches_its_slow_version(seed):
    wrong, score, length = made(seed, [301, 195, 420][seed // 4])
    for name, function in {"auroc": auroc, "auprc": auprc, "aurc": aurc}.items():
        assert function(wrong, score) == pytest.approx(slow(name, wrong, score, length), abs=1e-12)
        assert length_controlled(wrong, score, length, metric=name) == pytest.approx(
            slow(f"{name}_lc", wrong, score, length), abs=1e-12, nan_ok=True
        )


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_each_resample_matches_the_slow_version_with_its_own_bins(seed):
    wrong, score, length = made(seed, 300)
    scores = np.array([score, length])
    actual = resample(Observations(wrong, length, scores), METRICS, 2, seed=7)
    for r, draw in enumerate(np.random.default_rng(7).integers(300, size=(2, 300))):
        expected = [[slow(m, wrong[draw], s[draw], length[draw]) for m in METRICS] for s in scores]
        np.testing.assert_allclose(actual[..., r], expected, atol=1e-12)


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_auroc_alone_is_the_same_to_the_last_bit_as_among_other_metrics(seed):
    wrong, score, length = made(seed, 40)
    sample = Observations(wrong, length, np.array([score, length, np.full(40, np.nan)]))
    alone, among = (resample(sample, metrics, 600, 0)[:, 0] for metrics in (["auroc"], METRICS))
    np.testing.assert_array_equal(alone, among)


def test_aurc_of_ties_is_the_mean_over_all_their_orders():
    wrong = np.array([1, 0, 0, 1, 1, 0])
    score = np.array([1, 1, 1, 2, 2, 0])
    orders = [
        list(p) for p in itertools.permutations(range(6)) if (np.diff(score[list(p)]) >= 0).all()
    ]
    risks = [np.mean(np.cumsum(wrong[order]) / np.arange(1, 7)) for order in orders]
    assert aurc(wrong, score) == pytest.approx(np.mean(risks))


def test_bins_are_numpys_quantiles_even_for_items_on_an_edge():
    rng = np.random.default_rng(0)
    for n in range(1, 402, 5):
        length = rng.integers(1, 3 * n + 1, 401).astype(float)
        edges = np.quantile(length[:n], np.linspace(0, 1, 11))
        expected = np.searchsorted(edges[1:-1], length[:n], side="right")
        assert length_bins(length[:n]).tolist() == expected.tolist()


def test_the_usable_share_leaves_out_bins_of_one_kind():
    length = np.arange(400.0)
    assert usable_share((length % 2 == 0) & (length >= 120), length) == 0.7


def test_undefined_is_nan_and_a_missing_score_is_never_ranked():
    assert all(math.isnan(function([], [])) for function in (auroc, auprc, aurc))
    assert math.isnan(auroc([1, 1], [1, 2]))
    assert math.isnan(auprc([0, 0], [1, 2]))
    assert math.isnan(aurc([0, 1], [None, math.nan]))
    assert auroc([0, 1, 1, 0], [-math.inf, math.inf, math.nan, None]) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: auroc([0.3, 0.9], [0, 1]), "pass `wrong` before the score"),
        (lambda: auroc([None, 1], [0, 1]), "ungraded"),
        (lambda: auroc([0, 1], [1]), "has 1 values and `wrong` has 2"),
        (lambda: auroc([0, 1], [[1, 2], [3, 4]]), "shape"),
        (lambda: auroc([0, 1], ["low", "high"]), "numbers"),
        (lambda: length_controlled([0, 1], [0, 1], [1, math.nan]), "missing or infinite"),
        (lambda: length_controlled([0, 1], [0, 1], [1, 2], metric="auc"), "no metric 'auc'"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(call, message):
    with pytest.raises(UspaceError, match=message):
        call()


def test_real_scores_give_the_known_values():
    with reference_file("mmlu_pro_scores.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if "70B" in row["model"]]
    wrong = [row["correct"] == "0" for row in rows]
    score, length = ([float(row[name]) for row in rows] for name in ("disagreement", "length"))
    actual = auroc(wrong, score), length_controlled(wrong, score, length), auprc(wrong, score)
    assert actual == pytest.approx((0.7694, 0.7531, 0.5813), abs=5e-5)


def test_the_statistics_import_only_numpy():
    code = "import sys, lm_eval_uspace.analysis.stats; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "sklearn", "pandas", "torch"} & set(loaded)


@pytest.mark.parametrize("metric", ["auroc", "auprc", "aurc"])
def test_a_raw_metric_in_bins_covers_the_items_of_its_controlled_figure(metric):
    rng = np.random.default_rng(0)
    length = np.concatenate([np.arange(400.0), np.full(60, 400)])
    wrong = (length > 380) | ((length > 100) & (rng.random(460) < 0.4))
    score = np.where(rng.random(460) < 0.1, np.nan, rng.normal(size=460) + length / 100)
    known = ~np.isnan(score)
    bins = np.searchsorted(np.quantile(length[known], np.arange(1, 10) / 10), length, "right")
    function = {"auroc": auroc, "auprc": auprc, "aurc": aurc}[metric]
    groups = [known & (bins == number) for number in range(10)]
    used = np.any(
        [g for g in groups if g.sum() >= 20 and not np.isnan(function(wrong[g], score[g]))], 0
    )
    actual = measure(Observations(wrong, length, score[None]), [f"{metric}_in_bins"])
    assert actual[0, 0] == pytest.approx(function(wrong[used], score[used]))
