"""Percentile bootstrap intervals for one score's metric, and for the difference of two scores.

`interval` and `compare` are the public functions. They get the metric's value and its resamples
from `metric_series`. The report averages each resample over cells before it computes an interval,
so it calls the lower-level `percentile_interval` and `to_comparison` instead.

A `Comparison` has a *verdict* that says which score is better. That is unrelated to the verdict of
grading an answer.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED_AUROC,
    METRICS_WITHOUT_LENGTH,
    Bools,
    Floats,
    Observations,
    check_observations,
)
from lm_eval_uspace.analysis.stats.bins import BINS, MIN_BIN_SIZE
from lm_eval_uspace.analysis.stats.bootstrap import measure, metric_series
from lm_eval_uspace.utils.errors import UspaceError

RESAMPLES = 1000
"""The default number of resamples."""
MIN_RESAMPLES = 100
FEWEST_FOR_VERDICT = 20
"""How many wrong answers, and how many right ones, a comparison needs for a verdict.

With fewer, a bootstrap interval understates the uncertainty.
"""
ALPHA = 0.05
"""The family-wise error rate: the allowed probability of any false positive in all comparisons."""

# A resample is undefined if its metric is NaN, as AUROC is when no wrong answer was drawn. If more
# than this share of the resamples is undefined, no interval is given.
_MAX_UNDEFINED_SHARE = 0.1
# The minimum number of resamples that must lie beyond each end of a comparison's interval.
_RESAMPLES_PER_TAIL = 10
# Resamples that are equal in exact arithmetic can differ by this much.
_ROUNDING = 1e-12

IntervalType = TypeVar("IntervalType", bound="Interval")


@dataclass(frozen=True)
class Interval:
    """A value with its bootstrap confidence interval, which runs from `low` to `high`."""

    value: float
    low: float
    high: float
    stderr: float
    """The standard deviation of the value over the resamples."""
    n: int
    """The number of items used."""
    reason: str | None = None
    """Why the value or its bounds are NaN. None if they are all defined."""
    missing: int = 0
    """The number of items that were left out because they lack the score."""

    @property
    def has_zero_width(self) -> bool:
        """Whether both bounds are the same number. False if the bounds are NaN."""
        return self.high - self.low <= _ROUNDING


@dataclass(frozen=True)
class Comparison:
    """The difference between two scores in one metric, with its interval from `low` to `high`."""

    difference: float
    """The first score's metric minus the second's."""
    low: float
    high: float
    level: float
    """The confidence level of the interval, such as 0.95."""
    n: int
    """The number of items that have both scores."""
    verdict: str
    """How the first score compares: "better", "worse", "not distinguishable here", "undefined"."""
    reason: str | None = None
    """Why the verdict is "undefined"."""
    missing: int = 0
    """The number of items that were left out because they lack one of the scores."""

    @property
    def value(self) -> float:
        """An alias of `difference`, so that code that formats an `Interval` accepts this too."""
        return self.difference


def interval(
    wrong: ArrayLike,
    score: ArrayLike,
    length: ArrayLike | None = None,
    *,
    metric: str = "auroc",
    resamples: int = RESAMPLES,
    level: float = 0.95,
    seed: int = 0,
    questions: ArrayLike | None = None,
) -> Interval:
    """Compute a metric with its bootstrap interval. The order of the items does not matter.

    Args:
        wrong: Whether each answer is wrong.
        score: Each answer's score. Higher means more likely wrong.
        length: Each answer's length, for a length-controlled metric.
        metric: `auroc`, `auprc`, `aurc` or `prr`. With `length`, it can also be the
            length-controlled `auroc_lc`, `auprc_lc` or `aurc_lc`, or the balanced `auroc_bal`.
        resamples: The number of bootstrap resamples.
        level: The confidence level of the interval.
        seed: The seed of the random draws.
        questions: Each answer's question id, as a text or a number. Pass it if a question has
            several answers, so that they are resampled together.

    Returns:
        The value and its bounds. If any of these is NaN, `reason` says why.
    """
    check_resampling(resamples, level)
    observations = check_observations(wrong, [score], length, metric, questions)
    result = _bootstrap_interval(observations, metric, resamples=resamples, level=level, seed=seed)
    # If few questions have a wrong answer, or few have a right one, all resamples can agree
    # although the value is uncertain. With enough of both, an interval of zero width is trusted.
    if _minority_count(observations.fully_scored()) < FEWEST_FOR_VERDICT:
        return without_zero_width(result)
    return result


def compare(
    wrong: ArrayLike,
    first: ArrayLike,
    second: ArrayLike,
    length: ArrayLike | None = None,
    *,
    metric: str = "auroc",
    comparisons: int = 1,
    resamples: int = 2 * RESAMPLES,
    seed: int = 0,
    questions: ArrayLike | None = None,
) -> Comparison:
    """Compare two scores on the items that have both, with the same resamples for each.

    Args:
        wrong: As for `interval`.
        first: Each answer's value of the first score.
        second: Each answer's value of the second score.
        length: As for `interval`.
        metric: As for `interval`.
        comparisons: How many comparisons you make in all. With k of them, the interval has the
            Bonferroni level 1 - 0.05 / k. At least 400 * k resamples are then drawn, so that ten
            of them lie beyond each end of the interval.
        resamples: The least number of bootstrap resamples to draw.
        seed: As for `interval`.
        questions: As for `interval`.

    Returns:
        The first score's metric minus the second's, its bounds, and a verdict. With fewer than 20
        wrong or 20 right answers there are no bounds, and the verdict is "undefined".
    """
    if comparisons < 1:
        raise UspaceError(f"`comparisons` is {comparisons}. Pass how many you make: 1 or more.")
    level = bonferroni_level(comparisons)
    check_resampling(resamples, level)
    observations = check_observations(wrong, [first, second], length, metric, questions)
    resamples = enough_resamples(resamples, comparisons)
    difference = _bootstrap_interval(
        observations, metric, resamples=resamples, level=level, seed=seed
    )
    n_wrong = int(observations.fully_scored().wrong.sum())
    n_right = difference.n - n_wrong
    has_bounds = difference.reason is None  # A result without bounds keeps its own reason.
    if has_bounds and min(n_wrong, n_right) < FEWEST_FOR_VERDICT:
        if n_wrong < FEWEST_FOR_VERDICT:
            reason = why_no_verdict("wrong", n_wrong)
        else:
            reason = why_no_verdict("right", n_right)
        difference = replace(difference, low=math.nan, high=math.nan, reason=reason)
    return to_comparison(difference, metric, level)


def why_no_verdict(wrong_or_right: str, count: int) -> str:
    """Say that there are too few "wrong" or "right" answers for a verdict."""
    return f"a verdict needs {FEWEST_FOR_VERDICT} {wrong_or_right} answers, and has {count}"


def _bootstrap_interval(
    observations: Observations, metric: str, *, resamples: int, level: float, seed: int
) -> Interval:
    """Compute the interval of one score's metric or, with two scores, of first minus second."""
    # Drop the items that lack a score, so that two scores are compared on the same items.
    with_scores = observations.fully_scored()
    n_used = len(with_scores.wrong)
    n_missing = len(observations.wrong) - n_used
    metric_per_score = measure(with_scores, [metric])
    if np.isnan(metric_per_score).any():
        return Interval(
            value=np.nan,
            low=np.nan,
            high=np.nan,
            stderr=np.nan,
            n=n_used,
            reason=why_undefined(with_scores.wrong, metric),
            missing=n_missing,
        )

    # `metric_series` returns [scores, metrics, 1 + resamples], and there is only one metric here.
    series = metric_series(with_scores, [metric], resamples, seed)[:, 0]
    is_single_score = len(series) == 1
    values = series[0] if is_single_score else series[0] - series[1]
    return replace(percentile_interval(values, level, n_used), missing=n_missing)


