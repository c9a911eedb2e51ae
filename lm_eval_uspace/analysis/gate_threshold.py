"""Choose a gate's threshold, so that the answers which it keeps are within a risk.

The questions are split in two. On a third of them, a logistic regression is fitted from an answer's
scores to its chance of being wrong. On the others, each candidate threshold on that chance gets an
exact binomial test of whether the share of wrong answers among those kept is within the risk. The
highest threshold that passes is taken. This is Learn then Test (Angelopoulos et al. 2021).

Below, "the fit" and "the test" are these two steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.analysis.audit import DRAW_RANGE
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.analysis.stats.logistic import Logistic, hash_buckets, is_finite
from lm_eval_uspace.analysis.stats.risk import (
    candidate_thresholds,
    highest_passing_threshold,
    kept_and_errors,
    p_values,
)
from lm_eval_uspace.utils.grouping import group_by

PARTS = 3
"""One question in this many goes to the fit, which has few weights. The test needs the rest."""


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """The answers that a gate is made from. Each field has one entry per answer."""

    features: Floats
    """[answers, features] NaN for an answer that the gate would hand over as unfinished."""
    wrong: Bools
    items: Sequence[tuple[str, str]]
    """The name of the answer's question. All answers to one question have the same name."""
    seeds: Sequence[str]
    """The answer's seed, followed by its id if its question repeats that of another item."""


@dataclass(frozen=True, eq=False)
class Calibration:
    """A fit and its threshold, with the answers that the threshold was tested on."""

    fit: Logistic
    threshold: float | None
    """The highest chance of being wrong that is kept. None if no threshold passed its test."""
    fitted_on: int
    """The number of questions in the fit, each with all its answers."""
    wrong: Bools
    """For each question of the test, whether its one answer is wrong."""
    chance: Floats
    """The fitted chance for each of those answers. NaN for one that is unfinished."""
    thresholds: Floats
    """All thresholds that could have been tested."""

    @property
    def kept(self) -> Bools:
        """The answers of the test that the threshold keeps."""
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
    """Fit the chance of being wrong, and find the most generous threshold that holds a risk.

    The test's questions influence neither the fit nor the order in which thresholds are tested.

    Args:
        data: The labelled answers.
        risk: The largest share of wrong answers to allow among those kept.
        level: The confidence with which that must hold, such as 0.95.
    """
    # `hash_buckets` gives each name a repeatable random number below its second argument.
    is_for_fit = hash_buckets(data.items, PARTS, "gate") == 0
    training = is_for_fit & is_finite(data.features)
    fit = Logistic.fit(data.features[training], data.wrong[training])
    training_chance = fit.probability(data.features[training])
    # `starts` are the positions in `thresholds` at which a sequence of tests begins.
    thresholds, starts = candidate_thresholds(data.wrong[training], training_chance, risk)

    # A question's answers are not independent, so the test takes only the one with the lowest
    # random draw, whether it is finished or not.
    draws = hash_buckets(list(zip(data.items, data.seeds, strict=True)), DRAW_RANGE, "answer")
    by_question = group_by(np.flatnonzero(~is_for_fit).tolist(), data.items.__getitem__)
    tested = np.array([min(rows, key=draws.__getitem__) for rows in by_question.values()], np.intp)
    chance = fit.probability(data.features[tested])
    kept, errors = kept_and_errors(data.wrong[tested], chance, thresholds)
    passing = highest_passing_threshold(p_values(kept, errors, risk), starts, level)
    return Calibration(
        fit=fit,
        threshold=None if passing is None else float(thresholds[passing]),
        fitted_on=len(set(data.items)) - len(tested),
        wrong=data.wrong[tested],
        chance=chance,
        thresholds=thresholds,
    )
