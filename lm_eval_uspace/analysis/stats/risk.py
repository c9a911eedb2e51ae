"""The statistics behind gates: choosing a threshold, and checking predicted probabilities.

A threshold *keeps* the answers whose score is at most the threshold. Its *error rate* is the share
of the kept answers that is wrong, and `risk` is the highest error rate that the user accepts.

A gate applies its threshold to a *chance*: a predicted probability that the answer is wrong. The
predictor is trained on a part of the graded answers. `gate_threshold.py` then chooses a threshold:

1. `candidate_thresholds` proposes thresholds, from the training answers.
2. `kept_and_errors` and `p_values` test on the remaining answers whether each threshold's error
   rate is below `risk`.
3. `highest_passing_threshold` picks the highest threshold that passes, with a correction for
   multiple testing.

The report uses `most_kept` and `Reliability`.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints

THRESHOLDS = 100
"""The largest number of thresholds that are tested: one at each percentile of the chances."""
RELIABILITY_BINS = 10
"""The number of equal ranges into which `Reliability` divides the chances from 0 to 1."""

# `most_kept` must accept an error rate that equals the risk, despite floating-point rounding.
_ROUNDING_TOLERANCE = 1e-9
# `kept_needed` tries this many sample sizes, evenly spaced on a log scale up to `_LARGEST_SIZE`.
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
    """Return the largest number of answers that a threshold keeps at an error rate <= `risk`.

    The threshold is chosen in hindsight, so the result promises nothing for new answers.
    """
    thresholds = np.unique(score[~np.isnan(score)])
    kept, errors = kept_and_errors(wrong, score, thresholds)
    is_within_risk = errors <= risk * kept + _ROUNDING_TOLERANCE
    return int(kept[is_within_risk].max(initial=0))


def p_values(kept: Ints, errors: Ints, risk: float) -> Floats:
    """Return the probability of at most `errors` errors in `kept` answers at the rate `risk`.

    This is the p-value of an exact binomial test. A small value is evidence that the true error
    rate is below `risk`. The value is 1 for a threshold that keeps nothing.
    """
    # `bdtr` is the cumulative distribution function of the binomial distribution.
    probability = bdtr(errors, np.maximum(kept, 1), risk)
    return np.where(kept > 0, probability, 1.0)


def candidate_thresholds(wrong: Bools, chance: Floats, risk: float) -> tuple[Floats, list[int]]:
    """Propose thresholds on `chance`, from the answers on which its predictor was trained.

    The lowest thresholds keep too few answers to pass a test. Testing therefore begins at two
    higher thresholds, called *starts*, and goes upwards from each until a test fails. The
    *strongest* start has the best evidence, on the training answers, that its error rate is below
    `risk`. The *cautious* start keeps half as many answers, in case the predictor has overfitted.

    Returns:
        The thresholds in rising order, and the indices of the cautious and the strongest start.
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
    # At an error rate of `risk`, we would expect `risk * kept` errors, with a standard deviation
    # proportional to sqrt(kept). So `evidence` is proportional to a z-score.
    evidence = (risk * kept - errors) / np.sqrt(np.maximum(kept, 1))
    strongest_start = int(evidence.argmax())
    # `kept` is in rising order, so this is the first threshold that keeps at least half as many.
    cautious_start = int(np.searchsorted(kept, kept[strongest_start] / 2))
    return thresholds, [cautious_start, strongest_start]


def highest_passing_threshold(
    threshold_p_values: Floats, starts: list[int], level: float
) -> int | None:
    """Return the index of the highest threshold that passes its test, or None if none does.

    This is Learn then Test (Angelopoulos et al. 2021) with the fallback procedure (Wiens 2003).
    The total significance level (alpha), 1 - `level`, is divided equally among the starts. A test
    that passes hands its alpha on to the next threshold. After a failed test, nothing can pass
    until the next start. The probability that any threshold passes wrongly is then at most
    1 - `level`.

    Args:
        threshold_p_values: The p-value of each threshold, from the lowest threshold to the highest.
        starts: The indices at which testing begins. If two starts have the same index, that
            threshold gets both of their shares of alpha.
        level: The confidence level, such as 0.9.
    """
    alpha = 0.0
    last_passed = None
    for index, p_value in enumerate(threshold_p_values):
        starts_here = starts.count(index)
        alpha += starts_here * (1 - level) / len(starts)
        # Without `alpha > 0`, a p-value of exactly 0 would pass even before the first start.
        if alpha > 0 and p_value <= alpha:
            last_passed = index
        else:
            alpha = 0.0
    return last_passed


def kept_needed(rate: float, risk: float, level: float) -> int | None:
    """Estimate how many kept answers are needed to show that their error rate is below `risk`.

    `rate` is the error rate that the kept answers are assumed to have, and `level` is the
    confidence level. The result is None if even `_LARGEST_SIZE` answers would not be enough.
    """
    sizes = np.unique(np.geomspace(1, _LARGEST_SIZE, _SIZES_TRIED).astype(np.int64))
    errors = np.ceil(rate * sizes).astype(np.int64)
    # Each of the two starts of `candidate_thresholds` gets half of the significance level.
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
        """The expected calibration error: the mean of |`stated` - `observed`|, weighted by `n`."""
        gaps = np.abs(self.stated - self.observed)
        return math.fsum(self.n * gaps) / int(self.n.sum())