def _minority_count(observations: Observations) -> int:
    """Count the questions with a wrong answer and those with a right one. Return the smaller."""
    wrong = observations.wrong
    questions = observations.questions
    if questions is None:  # Without question ids, each answer belongs to a different question.
        questions = np.arange(len(wrong))
    return min(len(np.unique(questions[wrong])), len(np.unique(questions[~wrong])))


def bonferroni_level(comparisons: int) -> float:
    """Return the confidence level that each of several comparisons needs, by Bonferroni's rule."""
    return 1 - ALPHA / comparisons


def enough_resamples(resamples: int, comparisons: int) -> int:
    """Return `resamples`, or more if a Bonferroni interval's tails would have too few resamples."""
    # The two tails together hold the share ALPHA / comparisons of the resamples.
    needed = round(_RESAMPLES_PER_TAIL * 2 * comparisons / ALPHA)
    return max(resamples, needed)


def check_resampling(resamples: int, level: float = 0.95) -> None:
    """Raise `UspaceError` if there are too few resamples, or the level is not between 0 and 1."""
    if resamples < MIN_RESAMPLES:
        raise UspaceError(
            f"{resamples} resamples are too few for an interval. Ask for {MIN_RESAMPLES} or more."
        )
    if not 0 < level < 1:
        raise UspaceError(f"`level` is {level}. Pass a share between 0 and 1, such as 0.95.")


