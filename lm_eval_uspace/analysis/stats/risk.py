"""The statistics behind gates: choosing a threshold, and checking predicted probabilities.

A threshold *keeps* the answers whose score is at most the threshold. Its risk is the share of the
kept answers that is wrong. `gate_threshold.py` chooses a gate's threshold in three steps:

1. `candidate_thresholds` proposes thresholds, from one part of the labelled answers.
2. `kept_and_errors` and `p_values` test each threshold on the other part.
3. `highest_passing_threshold` picks the highest threshold that passes, allowing for the number of
   tests.

The report uses `most_kept` and `Reliability`. A *chance* is a predicted probability that an answer
is wrong.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

THRESHOLDS = 100
"""The most thresholds that are tested: one at each percentile of the chances."""
RELIABILITY_BINS = 10
"""The number of equal ranges into which `Reliability` divides the chances from 0 to 1."""

# Lets an error rate that exactly equals the risk pass in spite of floating-point rounding.
_ROUNDING_TOLERANCE = 1e-9
# `kept_needed` tries this many sample sizes, evenly spaced on a log scale up to the largest.
_SIZES_TRIED = 2000
_LARGEST_SIZE = 1e7


def kept_and_errors(wrong: Bools, score: Floats, thresholds: Floats) -> tuple[Ints, Ints]:
    """Return how many answers each threshold keeps, and how many of those are wrong.

    An answer whose score is NaN is never kept, since NumPy sorts NaN last.
    """
    kept = np.searchsorted(np.sort(score), thresholds, side="right")
    errors = np.searchsorted(np.sort(score[wrong]), thresholds, side="right")
    return kept, errors


def most_kept(wrong: Bools, score: Floats, risk: float) -> int:
    """Return the most answers that any threshold keeps with at most a share `risk` of them wrong.

    The threshold is chosen in hindsight, so the result promises nothing for new answers.
    """
    thresholds = np.unique(score[~np.isnan(score)])
    kept, errors = kept_and_errors(wrong, score, thresholds)
    is_within_risk = errors <= risk * kept + _ROUNDING_TOLERANCE
    return int(kept[is_within_risk].max(initial=0))


def p_values(kept: Ints, errors: Ints, risk: float) -> Floats:
    """Return the exact binomial probability of so few errors, if the true error rate were `risk`.

    A small value is evidence that the true rate is lower. Where nothing is kept, the value is 1.
    """
    # `bdtr` is the cumulative distribution function of the binomial distribution.
    probability = bdtr(errors, np.maximum(kept, 1), risk)
    return np.where(kept > 0, probability, 1.0)


def candidate_thresholds(wrong: Bools, chance: Floats, risk: float) -> tuple[Floats, list[int]]:
    """Propose thresholds on the chance, from the answers that the chance was fitted on.

    The strictest thresholds keep too few answers to pass any test, so testing begins further up,
    at two places. One is where the evidence is strongest on these answers. The other keeps half as
    many, in case the fit looks better on these answers than it is.

    Returns:
        The thresholds in rising order, and the indices of the two at which testing begins.
    """
    known_chances = chance[~np.isnan(chance)]
    percentiles = np.empty(0)
    if len(known_chances) > 0:
        shares = np.arange(1, THRESHOLDS) / THRESHOLDS
        # The method "inverted_cdf" picks observed values, and does not interpolate.
        percentiles = np.quantile(known_chances, shares, method="inverted_cdf")
    # The last threshold, 1, keeps every answer.
    thresholds = np.unique(np.append(percentiles, 1.0))

    kept, errors = kept_and_errors(wrong, chance, thresholds)
    # Up to a constant factor, this is the z-score by which the errors stay below the risk.
    evidence = (risk * kept - errors) / np.sqrt(np.maximum(kept, 1))
    strongest_start = int(evidence.argmax())
    cautious_start = int(np.searchsorted(kept, kept[strongest_start] / 2))
    return thresholds, [cautious_start, strongest_start]


def highest_passing_threshold(
    threshold_p_values: Floats, starts: list[int], level: float
) -> int | None:
    """Return the index of the highest threshold that passes its test, or None if none does.

    This is Learn then Test (Angelopoulos et al. 2021) with the fallback procedure (Wiens 2003).
    The allowed probability of a false pass, alpha = 1 - `level`, is divided equally among the
    starts. A test that passes hands its alpha on to the next test, and one that fails loses it.
    That holds the family-wise error at 1 - `level`.

    Args:
        threshold_p_values: The p-value of each threshold, from the strictest one on.
        starts: The indices at which testing begins. The same index can be listed twice.
        level: The confidence level, such as 0.9.
    """
    alpha = 0.0
    last_passed = None
    for index, p_value in enumerate(threshold_p_values):
        # Before the first start, and after a failure until the next, alpha is 0 and nothing passes.
        alpha += starts.count(index) * (1 - level) / len(starts)
        if alpha > 0 and p_value <= alpha:
            last_passed = index
        else:
            alpha = 0.0
    return last_passed


def kept_needed(rate: float, risk: float, level: float) -> int | None:
    """Estimate how many kept answers with the error rate `rate` it takes to pass the test.

    The result is None if not even ten million would pass.
    """
    sizes = np.unique(np.geomspace(1, _LARGEST_SIZE, _SIZES_TRIED).astype(np.int64))
    errors = np.ceil(rate * sizes).astype(np.int64)
    # Each of the two starts of `candidate_thresholds` gets half of the allowed error.
    alpha = (1 - level) / 2
    passing_sizes = sizes[p_values(sizes, errors, risk) <= alpha]
    return int(passing_sizes[0]) if len(passing_sizes) > 0 else None


@dataclass(frozen=True, eq=False)
class Reliability:
    """The data of a reliability diagram, which compares chances with observed error rates.

    The answers are binned by their chance. The arrays have an entry for each bin that is not empty.
    """

    n: Ints
    """The number of answers in each bin."""
    stated: Floats
    """The mean chance in each bin."""
    observed: Floats
    """The share of wrong answers in each bin."""
    brier: float
    """The Brier score: the mean squared difference between the chance and the outcome, 0 or 1."""
    constant_brier: float
    """The Brier score of always predicting the overall error rate, which is the number to beat."""

    @classmethod
    def from_chances(cls, wrong: Bools, chance: Floats) -> "Reliability":
        """Compare each answer's chance of being wrong with whether it is wrong."""
        # A chance of exactly 1 belongs to the last bin.
        bins = np.minimum(chance * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(np.intp)
        all_sizes = np.bincount(bins)
        is_filled = all_sizes > 0
        sizes = all_sizes[is_filled]
        return cls(
            n=sizes,
            stated=np.bincount(bins, weights=chance)[is_filled] / sizes,
            observed=np.bincount(bins, weights=wrong)[is_filled] / sizes,
            brier=np.mean((chance - wrong) ** 2).item(),
            # The mean squared distance from the error rate is the variance of the outcomes.
            constant_brier=wrong.var().item(),
        )

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between `stated` and `observed`."""
        gaps = np.abs(self.stated - self.observed)
        return math.fsum(self.n * gaps) / int(self.n.sum())
