"""Percentile bootstrap intervals: of one score's metric, and of two scores' difference."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED,
    WITHOUT_LENGTH,
    Bools,
    Floats,
    Observations,
    checked,
)
from lm_eval_uspace.analysis.stats.bins import BINS, MIN_BIN
from lm_eval_uspace.analysis.stats.bootstrap import measure, series
from lm_eval_uspace.utils.errors import UspaceError

RESAMPLES = 1000
MIN_RESAMPLES = 100
ALPHA = 0.05
# Beyond this share of undefined resamples, the rest say too little about the spread.
_MOST_UNDEFINED = 0.1


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float
    stderr: float
    n: int
    """The items used."""
    reason: str | None = None
    """Why the value is NaN or, where there is a value, why its interval is."""
    missing: int = 0
    """The items left out for want of a score."""


@dataclass(frozen=True)
class Comparison:
    difference: float
    """The first score's metric minus the second's."""
    low: float
    high: float
    level: float
    n: int
    """The items that have both scores."""
    verdict: str
    """Of the first score: "better", "worse", "not distinguishable here" or "undefined"."""
    reason: str | None = None
    """Why the verdict is "undefined"."""
    missing: int = 0

    @property
    def value(self) -> float:
        """The difference, so that it can be shown like any `Interval`."""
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
    """A metric with its interval over resampled items. The order of the items does not matter.

    Args:
        wrong, score, length: One value for each answer, as for `length_controlled`.
        metric: `auroc`, `auprc`, `aurc` or `prr`. With `length`, also one of the first three with
            `_lc`, or `auroc_bal`.
        resamples, level, seed: Of the percentile bootstrap.
        questions: Where some answers are to the same question, a text or number for each that
            shows which. Those are then resampled together.

    Returns:
        The value and its bounds. Where they are NaN, `reason` says why.
    """
    check_resampling(resamples, level)
    return _of_items(
        checked(wrong, [score], length, metric, questions), metric, resamples, level, seed
    )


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
    """Two scores on the items that have both, with the same resamples for each.

    Args:
        wrong, length, metric, resamples, seed, questions: As for `interval`.
        first, second: The two scores.
        comparisons: How many you make. With k the interval has Bonferroni's level 1 - 0.05 / k,
            and at least 400 k resamples are drawn.

    Returns:
        The first's metric minus the second's, its bounds, and a verdict.
    """
    if comparisons < 1:
        raise UspaceError(f"`comparisons` is {comparisons}. Pass how many you make: 1 or more.")
    level = bonferroni_level(comparisons)
    check_resampling(resamples, level)
    given = checked(wrong, [first, second], length, metric, questions)
    gap = _of_items(given, metric, enough_resamples(resamples, comparisons), level, seed)
    return with_verdict(gap, metric, level)


def _of_items(
    given: Observations, metric: str, resamples: int, level: float, seed: int
) -> Interval:
    """Of the one score or, with two, of the first minus the second."""
    data = given.complete()
    n, missing = len(data.wrong), len(given.wrong) - len(data.wrong)
    if np.isnan(measure(data, [metric])).any():
        return Interval(
            np.nan, np.nan, np.nan, np.nan, n, why_undefined(data.wrong, metric), missing
        )
    first, *second = series(data, [metric], resamples, seed)[:, 0]
    return replace(summarise(first - sum(second), level, n), missing=missing)


def bonferroni_level(comparisons: int) -> float:
    return 1 - ALPHA / comparisons


def enough_resamples(resamples: int, comparisons: int) -> int:
    """At least ten resamples lie beyond each end of a Bonferroni interval."""
    return max(resamples, round(10 * 2 * comparisons / ALPHA))


def check_resampling(resamples: int, level: float = 0.95) -> None:
    if resamples < MIN_RESAMPLES:
        raise UspaceError(
            f"{resamples} resamples are too few for an interval. Ask for {MIN_RESAMPLES} or more."
        )
    if not 0 < level < 1:
        raise UspaceError(f"`level` is {level}. Pass a share between 0 and 1, such as 0.95.")


def summarise(values: Floats, level: float, n: int) -> Interval:
    """From a value and then its resamples: the percentile interval of those that are defined."""
    value, draws = float(values[0]), values[1:]
    defined = draws[~np.isnan(draws)]
    undefined = 1 - len(defined) / len(draws)
    if math.isnan(value) or undefined > _MOST_UNDEFINED:
        reason = f"too few items for an interval: undefined in {undefined:.0%} of the resamples"
        return Interval(value, math.nan, math.nan, math.nan, n, reason)
    low, high = np.quantile(defined, [(1 - level) / 2, (1 + level) / 2])
    return Interval(value, float(low), float(high), float(defined.std(ddof=1)), n)


def with_verdict(gap: Interval, metric: str, level: float) -> Comparison:
    """Only an interval that excludes 0 is a difference. One that holds 0 does not show equality."""
    if math.isnan(gap.low):
        verdict = "undefined"
    elif gap.low <= 0 <= gap.high:
        verdict = "not distinguishable here"
    else:
        verdict = "better" if (gap.low > 0) != metric.startswith("aurc") else "worse"
    return Comparison(gap.value, gap.low, gap.high, level, gap.n, verdict, gap.reason, gap.missing)


def why_undefined(wrong: Bools, metric: str) -> str:
    """One line on why `metric` is NaN for items with these labels."""
    n, errors = len(wrong), int(wrong.sum())
    if n == 0:
        return "there is no scored item"
    base = metric.partition("_")[0]
    if (errors == 0 and base != "aurc") or (errors == n and base in ("auroc", "prr")):
        kind, lacking = ("wrong", "right") if errors else ("right", "wrong")
        return f"every scored answer ({n}) is {kind}, and {base.upper()} needs a {lacking} one too"
    if metric not in WITHOUT_LENGTH and n < BINS * MIN_BIN:
        return f"length control needs about {BINS * MIN_BIN} scored items, and has {n}"
    if metric == BALANCED:
        return (
            f"no length bin of {MIN_BIN} items or more has wrong answers that are longer than "
            "right ones as well as shorter, or equally long"
        )
    return f"no length bin of {MIN_BIN} items or more holds both right and wrong answers"
