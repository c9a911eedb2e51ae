"""`auroc_bal` and `prr`, against loops that follow their definitions."""

import csv

import numpy as np
import pytest
from reference_data import reference_file

from lm_eval_uspace import UspaceError, aurc, compare, interval, length_controlled, prr
from lm_eval_uspace.analysis.stats import balanced, bootstrap
from lm_eval_uspace.analysis.stats.arrays import Observations


def by_pairs(wrong, score, length):
    kept = ~np.isnan(score)
    wrong, score, length = wrong[kept], score[kept], length[kept]
    edges = np.quantile(length, np.linspace(0, 1, 11))
    values = []
    sizes = []
    for number in range(10):
        inside = np.flatnonzero(
            (length >= edges[number]) & ((length < edges[number + 1]) | (number == 9))
        )
        wins = {1: [], -1: [], 0: []}
        for w in inside[wrong[inside]]:
            for r in inside[~wrong[inside]]:
                won = 0.5 if score[w] == score[r] else float(score[w] > score[r])
                wins[np.sign(length[w] - length[r])].append(won)
        if len(inside) < 20 or not (wins[0] or (wins[1] and wins[-1])):
            continue
        share = len(wins[0]) / sum(map(len, wins.values())) if wins[1] and wins[-1] else 1
        longer, shorter, equal = (np.mean(wins[sign] or [0]) for sign in (1, -1, 0))
        values.append(share * equal + (1 - share) * (longer + shorter) / 2)
        sizes.append(len(inside))
    return np.average(values, weights=sizes) if values else np.nan


def made(seed, n=None):
    rng = np.random.default_rng(seed)
    n = n or int(rng.integers(150, 500))
    wrong = rng.random(n) < rng.uniform(0.05, 0.9)
    length = np.ceil(np.exp(rng.choice([0, 2, 6]) + wrong + rng.normal(size=n)))
    score = (wrong + np.log(length) + rng.normal(size=n)).round(rng.choice([0, 5]))
    score[rng.random(n) < rng.choice([0, 0.1])] = rng.choice([np.nan, np.inf])
    return wrong, score, length


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("most", [2**16, 4])
def test_it_equals_a_loop_over_pairs(seed, most, monkeypatch):
    monkeypatch.setattr(balanced, "_MOST_PAIRS_BY_PRODUCT", most)
    actual = length_controlled(*made(seed), balanced=True)
    assert actual == pytest.approx(by_pairs(*made(seed)), abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("seed", range(4))
def test_each_resample_equals_the_loop_on_its_items(seed, monkeypatch):
    monkeypatch.setattr(balanced, "_MOST_PAIRS_BY_PRODUCT", 200)
    wrong, score, length = made(seed, 300)
    data = Observations(wrong, length, np.array([score, -length]))
    actual = bootstrap.resample(data, ["aurc", "auroc_bal", "auroc"], 5, seed)[0, 1]
    draws = np.random.default_rng(seed).integers(300, size=(5, 300))
    expected = [by_pairs(wrong[draw], score[draw], length[draw]) for draw in draws]
    assert actual == pytest.approx(expected, abs=1e-12, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("n", [400, 100_000])
@pytest.mark.parametrize("function", [np.log, np.negative, np.square])
def test_any_strictly_monotone_function_of_length_has_exactly_one_half(n, function):
    for seed in range(3):
        wrong, _, length = made(seed, n)
        assert length_controlled(wrong, function(length), length, balanced=True) == 0.5


def test_the_papers_scores_give_the_published_check_values():
    with reference_file("paper_qwen27b_scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    actual = []
    for task in sorted({row["task"] for row in rows}):
        columns = [
            [float(row[n]) for n in ("error", "ulens", "length")]
            for row in rows
            if row["task"] == task
        ]
        actual.append(length_controlled(*np.array(columns).T, balanced=True))
    assert actual == pytest.approx([0.779, 0.676, 0.685, 0.721], abs=5e-4)


def test_intervals_and_comparisons_take_it():
    rng = np.random.default_rng(0)
    wrong = rng.random(1000) < 0.4
    length = np.exp(6 + wrong + rng.normal(size=1000))
    actual = interval(wrong, length, length, metric="auroc_bal")
    assert (actual.value, actual.low, actual.high) == (0.5, 0.5, 0.5)
    score = wrong + rng.normal(size=1000)
    assert compare(wrong, score, length, length, metric="auroc_bal").verdict == "better"
    assert "about 200" in interval(wrong[:50], score[:50], length[:50], metric="auroc_bal").reason
    with pytest.raises(UspaceError, match="pass each item's `length`"):
        interval(wrong, score, metric="auroc_bal")
    with pytest.raises(UspaceError, match="Only AUROC"):
        length_controlled(wrong, score, length, metric="aurc", balanced=True)


@pytest.mark.parametrize("seed", range(10))
def test_prr_follows_its_definition(seed):
    wrong, score, _ = made(seed)
    wrong, score = wrong[~np.isnan(score)], score[~np.isnan(score)]
    best = np.mean(np.cumsum(np.sort(wrong)) / np.arange(1, len(wrong) + 1))
    assert prr(wrong, score) == pytest.approx(
        (wrong.mean() - aurc(wrong, score)) / (wrong.mean() - best)
    )
    assert prr(wrong, wrong) == pytest.approx(1, abs=1e-9)
    assert prr(wrong, 0 * wrong) == pytest.approx(0, abs=1e-9)
    reversed_ = interval(wrong, -1.0 * wrong + 0.1 * np.sin(np.arange(len(wrong))), metric="prr")
    assert reversed_.low < reversed_.value < reversed_.high < 0
    assert np.isnan(prr(wrong[wrong], score[wrong]))