def percentile_interval(values: Floats, level: float, n: int) -> Interval:
    """Return the percentile interval of a value's resamples.

    Args:
        values: The value, followed by its resamples. Resamples that are NaN are left out. If too
            many are, the interval is NaN.
        level: The confidence level.
        n: The number of items behind the value.
    """
    value = float(values[0])
    resampled = values[1:]
    defined = resampled[~np.isnan(resampled)]
    undefined_share = 1 - len(defined) / len(resampled)
    if math.isnan(value) or undefined_share > _MAX_UNDEFINED_SHARE:
        reason = (
            f"too few items for an interval: undefined in {undefined_share:.0%} of the resamples"
        )
        return Interval(value, low=math.nan, high=math.nan, stderr=math.nan, n=n, reason=reason)
    low, high = np.quantile(defined, [(1 - level) / 2, (1 + level) / 2])
    stderr = defined.std(ddof=1)
    return Interval(value, low=float(low), high=float(high), stderr=float(stderr), n=n)


def without_zero_width(result: IntervalType) -> IntervalType:
    """Remove an interval of zero width, and give the reason. Any other result is unchanged.

    For example, if all of five answers are right, the accuracy is 100% in every resample. The true
    accuracy is still uncertain, but resampling cannot estimate that uncertainty.
    """
    if not result.has_zero_width:
        return result
    reason = "too few items for an interval: the resamples do not vary"
    return replace(result, low=math.nan, high=math.nan, stderr=math.nan, reason=reason)


def to_comparison(difference: Interval, metric: str, level: float) -> Comparison:
    """Turn the interval of a difference between two scores into a `Comparison`.

    The scores differ if the interval excludes 0. If it includes 0, they may or may not be equal.
    """
    if math.isnan(difference.low):
        verdict = "undefined"
    elif difference.low <= 0 <= difference.high:
        verdict = "not distinguishable here"
    elif metric.startswith("aurc"):  # Only for `aurc` and `aurc_lc` is a lower value better.
        verdict = "worse" if difference.low > 0 else "better"
    else:
        verdict = "better" if difference.low > 0 else "worse"
    return Comparison(
        difference=difference.value,
        low=difference.low,
        high=difference.high,
        level=level,
        n=difference.n,
        verdict=verdict,
        reason=difference.reason,
        missing=difference.missing,
    )


def why_undefined(wrong: Bools, metric: str) -> str:
    """Explain in one line why `metric` is NaN, given whether each scored answer is wrong."""
    n = len(wrong)
    n_wrong = int(wrong.sum())
    if n == 0:
        return "there is no scored item"

    raw_metric = metric.partition("_")[0]  # "auroc_lc" gives "auroc".
    # AUROC and PRR need both right and wrong answers, AUPRC needs a wrong one, and AURC neither.
    if n_wrong == 0 and raw_metric != "aurc":
        return f"every scored answer ({n}) is right, and {raw_metric.upper()} needs a wrong one too"
    if n_wrong == n and raw_metric in ("auroc", "prr"):
        return f"every scored answer ({n}) is wrong, and {raw_metric.upper()} needs a right one too"
    if metric not in METRICS_WITHOUT_LENGTH and n < BINS * MIN_BIN_SIZE:
        return f"length control needs about {BINS * MIN_BIN_SIZE} scored items, and has {n}"
    if metric == BALANCED_AUROC:
        return (
            f"no length bin of {MIN_BIN_SIZE} items or more has the pairs that balancing needs: "
            "a wrong and a right answer of equal length, or both a pair whose wrong answer is "
            "longer and a pair whose wrong answer is shorter"
        )
    return f"no length bin of {MIN_BIN_SIZE} items or more holds both right and wrong answers"
