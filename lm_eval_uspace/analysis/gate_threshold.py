"""Choose a gate's threshold, so that the error rate of the kept answers is at most a given risk.

The method is Learn then Test (Angelopoulos et al. 2021). It has two steps:

1. *The fit* uses a third of the questions. It trains a logistic regression to predict an answer's
   *chance*, the probability that the answer is wrong, from its scores.
2. *The test* uses the other questions. A threshold keeps the answers whose chance is at most the
   threshold. An exact binomial test checks that the error rate of the kept answers is at most the
   risk. Many candidate thresholds are tested, with a correction for multiple testing, and the
   highest that passes is chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.analysis.audit import DRAW_RANGE
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.analysis.stats.logistic import Logistic, hash_buckets, is_finite
from lm_eval_uspace.analysis.stats.risk import (
    candidate_thresholds,
    highest_passing_threshold,
    kept_and_errors,
    p_values,
)
from lm_eval_uspace.utils.grouping import group_by

PARTS = 3
"""The questions are split into this many parts. The fit gets one, and the test gets the others.

The fit needs less data than the test, because the regression has only a few weights.
"""


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """The answers that a gate is made from. Each field has one entry per answer."""

    features: Floats
    """[answers, features] The regression's inputs, which are computed from the answer's scores.

    The row of a failed answer, such as a truncated one, is NaN, so that the gate defers it.
    """
    wrong: Bools
    items: Sequence[tuple[str, str]]
    """The answer's question, as (task, matched id).

    If the items q1 and q7 ask the same question, the answers to both have the id q1 here.
    """
    seeds: Sequence[str]
    """A key that is unique among the answers to one question. Normally it is the seed, such as "0".

    An item that repeats another item's question adds its id to keep the key unique, as in "0 q7".
    """


@dataclass(frozen=True, eq=False)
class Calibration:
    """A fit and its threshold, with the answers that the threshold was tested on."""

    fit: Logistic
    threshold: float | None
    """The highest chance of being wrong that is kept. None if no threshold passed its test."""
    fitted_on: int
    """The number of questions that were assigned to the fit."""
    wrong: Bools
    """Whether each tested answer is wrong. The test uses one answer per question."""
    chance: Floats
    """Each tested answer's predicted chance of being wrong, or NaN if the answer failed."""
    thresholds: Floats
    """All candidate thresholds, in rising order."""

    @property
    def kept(self) -> Bools:
        """Whether the threshold keeps each tested answer."""
        if self.threshold is None:
            return np.zeros(len(self.chance), bool)
        return self.chance <= self.threshold

    def evidence(self) -> dict[str, int]:
        """Return the counts that a gate file stores under `evidence`."""
        return {
            "fitted_on": self.fitted_on,
            "tested_on": len(self.wrong),
            "kept": int(self.kept.sum()),
            "wrong_among_kept": int(self.wrong[self.kept].sum()),
        }


def calibrate(data: CalibrationData, risk: float, level: float) -> Calibration:
    """Fit the chance of being wrong, and find the highest threshold that passes the test.

    The test's questions influence neither the fit nor the order in which thresholds are tested.

    Args:
        data: The answers, and whether each is wrong.
        risk: The largest share of wrong answers to allow among those kept.
        level: The confidence level of the test, such as 0.95.
    """
    # Hashing assigns each question to a part from 0 to PARTS - 1. Part 0 is for the fit.
    # `purpose` salts the hash, so that this split is independent of other splits by hash.
    is_for_fit = hash_buckets(data.items, PARTS, purpose="gate") == 0
    training = is_for_fit & is_finite(data.features)  # An answer needs all of its features.
    fit = Logistic.fit(data.features[training], data.wrong[training])
    training_chance = fit.probability(data.features[training])
    # `starts` holds the indices of the two thresholds at which testing will begin.
    thresholds, starts = candidate_thresholds(data.wrong[training], training_chance, risk)

    tested = _one_answer_per_question(data, np.flatnonzero(~is_for_fit).tolist())
    chance = fit.probability(data.features[tested])
    n_kept, n_errors = kept_and_errors(data.wrong[tested], chance, thresholds)  # [thresholds] each
    threshold_p_values = p_values(n_kept, n_errors, risk)
    # From each start, testing moves to higher thresholds until one fails. The two starts share the
    # significance level equally.
    passing_index = highest_passing_threshold(threshold_p_values, starts, level)
    return Calibration(
        fit=fit,
        threshold=None if passing_index is None else float(thresholds[passing_index]),
        fitted_on=len(set(data.items)) - len(tested),  # All questions, minus the tested ones.
        wrong=data.wrong[tested],
        chance=chance,
        thresholds=thresholds,
    )


def _one_answer_per_question(data: CalibrationData, rows: list[int]) -> Ints:
    """Pick one random answer to each question among these rows of `data`, and return their rows.

    The binomial test needs independent answers, and the answers to one question are correlated.
    A failed answer is as likely to be picked as any other.
    """
    answer_keys = list(zip(data.items, data.seeds, strict=True))
    # Hashing its key gives each answer a repeatable random integer below `DRAW_RANGE`, which is
    # large to make ties rare. The answer with the lowest integer is picked.
    draws = hash_buckets(answer_keys, DRAW_RANGE, purpose="answer")
    rows_by_question = group_by(rows, lambda row: data.items[row])
    picked = [min(group, key=lambda row: draws[row]) for group in rows_by_question.values()]
    return np.array(picked, np.intp)
