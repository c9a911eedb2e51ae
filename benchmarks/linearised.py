"""Measure how often approximated intervals hold the true value, beside the full bootstrap's.

    python benchmarks/linearised.py

This takes about two CPU minutes. Each sample has the fewest questions that are ever approximated,
which is the hardest size. Both methods get the same samples and the same draws. A case's true
values are those of 400,000 questions.

Every case has three scores: one that is independent of the control, a noisy copy of the control,
and the control itself. Intervals are made for each score, and for the first score minus each other
one. The approximation passes if, in every row, it covers at most 2 points less than the bootstrap.
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

from lm_eval_uspace.analysis.stats import bootstrap
from lm_eval_uspace.analysis.stats.arrays import (
    IN_BINS_METRICS,
    METRICS,
    RAW_METRICS,
    Bools,
    Floats,
    Observations,
)
from lm_eval_uspace.analysis.stats.linearised import MIN_QUESTIONS

POPULATION = 400_000
MEASURED = (*METRICS, *IN_BINS_METRICS)
REPORTED = (*METRICS, *(f"{metric}_drop" for metric in RAW_METRICS))
QUANTITIES = ("independent", "noisy copy", "control", "minus noisy copy", "minus control")


def with_scores(rng: np.random.Generator, wrong: Bools, control: Floats) -> Observations:
    """Add the three scores to a sample's verdicts and control."""
    independent = 0.8 * wrong + rng.normal(size=len(wrong))
    noisy_copy = control / control.std() + 0.2 * rng.normal(size=len(wrong))
    return Observations(wrong, control, np.array([independent, noisy_copy, control]))


def by_length(rng: np.random.Generator, n: int, share: float, longer: float) -> Observations:
    """Draw answers of which `share` are wrong. Being wrong adds `longer` to the log of length."""
    wrong = rng.random(n) < share
    return with_scores(rng, wrong, longer * wrong + rng.normal(size=n))


def with_ties(rng: np.random.Generator, n: int) -> Observations:
    """Draw answers whose lengths and scores take only a few values."""
    data = by_length(rng, n, share=0.4, longer=0.7)
    length = np.ceil(np.exp(1 + data.length))
    return Observations(data.wrong, length, np.vstack([data.scores[:2].round(), length]))


def by_difficulty(rng: np.random.Generator, n: int, other_models: int) -> Observations:
    """Draw answers whose control is the share of other models that get the question wrong."""
    chance_of_error = expit(2.5 * rng.normal(size=n) - 0.5)
    wrong = rng.random(n) < chance_of_error
    return with_scores(rng, wrong, rng.binomial(other_models, chance_of_error) / other_models)


def with_unstable_edges(rng: np.random.Generator, n: int) -> Observations:
    """Draw a control of six values, whose groups end so near deciles that samples bin otherwise."""
    control = rng.choice(6, size=n, p=[0.205, 0.09, 0.21, 0.09, 0.11, 0.295]).astype(float)
    return with_scores(rng, rng.random(n) < expit(0.8 * control - 2.5), control)


def with_repeats(rng: np.random.Generator, n: int) -> Observations:
    """Draw n questions, of which a quarter have three identical answers."""
    data = by_length(rng, n, share=0.35, longer=0.7)
    questions = np.repeat(np.arange(n), np.where(np.arange(n) % 4 == 0, 3, 1))
    repeated = data.take(questions)
    return Observations(repeated.wrong, repeated.length, repeated.scores, questions)


CASES: dict[str, Callable[[np.random.Generator, int], Observations]] = {
    "35% wrong": partial(by_length, share=0.35, longer=0.7),
    "12% wrong, and far longer": partial(by_length, share=0.12, longer=1.5),
    "tied scores and lengths": with_ties,
    "difficulty among 5 models": partial(by_difficulty, other_models=5),
    "difficulty among 83 models": partial(by_difficulty, other_models=83),
    "ties that end near deciles": with_unstable_edges,
    "repeated questions": with_repeats,
}


def reported_numbers(measured: Floats) -> Floats:
    """Turn [scores, MEASURED, ...] into [QUANTITIES, REPORTED, ...]."""
    by_metric = dict(zip(MEASURED, measured.swapaxes(0, 1), strict=True))
    for metric in RAW_METRICS:
        by_metric[f"{metric}_drop"] = by_metric[f"{metric}_in_bins"] - by_metric[f"{metric}_lc"]
    of_scores = np.stack([by_metric[metric] for metric in REPORTED], axis=1)
    return np.concatenate([of_scores, of_scores[0] - of_scores[1:]])


def bounds(data: Observations, resamples: int, seed: int) -> Floats:
    """Return the 95% intervals [2, QUANTITIES, REPORTED] of one sample."""
    numbers = reported_numbers(bootstrap.metric_series(data, MEASURED, resamples, seed))
    return np.nanquantile(numbers[..., 1:], [0.025, 0.975], axis=-1)


def simulate(case: str, *, samples: int, resamples: int, seed: int) -> pd.DataFrame:
    """Return both methods' coverage and mean width, with a row for each quantity and metric."""
    rng = np.random.default_rng([seed, list(CASES).index(case)])
    truth = reported_numbers(bootstrap.measure(CASES[case](rng, POPULATION), MEASURED))
    intervals: dict[str, list[Floats]] = {"approximated": [], "full": []}
    for draw_seed in range(samples):
        data = CASES[case](rng, MIN_QUESTIONS)
        intervals["approximated"].append(bounds(data, resamples, draw_seed))
        with patch.object(bootstrap, "is_large_sample", return_value=False):
            intervals["full"].append(bounds(data, resamples, draw_seed))

    index = pd.MultiIndex.from_product(
        [[case], QUANTITIES, REPORTED], names=["case", "quantity", "metric"]
    )
    table = pd.DataFrame(index=index)
    for method, method_intervals in intervals.items():
        low, high = np.stack(method_intervals, axis=1)
        table[method] = 100 * ((low <= truth) & (truth <= high)).mean(axis=0).ravel()
        table[f"{method} width"] = (high - low).mean(axis=0).ravel()
    # The control's own balanced AUROC is 0.5 in every sample, which says nothing about coverage.
    return table[table["full width"] > 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=150)
    parser.add_argument("--resamples", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--csv", help="a file for the results of every case, quantity and metric")
    args = parser.parse_args()

    table = pd.concat(
        [
            simulate(case, samples=args.samples, resamples=args.resamples, seed=args.seed)
            for case in CASES
        ]
    )
    table["width ratio"] = table["approximated width"] / table["full width"]
    if args.csv:
        table.to_csv(args.csv)
    for level in table.index.names:
        means = table.groupby(level, sort=False)[["approximated", "full", "width ratio"]].mean()
        print(means.round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
